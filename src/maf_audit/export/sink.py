"""Reading a sink: files of OTLP JSON, as the Collector's file and S3 exporters write them."""

import base64
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple

import msgspec

from maf_audit.evidence.errors import MafAuditError
from maf_audit.evidence.record import Record, decode
from maf_audit.export.objects import Objects, is_bucket, local_path, open_objects
from maf_audit.log.scratch import Spool, SpoolSource, temporary_spool
from maf_audit.log.source import Source
from maf_audit.log.text import read_lines, trimmed
from maf_audit.telemetry import SCOPE
from maf_audit.tlog.merkle import leaf_hash
from maf_audit.tlog.note import Checkpoint, Verifier

# The attributes by which a shipped span carries the log. The Collector's allow-list names each one.
SHIPPED = "maf_audit.shipped"
ORIGIN = "maf_audit.origin"
CHECKPOINT = "maf_audit.checkpoint"
KEY = "maf_audit.key"

_RECORD = re.compile(r"maf_audit\.record\.([0-9]+)\.(id|index|body|hash)")
"""A span's records are numbered from 0. A pruned one has its leaf hash, in base64, in place of a body."""
_BODY = re.compile(r"maf_audit\.record\.[0-9]+\.body")

SHIPPING_ATTRIBUTE = re.compile(
    r"maf_audit\.(shipped|origin|checkpoint|key|record\.[0-9]+\.(index|body|hash))"
)
"""What shipping adds to the attributes of the live span."""


MAX_LINE_BYTES = 128 * 2**20
"""Above the largest file that the Collector configs write."""

# Quotes inside a JSON string are escaped, so no shipped record can hold this.
_BATCH_START = re.compile(rb'\{\s*"resourceSpans"')
# Unknown fields may come first. A line of an export is no batch, whatever an application put in its record.
_BATCH_LINE = re.compile(rb'\{(?!"v":).*"resourceSpans"')

_MAX_PROBLEMS = 100
_MAX_INT = 2**63 - 1
_ORIGIN_PREFIX = "maf-audit/"

Value = str | bytes | int | float | bool | None
Watch = Callable[[Iterator[Any]], Iterable[Any]]
"""Wraps a long iteration, to show progress."""


class SinkSpan(NamedTuple):
    line: int
    name: str
    trace_id: str
    span_id: str
    end: int
    """Nanoseconds since 1970."""
    attributes: dict[str, Value]


def record_attribute(number: int, part: str) -> str:
    return f"maf_audit.record.{number}.{part}"


def _split_origin(location: str | os.PathLike[str]) -> tuple[str, str | None]:
    """`SINK#ORIGIN` names one of several logs in a sink."""
    sink, chosen, rest = os.fspath(location).strip().partition("#" + _ORIGIN_PREFIX)
    return sink, _ORIGIN_PREFIX + rest if chosen else None


def is_sink(location: str | os.PathLike[str]) -> bool:
    """Whether `location` is a folder, a prefix in a bucket or a file of OTLP JSON."""
    sink, _ = _split_origin(location)
    path = local_path(sink)
    if path is None:
        return is_bucket(sink)
    if not path.is_file():
        return path.is_dir()
    with path.open("rb") as file, suppress(OSError, EOFError, zlib.error):
        if not file.peek().startswith(b"SQLite format"):
            return any(_BATCH_LINE.match(trimmed(line)) for line in islice(read_lines(file, 2**16), 100))
    return False


@contextmanager
def open_sink(location: str | os.PathLike[str]) -> Iterator[Source]:
    """The log that was shipped to `location`."""
    sink, origin = _split_origin(location)
    with read_sink(open_objects(sink)) as read:
        yield SpoolSource(read.spool, _choose_origin(read, origin), read.name, read.problems)


@contextmanager
def read_sink(objects: Objects, *, keep_spans: bool = False, watch: Watch = iter) -> Iterator["Sink"]:
    with temporary_spool() as spool:
        yield Sink(objects, spool, keep_spans, watch)


