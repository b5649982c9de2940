"""The formats of `maf-audit export`. JSON Lines is evidence and reads back; the others are views of it."""

import base64
import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.record import MAX_RECORD_BYTES, Record, decode
from maf_audit.log.source import Entry, Query, Report, note_problem, scan
from maf_audit.log.text import read_lines, trimmed
from maf_audit.telemetry.attributes import span_attributes
from maf_audit.tlog.note import Checkpoint, Verifier, b64

PERIOD_START = b'{"period":'

_PRUNED = re.compile(rb'\{"pruned":"([A-Za-z0-9+/]{43}=)"\}')
_MAX_LINE = MAX_RECORD_BYTES + 16  # room for a byte-order mark and a line end
_require_json = msgspec.json.Decoder(msgspec.Raw).decode

_CSV_ATTRIBUTES = {
    "tool": "gen_ai.tool.name",
    "outcome": "maf_audit.decision.outcome",
    "enforced": "maf_audit.decision.enforced",
    "transformed": "maf_audit.decision.transformed",
    "rule": "maf_audit.decision.rule",
    "decision_reason": "maf_audit.decision.reason",
    "policy_version": "maf_audit.policy.version",
    "approver": "maf_audit.approval.approver",
    "ran": "maf_audit.tool.ran",
    "reason": "maf_audit.reason",
    "error_type": "error.type",
    "agent": "gen_ai.agent.name",
    "tenant": "maf_audit.host.tenant",
    "user": "maf_audit.host.user",
    "call_id": "gen_ai.tool.call.id",
    "occurrence_id": "maf_audit.occurrence.id",
    "request_id": "maf_audit.request.id",
    "session_id": "maf_audit.session.id",
    "run_id": "maf_audit.run.id",
    "gaps": "maf_audit.gaps",
}
_CSV_HEADER = ("index", "time", "event", *_CSV_ATTRIBUTES, "service", "trace_id", "span_id", "id", "data")

# A spreadsheet set to another locale also starts a cell after a semicolon, a tab or a line end.
_FORMULA = re.compile(r'(^|[;\t\r\n])(?=[^\S\t\r\n]*"*[-=+@\uff0d\uff1d\uff0b\uff20\t\r])')


class _Data(msgspec.Struct):
    data: msgspec.Raw = msgspec.Raw()


def export_line(entry: Entry) -> bytes:
    """The line for `entry`, with its line end. A pruned record is `{"pruned":"<base64 leaf hash>"}`."""
    if entry.body is not None:
        return entry.body + b"\n"
    return f'{{"pruned":"{b64(entry.hash or b"")}"}}\n'.encode()


def in_sequence(entries: Iterable[Entry], report: Report) -> Iterator[Entry]:
    """In an export a record's index is its line, so a hole would renumber the rest unseen."""
    expected = 0
    for entry in entries:
        if entry.position != expected:
            report(f"expected record {expected}, and found record {entry.position}")
        expected = entry.position + 1
        yield entry


def json_lines(entries: Iterable[Entry], report: Report) -> Iterator[bytes]:
    for entry in entries:
        if entry.body is not None and b"\n" in entry.body:
            report(f"record {entry.position} holds a line end, so it is not one line of the export")
        yield export_line(entry)


def cloud_events(entries: Iterable[Entry], report: Report, origin: str) -> Iterator[bytes]:
    """CloudEvents 1.0 in its JSON format, one to a line. `data` is the record, byte for byte."""
    for index, body, record in _records(entries, report):
        event = {
            "specversion": "1.0",
            "id": record.id,
            "source": origin,
            "type": f"maf_audit.{record.event}",
            "time": record.time,
            **({"subject": record.data.tool} if record.data.tool else {}),
            "sequence": f"{index:019d}",  # the extension compares as text
            "datacontenttype": "application/json",
            "data": msgspec.Raw(body),
        }
        yield msgspec.json.encode(event) + b"\n"


def csv_rows(entries: Iterable[Entry], report: Report) -> Iterator[bytes]:
    yield _csv_row(_CSV_HEADER)
    for index, body, record in _records(entries, report):
        attributes = span_attributes([record])
        data = bytes(msgspec.json.decode(body, type=_Data).data).decode(errors="replace")
        facts = map(attributes.get, _CSV_ATTRIBUTES.values())
        ids = record.service, record.trace_id, record.span_id, record.id
        yield _csv_row((index, record.time, record.event, *facts, *ids, data))


def without_formulas(text: str) -> str:
    """`text` with an apostrophe wherever a spreadsheet would begin a formula."""
    return _FORMULA.sub(r"\1'", text)


def _csv_row(values: Iterable[object]) -> bytes:
    row = io.StringIO()
    csv.writer(row).writerow("" if value is None else without_formulas(str(value)) for value in values)
    return row.getvalue().encode()


def _records(entries: Iterable[Entry], report: Report) -> Iterator[tuple[int, bytes, Record]]:
    """Pruned records are left out."""
    for index, body, *_ in entries:
        if body is not None:
            try:
                yield index, body, decode(body)
            except (ValueError, RecursionError):
                report(f"record {index} is not a record, and was left out")


class ExportFile:
    """An export in JSON Lines, as a `Source`. A record's index is its line, not counting blank ones."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.problems: list[str] = []
        self._path = path
        _, self.first_line = next(self._lines(), (0, b'{"v":'))
        if not self.first_line.startswith((b'{"v":', b'{"pruned":', PERIOD_START)):
            raise AuditError(
                self.problems[0]
                if self.problems
                else f"{path} is not a maf-audit log: expected a database, a sink, a proof, or the unchanged "
                "output of `maf-audit export` (JSON Lines)"
            )

    def entries(self) -> Iterator[Entry]:
        for position, (number, line) in enumerate(self._lines()):
            pruned = _PRUNED.fullmatch(line)
            if pruned:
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
        with self._path.open("rb") as file:
            try:
                for number, line in enumerate(read_lines(file, _MAX_LINE), 1):
                    if len(line) >= _MAX_LINE:
                        self._note(f"line {number} is longer than any record; the rest was not read")
                        return
                    line = trimmed(line)
                    if line:
                        yield number, line
            except (EOFError, zlib.error, gzip.BadGzipFile):
                self._note(f"the gzip data is cut or damaged after line {number}")

    def _note(self, problem: str) -> None:
        note_problem(self.problems, f"{self.name}: {problem}")
