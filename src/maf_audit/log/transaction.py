"""Changing a log. A transaction holds the write lock, so what it reads stays true until it commits."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import msgspec

from maf_audit.evidence.approval import Pending
from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.record import Lookup, Record, encode, lookup
from maf_audit.log.change import Row, Table
from maf_audit.log.schema import LOOKUP_COLUMNS, STORED_LEVEL
from maf_audit.log.store import Store
from maf_audit.tlog import merkle

_INSERT = f"INSERT INTO maf_audit_records (idx, hash, {LOOKUP_COLUMNS}, body) VALUES "
_ROW = "(" + ", ".join("?" * (len(Lookup._fields) + 3)) + ")"
_ROWS_PER_INSERT = 64


def stored_form(record: Record) -> bytes:
    try:
        return encode(record)
    except ValueError as error:
        raise AuditError(f"A {record.event} record cannot be stored: {error}") from None


class Transaction:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.head = store.head()
        self._records: list[tuple[Lookup, bytes]] = []
        self._pending: dict[str, Pending] = {}

    def append(self, record: Record, body: bytes | None = None) -> Record:
        self._records.append((lookup(record), body or stored_form(record)))
        return record

    def has(self, record_id: str) -> bool:
        self.flush()
        return bool(self.store.database.execute("SELECT 1 FROM maf_audit_records WHERE id = ?", (record_id,)))

    def row(self, table: Table, key: str) -> bytes | None:
        return self.store.row(table, key)

    def set_row(self, row: Row) -> None:
        self.store.database.execute(
            f"INSERT INTO {row.table} VALUES (?, ?, ?)"
            " ON CONFLICT (key) DO UPDATE SET state = excluded.state, body = excluded.body",
            (row.key, str(row.state), row.body),
        )

    def pending(self, key: str) -> Pending | None:
        return self._pending.get(key) or self.store.pending(key)

    def put(self, pending: Pending) -> None:
        self._pending[pending.key] = pending

    def flush(self) -> None:
        """Send what is buffered to the database, and bring `head` up to date."""
        execute, tree = self.store.database.execute, self.head.tree
        for pending in self._pending.values():
            execute(
                "INSERT INTO maf_audit_approvals VALUES (?, ?, ?)"
                " ON CONFLICT (key) DO UPDATE SET state = excluded.state, body = excluded.body",
                (pending.key, pending.state, msgspec.json.encode(pending)),
            )
        rows = []
        for columns, body in self._records:
            index, leaf = tree.size, merkle.leaf_hash(body)
            rows.append((index, leaf, *columns, body))
            for level, node in enumerate(tree.append(leaf)[STORED_LEVEL - 1 :], STORED_LEVEL):
                execute("INSERT INTO maf_audit_subtrees VALUES (?, ?, ?)", (level, index >> level, node))
        # One statement for many rows: each statement gives up the GIL, and must win it back from the loop.
        for offset in range(0, len(rows), _ROWS_PER_INSERT):
            some = rows[offset : offset + _ROWS_PER_INSERT]
            execute(_INSERT + ", ".join([_ROW] * len(some)), list(chain.from_iterable(some)))
        if rows:
            execute("UPDATE maf_audit_head SET size = ?, frontier = ?", (tree.size, b"".join(tree.hashes)))
        self._records, self._pending = [], {}


@contextmanager
def transaction(store: Store) -> Iterator[Transaction]:
    with store.database.writing():
        txn = Transaction(store)
        yield txn
        txn.flush()
