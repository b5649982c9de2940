"""Changing a log. A transaction holds the write lock, so what it reads stays true until it commits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.record import Event, Facts, Record, encode, lookup, untraced
from maf_audit.log import request_index, schema
from maf_audit.log.change import HALTS_KEY, Change, Row, SealedRow, Table, Take
from maf_audit.log.database import Rows, Statement
from maf_audit.log.schema import BLOCK, LOOKUP_COLUMNS, STORED_LEVEL
from maf_audit.log.shares import Shares, lookups
from maf_audit.log.store import READ_HEAD, Head, Store
from maf_audit.tlog import merkle

_RECORDS = f"maf_audit_records (idx, hash, {LOOKUP_COLUMNS}, body)"
_MOVE_HEAD = "UPDATE maf_audit_head SET size = ?, frontier = ?"
_ADD_SEALED = f"INSERT INTO {Table.SEALED} VALUES (?, ?, ?, ?, ?) ON CONFLICT (key) DO NOTHING"
_READ_HEAD_AND_HALTS: Statement = (
    f"SELECT *, (SELECT body FROM {Table.HALTS} WHERE key = '{HALTS_KEY}') FROM ({READ_HEAD[0]}) AS head",
    (),
)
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
    otherwise = encoded(change.otherwise) if change.otherwise else None
    return Encoded(change, [leaf_of(record) for record in change.records], otherwise)


class Transaction:
    def __init__(self, store: Store, head: Head, leaves: dict[int, bytes]) -> None:
        self.store = store
        self.head = head
        self._hashes = leaves
        """Leaf hashes that came with the head, by index."""
        self._leaves: list[Leaf] = []
        self.shares = Shares(store.database)
        self.halts: bytes | None = None
        """The row of halts, if it came with the head."""

    def append(self, record: Record, body: bytes | None = None) -> Record:
        self._leaves.append(leaf_of(record, body))
        return record

    def apply(self, write: Encoded) -> bool:
        """Make the change if its conditions hold, and else try its `otherwise`. Returns whether they held."""
        change = write.change
        if (
            (change.halts is not None and change.halts != self.halts)
            or (change.requires is not None and not self.has(change.requires))
            or (change.rows and any(self.row(row.table, row.key) != row.expected for row in change.rows))
            or (change.takes and not self.shares.fit(change.takes))
        ):
            if write.otherwise:
                self.apply(write.otherwise)
            return False
        for row in change.rows:
            self.set_row(row)
        for take in change.takes:
            self.shares.add(take)
        for take in change.gives_back:
            self.shares.give_back(take)
        self._set_sealed(change.sealed, change.erase)
        self._leaves += write.leaves
        return True

    def has(self, record_id: str) -> bool:
        self.flush()
        return bool(self.store.positions(["id"], [record_id]))

    def row(self, table: Table, key: str) -> bytes | None:
        return self.store.row(table, key)

    def set_row(self, row: Row) -> None:
        if row.table is Table.HALTS:
            self.halts = row.body
        self.store.database.defer(
            f"INSERT INTO {row.table} VALUES (?, ?, ?)"
            " ON CONFLICT (key) DO UPDATE SET state = excluded.state, body = excluded.body",
            (row.key, str(row.state), row.body),
        )
        self._set_sealed(row.sealed, row.erase)
        if row.table is Table.APPROVALS and self.head.format > 1:
            request_index.update(self.store.database, row.key, row.body)

    def _set_sealed(self, rows: Sequence[SealedRow], erase: Sequence[str]) -> None:
        for sealed in rows:
            self.store.database.defer(_ADD_SEALED, sealed)
        for commitment in erase:
            self.store.database.defer(f"DELETE FROM {Table.SEALED} WHERE key = ?", (commitment,))

    def set_verifier(self, verifier: str) -> None:
        self.store.database.defer("UPDATE maf_audit_head SET verifier = ?", (verifier,))

    def extends(self, old: merkle.Frontier) -> bool:
        """Whether the log starts with the tree `old`."""
        return self.head.tree.extends(old, self._subtree)

    def flush(self) -> None:
        """Send the appended records to the database, and bring `head` up to date."""
        self.shares.flush()
        if not self._leaves:
            return
        defer, tree, start = self.store.database.defer, self.head.tree, self.head.tree.size
        self.store.database.insert(_RECORDS, _numbered(start, self._leaves))
        for index, leaf in enumerate(self._leaves, start):
            completed = tree.append(leaf[0])
            if len(completed) >= STORED_LEVEL:
                for level, node in enumerate(completed[STORED_LEVEL - 1 :], STORED_LEVEL):
                    defer("INSERT INTO maf_audit_subtrees VALUES (?, ?, ?)", (level, index >> level, node))
        if self.head.format > 1:  # an operator's command leaves an old store as it is
            for block in range(start // BLOCK, tree.size // BLOCK):
                defer(schema.index_block(block))
        defer(_MOVE_HEAD, (tree.size, b"".join(tree.hashes)))
        self._leaves = []

    def migrate(self) -> bool:
        """Bring the store to the current format, if it is older. An old worker refuses it from then on."""
        if self.head.format == schema.FORMAT:
            return False
        database = self.store.database
        policies = database.execute("SELECT version, record_id FROM maf_audit_policies")
        database.create([*schema.ONLY_IN_1, *schema.SINCE_2])
        request_index.build(database)
        for version, record_id in policies:
            self.set_row(policy_row(version, record_id))
        for block in range(self.head.tree.size // BLOCK):
            database.execute(schema.index_block(block))
        database.execute("UPDATE maf_audit_head SET format = ?", (schema.FORMAT,))
        reason = f"format {self.head.format} to {schema.FORMAT}"
        self.head = self.head._replace(format=schema.FORMAT)
        self.append(untraced(Event.LOG_MIGRATED, Facts(reason=reason, gaps={})))
        return True

    def _subtree(self, level: int, index: int) -> bytes:
        span = range(index << level, (index + 1) << level)
        if all(position in self._hashes for position in span):
            return merkle.root_of(self._hashes[position] for position in span)
        return self.store.subtree(level, index)


@contextmanager
def transaction(
    store: Store, since: int = 0, *, with_halts: bool = False, takes: Sequence[Take] = ()
) -> Iterator[Transaction]:
    """`since` is the size of a tree that `extends` will be asked about, so that one trip fetches all.

    A change that expects a row of halts needs `with_halts`. The totals of `takes` come in that trip too.
    """
    read_head = _READ_HEAD_AND_HALTS if with_halts else READ_HEAD
    sql = "SELECT idx, hash FROM maf_audit_records WHERE idx >= ? AND idx < ?"
    queries = (read_head, (sql, (since, since + -since % _SUBTREE)), *lookups(takes))
    with store.database.writing(*queries) as (head, leaves, *totals):
        txn = Transaction(
            store, store.parse_head(head), {at: leaf for at, leaf in leaves if type(leaf) is bytes}
        )
        if with_halts:
            txn.halts = head[0][-1] or b""
        for rows in totals:
            txn.shares.learn(rows)
        yield txn
        txn.flush()


def fits_one_statement(head: Head, count: int) -> bool:
    """Whether `count` more records complete no stored subtree, and so no block."""
    return 0 < count < _SUBTREE - head.tree.size % _SUBTREE


def append_at(store: Store, head: Head, leaves: Sequence[Leaf], grown: merkle.Frontier) -> bool:
    """Commit `leaves`, which make the tree `grown`, if the log is still at `head` and nobody has the lock.

    This reads nothing first, so it takes one trip to a server.
    """
    move: Statement = (
        f"{_MOVE_HEAD} WHERE format = ? AND verifier = ? AND size = ? AND frontier = ?",
        (
            *(grown.size, b"".join(grown.hashes)),
            *(head.format, head.verifier, head.tree.size, b"".join(head.tree.hashes)),
        ),
    )
    return store.database.insert_if(move, _RECORDS, _numbered(head.tree.size, leaves))


def policy_row(version: str, record_id: str) -> Row:
    return Row(Table.POLICIES, version, None, "loaded", record_id.encode())


def _numbered(start: int, leaves: Sequence[Leaf]) -> Rows:
    return [(index, *leaf) for index, leaf in enumerate(leaves, start)]
