"""Temporary databases, in which readers keep what would not fit in memory. Neither is a log."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, Generic, TypeVar

import apsw
import msgspec

from maf_audit.evidence.errors import AuditError, MafAuditError
from maf_audit.evidence.record import Lookup, decode, lookup
from maf_audit.log.schema import ID_COLUMNS, LOOKUP_COLUMNS
from maf_audit.log.source import Entry, Query
from maf_audit.tlog.note import Checkpoint, Verifier

T = TypeVar("T")

IN_MEMORY = 20_000


class SpillMap(Generic[T]):
    """Values are whatever msgspec can encode. The newest stay in memory, where most lookups land."""

    def __init__(self, kind: type[T], in_memory: int | None = None) -> None:
        self._in_memory = in_memory or IN_MEMORY
        self._recent: dict[str, T] = {}
        self._decode: Callable[[Any], T] = msgspec.msgpack.Decoder(kind).decode
        self._disk: apsw.Connection | None = None

    def put(self, key: str, value: T) -> None:
        """Add a key that the map does not hold."""
        self._recent[key] = value
        if len(self._recent) > self._in_memory:
            self._spill()

    def pop(self, key: str) -> T | None:
        value = self._recent.pop(key, None)
        if value is None and self._disk:
            for (data,) in self._disk.execute(
                "DELETE FROM map WHERE key = ? RETURNING value", (key,)
            ).fetchall():
                return self._decode(data)
        return value

    def get(self, key: str) -> T | None:
        value = self._recent.get(key)
        if value is None and self._disk:
            for (data,) in self._disk.execute("SELECT value FROM map WHERE key = ?", (key,)).fetchall():
                return self._decode(data)
        return value

    def discard(self, unwanted: Callable[[T], bool]) -> None:
        self._recent = {key: value for key, value in self._recent.items() if not unwanted(value)}
        if self._disk:
            self._disk.create_scalar_function("unwanted", lambda *row: unwanted(self._decode(row[0])), 1)
            self._disk.execute("DELETE FROM map WHERE unwanted(value)").fetchall()

    def values(self) -> Iterator[T]:
        """Oldest first."""
        if self._disk:
            yield from (
                self._decode(data) for (data,) in self._disk.execute("SELECT value FROM map ORDER BY rowid")
            )
        yield from self._recent.values()

    def sorted_values(self) -> Iterator[T]:
        """In the order of their keys, which must be ASCII."""
        if self._disk is None:
            return (value for _, value in sorted(self._recent.items()))
        self._spill()
        return (self._decode(data) for (data,) in self._disk.execute("SELECT value FROM map ORDER BY key"))

    def _spill(self) -> None:
        try:
            if self._disk is None:
                # With no name, it is a private file that goes away even if this process is killed.
                self._disk = apsw.Connection("")
                self._disk.execute(
                    "PRAGMA journal_mode = OFF; CREATE TABLE map (key UNIQUE, value); BEGIN"
                ).fetchall()
            rows = ((key, msgspec.msgpack.encode(value)) for key, value in self._recent.items())
            self._disk.executemany("INSERT OR REPLACE INTO map VALUES (?, ?)", rows)
        except apsw.Error as error:
            raise AuditError(f"No temporary space ({error}). Set TMPDIR to a folder with room.") from None
        self._recent = {}


_SCHEMA = f"""
    PRAGMA journal_mode = OFF;
    CREATE TABLE records (origin, idx, hash, place, {LOOKUP_COLUMNS}, body, UNIQUE (origin, idx, hash));
    CREATE TABLE checkpoints (origin, size, note, key, place, UNIQUE (origin, size, note));
    CREATE TABLE spans (span, place);
    BEGIN
"""
# The same record may come with its body and, after pruning, without.
_ADD_RECORD = f"""
    INSERT INTO records VALUES ({", ".join("?" * (len(Lookup._fields) + 5))}) ON CONFLICT DO UPDATE
    SET {", ".join(f"{name} = excluded.{name}" for name in ("place", *Lookup._fields, "body"))}
    WHERE body IS NULL AND excluded.body IS NOT NULL
"""
_ADD_CHECKPOINT = """
    INSERT INTO checkpoints VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET key = coalesce(key, excluded.key)
