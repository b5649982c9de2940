"""What the reading commands need from a log, be it a file or a sink, and how a database gives it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, Protocol

from maf_audit.evidence.record import Lookup, decode, lookup
from maf_audit.log.schema import ID_COLUMNS, LOOKUP_COLUMNS
from maf_audit.log.store import Store, pages
from maf_audit.tlog.note import Checkpoint, Verifier

Report = Callable[[str], None]
"""Tells the user of a problem that does not stop the command."""


class Entry(NamedTuple):
    position: int
    """The record's index in the log."""
    body: bytes | None
    """None if the record was pruned."""
    hash: bytes | None = None
    """The leaf hash that the source keeps beside the record, if it keeps one."""
    columns: Lookup | None = None
    """The lookup columns that the source keeps beside the record, if it keeps any."""


@dataclass(frozen=True)
class Query:
    """Records match if they meet every condition."""

    any_id: tuple[str, ...] = ()
    """One of these is in one of the ID columns."""
    equal: dict[str, str] = field(default_factory=dict)
    """Lookup column to value."""
    since: str | None = None
    until: str | None = None
    """Exclusive."""
    whose: dict[str, str] = field(default_factory=dict)
    """See `review.whose`. A source leaves this to whoever decodes its entries."""
    near: tuple[tuple[int, int], ...] = ()
    """No condition, but a hint: a source may skip what is outside these ranges of indexes, in order."""
    last: int | None = None
    """Another hint: a source may skip all but this many of the newest matches."""

    def matches(self, columns: Lookup) -> bool:
        return (
            (not self.any_id or any(getattr(columns, name) in self.any_id for name in ID_COLUMNS))
            and all(getattr(columns, name) == value for name, value in self.equal.items())
            and (self.since is None or columns.time >= self.since)
            and (self.until is None or columns.time < self.until)
        )


class Source(Protocol):
    name: str
    problems: list[str]
    """What could not be read, such as a torn line, each with its place. Complete after a full pass."""

    def entries(self) -> Iterator[Entry]:
        """Everything, in index order, in constant memory. Missing indexes are simply absent."""

    def find(self, query: Query) -> Iterator[Entry]:
        """The records that match, in index order. Pruned ones match nothing."""

    def checkpoints(self) -> Iterator[Checkpoint]:
        """The checkpoints kept beside the records, by size. Their signatures are not checked."""

    def key(self) -> Verifier | None:
        """The verifier key kept beside the records, if there is one."""


def scan(source: Source, query: Query) -> Iterator[Entry]:
    """`find` for a source that has no index."""
    for entry in source.entries():
        try:
            if entry.body is not None and query.matches(lookup(decode(entry.body))):
                yield entry
        except (ValueError, RecursionError):
            note_problem(source.problems, f"{source.name}: index {entry.position} holds no record")


def note_problem(problems: list[str], problem: str) -> None:
    """Keep `problem` once, however many passes meet it, and keep only the first hundred."""
    if len(problems) < 100 and problem not in problems:
        problems.append(problem)


_COLUMNS = f"body, hash, {LOOKUP_COLUMNS}"
_PAGE = 500
_LOWEST = -(2**63)  # a row slipped in below index 0 must be seen too
_HIGHEST = 2**63 - 1


