"""Reading a log's tables. Only `drop_bodies` changes them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from maf_audit.evidence.events import Event
from maf_audit.evidence.record import Lookup
from maf_audit.log import schema
from maf_audit.log.database import Database, Location, Password, Statement, StoreError
from maf_audit.log.drivers import open_database
from maf_audit.log.schema import BLOCK, FORMAT, RECORD_KEY, STORED_LEVEL, Table
from maf_audit.tlog import merkle
from maf_audit.tlog.note import Checkpoint, Verifier

READ_HEAD: Statement = ("SELECT format, verifier, secret_id, size, frontier FROM maf_audit_head", ())

_PAGE = 500


class Head(NamedTuple):
    verifier: str
    """The key that signs now, in signed-note form. Its name is the log's origin."""
    secret_id: str
    tree: merkle.Frontier
    format: int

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
        return self.parse_head(self.database.execute(*READ_HEAD))

    def parse_head(self, rows: list[Any]) -> Head:
        self._check_format(rows)
        form, verifier, secret_id, size, edge = rows[0][:5]
        if not (isinstance(size, int) and isinstance(edge, bytes) and len(edge) == 32 * size.bit_count()):
            raise StoreError(f"The head of {self.database.name} is damaged")
        hashes = (edge[offset : offset + 32] for offset in range(0, len(edge), 32))
        return Head(verifier, secret_id, merkle.Frontier(size, hashes), form)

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
            if len(page) < _PAGE:  # with no snapshot, a busy log would always have one more
                return
            start = page[-1][0] + 1

    def positions(self, columns: Sequence[str], ids: Sequence[str], most_blocks: int = 0) -> list[int]:
        """The indexes of the records that have one of `ids` in one of `columns`, in order.

        With `most_blocks`, only that many of the blocks that have any are read, the newest.
        """
        execute, head = self.database.execute, self.head()
        found: set[int] = set()
        for marks, some in pages(ids):
            if head.format == 1:
                # One plain query for each index: given OR or ORDER BY, both planners may walk the whole log.
                for column in columns:
                    hits = execute(f"SELECT idx FROM maf_audit_records WHERE {column} IN ({marks})", some)
                    found.update(position for (position,) in hits)
                continue
            blocks = sorted(self._blocks_with(some, head.tree.size // BLOCK).items())
            for block, wanted in blocks[-most_blocks:]:
                among = " OR ".join(f"{column} IN ({', '.join('?' * len(wanted))})" for column in columns)
                sql = f"SELECT idx FROM maf_audit_records WHERE idx >= ? AND idx < ? AND ({among})"
                hits = execute(sql, [block * BLOCK, (block + 1) * BLOCK, *[*wanted] * len(columns)])
                found.update(position for (position,) in hits)
        return sorted(found)

    def _blocks_with(self, ids: Sequence[str], newest: int) -> dict[int, set[str]]:
        """In which blocks to look for which of `ids`. The newest is not indexed yet."""
        by_key = defaultdict(set)
        for each in ids:
            by_key[each].add(each)
            by_key[each[:RECORD_KEY]].add(each)
        sql = (
            f"SELECT key, block FROM maf_audit_ids WHERE key IN ({', '.join('?' * len(by_key))})"
            " AND block BETWEEN 0 AND ?"
        )
        blocks = defaultdict(set, {newest: set(ids)})
        for key, block in self.database.execute(sql, [*by_key, newest]):
            blocks[block] |= by_key[key]
        return blocks

    def first_unindexed(self) -> int | None:
        """A record that a lookup by one of its IDs would miss, if there is one. This looks up every ID."""
        for block in range(self.head().tree.size // BLOCK):
            # A subquery for each ID, since a join would let the planner read the whole index for each block.
            [(position,)] = self.database.execute(
                f"SELECT min(idx) FROM ({schema.mentions(block)}) AS due WHERE 0 ="
                f" (SELECT count(*) FROM maf_audit_ids WHERE key = due.key AND block = {block})"
            )
            if position is not None:
                return int(position)
        return None

    def unpruned(self, first: int, end: int) -> Iterator[int]:
        """The indexes from `first` up to `end` whose records still have their bodies."""
        return (row[0] for row in self.rows("1", "idx < ? AND body IS NOT NULL", (end,), start=first))

    def drop_bodies(self, first: int, end: int) -> None:
        """Leave only the index and hash of the records from `first` up to `end`, and no sealed value."""
        execute = self.database.execute
        indexed = self.head().tree.size // BLOCK
        blocks = range(first // BLOCK, min(indexed, (end - 1) // BLOCK + 1))
        for block in blocks:  # each is indexed anew, so an ID leaves with the last record that has it
            keys = f"SELECT key FROM ({schema.mentions(block)}) AS mentions"
            execute(f"DELETE FROM maf_audit_ids WHERE block = {block} AND key IN ({keys})")
        ids = "SELECT id FROM maf_audit_records WHERE idx >= ? AND idx < ?"
        execute(f"DELETE FROM {Table.SEALED} WHERE record_id IN ({ids})", (first, end))
        blank = ", ".join(f"{name} = NULL" for name in ("body", *Lookup._fields))
        execute(f"UPDATE maf_audit_records SET {blank} WHERE idx >= ? AND idx < ?", (first, end))
        self.database.repack("maf_audit_records", "idx >= ? AND idx < ?", (first, end))
        for block in blocks:
            execute(schema.index_block(block))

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

    def has(self, table: Table) -> bool:
        """Whether the store's format has `table`. Only a reader meets a store that may not."""
        return schema.has_table(self.head().format, table)

    def row(self, table: str, key: str) -> bytes | None:
        rows = self.database.execute(f"SELECT body FROM {table} WHERE key = ?", (key,))
        return rows[0][0] if rows else None

    def bodies(self, table: str, keys: Sequence[str]) -> dict[str, bytes]:
        """Of those rows that exist, by key."""
        return dict(row for query in row_lookups(table, keys) for row in self.database.execute(*query))

    def states(self, table: Table, keys: Sequence[str]) -> dict[str, str]:
        """Of those rows that exist, by key."""
        found: dict[str, str] = {}
        for marks, some in pages(keys):
            found.update(
                self.database.execute(f"SELECT key, state FROM {table} WHERE key IN ({marks})", some)
            )
        return found

    def state_rows(self, table: Table, where: str = "TRUE") -> Iterator[tuple[str, str, bytes]]:
        """The key, state and body of each row, as they are stored, a page in memory at a time."""
        sql = f"SELECT key, state, body FROM {table} WHERE {where} AND key > ? ORDER BY key LIMIT {_PAGE}"
        after = ""
        while page := self.database.execute(sql, (after,)):
            yield from page
            after = page[-1][0]

    def open_rows(self, table: Table) -> Iterator[tuple[str, str, bytes]]:
        return self.state_rows(table, "state IN ('pending', 'granted')")

    def tools(self) -> list[str]:
        """Every tool that a record names. This reads the whole log."""
        sql = "SELECT DISTINCT tool FROM maf_audit_records WHERE tool IS NOT NULL"
        return [tool for (tool,) in self.database.execute(sql)]

    def runs_with_open_calls(self) -> list[str]:
        """The runs in which more calls started than ended, oldest first. This reads the whole log."""
        sql = (
            "SELECT run_id FROM maf_audit_records WHERE event IN (?, ?, ?) GROUP BY run_id"
            " HAVING sum(CASE event WHEN ? THEN 1 ELSE -1 END) > 0 ORDER BY min(idx)"
        )
        events = (Event.TOOL_COMPLETED, Event.TOOL_FAILED, Event.TOOL_STARTED, Event.TOOL_STARTED)
        return [run_id for (run_id,) in self.database.execute(sql, [event.value for event in events])]

    def _check_format(self, rows: list[Any]) -> None:
        if len(rows) != 1:
            raise StoreError(f"The head of {self.database.name} is damaged")
        if rows[0][0] not in range(1, FORMAT + 1):
            raise StoreError(
                f"{self.database.name} has format {rows[0][0]!r}, and this maf-audit knows those up to "
                f"{FORMAT}. Upgrade maf-audit."
            )


def pages(values: Sequence[Any]) -> Iterator[tuple[str, Sequence[Any]]]:
    """`values` in parts that fit a query, each with its `?` marks."""
    for offset in range(0, len(values), _PAGE):
        some = values[offset : offset + _PAGE]
        yield ", ".join("?" * len(some)), some


def row_lookups(table: str, keys: Sequence[str]) -> list[Statement]:
    """Queries for the key and body of each of these rows."""
    return [(f"SELECT key, body FROM {table} WHERE key IN ({marks})", some) for marks, some in pages(keys)]


@contextmanager
def read_store(
    location: Location, timeout: float = 10, *, snapshot: bool = True, password: Password | None = None
) -> Iterator[Store]:
    """An existing log, by default as one snapshot.

    A snapshot makes SQLite's WAL and PostgreSQL's dead rows pile up while it lasts. Whoever may wait on
    its output, as for a pager, reads without one, and may then see records that came after it began.
    """
    database = open_database(location, "read", timeout, password)
    try:
        with database.reading() if snapshot else nullcontext():
            store = Store(database)
            if not store.exists():
                raise StoreError(f"There is no audit log at {database.name}")
            yield store
    finally:
        database.disconnect()
