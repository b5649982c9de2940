"""What both stores promise to the write path."""

import asyncio
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from maf_audit import AuditError, AuditLog
from maf_audit.evidence.facts import Facts, PolicyText
from maf_audit.evidence.site import untraced
from maf_audit.log.change import Change, PutRow
from maf_audit.log.schema import Table
from maf_audit.log.store import read_store
from maf_audit.state import policies
from maf_audit.tlog import merkle
from tests.support.process import wait_for
from tests.support.stores import bodies, new_schema, records, verified, write_lock


def note(name="app.note"):
    return untraced(name, Facts(gaps={}))


def events(location):
    return [record.event for record in records(location)]


def signed(location):
    with read_store(location) as store:
        last = store.last_checkpoint()
    return last[0].size if last else None


def test_records_are_stored_in_order_under_the_root_that_is_signed(any_store):
    written = [note() for _ in range(2500)]  # several batches, and several levels of stored subtrees
    with AuditLog(any_store) as log:
        for record in written:
            log._journal.queue(Change([record]))
        checkpoint = log._journal.checkpoint()
    assert records(any_store) == written
    assert checkpoint.root == merkle.root_of(map(merkle.leaf_hash, bodies(any_store)))
    assert verified(any_store).signed == 2500


def test_a_reopened_log_goes_on_under_the_same_key(any_store):
    for name in ("first", "second"):
        with AuditLog(any_store) as log:
            log.log(name)
    assert events(any_store) == ["first", "second"]
    assert (len(verified(any_store).keys), signed(any_store)) == (1, 2)


async def test_a_commit_vouches_for_all_that_was_queued_before_it(any_store):
    with AuditLog(any_store) as log:
        log._journal.queue(Change([note("queued")]))
        await log._journal.write(Change([note("awaited")]))
        assert events(any_store) == ["queued", "awaited"]


def test_a_record_that_nobody_waits_for_is_written_soon(any_store):
    with AuditLog(any_store) as log:
        for count in (1, 2, 3):
            log._journal.queue(Change([note()]))
            wait_for(lambda: len(bodies(any_store)) == count, seconds=5)  # noqa: B023


async def test_a_change_that_raises_leaves_nothing_and_spares_its_batch(any_store):
    """No store foresees this error: the drivers cannot encode the row's key."""
    broken = Change([note("half done")], [PutRow(Table.POLICIES, "\ud800", "loaded", b"")])
    with AuditLog(any_store) as log:
        changes = [Change([note("before")]), broken, Change([note("after")])]
        outcomes = await asyncio.gather(*map(log._journal.write, changes), return_exceptions=True)
        log.log("later")
    assert isinstance(outcomes[1], AuditError) and "UnicodeEncodeError" in str(outcomes[1])
    assert events(any_store) == ["before", "after", "later"]
    assert verified(any_store).signed == 3


async def test_work_whose_caller_gave_up_is_not_done_later(any_store):
    with AuditLog(any_store, timeout=1) as log:
        with write_lock(any_store):
            log._journal.queue(Change([note("kept")]))
            cancelled = asyncio.create_task(log._journal.write(Change([note("cancelled")])))
            await asyncio.sleep(0.05)
            cancelled.cancel()
            with pytest.raises(AuditError, match="took no write within 1 s"):
                await log._journal.write(Change([note("timed out")]))
        wait_for(lambda: events(any_store))
    assert events(any_store) == ["kept"]


def test_threads_share_one_log(any_store):
    with AuditLog(any_store) as log, ThreadPoolExecutor(8) as pool:
        ids = list(pool.map(log.log, ["app.note"] * 200))
    assert sorted(record.id for record in records(any_store)) == sorted(ids)


WORKER = """
import sys
from maf_audit import AuditLog
print(flush=True)
for location in sys.stdin:
    with AuditLog(location.strip(), timeout=30) as log:
        for number in range(10):
            log.log("app.note", data={"worker": sys.argv[1], "number": number})
    print(flush=True)
"""


def test_workers_that_start_together_make_one_log_and_lose_nothing(any_store, request):
    if any_store.startswith("postgres"):
        locations = [new_schema(request.getfixturevalue("postgres")) for _ in range(3)]
    else:
        locations = [f"{any_store}-{number}/audit.db" for number in range(8)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, name], **pipes) for name in "abcde"]
    try:
        assert all(worker.stdout.readline() for worker in workers)
        for location in locations:
            for worker in workers:
                print(location, file=worker.stdin)
            assert all(worker.stdout.readline() for worker in workers)
            written = [json.loads(body)["data"] for body in bodies(location)]
            for name in "abcde":
                assert [data["number"] for data in written if data["worker"] == name] == list(range(10))
            assert verified(location).signed == 50
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