"""


class Spool:
    """Two different records with one index are two rows. A `place` is a file and line of the sink."""

    def __init__(self, connection: apsw.Connection) -> None:
        self._rows: Callable[..., Iterator[Any]] = connection.execute
        connection.execute(_SCHEMA).fetchall()

    def add_record(self, origin: str, index: int, leaf: bytes, body: bytes | None, place: str) -> None:
        try:
            columns: Sequence[str | None] = lookup(decode(body or b""))
        except (ValueError, RecursionError):  # pruned, or damaged and kept for `verify` to name
            columns = (None,) * len(Lookup._fields)
        self._rows(_ADD_RECORD, (origin, index, leaf, place, *columns, body))

    def add_checkpoint(self, origin: str, checkpoint: Checkpoint, key: str | None, place: str) -> None:
        self._rows(_ADD_CHECKPOINT, (origin, checkpoint.size, str(checkpoint), key, place))

    def add_span(self, packed: bytes, place: str) -> None:
        self._rows("INSERT INTO spans VALUES (?, ?)", (packed, place))

    def spans(self) -> Iterator[tuple[bytes, str]]:
        return self._rows("SELECT span, place FROM spans")

    def origins(self) -> list[str]:
        sql = "SELECT DISTINCT origin FROM records UNION SELECT origin FROM checkpoints ORDER BY 1"
        return [origin for (origin,) in self._rows(sql)]

    def totals(self) -> Iterator[tuple[str, int, str]]:
        """Each origin, its number of records and checkpoints, and the place of one."""
        both = "SELECT origin, place FROM records UNION ALL SELECT origin, place FROM checkpoints"
        return self._rows(f"SELECT origin, count(*), min(place) FROM ({both}) GROUP BY origin")

    def records(
        self, origin: str, first: int, last: int = 2**63 - 1
    ) -> Iterator[tuple[int, bytes, bool, str]]:
        """The index, leaf hash, whether it has a body, and place of each version of these records."""
        sql = (
            "SELECT idx, hash, body IS NOT NULL, place FROM records WHERE origin = ? AND idx BETWEEN ? AND ?"
        )
        return self._rows(sql + " ORDER BY idx", (origin, first, last))

    def bodies(self, origin: str, index: int, leaf: bytes) -> Iterator[bytes]:
        """The body with this index and hash, if it is there and is a record."""
        sql = "SELECT body FROM records WHERE origin = ? AND idx = ? AND hash = ? AND id IS NOT NULL"
        return (body for (body,) in self._rows(sql, (origin, index, leaf)))

    def notes(
        self, origin: str, first: int = 0, last: int = 2**63 - 1
    ) -> Iterator[tuple[int, str, str | None, str]]:
        """The size, note, key and place of each version of the checkpoints of these sizes."""
        sql = "SELECT size, note, key, place FROM checkpoints WHERE origin = ? AND size BETWEEN ? AND ?"
        return self._rows(sql + " ORDER BY size, note", (origin, first, last))


class SpoolSource:
    """One log of a spool, as a `Source`. Every version of a record is given, and `problems` names them."""

    def __init__(self, spool: Spool, origin: str, name: str, problems: list[str]) -> None:
        self.name = name
        self._spool, self._rows = spool, spool._rows
        self._origin = origin
        self._indexed = False
        sql = "SELECT idx, count(*) FROM records WHERE origin = ? GROUP BY idx HAVING count(*) > 1 LIMIT 100"
        forks = self._rows(sql, (origin,))
        self.problems = [*(self._fork(index, count) for index, count in forks), *problems]

    def entries(self) -> Iterator[Entry]:
        return self._select("origin = ?", [self._origin])

    def find(self, query: Query) -> Iterator[Entry]:
        conditions = ["body IS NOT NULL"]
        parameters: list[str] = []
        if query.any_id:
            marks = ", ".join("?" * len(query.any_id))
            conditions.append("(" + " OR ".join(f"{column} IN ({marks})" for column in ID_COLUMNS) + ")")
            parameters += query.any_id * len(ID_COLUMNS)
        for column, value in query.equal.items():
            if column not in Lookup._fields:
                raise ValueError(f"{column!r} is not a lookup column")
            conditions.append(f"{column} = ?")
            parameters.append(value)
        for condition, bound in (("time >= ?", query.since), ("time < ?", query.until)):
            if bound is not None:
                conditions.append(condition)
                parameters.append(bound)
        by_id = bool(query.any_id or query.equal.keys() & set(ID_COLUMNS))
        if by_id and not self._indexed:  # `verify` alone never needs them
            for column in ID_COLUMNS:
                self._rows(f"CREATE INDEX by_{column} ON records ({column}) WHERE {column} IS NOT NULL")
            self._indexed = True
        conditions.append("+origin = ?" if by_id else "origin = ?")  # + keeps SQLite off that index
        return self._select(" AND ".join(conditions), [*parameters, self._origin])

    def checkpoints(self) -> Iterator[Checkpoint]:
        return (Checkpoint.parse(note) for _, note, _, _ in self._spool.notes(self._origin))

    def key(self) -> Verifier | None:
        sql = "SELECT key FROM checkpoints WHERE origin = ? AND key IS NOT NULL ORDER BY size DESC LIMIT 1"
        return next((Verifier.parse(key) for (key,) in self._rows(sql, (self._origin,))), None)

    def _select(self, where: str, parameters: Sequence[str]) -> Iterator[Entry]:
        sql = f"SELECT idx, body, hash FROM records WHERE {where} ORDER BY idx, hash"
        for index, body, leaf in self._rows(sql, parameters):
            yield Entry(index, body, leaf if body is None else None)

    def _fork(self, index: int, count: int) -> str:
        sql = "SELECT place FROM records WHERE origin = ? AND idx = ? ORDER BY rowid LIMIT 5"
        places = ", ".join(place for (place,) in self._rows(sql, (self._origin, index)))
        return f"record {index} has {count} different versions: {places}"


@contextmanager
def temporary_spool() -> Iterator[Spool]:
    # With no name, SQLite makes a private file that goes away even if this process is killed.
    with closing(apsw.Connection("")) as connection:
        try:
            yield Spool(connection)
        except (apsw.FullError, apsw.IOError, apsw.CantOpenError) as error:
            raise MafAuditError(
                f"Reading a sink needs temporary space of about its size ({error}). "
                "Set TMPDIR to a folder with room."
            ) from None
