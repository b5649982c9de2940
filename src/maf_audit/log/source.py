"""What the reading commands need from a log, whether it is a database, an export file or a sink."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from maf_audit.evidence.record import Lookup, decode, lookup
from maf_audit.log.schema import ID_COLUMNS
from maf_audit.tlog.note import Checkpoint, Verifier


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