def test_a_policy_version_is_kept_once(any_store):
    for version in ("v1", "v1", "v2", "v1"):
        with AuditLog(any_store) as log:
            log._journal.write_blocking(policies.loaded(PolicyText(version, "default: deny")))
    assert [record.data.policy.version for record in records(any_store)] == ["v1", "v2"]


def test_a_reader_sees_one_snapshot_and_holds_up_no_writer(any_store):
    with AuditLog(any_store) as log:
        log.log("first")
        with read_store(any_store) as store:
            log.log("second")
            assert (store.head().tree.size, len(list(store.rows("id")))) == (1, 1)


def test_records_are_signed_within_the_interval_and_an_idle_log_is_left_alone(any_store):
    with AuditLog(any_store, checkpoint_interval=0.1) as log:
        for count in (1, 2):
            log.log("app.note")
            wait_for(lambda: signed(any_store) == count, seconds=5)  # noqa: B023
        with write_lock(any_store):
            time.sleep(0.3)
            assert log._journal._writer.backlog == 0


def test_a_checkpoint_that_failed_is_tried_again_with_no_further_write(isolated, caplog):
    refuse = "CREATE TRIGGER no BEFORE INSERT ON maf_audit_checkpoints BEGIN SELECT raise(ABORT, 'no'); END"
    with AuditLog("audit.db", checkpoint_interval=0.1) as log:
        with write_lock("audit.db") as database:
            database.execute(refuse)
        log.log("app.note")
        wait_for(lambda: "No checkpoint was signed" in caplog.text)
        with write_lock("audit.db") as database:
            database.execute("DROP TRIGGER no")
        assert wait_for(lambda: signed("audit.db") == 1)


def test_a_busy_log_is_signed_too(any_store):
    with AuditLog(any_store, checkpoint_interval=0.1) as log:
        assert wait_for(lambda: log.log("app.note") and signed(any_store), seconds=5)


def test_exit_flushes_and_signs(any_store):
    code = (
        "import sys; from maf_audit import AuditLog; from maf_audit.evidence.facts import Facts;"
        "from maf_audit.evidence.site import untraced;"
        "from maf_audit.log.change import Change;"
        "AuditLog(sys.argv[1])._journal.queue(Change([untraced('app.note', Facts(gaps={}))]))"
    )
    done = subprocess.run([sys.executable, "-c", code, any_store], capture_output=True, check=True)
    assert (done.stderr, signed(any_store)) == (b"", 1)


def test_a_closing_log_accepts_no_record_that_it_would_then_drop(any_store):
    log = AuditLog(any_store)
    log.log("first")
    with ThreadPoolExecutor(1) as pool, write_lock(any_store):
        closing = pool.submit(log.close)
        wait_for(lambda: log._journal._writer.backlog)
        with pytest.raises(AuditError, match="is closed"):
            log._journal.queue(Change([note()]))
    closing.result()
    assert signed(any_store) == len(bodies(any_store)) == 1


def roll_back_to_one_record(location):
    """What a restore does, or someone who can edit the database and covers their tracks."""
    with write_lock(location) as database:
        [(leaf,)] = database.execute("SELECT hash FROM maf_audit_records WHERE idx = 0")
        database.execute("DELETE FROM maf_audit_records WHERE idx > 0")
        database.execute("DELETE FROM maf_audit_checkpoints")
        database.execute("UPDATE maf_audit_head SET size = 1, frontier = ?", (leaf,))


def test_a_worker_stops_writing_to_a_log_that_lost_its_records(any_store):
    log = AuditLog(any_store)
    log.log("first"), log.log("second")
    roll_back_to_one_record(any_store)
    for act in (lambda: log.log("third"), log.close):
        with pytest.raises(AuditError, match="has lost records that this process wrote"):
            act()
    assert (events(any_store), signed(any_store)) == (["first"], None)


@pytest.mark.parametrize("shared_before", [False, True])
def test_a_worker_does_not_sign_a_log_that_was_rewritten_and_went_on(any_store, shared_before):
    log = AuditLog(any_store)
    log.log("first")
    if shared_before:
        with AuditLog(any_store) as other:
            other.log("another worker's")
    log.log("incriminating")
    roll_back_to_one_record(any_store)
    with AuditLog(any_store) as other:
        for _ in range(3):
            other.log("harmless")
    with pytest.raises(AuditError, match="has lost records"):
        log.close()


def test_a_tenant_with_its_own_schema_does_not_wait_for_another(isolated, postgres):
    busy, quiet = new_schema(postgres), new_schema(postgres)
    AuditLog(busy).close()
    with write_lock(busy), AuditLog(quiet) as log:
        log.log("app.note")
    assert events(quiet) == ["app.note"]
