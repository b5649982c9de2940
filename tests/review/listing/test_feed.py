"""`maf-audit list --cursor` and `--follow`."""

import json
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing
from unittest import mock

import pytest
from agent_framework import Agent, tool

from maf_audit import AuditLog, Governance, Rules
from maf_audit.log import follow
from maf_audit.testing import ScriptedClient, call
from tests.review.stories import DENY, History
from tests.support.cli import COMMAND, maf_audit


def deny(location, count=1):
    """Each denial follows an allowed call, so its index is 2 above a multiple of 3."""
    history = History()
    history.trace_id = "1" * 32
    for _ in range(count):
        history.execute(history.call())
        history.add("tool.denied", history.call("wipe", decision=DENY))
    return history.write(location)


@pytest.fixture
def log(isolated):
    return deny(isolated / "audit.db", 2)


def fed(log, *options):
    result = maf_audit("list", "--log", log, "--outcome", "deny", "--json", "--cursor", "place", *options)
    return result.code, [json.loads(line)["index"] for line in result.out.splitlines()], result.err


def edit(log, sql):
    with closing(sqlite3.connect(log)) as database, database:
        database.execute(sql)


def test_each_run_prints_what_is_new(any_store, monkeypatch):
    log = deny(any_store, 2)
    monkeypatch.setattr(follow, "PAGE", 2)
    assert fed(log) == (0, [2, 5], "")
    assert fed(log) == (0, [], "")
    deny(log)
    assert fed(log) == (0, [8], "")


async def test_a_denial_that_was_only_observed_is_one_line(isolated):
    @tool
    def wipe() -> str:
        return "wiped"

    with Governance(Rules("default: deny"), "audit.db", mode="observe") as governance:
        await Agent(client=ScriptedClient([call("wipe")]), tools=[wipe], middleware=[governance]).run("go")

    def events(*options):
        output = maf_audit("list", "--log", "audit.db", "--outcome", "deny", "--json", *options)
        return [json.loads(line)["event"] for line in output.out.splitlines()]

    assert events("--cursor", "denials") == ["tool.started"]
    assert events("--cursor", "ends", "--event", "tool.completed") == ["tool.completed"]


def test_a_feed_does_not_take_the_cursor_of_a_sink(log):
    maf_audit("ship", "--log", log, "--to", "sink", "--cursor", "place")
    code, _, err = fed(log)
    assert (code, "another destination" in err) == (2, True)


def test_what_could_not_be_written_comes_again(log):
    with mock.patch("maf_audit.cli.records.print", side_effect=[None, OSError("No space left")], create=True):
        assert fed(log) == (2, [], "No space left\n")
    assert fed(log) == (0, [2, 5], "")


def test_since_places_a_new_feed_and_skips_nothing_later(log):
    assert fed(log, "--since", "2026-03-01T09:03")[1] == [5]
    deny(log)  # its times are long past too
    assert fed(log, "--since", "1h")[1] == [8]


def test_a_restored_log_stops_the_feed(log):
    shutil.copy(log, "backup.db")
    fed(deny(log))
    code, indexes, err = fed("backup.db")
    assert (code, indexes, "restored from a backup" in err) == (1, [], True)


@pytest.mark.parametrize(
    ("sql", "indexes", "message"),
    [
        ("UPDATE maf_audit_records SET body = x'00' WHERE idx = 2", [5], "record 2 cannot be read"),
        ("UPDATE maf_audit_records SET outcome = 'allow' WHERE idx = 2", [2, 5], "record 2 was edited"),
        ("DELETE FROM maf_audit_records WHERE idx = 2", [], "lacks a record"),
    ],
)
def test_damage_is_named(log, sql, indexes, message):
    edit(log, sql)
    code, printed, err = fed(log)
    assert (code, printed, message in err) == (1, indexes, True)


def test_pruned_records_are_counted(log):
    assert (
        maf_audit("prune", "--log", log, "--before", "2026-03-01T09:03", "--actor", "ops", "--force").code
        == 0
    )
    assert fed(log) == (0, [5], "Passed over 3 pruned records.\n")


def test_bad_calls_are_refused(log, isolated):
    (isolated / "export").write_text(maf_audit("export", "--log", log).out)
    assert "need the log's database" in fed("export")[2]
    assert "do not go with" in fed(log, "--last", "1")[2]
    with AuditLog("other.db") as other:
        other.log("note")
    fed("other.db")
    assert "is the cursor of the log" in fed(log)[2]


def test_following_goes_on_as_the_log_grows(log):
    options = "--event", "tool.denied", "--json", "--follow", "--cursor", "place"
    command = [*COMMAND, "list", "--log", log, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert [json.loads(process.stdout.readline())["index"] for _ in range(2)] == [2, 5]
            deny(log)
            assert json.loads(process.stdout.readline())["index"] == 8
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()
    deny(log)
    assert fed(log)[1] in ([11], [8, 11])  # it may have been stopped between printing and moving the cursor
