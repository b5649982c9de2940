"""The write path while its store fails. tests/faults has whole agents under the same faults."""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg
import pytest

from maf_audit import AuditError, AuditLog
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.site import untraced
from maf_audit.log import journal
from maf_audit.log.change import Change
from maf_audit.log.schema import FORMAT
from tests.faults.relay import Relay
from tests.support.process import wait_for
from tests.support.stores import new_schema, records, verified, write_lock

pytestmark = pytest.mark.usefixtures("isolated")


def note(name="app.note", **facts):
    return untraced(name, Facts(gaps={}, **facts))


def events(location):
    return [record.event for record in records(location)]


def another_database(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE orders (id)")


@pytest.mark.parametrize(
    "make",
    [
        another_database,
        lambda path: path.write_text('{"event": "tool.started"}\n' * 500),
        lambda path: path.write_text("notes\n"),
        lambda path: path.write_text("x"),
    ],
    ids=["database", "export", "short", "one byte"],
)
def test_a_file_that_is_no_log_is_refused_and_left_as_it_was(isolated, make):
    path = isolated / "theirs"
    make(path)
    before = path.read_bytes()
    with pytest.raises(AuditError, match="theirs is not a maf-audit log"):
        AuditLog(path)
    assert (path.read_bytes(), list(isolated.iterdir())) == (before, [path])


def test_a_log_that_was_cut_short_is_refused():
    with AuditLog("audit.db") as log:
        log.log("app.note")
    os.truncate("audit.db", 8192)
    with pytest.raises(AuditError, match=r"audit\.db.*malformed"):
        AuditLog("audit.db")


def test_a_newer_format_is_refused_by_new_and_by_running_workers(any_store):
    log = AuditLog(any_store)
    log.log("before")
    with write_lock(any_store) as database:
        database.execute(f"UPDATE maf_audit_head SET format = {FORMAT + 1}")
    for act in (lambda: AuditLog(any_store), lambda: log.log("during")):
        with pytest.raises(AuditError, match=rf"has format {FORMAT + 1}.*Upgrade maf-audit"):
            act()
    with write_lock(any_store) as database:
        database.execute(f"UPDATE maf_audit_head SET format = {FORMAT}")
    log.log("after"), log.close()
    assert events(any_store) == ["before", "after"]


def test_a_worker_does_not_write_to_a_new_log_in_its_old_ones_place(isolated):
    log = AuditLog("audit.db")
    log.log("old")
    for path in isolated.glob("audit.db*"):
        path.unlink()
    with AuditLog("audit.db") as new:
        new.log("new")
        for act in (lambda: log.log("stray"), log.close):
            with pytest.raises(AuditError, match="replaced by another log"):
                act()
    assert events("audit.db") == ["new"]
    verified("audit.db")


WORKER = """
import sys
from maf_audit import AuditError, AuditLog
log = AuditLog("audit.db")
for line in sys.stdin:
    try:
        print(log.log(line.strip()), flush=True)
    except AuditError:
        print("refused", flush=True)
"""


@pytest.fixture
def worker():
    """Makes processes that write when called. Connections in one process would share their side files."""
    with ExitStack() as stack:

        def start():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1, "text": True}
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", WORKER], **pipes))
            return lambda: print("app.note", file=process.stdin) or process.stdout.readline().strip()

        yield start


@pytest.mark.parametrize(
    ("suffixes", "turns"), [("wal", "abcabc"), ("shm", "abcabc"), ("shm", "cabcab"), ("wal shm", "abcabc")]
)
def test_workers_lose_nothing_when_side_files_are_deleted_under_them(worker, suffixes, turns):
    workers = {"a": worker(), "b": worker()}
    written = [write() for write in workers.values()]
    for suffix in suffixes.split():
        Path(f"audit.db-{suffix}").unlink()
    for name in turns:
        workers[name] = workers.get(name) or worker()
        written.append(workers[name]())
    assert [record.id for record in records("audit.db")] == written
    verified("audit.db")


def test_a_worker_stops_if_a_newcomer_went_on_without_its_deleted_wal(worker):
    AuditLog("audit.db").close()
    old = worker()
    old()
    Path("audit.db-wal").unlink(), Path("audit.db-shm").unlink()
    survivor = worker()()
    assert old() == "refused"
    assert [record.id for record in records("audit.db")] == [survivor]
    verified("audit.db")


