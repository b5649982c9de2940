"""Rebuilding a log's spans in OTLP, each with its records as attributes."""

import base64
import time
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

import msgspec
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Span, Status

from maf_audit.evidence.events import STARTS, TERMINALS
from maf_audit.evidence.record import Record, decode, lookup
from maf_audit.evidence.stamps import nanoseconds
from maf_audit.export.sink import CHECKPOINT, KEY, ORIGIN, SHIPPED, record_attribute
from maf_audit.log.source import Entry, Query, StoreSource
from maf_audit.log.store import Store
from maf_audit.telemetry import SCOPE
from maf_audit.telemetry.attributes import is_error, span_attributes
from maf_audit.tlog.note import Verifier, b64

OWN_SERVICE = "maf-audit"
"""The service of records that name none, and of checkpoints."""

CARRIERS = _PRUNED, _DAMAGED, _CHECKPOINT = "pruned record", "damaged record", "checkpoint"
"""The names of spans that are made only to carry something."""


class DecodedEntry(NamedTuple):
    position: int
    body: bytes | None
    hash: bytes
    record: Record | None
    """None if the body was pruned, or is no record."""


class ShippedSpan(NamedTuple):
    span: Span
    service: str | None = None
    environment: str | None = None


def entries_between(store: Store, start: int, stop: int) -> list[DecodedEntry]:
    return list(map(decoded, StoreSource(store).between(start, stop)))


def entries_with(store: Store, column: str, value: str | None) -> list[DecodedEntry]:
    """The entries that have `value` in one of the lookup columns."""
    if not value:
        return []
    return list(map(decoded, StoreSource(store).find(Query(equal={column: value}))))


def decoded(entry: Entry) -> DecodedEntry:
    try:
        record = None if entry.body is None else decode(entry.body)
    except (ValueError, RecursionError):
        record = None
    return DecodedEntry(entry.position, entry.body, entry.hash or b"", record)


def whole_spans(store: Store, entries: Iterable[DecodedEntry], size: int) -> Iterator[list[DecodedEntry]]:
    """`entries` by span. A start or an end gets its other half from the log's first `size` records."""
    spans: dict[object, list[DecodedEntry]] = {}
    for entry in entries:
        record = entry.record
        key: object = entry.position
        if record and (record.event in STARTS or record.event in TERMINALS):
            key = record.data.start_id or record.id
        spans.setdefault(key, []).append(entry)
    for span in spans.values():
        record = span[0].record
        if len(span) == 1 and record and record.event in TERMINALS:
            yield entries_with(store, "id", record.data.start_id)[:1] + span
        elif len(span) == 1 and record and record.event in STARTS:
            yield span + [end for end in _ends(store, record) if end.position < size]
        else:
            yield span


def _ends(store: Store, start: Record) -> list[DecodedEntry]:
    occurrence = lookup(start).occurrence_id
    entries = entries_with(store, "occurrence_id", occurrence) or entries_with(store, "run_id", start.run_id)
    ends = (entry for entry in entries if entry.record and entry.record.event in TERMINALS)
    return [entry for entry in ends if entry.record and entry.record.data.start_id == start.id][:1]


def record_span(origin: str, entries: Sequence[DecodedEntry]) -> ShippedSpan:
    """The span of `entries`. What is pruned or damaged travels too, on a span made for it."""
    records = [entry.record for entry in entries if entry.record]
    try:
        shipped = _rebuild(records) if records else None
    except (ValueError, TypeError):
        shipped = None
    if shipped is None:
        shipped = _carrier(_PRUNED if entries[0].body is None else _DAMAGED, entries[0].hash)
    added: dict[str, str | bytes | int] = {SHIPPED: True, ORIGIN: origin}
    for number, entry in enumerate(entries):
        added[record_attribute(number, "index")] = entry.position
        if entry.body is None:
            added[record_attribute(number, "hash")] = b64(entry.hash)
        else:
            added[record_attribute(number, "body")] = _text_if_possible(entry.body)
    shipped.span.attributes.extend(_pairs(added.items()))
    return shipped


