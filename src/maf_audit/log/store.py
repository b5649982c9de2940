"""Reading a log's tables. Only `drop_bodies` changes them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec

from maf_audit.evidence.approval import Pending
from maf_audit.evidence.record import FORMAT, Lookup
from maf_audit.log.change import Table
from maf_audit.log.database import Database, Location, StoreError, open_database
from maf_audit.log.schema import STORED_LEVEL
from maf_audit.tlog import merkle
from maf_audit.tlog.note import Checkpoint, Verifier

_PAGE = 500
_decode_pending = msgspec.json.Decoder(Pending).decode


class Head(NamedTuple):
    verifier: str
    """The key that signs now, in signed-note form. Its name is the log's origin."""
    secret_id: str
    tree: merkle.Frontier

    @property
    def key(self) -> Verifier:
        try:
            return Verifier.parse(str(self.verifier))
        except ValueError:
            raise StoreError("The key in the log's head is damaged") from None


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database

    def exists(self) -> bool:
        """Whether the database holds a log. False if it is empty; an error if it holds something else."""
        tables = self.database.tables()
        if tables and "maf_audit_head" not in tables:
            raise StoreError(f"{self.database.name} is not a maf-audit log")
        if tables:
            self._check_format(self.database.execute("SELECT format FROM maf_audit_head"))
        return bool(tables)

    def head(self) -> Head:
        rows = self.database.execute("SELECT format, verifier, secret_id, size, frontier FROM maf_audit_head")
        self._check_format(rows)
        _, verifier, secret_id, size, edge = rows[0]
        if not (isinstance(size, int) and isinstance(edge, bytes) and len(edge) == 32 * size.bit_count()):
            raise StoreError(f"The head of {self.database.name} is damaged")
        hashes = (edge[offset : offset + 32] for offset in range(0, len(edge), 32))
        return Head(verifier, secret_id, merkle.Frontier(size, hashes))

    def rows(
        self, columns: str, where: str = "TRUE", parameters: Sequence[Any] = (), *, start: int = 0
    ) -> Iterator[Any]:
        """`(idx, *columns)` of the matching records, in order, a page in memory at a time."""
        sql = (
            f"SELECT idx, {columns} FROM maf_audit_records"
            f" WHERE idx >= ? AND ({where}) ORDER BY idx LIMIT {_PAGE}"
        )
        while page := self.database.execute(sql, (start, *parameters)):
            yield from page
            start = page[-1][0] + 1

    def unpruned(self, first: int, end: int) -> Iterator[int]:
        """The indexes from `first` up to `end` whose records still have their bodies."""
        return (row[0] for row in self.rows("1", "idx < ? AND body IS NOT NULL", (end,), start=first))

    def drop_bodies(self, first: int, end: int) -> None:
        """Leave only the index and hash of the records from `first` up to `end`."""
        blank = ", ".join(f"{name} = NULL" for name in ("body", *Lookup._fields))
        self.database.execute(
            f"UPDATE maf_audit_records SET {blank} WHERE idx >= ? AND idx < ?", (first, end)
        )

    def subtree(self, level: int, index: int) -> bytes:
        """See `merkle.Subtrees`."""
        if level >= STORED_LEVEL:
            sql = "SELECT hash FROM maf_audit_subtrees WHERE level = ? AND idx = ?"
            hashes, expected = self.database.execute(sql, (level, index)), 1
        else:
            sql = "SELECT hash FROM maf_audit_records WHERE idx >= ? AND idx < ? ORDER BY idx"
            hashes, expected = self.database.execute(sql, (index << level, (index + 1) << level)), 1 << level
        if len(hashes) != expected or any(type(row[0]) is not bytes for row in hashes):
            raise StoreError(f"{self.database.name} lacks hashes near record {index << level}")
        return merkle.root_of(row[0] for row in hashes)

    def last_checkpoint(self) -> tuple[Checkpoint, str] | None:
        """The newest checkpoint, and when it was signed."""
        sql = "SELECT note, time FROM maf_audit_checkpoints ORDER BY size DESC LIMIT 1"
        for note, time in self.database.execute(sql):
            try:
                return Checkpoint.parse(str(note)), time
            except ValueError:
                raise StoreError(f"The last checkpoint of {self.database.name} is damaged") from None
        return None

    def row(self, table: Table, key: str) -> bytes | None:
        rows = self.database.execute(f"SELECT body FROM {table} WHERE key = ?", (key,))
        return rows[0][0] if rows else None

    def open_rows(self, table: Table) -> Iterator[bytes]:
        """The body of each row whose state is pending or granted."""
        sql = (
            f"SELECT key, body FROM {table}"
            f" WHERE state IN ('pending', 'granted') AND key > ? ORDER BY key LIMIT {_PAGE}"
        )
        after = ""
        while page := self.database.execute(sql, (after,)):
            yield from (body for _, body in page)
            after = page[-1][0]

    def pending(self, key: str) -> Pending | None:
        rows = self.database.execute("SELECT body FROM maf_audit_approvals WHERE key = ?", (key,))
        return _decode_pending(rows[0][0]) if rows else None

    def open_requests(self) -> Iterator[Pending]:
        """Every call that is pending, or granted and not yet spent. Expired ones are among them."""
        return map(_decode_pending, self.open_rows(Table.APPROVALS))

    def _check_format(self, rows: list[Any]) -> None:
        if len(rows) != 1:
            raise StoreError(f"The head of {self.database.name} is damaged")
        if rows[0][0] != FORMAT:
            raise StoreError(
                f"{self.database.name} has format {rows[0][0]!r}, and this maf-audit knows format {FORMAT}. "
                "Upgrade maf-audit."
            )


@contextmanager
def read_store(location: Location, timeout: float = 10) -> Iterator[Store]:
    """One snapshot of an existing log."""
    database = open_database(location, "read", timeout)
    try:
        with database.reading():
            store = Store(database)
            if not store.exists():
                raise StoreError(f"There is no audit log at {database.name}")
            yield store
    finally:
        database.disconnect()