class StoreSource:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.name = store.database.name
        self.problems: list[str] = []

    def entries(self) -> Iterator[Entry]:
        return _entries(self.store.rows(_COLUMNS, start=_LOWEST))

    def between(self, start: int, stop: int) -> Iterator[Entry]:
        """The entries from index `start` up to `stop`, in one query."""
        sql = f"SELECT idx, {_COLUMNS} FROM maf_audit_records WHERE idx >= ? AND idx < ? ORDER BY idx"
        return _entries(self.store.database.execute(sql, (start, stop)))

    def notes(self, start: int, stop: int) -> list[tuple[int, str]]:
        """The size and stored text of each checkpoint from size `start` up to `stop`, sound or not."""
        sql = "SELECT size, note FROM maf_audit_checkpoints WHERE size >= ? AND size < ? ORDER BY size"
        return [(size, str(note)) for size, note in self.store.database.execute(sql, (start, stop))]

    def find(self, query: Query) -> Iterator[Entry]:
        unknown = query.equal.keys() - set(Lookup._fields)
        if unknown:
            raise ValueError(f"no such lookup column: {', '.join(sorted(unknown))}")
        if not all(map(_storable, query.equal.values())):
            return iter(())
        indexed = [name for name in ID_COLUMNS if name in query.equal]
        if indexed:
            rows = self._at(self.store.positions(indexed[:1], [query.equal[indexed[0]]]))
        elif query.any_id:
            rows = self._at(self.store.positions(ID_COLUMNS, list(filter(_storable, query.any_id))))
        else:
            terms = {f"{name} = ?": value for name, value in query.equal.items()}
            terms |= {"time >= ?": query.since or ""} | ({"time < ?": query.until} if query.until else {})
            where, values = " AND ".join(terms), list(terms.values())
            rows = chain.from_iterable(
                self.store.rows(_COLUMNS, f"{where} AND idx < ?", [*values, end], start=first)
                for first, end in query.near or [self._newest(where, values, query.last)]
            )
        return (entry for entry in _entries(rows) if _matches(query, entry))

    def checkpoints(self) -> Iterator[Checkpoint]:
        sql = f"SELECT size, note FROM maf_audit_checkpoints WHERE size > ? ORDER BY size LIMIT {_PAGE}"
        after = _LOWEST
        while page := self.store.database.execute(sql, (after,)):
            for size, note in page:
                try:
                    checkpoint = Checkpoint.parse(str(note))
                except ValueError:
                    checkpoint = None
                if checkpoint and checkpoint.size == size:
                    yield checkpoint
                else:
                    note_problem(self.problems, f"{self.name}: the checkpoint at size {size} is damaged")
            after = page[-1][0]

    def cosigned(self, first: int, last: int = _HIGHEST, among: int = _HIGHEST) -> list[Checkpoint]:
        """Newest first, up to 100 with cosignatures, `among` the newest of sizes `first` to `last`."""
        sql = (
            "SELECT note FROM (SELECT size, note FROM maf_audit_checkpoints WHERE size >= ? AND size <= ?"
            " ORDER BY size DESC LIMIT ?) AS newest WHERE note LIKE ? ORDER BY size DESC LIMIT 100"
        )
        found = []
        for (note,) in self.store.database.execute(sql, (first, last, among, "%\n— %\n— %")):
            with suppress(ValueError):  # `checkpoints` names a damaged one
                found.append(Checkpoint.parse(str(note)))
        return [checkpoint for checkpoint in found if checkpoint.cosignatures]

    def key(self) -> Verifier:
        return self.store.head().key

    def subtrees(self, level: int) -> Iterator[tuple[int, bytes]]:
        """The stored hashes of one level of the tree, each with its index."""
        sql = (
            f"SELECT idx, hash FROM maf_audit_subtrees WHERE level = ? AND idx > ? ORDER BY idx LIMIT {_PAGE}"
        )
        after = -1
        while page := self.store.database.execute(sql, (level, after)):
            yield from page
            after = page[-1][0]

    def body(self, index: int) -> bytes:
        """The record at `index`, which must be there and not pruned."""
        entry = next(_entries(self.store.rows(_COLUMNS, "idx = ?", (index,), start=index)))
        assert entry.body is not None
        return entry.body

    def _at(self, positions: Sequence[int]) -> Iterator[Any]:
        for marks, some in pages(positions):
            sql = f"SELECT idx, {_COLUMNS} FROM maf_audit_records WHERE idx IN ({marks}) ORDER BY idx"
            yield from self.store.database.execute(sql, some)

    def _newest(self, where: str, values: Sequence[Any], count: int | None) -> tuple[int, int]:
        """A range of indexes with the newest `count` matches, or with all. It reads back from the end."""
        if count is None:
            return 0, _HIGHEST
        execute = self.store.database.execute
        [(last,)] = execute("SELECT coalesce(max(idx), -1) FROM maf_audit_records")
        sql = f"SELECT count(*) FROM maf_audit_records WHERE idx >= ? AND idx < ? AND {where}"
        # In bounded steps: given ORDER BY and LIMIT, PostgreSQL may read and sort the whole log.
        first, step = last + 1, count
        while count > 0 and first > 0:
            [(found,)] = execute(sql, [max(0, first - step), first, *values])
            first, step, count = max(0, first - step), step * 2, count - found
        return first, last + 1


def _entries(rows: Iterable[Any]) -> Iterator[Entry]:
    new = tuple.__new__  # twice as fast as a named tuple's own constructor, and `verify` reads every row
    for row in rows:
        position, body, leaf = row[0], row[1], row[2]
        if type(body) is not bytes and body is not None:  # SQLite lets an editor store text in any column
            body = str(body).encode()
        if type(leaf) is not bytes:
            leaf = str(leaf).encode()
        yield new(Entry, (position, body, leaf, new(Lookup, row[3:])))


def _matches(query: Query, entry: Entry) -> bool:
    columns = entry.columns
    return bool(
        entry.body is not None and columns and isinstance(columns.time, str) and query.matches(columns)
    )


def _storable(value: str) -> bool:
    """No column holds a NUL or a lone surrogate, and the drivers refuse them."""
    return value.isprintable()
