"""What a sink's files hold, sorted and without duplicates, in a temporary database."""

import base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import apsw
import msgspec

from maf_audit.evidence.errors import MafAuditError
from maf_audit.evidence.record import Lookup, Record, decode, lookup
from maf_audit.export.attributes import CHECKPOINT, KEY, ORIGIN, RECORD, SHIPPED
from maf_audit.export.objects import Objects
from maf_audit.export.otlp_json import SinkSpan, Value, read_spans
from maf_audit.log.schema import LOOKUP_COLUMNS
from maf_audit.tlog.merkle import leaf_hash
from maf_audit.tlog.note import Checkpoint, Verifier

Watch = Callable[[Iterator[Any]], Iterable[Any]]
"""Wraps a long iteration, to show progress."""

MAX_PROBLEMS = 100
_MAX_INT = 2**63 - 1
_NO_COLUMNS = (None,) * len(Lookup._fields)

_SCHEMA = f"""
    PRAGMA journal_mode = OFF;
    CREATE TABLE records (origin, idx, hash, place, {LOOKUP_COLUMNS}, body, UNIQUE (origin, idx, hash));
    CREATE TABLE checkpoints (origin, size, note, key, place, UNIQUE (origin, size, note));
    CREATE TABLE spans (span, place);
    BEGIN
"""
# The same record may come with its body and, after pruning, without.
_ADD_RECORD = f"""
    INSERT INTO records VALUES ({", ".join("?" * (len(Lookup._fields) + 5))}) ON CONFLICT DO UPDATE
    SET {", ".join(f"{name} = excluded.{name}" for name in ("place", *Lookup._fields, "body"))}
    WHERE body IS NULL AND excluded.body IS NOT NULL
"""
_ADD_CHECKPOINT = """
    INSERT INTO checkpoints VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET key = coalesce(key, excluded.key)
"""


class Spool:
    """Two different records with one index are two rows."""

    def __init__(self, connection: apsw.Connection, name: str, keep_spans: bool) -> None:
        self.name = name
        self.files = 0
        self.live_spans = 0
        self.problems: list[str] = []
        self._connection = connection
        self._keep_spans = keep_spans
        self._unlisted = 0

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> Iterator[Any]:
        return self._connection.execute(sql, parameters)

    def origins(self) -> list[str]:
        sql = "SELECT DISTINCT origin FROM records UNION SELECT origin FROM checkpoints ORDER BY 1"
        return [origin for (origin,) in self.rows(sql)]

    def spans(self) -> Iterator[tuple[SinkSpan, str]]:
        """Each span, with leaf hashes for the bodies it carries, and its place. None unless `keep_spans`."""
        for packed, place in self.rows("SELECT span, place FROM spans"):
            yield SinkSpan(*msgspec.msgpack.decode(packed)), place

    def carried(self, span: SinkSpan) -> Iterator[Record]:
        """The records on board one of `spans`."""
        sql = "SELECT body FROM records WHERE origin = ? AND idx = ? AND hash = ? AND id IS NOT NULL"
        for parts in _record_parts(span):
            if isinstance(index := parts.get("index"), int) and 0 <= index < _MAX_INT:
                for (body,) in self.rows(sql, (str(span.attributes.get(ORIGIN)), index, parts.get("body"))):
                    yield decode(body)

    def load(self, objects: Objects, watch: Watch) -> None:
        self._connection.execute(_SCHEMA).fetchall()
        for name, span in watch(self._read(objects)):
            try:
                self._add(span, f"{name} line {span.line}")
            except (ValueError, OverflowError) as error:
                self._report(name, f"line {span.line} has a damaged span: {error}")
        if self._unlisted:
            self.problems.append(f"{self._unlisted:,} more parts of {self.name} could not be read")

    def _read(self, objects: Objects) -> Iterator[tuple[str, SinkSpan]]:
        for name in objects.names():
            self.files += 1
            shown = name.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
            with objects.open(name) as stream:
                for span in read_spans(stream, partial(self._report, shown)):
                    yield shown, span

    def _report(self, name: str, problem: str) -> None:
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(f"{name} {problem}")
        else:
            self._unlisted += 1

    def _add(self, span: SinkSpan, place: str) -> None:
        if self._keep_spans:
            bodies = (pair for pair in span.attributes.items() if pair[0].endswith(".body"))
            kept = span.attributes | {key: leaf_hash(_bytes(body) or b"") for key, body in bodies}
            packed = msgspec.msgpack.encode(span._replace(attributes=kept))
            self.rows("INSERT INTO spans VALUES (?, ?)", (packed, place))
        if span.attributes.get(SHIPPED) is not True:
            self.live_spans += 1
            return
        origin = span.attributes.get(ORIGIN)
        if not isinstance(origin, str):
            raise ValueError(f"it lacks {ORIGIN}; check the Collector's allow-list")
        for parts in _record_parts(span):
            self._add_record(origin, parts, place)
        if (note := span.attributes.get(CHECKPOINT)) is not None:
            checkpoint, verifier = Checkpoint.parse(str(note)), span.attributes.get(KEY)
            verifier = None if verifier is None else str(Verifier.parse(str(verifier)))
            self.rows(_ADD_CHECKPOINT, (origin, checkpoint.size, str(checkpoint), verifier, place))

    def _add_record(self, origin: str, parts: dict[str, Value], place: str) -> None:
        index, body, stated = parts.get("index"), _bytes(parts.get("body")), parts.get("hash")
        if type(index) is not int or not 0 <= index < _MAX_INT:
            raise ValueError("a record has no index; check the Collector's allow-list")
        columns: Sequence[str | None] = _NO_COLUMNS
        if body is not None:
            leaf, columns = leaf_hash(body), _columns(body)
        elif not (isinstance(stated, str) and len(leaf := base64.b64decode(stated, validate=True)) == 32):
            raise ValueError(f"record {index} has no body and no hash; check the Collector's allow-list")
        self.rows(_ADD_RECORD, (origin, index, leaf, place, *columns, body))


def _record_parts(span: SinkSpan) -> list[dict[str, Value]]:
    records: dict[str, dict[str, Value]] = {}
    for key, value in span.attributes.items():
        if match := RECORD.fullmatch(key):
            records.setdefault(match[1], {})[match[2]] = value
    return [records[number] for number in sorted(records)]


def _bytes(body: Value) -> bytes | None:
    return body.encode() if isinstance(body, str) else body if isinstance(body, bytes) else None


def _columns(body: bytes) -> Sequence[str | None]:
    try:
        return lookup(decode(body))
    except (ValueError, RecursionError):
        return _NO_COLUMNS  # it is kept all the same, for `verify` to name


@contextmanager
def spool_sink(objects: Objects, *, keep_spans: bool = False, watch: Watch = iter) -> Iterator[Spool]:
    # With no name, SQLite makes a private file that goes away even if this process is killed.
    with closing(apsw.Connection("")) as connection:
        spool = Spool(connection, objects.name, keep_spans)
        try:
            spool.load(objects, watch)
            yield spool
        except (apsw.FullError, apsw.IOError, apsw.CantOpenError) as error:
            raise MafAuditError(
                f"Reading a sink needs temporary space of about its size ({error}). "
                "Set TMPDIR to a folder with room."
            ) from None
