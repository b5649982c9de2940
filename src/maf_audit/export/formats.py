"""The formats of `maf-audit export`. Only JSON Lines is evidence; the other two are views of it."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator

import msgspec

from maf_audit.evidence.record import Record, decode
from maf_audit.export.export_file import export_line
from maf_audit.log.source import Entry
from maf_audit.telemetry.attributes import span_attributes

Report = Callable[[str], None]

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


def _csv_row(values: Iterable[object]) -> bytes:
    row = io.StringIO()
    csv.writer(row).writerow("" if value is None else _FORMULA.sub(r"\1'", str(value)) for value in values)
    return row.getvalue().encode()


def _records(entries: Iterable[Entry], report: Report) -> Iterator[tuple[int, bytes, Record]]:
    """Pruned records are left out."""
    for index, body, *_ in entries:
        if body is not None:
            try:
                yield index, body, decode(body)
            except (ValueError, RecursionError):
                report(f"record {index} is not a record, and was left out")
