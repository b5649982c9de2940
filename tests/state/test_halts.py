"""Once a halt returns, nothing that it covers starts, and nobody's approval is lost."""

import asyncio
import json
import shutil
from contextlib import closing
from unittest import mock

import pytest
from agent_framework import Agent, Message, agent_middleware, tool

from maf_audit import MafAuditError
from maf_audit.admin import halting
from maf_audit.evidence import facts
from maf_audit.evidence.facts import Facts, Halt, Host
from maf_audit.evidence.identity import Gap
from maf_audit.gate.decide import MAX_ROUNDS
from maf_audit.log import committer
from maf_audit.log.change import Change
from maf_audit.log.journal import Journal
from maf_audit.review.verify import verify_log
from maf_audit.state.halts import covers
from maf_audit.testing import ScriptedClient, call
from tests.support.bank import review_all, yes
from tests.support.cli import maf_audit
from tests.support.records import Call
from tests.support.stores import write_lock

WHO = {"actor": "ops", "reason": "incident 12"}


@pytest.fixture
def streamed():
    """They act below the point where streamed and plain runs differ."""
    return False


def halt(*options, log="audit.db"):
    done = maf_audit("halt", *options, "--actor", "ops", "--reason", "incident 12", "--log", log)
    assert done.code == 0, done.err
    return done.out.splitlines()[0].split()[-1], done


def lift(halt_id, log="audit.db"):
    return maf_audit("halts", "lift", halt_id, "--actor", "ops", "--log", log)


@pytest.mark.parametrize("mode", ["enforce", "observe"])
async def test_a_halt_stops_a_busy_worker_and_a_new_one_until_it_is_lifted(open_bank, any_store, mode):
    bank = open_bank(audit=any_store, mode=mode)
    await bank.run(call("pay", amount=1))
    halt_id, _ = halt(log=any_store)
    restarted = open_bank(audit=any_store, mode=mode)
    for worker in (bank, restarted):
        await worker.run(call("pay", amount=2))
        assert halt_id in worker.told[-1]
        assert "incident" not in worker.told[-1]
    assert [(each["halt_id"], each["decision"]["source"]) for each in bank.data("tool.denied")] == [
        (halt_id, "halt")
    ] * 2
    assert lift(halt_id, any_store).code == 0
    await bank.run(call("pay", amount=3))
    assert (bank.effects, restarted.effects) == ([("pay", 1), ("pay", 3)], [])


async def test_a_halt_by_a_governance_that_shares_the_writer_is_seen(open_bank):
    """The head is then where the writer left it, so only its own memory of the halts can tell."""
    bank = open_bank()
    await bank.run(call("pay", amount=1))
    with type(bank.governance)(audit=bank.governance.audit) as other:
        await other.halt(**WHO)
    await bank.run(call("pay", amount=2))
    assert bank.effects == [("pay", 1)]


@pytest.mark.parametrize("halted", [False, True])
async def test_a_start_that_no_halt_covers_still_takes_one_statement(open_bank, halted):
    bank = open_bank()
    if halted:
        await bank.governance.halt(tools="wire", **WHO)
    await bank.run(call("pay", amount=1))
    with mock.patch.object(committer, "transaction", wraps=committer.transaction) as long_way:
        await bank.run(call("pay", amount=2))
    assert (len(bank.effects), long_way.call_count) == (2, 0)


CALL = Facts(tool="pay_claim", agent=facts.Agent("id-1", "claims"), host=Host("host", "acme"), gaps={})


@pytest.mark.parametrize(
    ("terms", "facts", "stopped"),
    [
        (Halt(), CALL, True),
        (Halt(("refund", "pay_*")), CALL, True),
        (Halt(("pay",)), CALL, False),
        (Halt(agent="claims"), CALL, True),
        (Halt(agent="id-1"), CALL, True),
        (Halt(agent="sales"), CALL, False),
        (Halt(("pay_*",), "claims", "acme"), CALL, True),
        (Halt(("pay_*",), "claims", "globex"), CALL, False),
        (Halt(tenant="acme"), Facts(tool="pay", gaps={}), False),
        (Halt(tenant="acme"), Facts(tool="pay", gaps={"host": Gap("resolver_failed")}), True),
        (Halt(tenant="acme"), Facts(tool="pay", gaps={"host.tenant": Gap("not_text")}), True),
        (Halt(agent="claims"), Facts(tool="pay", gaps={"agent.name": Gap("too_long")}), True),
        (Halt(("pay",)), Facts(gaps={"tool": Gap("too_long")}), True),
    ],
)
def test_what_a_halt_covers(terms, facts, stopped):
    assert covers(terms, facts) is stopped


