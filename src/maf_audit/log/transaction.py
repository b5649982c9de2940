"""Changing a log. A transaction holds the write lock, so what it reads stays true until it commits."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.record import Record, encode, lookup
from maf_audit.evidence.site import untraced
from maf_audit.log import migration, request_index, schema, totals
from maf_audit.log.change import (
    AddAmount,
    CancelAmount,
    Change,
    Condition,
    Effect,
    Erase,
    HasRecord,
    NoteClock,
    PutRow,
    RowIs,
    SealedRow,
    TotalAtMost,
)
from maf_audit.log.database import Rows
from maf_audit.log.schema import BLOCK, LOOKUP_COLUMNS, STORED_LEVEL, Table
from maf_audit.log.store import READ_HEAD, Head, Store, row_lookups
from maf_audit.tlog import merkle

_RECORDS = f"maf_audit_records (idx, hash, {LOOKUP_COLUMNS}, body)"
_MOVE_HEAD = "UPDATE maf_audit_head SET size = ?, frontier = ?"
_ADD_SEALED = f"INSERT INTO {Table.SEALED} VALUES (?, ?, ?, ?, ?) ON CONFLICT (key) DO NOTHING"
_SUBTREE = 1 << STORED_LEVEL

Leaf = tuple[Any, ...]
"""A record's row without its index: its hash, its lookup columns and its body."""


def leaf_of(record: Record, body: bytes | None = None) -> Leaf:
    try:
        body = body or encode(record)
    except ValueError as error:
        raise AuditError(f"A {record.event} record cannot be stored: {error}") from None
    return (merkle.leaf_hash(body), *lookup(record), body)


class Encoded(NamedTuple):
    """A change with its records as they will be stored."""

    change: Change
    leaves: Sequence[Leaf]
    otherwise: "Encoded | None" = None


def encoded(change: Change) -> Encoded:
    otherwise = None
    if change.otherwise:
        otherwise = encoded(change.otherwise)
    return Encoded(change, list(map(leaf_of, change.records)), otherwise)


