"""The export file: one line for each index, holding the record's exact bytes."""

import base64
import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.record import MAX_RECORD_BYTES
from maf_audit.log.source import Entry, Query, note_problem, scan
from maf_audit.tlog.note import Checkpoint, Verifier, b64

_GZIP = b"\x1f\x8b"
_PRUNED = re.compile(rb'\{"pruned":"([A-Za-z0-9+/]{43}=)"\}')
_MAX_LINE = MAX_RECORD_BYTES + 16  # room for a byte-order mark and a line end
_require_json = msgspec.json.Decoder(msgspec.Raw).decode


def export_line(entry: Entry) -> bytes:
    """The line for `entry`, with its line end. A pruned record is `{"pruned":"<base64 leaf hash>"}`."""
    if entry.body is not None:
        return entry.body + b"\n"
    return f'{{"pruned":"{b64(entry.hash or b"")}"}}\n'.encode()


class ExportFile:
    """A `Source`. A record's index is its place among the lines that are not blank."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.problems: list[str] = []
        self._path = path
        _, first = next(self._lines(), (0, b'{"v":'))
        if not first.startswith((b'{"v":', b'{"pruned":')):
            raise AuditError(
                self.problems[0]
                if self.problems
                else f"{path} is not a maf-audit log: expected a database, a sink, a proof, or the unchanged "
                "output of `maf-audit export` (JSON Lines in UTF-8)"
            )

    def entries(self) -> Iterator[Entry]:
        for position, (number, line) in enumerate(self._lines()):
            if pruned := _PRUNED.fullmatch(line):
                yield Entry(position, None, base64.b64decode(pruned[1]))
                continue
            try:
                _require_json(line)
            except (ValueError, RecursionError):
                self._note(f"line {number} is torn or is not JSON")
            else:
                yield Entry(position, line)

    def find(self, query: Query) -> Iterator[Entry]:
        return scan(self, query)

    def checkpoints(self) -> Iterator[Checkpoint]:
        return iter(())

    def key(self) -> Verifier | None:
        return None

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        number = 0
        with self._path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP) else raw
            try:
                for number, line in enumerate(iter(partial(file.readline, _MAX_LINE), b""), 1):
                    if len(line) == _MAX_LINE:
                        self._note(f"line {number} is longer than any record; the rest was not read")
                        return
                    if line := line.removeprefix(codecs.BOM_UTF8).strip():
                        yield number, line
            except (EOFError, zlib.error, gzip.BadGzipFile):
                self._note(f"the gzip data is cut or damaged after line {number}")

    def _note(self, problem: str) -> None:
        note_problem(self.problems, f"{self.name}: {problem}")
