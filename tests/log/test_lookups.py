"""Finding records by ID, where the index holds only whole blocks, and by their place at the end."""

import json
import random
from contextlib import closing

import pytest

from maf_audit.evidence.facts import Facts
from maf_audit.evidence.site import untraced
from maf_audit.log.change import Change, HasRecord
from maf_audit.log.journal import Journal
from maf_audit.log.schema import BLOCK, RECORD_KEY
from maf_audit.log.signing import open_existing
from maf_audit.log.source import Query
from maf_audit.log.sqlite import SQLite
from maf_audit.log.store import Store
from maf_audit.review.sources import open_source
from maf_audit.review.verify import verify_log
from tests.support.cli import maf_audit
from tests.support.stores import verified, write_lock

SESSIONS = [f"s{number}" for number in range(40)]


def fill(location, count):
    rng = random.Random(0)
    written = [
        untraced(
            rng.choice(["app.common"] * 99 + ["app.rare"]), Facts(gaps={}), session_id=rng.choice(SESSIONS)
        )
        for _ in range(count)
    ]
    with closing(Journal(location)) as journal:
        for start in range(0, count, 300):
            journal.write_blocking(Change(written[start : start + 300]))
    return written


def found(location, **query):
    with open_source(location) as source:
        return [entry.position for entry in source.find(Query(**query))]


def test_an_id_is_found_in_every_block_and_in_the_newest_records(any_store):
    written = fill(any_store, 2 * BLOCK + 100)
    for wanted in (["s7"], SESSIONS[:3]):
        expected = [index for index, record in enumerate(written) if record.session_id in wanted]
        assert found(any_store, any_id=tuple(wanted)) == expected
    for index in (0, BLOCK - 1, BLOCK, 2 * BLOCK - 1, 2 * BLOCK, len(written) - 1):
        assert found(any_store, equal={"id": written[index].id}) == [index]
        assert found(any_store, equal={"run_id": written[index].id}) == []
    assert found(any_store, any_id=tuple(record.id for record in written)) == list(range(len(written)))
    verified(any_store)


async def test_a_change_can_require_a_record_wherever_it_is(any_store):
    written = fill(any_store, BLOCK + 1)
    with closing(Journal(any_store)) as journal:
        for record_id, met in ((written[0].id, True), (written[-1].id, True), ("absent", False)):
            assert await journal.write(Change(conditions=[HasRecord(record_id)])) is met


@pytest.mark.parametrize(
    "edit",
    [
        "DELETE FROM maf_audit_ids",
        "UPDATE maf_audit_ids SET block = block - 1",
        "UPDATE maf_audit_ids SET block = 1000000",
        "UPDATE maf_audit_ids SET key = key || ' '",
    ],
)
def test_verify_finds_an_index_that_hides_a_record(any_store, edit):
    hidden = fill(any_store, 2 * BLOCK)[BLOCK + 5]
    with write_lock(any_store) as database:
        database.execute(f"{edit} WHERE key = ?", [hidden.trace_id])
    assert found(any_store, equal={"trace_id": hidden.trace_id}) == []
    assert [(each.check, each.index) for each in verify_log(any_store).findings] == [("store", BLOCK + 5)]


@pytest.mark.parametrize("column", ["key", "block"])
def test_verify_finds_an_entry_that_only_looks_the_same(isolated, column):
    first = fill("audit.db", BLOCK)[0]
    with write_lock("audit.db") as database:
        edit = f"UPDATE maf_audit_ids SET {column} = CAST({column} AS BLOB) WHERE key = ?"
        database.execute(edit, [first.id[:RECORD_KEY]])
    assert found("audit.db", equal={"id": first.id}) == []
    assert [(each.check, each.index) for each in verify_log("audit.db").findings] == [("store", 0)]


def test_verify_looks_up_no_id_in_a_sound_index_even_after_pruning(any_store, monkeypatch):
    fill(any_store, 3 * BLOCK + 1)
    with open_existing(any_store) as store, store.database.writing():
        store.drop_bodies(300, BLOCK + 10)
    monkeypatch.delattr(Store, "first_unindexed")
    assert {each.check for each in verify_log(any_store).findings} == {"pruning"}  # none is on record


def test_pruning_takes_ids_out_of_the_index_and_leaves_the_rest_findable(any_store):
    written = fill(any_store, 2 * BLOCK)
    with open_existing(any_store) as store:
        for first, end in ((300, BLOCK + 10), (0, 300)):
            with store.database.writing():
                store.drop_bodies(first, end)
            assert store.first_unindexed() is None
        indexed = {row[0] for row in store.database.execute("SELECT key FROM maf_audit_ids")}
    kept = written[BLOCK + 10 :]
    assert indexed == {each for r in kept for each in (r.id[:RECORD_KEY], r.trace_id, r.session_id)}


@pytest.mark.parametrize("event", [None, "app.rare"])
def test_the_last_records_are_those_of_the_whole_list(any_store, event):
    written = [record.id for record in fill(any_store, 700) if event in (None, record.event)]
    for count in (1, 3, 1000):
        options = ["--last", count, *(["--event", event] if event else [])]
        listed = maf_audit("list", "--json", "--log", any_store, *options).out
        assert [json.loads(line)["id"] for line in listed.splitlines()] == written[-count:]


def test_the_last_records_cost_the_same_in_a_larger_log(isolated, monkeypatch):
    connect, steps = SQLite._connect, []

    def counting(database):
        connection = connect(database)
        connection.set_progress_handler(lambda: bool(steps.append(1)), 1)
        return connection

    def work(count):
        fill(f"{count}.db", count)
        steps.clear()
        with monkeypatch.context() as patch:
            patch.setattr(SQLite, "_connect", counting)
            assert maf_audit("list", "--last", 10, "--log", f"{count}.db").code == 0
        return len(steps)

    assert 0 < work(2000) < 1.1 * work(200)
