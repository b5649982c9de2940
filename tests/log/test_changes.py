"""A `Change` lands whole or not at all, and one that cannot land is never lost in silence."""

import asyncio
from contextlib import closing

import pytest

from maf_audit import AuditError
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.site import untraced
from maf_audit.log.change import Change, PutRow, RowIs
from maf_audit.log.journal import Journal
from maf_audit.log.schema import Table
from tests.support.stores import new_schema, records, verified, write_lock


def note(name="app.note", **facts):
    return untraced(name, Facts(gaps={}, **facts))


def events(location):
    return [record.event for record in records(location)]


def new_row(records, body, key="key", otherwise=None):
    return Change(
        records, [PutRow(Table.APPROVALS, key, key, body)], [RowIs(Table.APPROVALS, key, None)], otherwise
    )


async def read(journal, *keys):
    bodies = await journal.read(lambda store: store.bodies(Table.APPROVALS, keys))
    return [bodies.get(key) for key in keys]


@pytest.fixture
def journal(any_store):
    with closing(Journal(any_store, timeout=5)) as journal:
        yield journal


def reject(location, event):
    """Make the database refuse the records of `event`, or with None all records."""
    matches = "TRUE" if event is None else f"event = '{event}'"
    when = matches.replace("event", "new.event")
    with write_lock(location) as database:
        if location.startswith("postgres"):
            database.execute(f"ALTER TABLE maf_audit_records ADD CONSTRAINT no CHECK (NOT ({matches}))")
            return "ALTER TABLE maf_audit_records DROP CONSTRAINT no"
        database.execute(
            f"CREATE TRIGGER no BEFORE INSERT ON maf_audit_records WHEN {when}"
            " BEGIN SELECT raise(ABORT, 'no'); END"
        )
        return "DROP TRIGGER no"


async def test_of_changes_that_expect_the_same_row_one_wins_and_the_rest_fall_back(journal, any_store):
    changes = [
        new_row([note("won")], b"%d" % number, otherwise=Change([note("lost")])) for number in range(3)
    ]
    assert await asyncio.gather(*map(journal.write, changes)) == [True, False, False]
    assert events(any_store) == ["won", "lost", "lost"]
    assert await read(journal, "key", "other") == [b"0", None]


async def test_a_read_takes_no_lock_and_sees_what_was_queued(journal, any_store):
    journal.queue(new_row([], b"queued"))
    assert await read(journal, "key") == [b"queued"]
    with write_lock(any_store):
        assert await read(journal, "key") == [b"queued"]


async def test_quotes_and_marks_in_values_stay_values(journal, any_store):
    text = "'); DROP TABLE maf_audit_head; -- ? %s %b \\' \\\\ $1 退款"
    await journal.write(new_row([note("tool.denied", tool=text)], text.encode(), text))
    await journal.write(Change([note("tool.denied", tool=text)]))
    assert await read(journal, text) == [text.encode()]
    assert [record.data.tool for record in records(any_store)] == [text, text]


async def test_a_rejected_change_fails_its_own_writer_and_no_other(journal, any_store):
    reject(any_store, "bad")
    writes = [journal.write(Change([note(name)])) for name in ("before", "bad", "after")]
    before, bad, after = await asyncio.gather(*writes, return_exceptions=True)
    assert (before, type(bad), after) == (True, AuditError, True)
    assert events(any_store) == ["before", "after"]


async def test_a_rejected_change_that_nobody_awaits_is_recorded_as_lost(journal, any_store):
    reject(any_store, "bad")
    for change in (
        Change([note("before")]),
        new_row([lost := note("bad"), note("its twin")], b"x"),
    ):
        journal.queue(change)
    await journal.write(Change([note("after")]))
    assert events(any_store) == ["before", "log.dropped", "after"]
    loss = records(any_store)[1]
    assert (loss.trace_id, loss.data.count, loss.data.reason) == (lost.trace_id, 2, "bad, its twin")
    assert await read(journal, "key") == [None]
    verified(any_store)


async def test_a_store_that_rejects_everything_drops_nothing(journal, any_store):
    undo = reject(any_store, None)
    journal.queue(Change([note("kept")]))
    with pytest.raises(AuditError):
        await journal.write(Change([note("refused")]))
    with write_lock(any_store) as database:
        database.execute(undo)
    await journal.write(Change([note("after")]))
    assert events(any_store) == ["kept", "after"]


async def test_text_that_postgresql_cannot_hold_blocks_nothing(isolated, postgres):
    with closing(Journal(url := new_schema(postgres))) as journal:
        journal.queue(Change([note(tool="a\0b")]))
        await journal.write(Change([note("after")]))
    assert events(url) == ["log.dropped", "after"]