def checkpoint_span(key: Verifier, note: str) -> ShippedSpan:
    shipped = _carrier(_CHECKPOINT, note.encode())
    added = {SHIPPED: True, ORIGIN: key.name, CHECKPOINT: note, KEY: str(key)}
    shipped.span.attributes.extend(_pairs(added.items()))
    return shipped


def request_for(spans: Iterable[ShippedSpan]) -> ExportTraceServiceRequest:
    request = ExportTraceServiceRequest()
    scopes: dict[tuple[str | None, str | None], ScopeSpans] = {}
    for span, service, environment in spans:
        if (service, environment) not in scopes:
            resource = {"service.name": service or OWN_SERVICE, "deployment.environment.name": environment}
            added = request.resource_spans.add()
            added.resource.attributes.extend(_pairs(pair for pair in resource.items() if pair[1]))
            scopes[service, environment] = added.scope_spans.add(scope={"name": SCOPE})
        scopes[service, environment].spans.append(span)
    return request


def json_line(request: ExportTraceServiceRequest) -> bytes:
    """OTLP JSON, which is Protobuf's JSON but for numbers as enums and IDs in hex."""
    fields = MessageToDict(request, use_integers_for_enums=True)
    scopes = (scope for resource in fields["resourceSpans"] for scope in resource["scopeSpans"])
    for span in (span for scope in scopes for span in scope["spans"]):
        for holder in (span, *span.get("links", ())):
            for key in holder.keys() & {"traceId", "spanId", "parentSpanId"}:
                holder[key] = base64.b64decode(holder[key]).hex()
    return msgspec.json.encode(fields) + b"\n"


def _rebuild(records: Sequence[Record]) -> ShippedSpan:
    last = records[-1]
    span = Span(
        trace_id=_id(last.trace_id, 16),
        span_id=_id(last.span_id, 8),
        parent_span_id=_id(last.span.parent_id, 8) if last.span.parent_id else b"",
        name=last.span.name,
        kind=Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=nanoseconds(last.span.start),
        end_time_unix_nano=nanoseconds(last.time),
        attributes=_pairs(span_attributes(records).items()),
        links=[
            Span.Link(trace_id=_id(to.trace_id, 16), span_id=_id(to.span_id, 8)) for to in last.span.links
        ],
        status=Status(code=Status.STATUS_CODE_ERROR) if is_error(last) else None,
    )
    return ShippedSpan(span, last.service, last.environment)


def _carrier(name: str, content: bytes) -> ShippedSpan:
    """Its IDs come from its content, so that sending it again makes no new span."""
    ids, now = sha256(content).digest(), time.time_ns()
    span = Span(trace_id=ids[:16], span_id=ids[16:24], name=name, kind=Span.SPAN_KIND_INTERNAL)
    span.start_time_unix_nano = span.end_time_unix_nano = now
    return ShippedSpan(span)


def _id(text: str, length: int) -> bytes:
    """A receiver refuses the whole request for one ID of the wrong length."""
    value = bytes.fromhex(text)
    if len(value) != length:
        raise ValueError("not a trace or span ID")
    return value


def _text_if_possible(body: bytes) -> str | bytes:
    try:
        return body.decode()
    except UnicodeDecodeError:
        return body


def _pairs(items: Iterable[tuple[str, object]]) -> list[KeyValue]:
    return [KeyValue(key=key, value=_value(value)) for key, value in items]


def _value(value: object) -> AnyValue:
    if isinstance(value, bool):
        return AnyValue(bool_value=value)
    if isinstance(value, int):
        return AnyValue(int_value=value)
    if isinstance(value, float):
        return AnyValue(double_value=value)
    if isinstance(value, bytes):
        return AnyValue(bytes_value=value)
    return AnyValue(string_value=str(value))
