"""What the reading commands need from a log, whether it is a database, an export file or a sink."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from maf_audit.evidence.record import Lookup
from maf_audit.log.note import Checkpoint, Verifier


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


class Source(Protocol):
    name: str
    problems: list[str]
    """What could not be read, such as a torn line, each with its place. Complete after a full pass."""

    def entries(self) -> Iterator[Entry]:
        """Everything, in index order, in constant memory. Missing indexes are simply absent."""

    def find(self, query: Query) -> Iterator[Entry]:
        """The records that match, in index order."""

    def checkpoints(self) -> Iterator[Checkpoint]:
        """The checkpoints kept beside the records, by size. Their signatures are not checked."""

    def key(self) -> Verifier | None:
        """The verifier key kept beside the records, if there is one."""
