"""The file of one period: a heading, then the log in order, with hashes in place of the other records."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from maf_audit.evidence.errors import AuditError
from maf_audit.export.formats import PERIOD_START, ExportFile
from maf_audit.log.source import Entry
from maf_audit.tlog.note import Checkpoint, Verifier

_Index = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Time = Annotated[str, msgspec.Meta(pattern=r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z$")]


# An unknown field is refused, since a reader of the file would take it for verified.
class Heading(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What the file claims to be. Nobody signs it: `verify` holds it against the records."""

    period: Literal["maf-audit-period-v1"]
    """The format."""
    since: _Time | None
    until: _Time | None
    first: _Index
    end: _Index
    """The run from `first` up to `end` lacks no record."""
    key: str | None
    checkpoints: tuple[str, ...]


class Omitted(NamedTuple):
    """A complete subtree, whose records are left out."""

    position: int
    size: int
    hash: bytes


class _OmittedLine(msgspec.Struct, forbid_unknown_fields=True):
    omitted: Annotated[int, msgspec.Meta(ge=1, lt=2**62)]
    hash: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


def period_lines(heading: Heading, parts: Iterable[Entry | Omitted]) -> Iterator[bytes]:
    yield msgspec.json.encode(heading) + b"\n"
    for part in parts:
        if isinstance(part, Omitted):
            yield msgspec.json.encode(_OmittedLine(part.size, part.hash)) + b"\n"
        else:
            assert part.body is not None
            yield part.body + b"\n"


class PeriodFile(ExportFile):
    """A `Source` of one period. Only `verify` says whether to believe it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self.heading = msgspec.json.decode(self.first_line, type=Heading)
            self._key = Verifier.parse(self.heading.key) if self.heading.key else None
            self._checkpoints = [Checkpoint.parse(note) for note in self.heading.checkpoints]
        except (ValueError, RecursionError) as error:
            raise AuditError(
                f"The heading of {path} is damaged, or needs a newer maf-audit: {error}"
            ) from None

    def parts(self) -> Iterator[Entry | Omitted]:
        """The whole tree, from index 0. A record's index is the number of records before it."""
        position = 0
        lines = self._lines()
        next(lines, None)  # the heading
        for number, line in lines:
            if not line.startswith(b'{"omitted":'):
                yield Entry(position, line)
                position += 1
                continue
            try:
                omitted = msgspec.json.decode(line, type=_OmittedLine)
            except ValueError:
                self._note(f"line {number} is torn, or is no hash of omitted records")
                continue
            yield Omitted(position, omitted.omitted, omitted.hash)
            position += omitted.omitted

    def entries(self) -> Iterator[Entry]:
        return (part for part in self.parts() if isinstance(part, Entry))

    def checkpoints(self) -> Iterator[Checkpoint]:
        return iter(sorted(self._checkpoints, key=lambda checkpoint: checkpoint.size))

    def key(self) -> Verifier | None:
        return self._key


def open_export(path: Path) -> ExportFile:
    """An export of a whole log, or of a period."""
    export = ExportFile(path)
    if export.first_line.startswith(PERIOD_START):
        return PeriodFile(path)
    return export
