"""A log that has gone back in time knows it, and no approval runs twice."""

import shutil
import subprocess
from pathlib import Path

import psycopg
import pytest
from agent_framework import AgentSession

from maf_audit import AuditError, AuditLog
from maf_audit.testing import call, capture
from tests.faults.ledger import orders
from tests.faults.shop import Shop, refused
from tests.support import programs
from tests.support.bank import Bank
from tests.support.cli import maf_audit
from tests.support.logs import Log
from tests.support.records import Call, days_ago
from tests.support.stores import records, verified

LOG = "audit.db"


def restores(location):
    return [(each.data.reason, each.data.count) for each in records(location) if each.event == "log.restored"]


async def assert_it_knows(location, order, expected):
    for _ in range(2):
        with Shop(location) as shop:
            await shop.resume(order)
            await shop.resume(await shop.ask())
    assert orders("refund")[order] == 1 and orders("refund").total() == 3
    assert restores(location) == [expected]
    assert len(verified(location).restores) == 1
    assert "\nrestored " in maf_audit("verify", "--log", location).out
    assert "\nrestored " in maf_audit("calls", "--log", location).err
    assert "\nrestored " not in maf_audit("calls", "--log", location, "--since", days_ago(0)).err


@pytest.mark.parametrize("first_writer", [Shop, AuditLog])
async def test_a_backup_knows_that_it_is_one(first_writer):
    with Shop(LOG) as shop:
        order = await shop.ask()
        assert maf_audit("backup", "backup.db", "--log", LOG).code == 0
        await shop.resume(order)
    shutil.copy("backup.db", LOG)
    assert maf_audit("verify", "--log", LOG).out.count("\nrestored ") == 1
    assert "\nrestored " in maf_audit("calls", "--log", LOG).err
    for command in ("export", "checkpoint"):
        warned = maf_audit(command, "--log", LOG)
        assert (warned.code, "no record says so yet" in warned.err) == (0, True)
    with first_writer(LOG):
        assert restores(LOG) == [("backup", None)]
    await assert_it_knows(LOG, order, ("backup", None))
    assert "revoked, as the log was restored" in maf_audit("list", "--log", LOG).out.replace("\n", " ")


async def test_a_command_that_wrote_first_does_not_hide_when_the_loss_was():
    with Shop(LOG) as shop:
        await shop.ask()
        assert maf_audit("backup", "backup.db", "--log", LOG).code == 0
        await shop.sell()
    until = days_ago(0)
    shutil.copy("backup.db", LOG)
    assert maf_audit("approvals", "revoke", "--all", "--actor", "ops", "--log", LOG).code == 0
    AuditLog(LOG).close()
    assert "\nrestored " in maf_audit("calls", "--log", LOG, "--until", until).err


async def test_a_worker_that_started_while_the_log_was_away_spends_nothing_of_a_backup(monkeypatch):
    monkeypatch.setattr("maf_audit.state.restores._BATCH", 1)
    with capture(None, LOG) as evidence:
        bank = Bank(evidence, streamed=False)
        await bank.ask(call("wire", amount=1), session=AgentSession())
        answer = await bank.approve(await bank.ask(call("wire", amount=2)))
        assert maf_audit("backup", "backup.db", "--log", LOG).code == 0
    Path(LOG).write_bytes(b"no database")
    with capture(None, LOG, on_log_failure="continue") as evidence:
        shutil.move("backup.db", LOG)
        again = Bank(evidence, streamed=False)
        await again.send(answer, session=bank.saved())
    assert again.effects == []
    assert [each.event for each in records(LOG)].count("approval.revoked") == 2
    verified(LOG)


@pytest.mark.parametrize("into", ["a new database", "the same"])
async def test_a_restored_dump_knows_that_it_is_one(postgres, postgres_url, into):
    tools = Path(programs.postgres_bindir())
    new = postgres_url if into == "the same" else postgres.new_database()
    with Shop(postgres_url) as shop:
        order = await shop.ask()
        subprocess.run([tools / "pg_dump", "-Fc", "-f", "backup.dump", postgres_url], check=True)
        await shop.resume(order)
    subprocess.run([tools / "pg_restore", "--clean", "--if-exists", "-d", new, "backup.dump"], check=True)
    await assert_it_knows(new, order, ("backup", None))


async def test_upkeep_of_postgresql_is_no_restore(postgres_url):
    with Shop(postgres_url) as shop:
        order = await shop.ask()
    with psycopg.connect(postgres_url, autocommit=True) as owner:
        owner.execute("VACUUM FREEZE")
        owner.execute("VACUUM FULL")
    with Shop(postgres_url) as shop:
        await shop.resume(order)
    assert (restores(postgres_url), orders("refund")) == ([], {order: 1})


async def test_a_restart_does_not_forget_a_loss(any_store, isolated):
    log, shop = Log(any_store, isolated), Shop(any_store)
    order = await shop.ask()
    older = log.backup()
    await shop.resume(order)
    seen = len(log.bodies())
    log.restore(older)
    await refused(shop.sell(), match="has lost records")
    with pytest.raises(AuditError):
        shop.audit.close()
    assert log.verify().restores == [{"index": None, "time": None, "seen": seen}]
    assert log.run("export").code == 1  # its reader could not tell
    refusal = log.run("checkpoint", "--publish", "published")
    assert (refusal.code, refusal.out, "has lost records" in refusal.err) == (1, "", True)
    assert list(isolated.glob("published/*")) == []
    await assert_it_knows(any_store, order, ("loss", seen))
    assert log.run("checkpoint").code == 0
    assert list(isolated.glob("*-seen-*")) == []


async def test_records_that_came_back_are_no_loss(isolated):
    log, shop = Log(LOG, isolated), Shop(LOG)
    older = log.backup()
    order = await shop.ask()
    newer = log.backup()
    log.restore(older)
    await refused(shop.sell(), match="has lost records")
    with pytest.raises(AuditError):
        shop.audit.close()
    log.restore(newer)
    with Shop(LOG) as shop:
        await shop.resume(order)
    assert (restores(LOG), orders("refund")) == ([], {order: 1})


def test_verify_fails_a_use_of_a_request_from_before_a_restore(isolated):
    log, call = Log(LOG, isolated), Call()
    log.add([call.request(), call.grant()])
    assert maf_audit("backup", "backup.db", "--log", LOG).code == 0
    shutil.copy("backup.db", LOG)
    AuditLog(LOG).close()
    log.add([call.start("require_approval"), call.end()])
    assert "from before the log was restored" in log.verify().messages