async def test_a_halt_of_one_tenant_leaves_the_others(open_bank):
    bank = open_bank()
    await bank.governance.halt(tenant="acme", **WHO)
    for amount, tenant in enumerate(("acme", "globex")):
        with bank.governance.scope(tenant=tenant):
            await bank.run(call("pay", amount=amount))
    assert bank.effects == [("pay", 1)]


@pytest.mark.parametrize("kind", ["policy", "always_require", "plain"])
async def test_an_approval_that_meets_a_halt_works_after_the_lift_in_the_same_session(open_bank, kind):
    bank = open_bank(review_all if kind == "policy" else None)
    gated = "pay" if kind == "policy" else "wire"
    request = await bank.ask(call(gated, amount=5))
    answer = yes(request) if kind == "plain" else await bank.approve(request)
    halt_id = await bank.governance.halt(**WHO)
    for _ in range(MAX_ROUNDS + 1):
        assert [each.id for each in (await bank.send(answer)).user_input_requests] == [request.id]
    assert bank.effects == []
    await bank.governance.lift(halt_id, actor="ops")
    await bank.send(answer)
    assert (bank.effects, bank.refusals) == ([(gated, 5)], [])
    bank.assert_valid_history()


async def test_in_a_halted_batch_the_approved_call_waits_and_the_held_one_is_denied(open_bank):
    bank = open_bank()
    answer = await bank.approve(await bank.ask([call("wire", amount=5), call("pay", amount=1)]))
    halt_id = await bank.governance.halt(**WHO)
    assert len((await bank.send(answer)).user_input_requests) == 1
    await bank.governance.lift(halt_id, actor="ops")
    await bank.send(answer)
    assert bank.effects == [("wire", 5)]
    bank.assert_valid_history()


async def test_middleware_that_answers_every_pause_does_not_spin_under_a_halt(open_bank):
    bank, pauses = open_bank(), []

    @agent_middleware
    async def eager(context, call_next):
        await call_next()
        while (requests := context.result.user_input_requests) and len(pauses) < 10:
            pauses.append(requests)
            context.messages = [Message("user", list(map(yes, requests)))]
            await call_next()

    await bank.governance.halt(**WHO)
    await bank.run(call("wire", amount=5), agent=bank.agent(after=[eager]))
    assert (len(pauses), bank.effects) == (2, [])


async def test_nothing_starts_on_a_busy_worker_once_halt_has_returned(open_bank, any_store):
    bank = open_bank(audit=any_store)

    async def work():
        for _ in range(200):
            model = ScriptedClient([call("pay", amount=1)])
            await Agent(client=model, tools=bank.tools, middleware=[bank.governance]).run("go")
            if "halted" in str(model.heard[-1].contents[0].result):
                return

    workers = asyncio.gather(*(work() for _ in range(4)))
    while not bank.effects:
        await asyncio.sleep(0)
    await asyncio.to_thread(halting.halt, any_store, Halt(), "ops", "incident")
    await workers
    events = bank.events("tool.started", "tool.denied", "log.halted")
    assert events == ["tool.started"] * len(bank.effects) + ["log.halted"] + ["tool.denied"] * 4


@pytest.mark.parametrize("how", ["by code", "by a guest agent", "by an observed guest"])
async def test_a_halt_lists_the_running_call_and_stops_what_that_calls(open_bank, how):
    bank, halts = open_bank(inherit=how != "by an observed guest"), []
    pay = bank.tools[0]

    @tool
    async def outer() -> str:
        halts.append(await bank.governance.halt(**WHO))
        if how == "by code":
            await pay.invoke(arguments={"amount": 5})
        else:
            await Agent(client=ScriptedClient([call("pay", amount=5)]), tools=[pay]).run("go")
        return "done"

    await bank.run(call("pay", amount=1))
    bank.tools.append(outer)
    await bank.run(call("outer"))
    assert bank.effects == [("pay", 1)]
    assert [start.data.tool for start in halts[0].running] == ["outer"]
    assert (bank.one("tool.denied")["tool"], bank.one("tool.denied")["halt_id"]) == ("pay", halts[0])


@pytest.mark.parametrize("settings", [{}, {"policy": review_all, "mode": "observe"}])
async def test_a_halt_denies_a_call_from_code_whose_arguments_have_no_digest(open_bank, settings):
    def write(connection: object) -> None:
        bank.effects.append("written")

    async def outer() -> None:
        await tool(write).invoke(connection=object())

    bank = open_bank(**settings)
    bank.tools.append(tool(outer))
    halt_id = await bank.governance.halt(tools="write", **WHO)
    await asyncio.wait_for(bank.run(call("outer")), 10)
    denied = bank.one("tool.denied")
    assert (bank.effects, denied["halt_id"], denied["decision"]["enforced"]) == ([], halt_id, True)