def _choose_origin(sink: "Sink", wanted: str | None) -> str:
    origins = sink.spool.origins()
    if not origins:
        if sink.live_spans:
            cause = "holds only live spans, which carry no records. Send the log with `maf-audit ship`."
        elif sink.files:
            cause = "holds no spans from `maf-audit ship`. To read a log's database, name its file."
        else:
            cause = "holds no files."
        raise MafAuditError("\n".join([f"{sink.name} {cause}", *sink.problems[:5]]))
    if wanted in origins or (wanted is None and len(origins) == 1):
        return wanted or origins[0]
    if wanted:
        cause = f"does not hold {wanted}"
    else:
        cause = f"holds {len(origins):,} logs"
    choices = (f"  {sink.name}#{origin}" for origin in origins[:20])
    raise MafAuditError("\n".join([f"{sink.name} {cause}. Name one of:", *choices]))


class Sink:
    """What a sink's files hold, of every log that was shipped there."""

    def __init__(self, objects: Objects, spool: Spool, keep_spans: bool, watch: Watch) -> None:
        self.name, self.spool = objects.name, spool
        self.files = self.live_spans = self._unlisted = 0
        self.problems: list[str] = []
        for name, span in watch(self._read(objects)):
            place = f"{name} line {span.line}"
            try:
                if keep_spans:
                    self._keep(span, place)
                self._add(span, place)
            except (ValueError, OverflowError) as error:
                self._report(name, f"line {span.line} has a damaged span: {error}")
        if self._unlisted:
            self.problems.append(f"{self._unlisted:,} more parts of {self.name} could not be read")

    def spans(self) -> Iterator[tuple[SinkSpan, str]]:
        """With `keep_spans`, each span and its place. Leaf hashes stand in for the bodies that it carries."""
        return ((SinkSpan(*msgspec.msgpack.decode(packed)), place) for packed, place in self.spool.spans())

    def records_on(self, span: SinkSpan) -> Iterator[Record]:
        """The records that one of `spans` carries."""
        for parts in _record_parts(span):
            index, leaf = parts.get("index"), _bytes(parts.get("body"))
            if isinstance(index, int) and 0 <= index < _MAX_INT and leaf:
                yield from map(decode, self.spool.bodies(str(span.attributes.get(ORIGIN)), index, leaf))

    def _read(self, objects: Objects) -> Iterator[tuple[str, SinkSpan]]:
        for name in objects.names():
            self.files += 1
            shown = name.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
            with objects.open(name) as stream:
                for span in _read_spans(stream, partial(self._report, shown)):
                    yield shown, span

    def _report(self, name: str, problem: str) -> None:
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(f"{name} {problem}")
        else:
            self._unlisted += 1

    def _keep(self, span: SinkSpan, place: str) -> None:
        bodies = (pair for pair in span.attributes.items() if _BODY.fullmatch(pair[0]))
        kept = span.attributes | {key: leaf_hash(_bytes(body) or b"") for key, body in bodies}
        self.spool.add_span(msgspec.msgpack.encode(span._replace(attributes=kept)), place)

    def _add(self, span: SinkSpan, place: str) -> None:
        if span.attributes.get(SHIPPED) is not True:
            self.live_spans += 1
            return
        origin = span.attributes.get(ORIGIN)
        if not isinstance(origin, str):
            raise ValueError(f"it lacks {ORIGIN}; check the Collector's allow-list")
        for parts in _record_parts(span):
            self._add_record(origin, parts, place)
        note = span.attributes.get(CHECKPOINT)
        if note is not None:
            checkpoint, verifier = Checkpoint.parse(str(note)), span.attributes.get(KEY)
            if verifier is None:
                verifier = None
            else:
                verifier = str(Verifier.parse(str(verifier)))
            self.spool.add_checkpoint(origin, checkpoint, verifier, place)

    def _add_record(self, origin: str, parts: dict[str, Value], place: str) -> None:
        index, body, stated = parts.get("index"), _bytes(parts.get("body")), parts.get("hash")
        if type(index) is not int or not 0 <= index < _MAX_INT:
            raise ValueError("a record has no index; check the Collector's allow-list")
        if body is not None:
            leaf = leaf_hash(body)
        elif isinstance(stated, str):
            leaf = base64.b64decode(stated, validate=True)
        else:
            leaf = b""
        if len(leaf) != 32:
            raise ValueError(f"record {index} has no body and no hash; check the Collector's allow-list")
        self.spool.add_record(origin, index, leaf, body, place)


