"""Noticing that a log has gone back in time, and so may have forgotten what was spent.

There are two signs. A database can tell that it was made from a backup. And a worker whose log fails leaves
a mark of the newest tree that it saw, which the log must still start with when it is next opened.
"""

from contextlib import suppress
from typing import NamedTuple

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, RestoreCause
from maf_audit.evidence.site import untraced
from maf_audit.log.change import Change, PutRow
from maf_audit.log.database import StoreError
from maf_audit.log.schema import Table
from maf_audit.log.store import Store
from maf_audit.log.transaction import Transaction, encoded
from maf_audit.tlog import merkle

PENDING = "pending"
"""The state of a restore's row, until `state.restores` has closed the requests that were open."""


def leave_mark(store: Store, seen: merkle.Frontier) -> bool:
    """Returns whether the mark could be left."""
    try:
        store.database.add_mark(f"{seen.size}-{seen.root().hex()}")
    except (StoreError, OSError):
        return False
    return True


def record_any(txn: Transaction) -> list[str]:
    """Append `log.restored` if there is a sign of a restore. Returns the marks, to drop after the commit."""
    store = txn.store
    marks = _new_marks(store)
    lost = _most_seen(store, marks)
    for mark in marks:  # so that it counts once, also for a worker that starts before it is dropped
        txn.apply(encoded(Change((), [PutRow(Table.RESTORES, mark, "read", b"read")])))
    if lost or store.database.is_copy():
        cause: RestoreCause = "loss" if lost else "backup"
        record = untraced(Event.LOG_RESTORED, Facts(reason=cause, count=lost, gaps={}))
        txn.apply(encoded(Change([record], [PutRow(Table.RESTORES, record.id, PENDING, b"open")])))
    store.database.claim()
    return marks


class Unrecorded(NamedTuple):
    """A restore that the next worker to open the log would record."""

    log_name: str
    seen: int | None
    """If the log has lost records, the most that a worker saw it have."""

    @property
    def text(self) -> str:
        what = "is a backup, or was restored from one"
        if self.seen:
            what = "has lost records"
        advice = "To put that on record, start a worker on it."
        return f"{self.log_name} {what}, and no record says so yet. {advice}"


def unrecorded(store: Store) -> Unrecorded | None:
    if not store.has(Table.RESTORES):
        return None
    seen = _most_seen(store, _new_marks(store))
    if seen or store.database.is_copy():
        return Unrecorded(store.database.name, seen)
    return None


def _most_seen(store: Store, marks: list[str]) -> int | None:
    sizes = []
    for mark in marks:
        tree = store.head().tree
        with suppress(ValueError):  # it is no mark of ours
            size, root = mark.split("-")
            if not merkle.extends(store.subtree, int(size), bytes.fromhex(root), tree.size, tree.root()):
                sizes.append(int(size))
    return max(sizes, default=None)


def pending(store: Store) -> list[str]:
    """The IDs of the `log.restored` records whose requests are not closed yet."""
    return [key for key, _, _ in store.open_rows(Table.RESTORES)]


def _new_marks(store: Store) -> list[str]:
    return [mark for mark in store.database.marks() if store.row(Table.RESTORES, mark) != b"read"]