async def test_a_name_that_the_log_does_not_know_draws_a_warning_with_the_nearest(open_bank, caplog):
    bank = open_bank(audit="audit.db")
    with bank.governance.scope(tenant="acme"):
        await bank.run(call("pay", amount=1), agent=bank.agent(name="claims", id="agent-7"))

    assert halt("--tool", "Pay", "--agent", "claim", "--tenant", "ACME")[1].err.splitlines() == [
        "Warning: No tool that the log knows matches Pay. The nearest is pay.",
        "Warning: No agent that the log knows matches claim. The nearest is claims.",
        "Warning: No tenant that the log knows matches ACME. The nearest is acme.",
    ]
    for agent in ("claims", "agent-7"):
        assert halt("--agent", agent, "--tenant", "acme")[1].err == ""
    await bank.governance.halt(tenant="Acme", **WHO)
    assert "matches Acme. The nearest is acme." in caplog.text


async def test_the_commands_list_warn_and_explain(open_bank, any_store):
    bank, entered, go_on = open_bank(audit=any_store), asyncio.Event(), asyncio.Event()

    @tool
    async def slow() -> str:
        entered.set()
        await go_on.wait()
        return "done"

    bank.tools.append(slow)
    running = asyncio.create_task(bank.run(call("slow"), call("slow")))
    await entered.wait()
    halt_id, done = halt("--tool", "sl*", "--tool", "pya", log=any_store)
    assert bank.evidence.records("tool.started")[0]["id"] in done.out
    assert done.err == "Warning: No tool that the log knows matches pya. Check its spelling and its case.\n"
    go_on.set()
    await running

    listed = maf_audit("halts", "--log", any_store).out
    assert all(text in listed for text in (halt_id, "sl*, pya", "ops", "incident 12"))
    assert json.loads(maf_audit("halts", "--json", "--log", any_store).out)["id"] == halt_id
    assert [lift(halt_id, any_store).code for _ in range(2)] == [0, 1]
    assert maf_audit("halts", "--log", any_store).code == 1
    told = maf_audit("explain", halt_id, "--log", any_store).out
    assert told.startswith(f"Halt {halt_id}: 1 call")
    for text in ('ops halted sl*, pya ("incident 12")', "slow: stopped by a halt", "ops lifted the halt"):
        assert text in told


async def test_halts_made_together_all_hold_and_each_has_its_span(open_bank, caplog):
    bank = open_bank()
    ids = await asyncio.gather(*(bank.governance.halt(tools=name, **WHO) for name in ("pay", "wire")))
    assert "matches wire" in caplog.text
    await bank.governance.lift(ids[1], actor="ops")
    with pytest.raises(MafAuditError, match="No halt in force"):
        await bank.governance.lift(ids[1], actor="ops")
    await bank.run(call("pay", amount=1))
    assert {(span.name, span.attributes.get("maf_audit.halt.id")) for span in bank.evidence.spans} >= {
        ("log.halted", ids[0]),
        ("log.lifted", ids[1]),
        ("deny pay", ids[0]),
    }


@pytest.mark.parametrize(
    "options",
    [("--tool", ""), ("--tool", "pay,wire"), ("--agent", " "), ("--tenant", "a", "--tenant", "b")],
)
def test_a_halt_that_would_only_seem_to_stop_things_is_refused(open_bank, options):
    bank = open_bank()
    done = maf_audit("halt", *options, "--actor", "ops", "--reason", "why", "--log", "audit.db")
    assert (done.code, bank.events("log.")) == (2, [])
    assert done.err.startswith("Nothing was halted")


def test_a_log_of_format_1_has_no_halt(isolated, pytestconfig):
    shutil.copy(pytestconfig.rootpath / "tests/release/format-1/audit.db", "old.db")
    assert maf_audit("halts", "--log", "old.db").err == "No halt is in force.\n"


def test_verify_fails_a_start_under_a_halt_and_a_table_that_lost_one(isolated):
    with closing(Journal("audit.db")) as journal:
        halt_id, _ = halt("--tool", "refund")
        journal.write_blocking(Change([*Call(tool="other").allowed(), *Call().allowed()]))
        lift(halt_id)
        journal.write_blocking(Change(Call().allowed()))
    halt()
    assert [(each.index, halt_id in each.message) for each in verify_log("audit.db").findings] == [(3, True)]
    with write_lock("audit.db") as database:
        database.execute("DELETE FROM maf_audit_halts")
    assert "table of halts" in verify_log("audit.db").findings[-1].message


async def test_a_halt_outlives_pruning(open_bank):
    bank = open_bank()
    await bank.run(call("pay", amount=1))
    halt()
    pruned = maf_audit("prune", "--before", "2999-01-01", "--force", "--actor", "ops", "--log", "audit.db")
    assert pruned.code == 0, pruned.err
    await bank.run(call("pay", amount=2))
    assert bank.effects == [("pay", 1)]