def test_a_read_only_server_is_refused_at_start_and_can_still_be_verified(postgres):
    url = new_schema(postgres)
    AuditLog(url).close()
    standby = url + "%20-cdefault_transaction_read_only%3Don"
    with pytest.raises(AuditError, match="read-only"):
        AuditLog(standby)
    verified(standby)


def test_a_worker_that_loses_its_rights_says_so_and_goes_on_when_they_return(postgres_url, postgres):
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        AuditLog(postgres_url).close()
        role = admin.info.dbname
        admin.execute(f"CREATE ROLE {role}; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")
        with AuditLog(f"{postgres_url}?options=-crole%3D{role}") as log:
            admin.execute(f"REVOKE INSERT ON maf_audit_records FROM {role}")
            log._journal.queue(Change([note("kept")]))
            with pytest.raises(AuditError, match="permission denied for table maf_audit_records"):
                log.log("refused")
            admin.execute(f"GRANT INSERT ON maf_audit_records TO {role}")
            log.log("after")
    assert events(postgres_url) == ["kept", "after"]


def test_the_server_probes_a_silent_worker(postgres):
    show = "SELECT setting::int FROM pg_settings WHERE name LIKE ? ORDER BY name"
    with AuditLog(new_schema(postgres)) as log:
        rows = log._journal._writer._store.database.execute(show, ["tcp_keepalives%"])
    [(count,), (idle,), (interval,)] = rows
    assert idle + count * interval == 10


@pytest.mark.parametrize("how", ["commit_lost", "answer_lost"])
def test_a_commit_that_is_cut_off_lands_once_though_others_write_meanwhile(postgres, how):
    url = new_schema(postgres)
    with Relay(postgres.port) as relay, AuditLog(relay.route(url)) as log, AuditLog(url) as other:
        for number in range(1, 9):
            relay.cut(how, "cut")
            log._journal.queue(Change([note("cut")]))
            wait_for(lambda: relay.cuts == number)  # noqa: B023
            other.log("other")
            log.log("next")
    assert sorted(events(url)) == ["cut"] * 8 + ["next"] * 8 + ["other"] * 8
    assert verified(url).signed == 24


@pytest.mark.parametrize("how", ["commit_lost", "answer_lost"])
def test_a_commit_in_one_trip_that_is_cut_off_lands_once(postgres, how):
    url = new_schema(postgres)
    with Relay(postgres.port) as relay, AuditLog(relay.route(url)) as log:
        for uses in (0, 8):  # the driver prepares a statement after its fifth use
            for _ in range(uses):
                log.log("before")
            relay.cut(how, "cut")
            log.log("cut")
    assert (events(url), relay.cuts) == (["cut", *["before"] * 8, "cut"], 2)


@pytest.mark.parametrize("reason", ["x" * 2**20, "\ud800"], ids=["large", "surrogate"])
def test_a_record_that_cannot_be_stored_is_refused_to_its_writer_not_dropped(reason):
    with AuditLog() as log:
        record = note("tool.denied", reason=reason)
        with pytest.raises(AuditError, match=r"A tool\.denied record cannot be stored"):
            log._journal.queue(Change([record]))
        with pytest.raises(AuditError, match=r"A tool\.denied record cannot be stored"):
            log._journal.write_blocking(Change([record]))
        log.log("next")
    assert events(None) == ["next"]


def test_closing_during_an_outage_is_bounded_and_counts_what_it_could_not_write(any_store):
    log = AuditLog(any_store, timeout=0.3)
    with write_lock(any_store):
        for _ in range(3):
            log._journal.queue(Change([note()]))
        began = time.monotonic()
        with pytest.raises(AuditError, match=r"Queued writes that may be lost: 3$"):
            log.close()
        assert time.monotonic() - began < 5


def test_a_full_queue_refuses_new_work_keeps_the_old_and_records_the_refusals(any_store, monkeypatch):
    monkeypatch.setattr(journal, "MAX_BACKLOG", 2500)  # tests/faults fills the real one
    with AuditLog(any_store, timeout=30) as log:
        for refusals in (3, 1):
            with write_lock(any_store):
                for _ in range(2501):
                    log._journal.queue(Change([note()]))
                for _ in range(refusals):
                    with pytest.raises(AuditError, match="2,500 records are already waiting"):
                        log.log("refused")
            log.checkpoint()
    written = records(any_store)
    assert [(r.event, r.data.count) for r in written if r.event != "app.note"] == [
        ("log.overflowed", 3),
        ("log.overflowed", 1),
    ]
    assert len(written) == 5004
