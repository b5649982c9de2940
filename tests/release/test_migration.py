"""A store of an older format is migrated by its first writer, and by nothing else."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from maf_audit import AuditError, AuditLog, Governance, Rules
from maf_audit.evidence.record import decode
from maf_audit.log.schema import FORMAT
from maf_audit.log.signing import Keys
from maf_audit.log.store import read_store
from tests.release.stored import POLICY
from tests.release.test_stored import log, stored  # noqa: F401
from tests.support import released
from tests.support.cli import maf_audit
from tests.support.stores import bodies, records, verified

older_formats = pytest.mark.parametrize("stored", released.COMMITS, indirect=True)


def state(location):
    with read_store(location) as store:
        approvals = store.database.execute("SELECT * FROM maf_audit_approvals ORDER BY key")
        return store.head().format, store.database.tables(), bodies(location), approvals


@older_formats
def test_a_migration_adds_one_record_and_changes_no_other(log):  # noqa: F811
    old, _, before, approvals = state(log)
    for _ in range(2):
        Governance(Rules(POLICY), log).close()  # the log has this policy's text already
    form, tables, after, kept = state(log)
    assert (form, after[:-1], kept) == (FORMAT, before, approvals)
    assert (records(log)[-1].event, records(log)[-1].data.reason) == (
        "log.migrated",
        f"format {old} to {FORMAT}",
    )
    assert verified(log).signed == len(after)
    AuditLog("new.db").close()
    assert tables == state("new.db")[1]


@older_formats
def test_a_log_that_is_only_migrated_is_signed(log):  # noqa: F811
    code = "import sys, maf_audit; maf_audit.AuditLog(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, log], check=True)
    assert (state(log)[0], verified(log).unsigned) == (FORMAT, 0)


@older_formats
def test_readers_and_workers_with_other_keys_do_not_migrate(log):  # noqa: F811
    before = state(log)
    for command in (
        ["verify"],
        ["list", "--last", 3],
        ["explain", "demo-session"],
        ["approvals"],
        ["checkpoint"],
    ):
        assert maf_audit(*command, "--log", log).code == 0
    Path("other.key").write_text(Keys.generate().dumps())
    with pytest.raises(AuditError, match="not the current keys"):
        AuditLog(log, key_file="other.key")
    assert state(log) == before


@older_formats
@pytest.mark.parametrize(
    "command",
    [
        ["approvals", "revoke", "--all", "--actor", "ops"],
        ["halt", "--actor", "ops", "--reason", "drill"],
        ["forget", "--user", "anna", "--actor", "ops"],
        ["prune", "--before", "2999-01-01", "--force", "--actor", "ops"],
    ],
    ids=lambda command: command[0],
)
def test_a_command_that_writes_migrates_first(log, command):  # noqa: F811
    size = len(bodies(log))
    assert maf_audit(*command, "--log", log).code == 0
    assert (state(log)[0], decode(bodies(log)[size]).event) == (FORMAT, "log.migrated")
    verified(log)


DIES_BEFORE_THE_COMMIT = """
import os, signal, sys
from maf_audit import AuditLog
from maf_audit.log.transaction import Transaction

flush = Transaction.flush
Transaction.flush = lambda txn: (flush(txn), txn.store.head(), os.kill(os.getpid(), signal.SIGKILL))
AuditLog(sys.argv[1])
"""


@older_formats
def test_a_migration_that_is_killed_leaves_the_old_store_for_the_next(log):  # noqa: F811
    before = state(log)
    assert subprocess.run([sys.executable, "-c", DIES_BEFORE_THE_COMMIT, log]).returncode == -signal.SIGKILL
    assert state(log) == before
    AuditLog(log).close()
    assert verified(log).signed == len(before[2]) + 1


OLD_WORKER = """
import asyncio, sys
from agent_framework import Agent
from maf_audit import AuditError, Governance, Rules
from maf_audit.testing import ScriptedClient, call

def pay() -> str:
    print("paid", flush=True)
    return "ok"

governance = Governance(Rules("default: allow"), sys.argv[1])
for _ in range(600):
    governance.audit.log("app.note")
for line in sys.stdin:
    agent = Agent(client=ScriptedClient([call("pay"), "done"]), tools=[pay], middleware=[governance])
    try:
        asyncio.run(agent.run("Pay"))
        print("returned", flush=True)
    except AuditError as error:
        print(error, flush=True)
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize("form", released.COMMITS)
def test_a_released_worker_starts_no_tool_after_the_migration(any_store, form):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1, "text": True}
    with subprocess.Popen([released.python(form), "-I", "-c", OLD_WORKER, any_store], **pipes) as old:
        print(file=old.stdin)
        assert [old.stdout.readline() for _ in range(2)] == ["paid\n", "returned\n"]
        assert state(any_store)[0] == form
        with AuditLog(any_store) as new:
            for _ in range(2):
                print(file=old.stdin)
                assert f"has format {FORMAT}" in old.stdout.readline()
                new.log("app.note")
        assert "paid" not in old.communicate()[0]
    written = records(any_store)
    assert [record.event for record in written[-3:]] == ["log.migrated", "app.note", "app.note"]
    assert maf_audit("explain", written[5].id, "--log", any_store).code == 0
    verified(any_store)