def _record_parts(span: SinkSpan) -> list[dict[str, Value]]:
    records: dict[str, dict[str, Value]] = {}
    for key, value in span.attributes.items():
        match = _RECORD.fullmatch(key)
        if match:
            records.setdefault(match[1], {})[match[2]] = value
    return [records[number] for number in sorted(records)]


def _bytes(body: Value) -> bytes | None:
    if isinstance(body, str):
        return body.encode()
    if not isinstance(body, bytes):
        return None
    return body


class _Json(msgspec.Struct, rename="camel", gc=False):
    """As OTLP requires, unknown fields are ignored. A list or an object that is null is empty."""


class _AnyValue(_Json):
    string_value: str | None = None
    bytes_value: bytes | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None

    def get(self) -> Value:
        values = (self.string_value, self.bytes_value, self.int_value, self.double_value, self.bool_value)
        return next((value for value in values if value is not None), None)


class _Attribute(_Json):
    key: str = ""
    value: _AnyValue | None = None


class _Span(_Json):
    name: str = ""
    trace_id: str = ""
    span_id: str = ""
    end_time_unix_nano: int = 0
    attributes: tuple[_Attribute, ...] | None = None


class _Scope(_Json):
    name: str = ""


class _ScopeSpans(_Json):
    scope: _Scope | None = None
    spans: tuple[_Span, ...] | None = None


class _ResourceSpans(_Json):
    scope_spans: tuple[_ScopeSpans, ...] | None = None


class _Batch(_Json):
    resource_spans: tuple[_ResourceSpans, ...]


_decode = msgspec.json.Decoder(_Batch, strict=False).decode  # OTLP writes 64-bit integers as strings


def _read_spans(stream: io.BufferedReader, report: Callable[[str], None]) -> Iterator[SinkSpan]:
    """The spans of our scope in one file. What cannot be read goes to `report`, and reading goes on."""
    any_batch, unread, first_unread = False, 0, 0
    for number, line in _lines(stream, report):
        for batch in _batches(line):
            if isinstance(batch, bytes):
                if any_batch:
                    report(f"line {number} is torn or damaged; {len(batch):,} bytes were skipped")
                else:  # one message will do for a file of something else
                    unread, first_unread = unread + 1, first_unread or number
                continue
            if unread and not any_batch:
                more = ""
                if unread > 1:
                    more = f", as are {unread - 1:,} more after it"
                report(f"line {first_unread} is torn or damaged{more}")
            any_batch = True
            for span in _ours(batch):
                attributes = {item.key: item.value.get() for item in span.attributes or () if item.value}
                end = min(max(span.end_time_unix_nano, 0), _MAX_INT)
                yield SinkSpan(number, span.name, span.trace_id, span.span_id, end, attributes)
    if unread and not any_batch:
        report("is torn, or is not OTLP JSON with one batch on each line")


def _ours(batch: _Batch) -> Iterator[_Span]:
    for resource in batch.resource_spans:
        for scoped in resource.scope_spans or ():
            if scoped.scope and scoped.scope.name == SCOPE:
                yield from scoped.spans or ()


def _lines(stream: io.BufferedReader, report: Callable[[str], None]) -> Iterator[tuple[int, bytes]]:
    number = 1
    try:
        for line in read_lines(stream, MAX_LINE_BYTES):
            if len(line) >= MAX_LINE_BYTES:
                report(f"line {number} reaches the limit of {MAX_LINE_BYTES:,} bytes; the rest was skipped")
                return
            yield number, line
            number += 1
    except (EOFError, zlib.error, gzip.BadGzipFile):
        report(f"line {number} and the rest were skipped: the gzip data is cut short or damaged")


def _batches(line: bytes) -> Iterator[_Batch | bytes]:
    """The batches on a line, and the bytes that are none."""
    whole = _batch(line)
    if isinstance(whole, _Batch):
        yield whole
        return
    # After a full disk, the next batch follows the torn one on the same line.
    starts = (match.start() for match in _BATCH_START.finditer(line))
    for start, end in pairwise([0, *starts, len(line)]):
        piece = trimmed(line[start:end])
        if piece not in (b"", b"{}"):
            yield _batch(piece)


def _batch(text: bytes) -> _Batch | bytes:
    try:
        return _decode(text)
    except (ValueError, RecursionError):
        return text