class Transaction:
    def __init__(self, store: Store, head: Head, leaves: dict[int, bytes]) -> None:
        self.store = store
        self.head = head
        self._hashes = leaves
        """Leaf hashes that came with the head, by index."""
        self._leaves: list[Leaf] = []
        self._totals = totals.StoredTotals(store.database)
        self._rows: dict[tuple[str, str], bytes | None] = {}
        """Those that were read or put, by table and key."""
        self.migrated = False

    def append(self, record: Record, body: bytes | None = None) -> Record:
        self._leaves.append(leaf_of(record, body))
        return record

    def apply(self, write: Encoded) -> bool:
        """Make the change if its conditions hold, and else try its `otherwise`. Returns whether they held."""
        if not all(map(self._holds, write.change.conditions)):
            if write.otherwise:
                self.apply(write.otherwise)
            return False
        for effect in write.change.effects:
            self._do(effect)
        self._leaves += write.leaves
        return True

    def _holds(self, condition: Condition) -> bool:
        match condition:
            case RowIs(table, key, body):
                if (table, key) not in self._rows:
                    self._rows[table, key] = self.store.row(table, key)
                return self._rows[table, key] == body
            case TotalAtMost(window, most):
                return self._totals.totals([window])[0] <= most
            case HasRecord(record_id):
                self.flush()
                return bool(self.store.positions(["id"], [record_id]))

    def _do(self, effect: Effect) -> None:
        match effect:
            case PutRow():
                self._put(effect)
            case AddAmount():
                self._totals.add(effect)
            case CancelAmount():
                self._totals.cancel(effect)
            case NoteClock():
                self._totals.note_clock(effect)
            case SealedRow():
                self.store.database.defer(_ADD_SEALED, effect)
            case Erase():
                self.store.database.defer(f"DELETE FROM {Table.SEALED} WHERE key = ?", effect)

    def _put(self, row: PutRow) -> None:
        self._rows[row.table, row.key] = row.body
        self.store.database.defer(
            f"INSERT INTO {row.table} VALUES (?, ?, ?)"
            " ON CONFLICT (key) DO UPDATE SET state = excluded.state, body = excluded.body",
            (row.key, str(row.state), row.body),
        )
        if row.table == Table.APPROVALS:
            request_index.update(self.store.database, row.key, row.body)

    def set_verifier(self, verifier: str) -> None:
        self.store.database.defer("UPDATE maf_audit_head SET verifier = ?", (verifier,))

    def extends(self, old: merkle.Frontier) -> bool:
        """Whether the log starts with the tree `old`."""
        return self.head.tree.extends(old, self._subtree)

    def flush(self) -> None:
        """Send the appended records to the database, and bring `head` up to date."""
        self._totals.flush()
        if not self._leaves:
            return
        defer, tree, start = self.store.database.defer, self.head.tree, self.head.tree.size
        self.store.database.insert(_RECORDS, _numbered(start, self._leaves))
        for index, leaf in enumerate(self._leaves, start):
            completed = tree.append(leaf[0])
            if len(completed) >= STORED_LEVEL:
                for level, node in enumerate(completed[STORED_LEVEL - 1 :], STORED_LEVEL):
                    defer("INSERT INTO maf_audit_subtrees VALUES (?, ?, ?)", (level, index >> level, node))
        for block in range(start // BLOCK, tree.size // BLOCK):
            defer(schema.index_block(block))
        defer(_MOVE_HEAD, (tree.size, b"".join(tree.hashes)))
        self._leaves = []

    def _migrate(self) -> None:
        migration.migrate(self.store.database, self.head.format, self.head.tree.size)
        reason = f"format {self.head.format} to {schema.FORMAT}"
        self.head = self.head._replace(format=schema.FORMAT)
        self.append(untraced(Event.LOG_MIGRATED, Facts(reason=reason, gaps={})))
        self.migrated = True

    def _subtree(self, level: int, index: int) -> bytes:
        span = range(index << level, (index + 1) << level)
        if all(position in self._hashes for position in span):
            return merkle.root_of(self._hashes[position] for position in span)
        return self.store.subtree(level, index)


@contextmanager
def transaction(store: Store, since: int = 0, conditions: Sequence[Condition] = ()) -> Iterator[Transaction]:
    """A store of an older format is migrated first, which is undone if the block raises.

    One trip fetches all that is known to be needed: what `conditions` ask about, and the hashes for
    `extends` on a tree of the size `since`.
    """
    keys: defaultdict[str, list[str]] = defaultdict(list)
    for condition in conditions:
        if isinstance(condition, RowIs):
            keys[condition.table].append(condition.key)
    of_rows = [(table, query) for table in keys for query in row_lookups(table, [*{*keys[table]}])]
    of_totals = totals.lookups(each.window for each in conditions if isinstance(each, TotalAtMost))
    of_hashes = "SELECT idx, hash FROM maf_audit_records WHERE idx >= ? AND idx < ?"
    queries = [
        READ_HEAD,
        (of_hashes, (since, since + -since % _SUBTREE)),
        *(q for _, q in of_rows),
        *of_totals,
    ]

    with store.database.writing(*queries) as (head, hashes, *found):
        leaves = {index: leaf for index, leaf in hashes if type(leaf) is bytes}
        txn = Transaction(store, store.parse_head(head), leaves)
        txn._rows = {(table, key): None for table in keys for key in keys[table]}
        for (table, _), rows in zip(of_rows, found, strict=False):
            txn._rows.update(((table, key), body) for key, body in rows)
        for rows in found[len(of_rows) :]:
            txn._totals.learn(rows)
        if txn.head.format < schema.FORMAT:
            txn._migrate()
        yield txn
        txn.flush()


def make_current(store: Store) -> None:
    """Migrate `store` if it is of an older format, for a writer that reads before it writes."""
    if store.head().format < schema.FORMAT:
        with transaction(store):
            pass


def fits_one_statement(head: Head, count: int) -> bool:
    """Whether `count` more records complete no stored subtree, and so no block."""
    return 0 < count < _SUBTREE - head.tree.size % _SUBTREE


def append_at(
    store: Store, head: Head, rows: Collection[RowIs], leaves: Sequence[Leaf], grown: merkle.Frontier
) -> bool:
    """Commit `leaves`, which make the tree `grown`, if `head` and `rows` hold and nobody has the lock.

    This reads nothing first, so it takes one trip to a server.
    """
    sql = f"{_MOVE_HEAD} WHERE format = ? AND verifier = ? AND size = ? AND frontier = ?"
    values: list[object] = [grown.size, b"".join(grown.hashes)]
    values += head.format, head.verifier, head.tree.size, b"".join(head.tree.hashes)
    for table, key, body in rows:
        if body is None:
            sql += f" AND NOT EXISTS (SELECT 1 FROM {table} WHERE key = ?)"
            values.append(key)
        else:
            sql += f" AND EXISTS (SELECT 1 FROM {table} WHERE key = ? AND body = ?)"
            values += key, body
    return store.database.insert_if((sql, values), _RECORDS, _numbered(head.tree.size, leaves))


def _numbered(start: int, leaves: Sequence[Leaf]) -> Rows:
    return [(index, *leaf) for index, leaf in enumerate(leaves, start)]
