"""Reading our spans from files of OTLP JSON, as the Collector's file and S3 exporters write them."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import msgspec

from maf_audit.telemetry import SCOPE

MAX_LINE_BYTES = 128 * 2**20
"""Above the largest file that the Collector configs write."""

# Quotes inside a JSON string are escaped, so no record can hold this.
BATCH_START = re.compile(rb'\{\s*"resourceSpans"')

Value = str | bytes | int | bool | None


class SinkSpan(NamedTuple):
    line: int
    name: str
    trace_id: str
    span_id: str
    end: int
    """Nanoseconds since 1970."""
    attributes: dict[str, Value]


class _Json(msgspec.Struct, rename="camel", gc=False):
    pass


class _AnyValue(_Json):
    string_value: str | None = None
    bytes_value: bytes | None = None
    int_value: int | None = None
    bool_value: bool | None = None

    def get(self) -> Value:
        values = (self.string_value, self.bytes_value, self.int_value, self.bool_value)
        return next((value for value in values if value is not None), None)


class _Attribute(_Json):
    key: str = ""
    value: _AnyValue = msgspec.field(default_factory=_AnyValue)


class _Span(_Json):
    name: str = ""
    trace_id: str = ""
    span_id: str = ""
    end_time_unix_nano: int = 0
    attributes: tuple[_Attribute, ...] = ()


class _Scope(_Json):
    name: str = ""


class _ScopeSpans(_Json):
    scope: _Scope = msgspec.field(default_factory=_Scope)
    spans: tuple[_Span, ...] = ()


class _ResourceSpans(_Json):
    scope_spans: tuple[_ScopeSpans, ...] = ()


class _Batch(_Json):
    resource_spans: tuple[_ResourceSpans, ...]


_decode = msgspec.json.Decoder(_Batch, strict=False).decode  # OTLP writes 64-bit integers as strings


def unzipped(stream: io.BufferedReader) -> io.BufferedIOBase:
    return gzip.GzipFile(fileobj=stream) if stream.peek(2).startswith(b"\x1f\x8b") else stream


def read_spans(stream: io.BufferedReader, report: Callable[[str], None]) -> Iterator[SinkSpan]:
    """The spans of our scope in one file. What cannot be read goes to `report`, and reading goes on."""
    any_batch, unread, first_unread = False, 0, 0
    for number, line in _lines(stream, report):
        for piece in _pieces(line):
            try:
                batch = _decode(piece)
            except (ValueError, RecursionError):
                if any_batch:
                    report(f"line {number} is torn or damaged; {len(piece):,} bytes were skipped")
                else:  # one message will do for a file of something else
                    unread, first_unread = unread + 1, first_unread or number
                continue
            if unread and not any_batch:
                more = f", as are {unread - 1:,} more after it" if unread > 1 else ""
                report(f"line {first_unread} is torn or damaged{more}")
            any_batch = True
            for resource in batch.resource_spans:
                for scoped in resource.scope_spans:
                    if scoped.scope.name == SCOPE:
                        for span in scoped.spans:
                            attributes = {item.key: item.value.get() for item in span.attributes}
                            end = min(max(span.end_time_unix_nano, 0), 2**63 - 1)
                            yield SinkSpan(number, span.name, span.trace_id, span.span_id, end, attributes)
    if unread and not any_batch:
        report("is torn, or is not OTLP JSON in UTF-8 with one batch on each line")


def _lines(stream: io.BufferedReader, report: Callable[[str], None]) -> Iterator[tuple[int, bytes]]:
    source, number = unzipped(stream), 1
    try:
        while line := source.readline(MAX_LINE_BYTES):
            if len(line) == MAX_LINE_BYTES:
                report(f"line {number} reaches the limit of {MAX_LINE_BYTES:,} bytes; the rest was skipped")
                return
            yield number, line
            number += 1
    except (EOFError, zlib.error, gzip.BadGzipFile):
        report(f"line {number} and the rest were skipped: the gzip data is cut short or damaged")


def _pieces(line: bytes) -> Iterator[bytes]:
    """After a full disk, the next batch follows the torn one on the same line."""
    starts = (match.start() for match in BATCH_START.finditer(line))
    for start, end in pairwise([0, *starts, len(line)]):
        if piece := line[start:end].strip().removesuffix(codecs.BOM_UTF8):
            yield piece
