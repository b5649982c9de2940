"""With `on_log_failure="continue"`, observing does not put production at risk."""

import asyncio
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from agent_framework import AgentSession

from maf_audit import AuditLog, Governance, Rules
from maf_audit.gate import outage
from maf_audit.gate.outage import PATIENCE
from maf_audit.log import journal
from maf_audit.testing import call, capture
from tests.maf.workflows.test_handoffs import Desk, to_billing
from tests.support.bank import Bank
from tests.support.cli import maf_audit
from tests.support.stores import records, verified, write_lock

POLICY = """
default: deny
limits: [{id: cap, tools: pay, window: 1h, max: 1}]
record: [{tools: pay, sealed: amount}]
"""
OBSERVING = {"mode": "observe", "on_log_failure": "continue"}


@contextmanager
def observing(log):
    with capture(Rules(POLICY), log, **OBSERVING) as evidence:
        yield Bank(evidence, streamed=False)


def calls(location):
    for command in ("key", "checkpoint"):
        Path(command).write_text(maf_audit(command, "--log", location).out)
    return maf_audit("calls", "--log", location, "--key", "key", "--checkpoint", "checkpoint").err


async def test_runs_go_on_at_once_and_their_records_follow(any_store):
    with observing(any_store) as bank:
        await bank.run(call("pay", amount=1))
        with write_lock(any_store):
            began = time.monotonic()
            for amount in range(2, 12):
                await bank.run(call("pay", amount=amount), session=AgentSession())
            assert len(bank.effects) == 11 and time.monotonic() - began < 2.5
        assert [bool(start["gaps"]) for start in bank.data("tool.started")] == [False] + [True] * 10
        await bank.run(call("pay", amount=12))
        assert bank.data("tool.started")[-1]["limits"][0]["over"]
    assert verified(any_store).unfinished == []
    assert calls(any_store).startswith("COMPLETE") and 'on_log_failure="continue"' in calls(any_store)


async def test_what_the_queue_cannot_hold_is_recorded_as_lost(any_store, monkeypatch):
    monkeypatch.setattr(journal, "MAX_BACKLOG", 12)
    with observing(any_store) as bank:
        bank.events()
        with write_lock(any_store):
            for amount in range(10):
                await bank.run(call("pay", amount=amount), session=AgentSession())
        assert len(bank.effects) == 10
        bank.events()
    written = records(any_store)
    [loss] = [record.data for record in written if record.event == "log.dropped"]
    assert sum(record.event.startswith(("run.", "tool.")) for record in written) + loss.count == 40
    assert verified(any_store).unfinished == []
    assert calls(any_store).startswith("UNPROVEN") and "its queue was full" in calls(any_store)


async def test_a_known_halt_holds_and_a_start_that_missed_one_says_so(isolated):
    with observing("audit.db") as bank:
        bank.events()
        maf_audit("halt", "--tool", "pay", "--actor", "ops", "--reason", "drill", "--log", "audit.db")
        with write_lock("audit.db"):
            await bank.run(call("pay", amount=1))
        assert bank.one("tool.started")["gaps"] == {"log": {"reason": "unreachable"}}
        await bank.run(call("pay", amount=2))
        with write_lock("audit.db"):
            await bank.run(call("pay", amount=3))
        assert (bank.effects, len(bank.data("tool.denied"))) == ([("pay", 1)], 2)
    verified("audit.db")


async def test_a_workers_own_halt_holds_for_calls_and_handoffs(isolated):
    with observing("audit.db") as bank:
        await bank.governance.halt(tools=["pay", "handoff_*"], actor="ops", reason="drill")
        with write_lock("audit.db"):
            await bank.run(call("pay", amount=1))
            await Desk(bank, [to_billing()]).say("go")
        assert [each["tool"] for each in bank.data("tool.denied")] == ["pay", "handoff_to_billing"]
    verified("audit.db")


async def test_the_end_of_a_call_brings_back_no_value_that_was_forgotten_meanwhile(isolated, monkeypatch):
    monkeypatch.setattr(outage, "PATIENCE", 10)

    def forget():
        return maf_audit("forget", "--session", "session-1", "--actor", "dpo", "--log", "audit.db").out

    def pay(amount: int) -> str:
        return forget()

    with observing("audit.db") as bank:
        bank.tools = [pay]
        await bank.run(call("pay", amount=1))
    assert "Erased 1 " in bank.told[0] and "Erased 1 " not in forget()


async def test_closing_during_an_outage_logs_an_error_and_raises_none(isolated, caplog):
    with AuditLog("audit.db", timeout=0.3) as log, write_lock("audit.db"):
        Governance(Rules(POLICY), log, **OBSERVING).close()
    assert "was not flushed and signed" in caplog.text


async def test_an_approval_is_not_spent_while_the_log_is_down(isolated):
    with observing("audit.db") as bank:
        answer = await bank.approve(await bank.ask(call("wire", amount=1)))
        with write_lock("audit.db"), pytest.raises(TimeoutError):
            await asyncio.wait_for(bank.send(answer), 3 * PATIENCE)
        assert bank.effects == []


async def test_a_worker_starts_while_the_log_is_away(isolated):
    AuditLog("audit.db").close()
    (isolated / "audit.db").rename("away.db")
    (isolated / "audit.db").mkdir()
    with observing("audit.db") as bank:
        await bank.run(call("pay", amount=1))
        assert bank.effects == [("pay", 1)]
        (isolated / "audit.db").rmdir()
        (isolated / "away.db").rename("audit.db")
        time.sleep(0.3)
    assert [record.event for record in records("audit.db")].count("tool.completed") == 1
    verified("audit.db")


def test_it_is_refused_where_a_policy_is_enforced(isolated):
    with pytest.raises(ValueError, match='needs mode="observe"'):
        Governance(Rules(POLICY), on_log_failure="continue")
    with Governance(on_log_failure="continue") as governance, pytest.raises(ValueError, match="observe"):
        governance.use(Rules(POLICY))
