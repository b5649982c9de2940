"""The audit record: its envelope, its stored bytes, and the columns by which a store finds it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from maf_audit.evidence.events import OUR_PREFIXES
from maf_audit.evidence.facts import Facts, Link, Part
from maf_audit.evidence.identity import Gaps

FORMAT = 3
"""Of a store, and the `v` of each record that is written to it."""
VERSIONS = (1, FORMAT)
"""Each `v` that a release has written. Stores of format 2 have records with `v` 1."""
MAX_RECORD_BYTES = 2**20


class Span(Part, frozen=True):
    """What it takes to rebuild a record's span. The span ends at the time of its last record."""

    start: str
    name: str = ""
    parent_id: str | None = None
    links: tuple[Link, ...] = ()
    traced: bool = True
    """False if no tracer made the span, so its IDs are the log's own."""


class _Envelope(msgspec.Struct, frozen=True, gc=False):
    v: int
    id: str
    time: str
    event: str
    run_id: str | None
    session_id: str | None
    trace_id: str
    span_id: str
    span: Span
    service: str | None
    environment: str | None


class Record(_Envelope, frozen=True):
    data: Facts
    """Only the gaps for an application's record, whose own `data` is only in the stored bytes."""

    @property
    def is_ours(self) -> bool:
        return self.event.startswith(OUR_PREFIXES)

    @property
    def link(self) -> Link:
        return Link(self.trace_id, self.span_id)


class _ApplicationData(Part, frozen=True):
    gaps: Gaps = msgspec.field(default_factory=dict)


class _ApplicationRecord(_Envelope, frozen=True):
    data: _ApplicationData


class Lookup(NamedTuple):
    """The columns by which a store finds a record. A left-out ID is there as `sha256:<hex>`."""

    id: str
    time: str
    event: str
    run_id: str | None
    trace_id: str
    session_id: str | None
    call_id: str | None
    occurrence_id: str | None
    request_id: str | None
    tool: str | None
    outcome: str | None


_encode = msgspec.json.Encoder().encode
_decode_record = msgspec.json.Decoder(Record).decode
_decode_application = msgspec.json.Decoder(_ApplicationRecord).decode


def encode(record: Record, application_data: Mapping[str, Any] | None = None) -> bytes:
    """The bytes to store. They are the Merkle leaf, and are never derived again."""
    if application_data is not None:
        record = msgspec.structs.replace(record, data=application_data)
    body = _encode(record)
    if len(body) > MAX_RECORD_BYTES:
        raise ValueError(f"the record takes {len(body):,} bytes; the limit is {MAX_RECORD_BYTES:,}")
    return body


def decode(body: bytes) -> Record:
    """Read stored bytes. Raises ValueError if they are no record."""
    try:
        record = _decode_record(body)
        if record.event.startswith(OUR_PREFIXES):
            return record
    except msgspec.ValidationError:
        if _decode_application(body).event.startswith(OUR_PREFIXES):
            raise
    foreign = _decode_application(body)
    fields: dict[str, Any] = msgspec.structs.asdict(foreign) | {"data": Facts(gaps=foreign.data.gaps)}
    return Record(**fields)


def lookup(record: Record) -> Lookup:
    facts = record.data
    correlation, gaps = facts.correlation, facts.gaps
    session_id = record.session_id
    call_id = correlation.call_id if correlation else None
    occurrence_id = correlation.occurrence_id if correlation else None
    if facts.approval:
        request_id = facts.approval.request_id
    else:
        request_id = None
    if gaps:
        if session_id is None:
            session_id = _left_out(gaps, "session_id")
        if call_id is None:
            call_id = _left_out(gaps, "call_id")
        if occurrence_id is None:
            occurrence_id = _left_out(gaps, "occurrence_id")
        if request_id is None:
            request_id = _left_out(gaps, "request_id")
    columns = (
        record.id,
        record.time,
        record.event,
        record.run_id,
        record.trace_id,
        session_id,
        call_id,
        occurrence_id,
        request_id,
        facts.tool,
        facts.decision.outcome if facts.decision else None,
    )
    return tuple.__new__(Lookup, columns)  # half the cost of `Lookup(...)`, on every write and in `verify`


def _left_out(gaps: Gaps, field: str) -> str | None:
    gap = gaps.get(field)
    if gap and gap.sha256:
        return "sha256:" + gap.sha256
    return None
