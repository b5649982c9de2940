"""Comparing a log with a sink. The log is taken as it is: `verify` is what checks it."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from maf_audit.evidence.events import Event
from maf_audit.evidence.record import Record
from maf_audit.evidence.stamps import nanoseconds
from maf_audit.export.sink import ORIGIN, SHIPPED, SHIPPING_ATTRIBUTE, Sink, SinkSpan, Watch, record_attribute
from maf_audit.export.spans import (
    CARRIERS,
    ShippedSpan,
    checkpoint_span,
    entries_between,
    entries_with,
    record_span,
    whole_spans,
)
from maf_audit.log.source import StoreSource
from maf_audit.log.store import Store
from maf_audit.telemetry import UNRECORDED
from maf_audit.telemetry.attributes import span_attributes
from maf_audit.tlog.merkle import leaf_hash
from maf_audit.tlog.note import Checkpoint

MAX_LISTED = 20
_PAGE = 500


@dataclass
class Findings:
    count: int = 0
    listed: list[str] = field(default_factory=list)
    unlisted: int = 0

    def add(self, finding: str, count: int = 1) -> None:
        self.count += count
        if len(self.listed) < MAX_LISTED:
            self.listed.append(finding)
        else:
            self.unlisted += count


@dataclass
class Reconciliation:
    log: str
    sink: str
    records: int = 0
    checkpoints: int = 0
    missing: Findings = field(default_factory=Findings)
    """In the log, and not in the sink."""
    altered: Findings = field(default_factory=Findings)
    """In both, and different."""
    foreign: Findings = field(default_factory=Findings)
    """In the sink, and not in the log."""
    unreadable: list[str] = field(default_factory=list)
    """No failure in itself: a torn write was not acknowledged, so it was sent again."""

    @property
    def ok(self) -> bool:
        return not (self.missing.count or self.altered.count or self.foreign.count)


class Reconciler:
    """Read the sink before taking the log's snapshot, or what is shipped in between will look foreign."""

    def __init__(self, store: Store, sink: Sink, *, shared: bool, watch: Watch = iter) -> None:
        self.result = Reconciliation(store.database.name, sink.name, unreadable=sink.problems)
        self._store, self._source, self._key = store, StoreSource(store), store.head().key
        self._sink, self._spool, self._watch = sink, sink.spool, watch
        self._absent_records = array("q")
        self._absent_checkpoints: set[int] = set()
        self._compare_records()
        self._compare_checkpoints()
        self._compare_spans(shared)
        if not shared:
            self._name_other_logs()

    def absent(self) -> Iterator[ShippedSpan]:
        """The spans that carry what the sink lacks, and the true version of what it has altered."""
        for offset in range(0, len(self._absent_records), _PAGE):
            runs = _runs(self._absent_records[offset : offset + _PAGE])
            entries = (
                entry for first, last in runs for entry in entries_between(self._store, first, last + 1)
            )
            for span in whole_spans(self._store, entries, self.result.records):
                yield record_span(self._key.name, span)
        for checkpoint in self._source.checkpoints():
            if checkpoint.size in self._absent_checkpoints:
                yield checkpoint_span(self._key, str(checkpoint))

    def _compare_records(self) -> None:
        result, origin = self.result, self._key.name
        for first, last in _runs(self._missing_records()):
            if last > first:
                which = f"records {first} to {last}"
            else:
                which = f"record {first}"
            result.missing.add(which, last - first + 1)
        for index, _, _, place in self._spool.records(origin, result.records):
            result.foreign.add(f"record {index} is beyond the end of the log: {place}")

    def _missing_records(self) -> Iterator[int]:
        for index, body, stored, _ in self._watch(self._source.entries()):
            if index > self.result.records:
                for gone, _, _, place in self._spool.records(self._key.name, self.result.records, index - 1):
                    self.result.foreign.add(f"record {gone} is gone from the log: {place}")
            self.result.records = index + 1
            true, held, differs = stored if body is None else leaf_hash(body), False, False
            for _, leaf, has_body, place in self._spool.records(self._key.name, index, index):
                if leaf != true:
                    differs = True
                    self.result.altered.add(f"record {index} differs from the log's: {place}")
                elif has_body or body is None:
                    held = True
            if not held:
                self._absent_records.append(index)
                if not differs:
                    yield index

    def _compare_checkpoints(self) -> None:
        result, origin = self.result, self._key.name
        sizes = set()
        keys = {None, str(self._key)}
        for record in self._records_of(Event.KEY_ROTATED):
            keys |= {record.data.rotation.previous} if record.data.rotation else set()
        for checkpoint in self._source.checkpoints():
            size, true = checkpoint.size, str(checkpoint)
            result.checkpoints += 1
            sizes.add(size)
            versions = list(self._spool.notes(origin, size, size))
            for _, note, key, place in versions:
                sent = Checkpoint.parse(note)  # it may have had other cosignatures then
                same = (sent.text, sent.own_signatures) == (checkpoint.text, checkpoint.own_signatures)
                if not same or key not in keys:
                    result.altered.add(f"the checkpoint of size {size} differs from the log's: {place}")
            if not versions:
                result.missing.add(f"the checkpoint of size {size}")
            if all(note != true for _, note, *_ in versions):
                if versions and checkpoint.cosignatures:
                    result.missing.add(f"the cosignatures of the checkpoint of size {size}")
                self._absent_checkpoints.add(size)
        for size, _, _, place in self._spool.notes(origin):
            if size not in sizes:
                result.foreign.add(f"the log has no checkpoint of size {size}: {place}")

    def _compare_spans(self, shared: bool) -> None:
        """People query a sink by names and attributes, so those too must say what the records say."""
        prunings = (record.data.pruning for record in self._records_of(Event.LOG_PRUNED))
        pruned_until = max((nanoseconds(pruning.before) for pruning in prunings if pruning), default=0)
        others = set(self._spool.origins()) - {self._key.name}
        for span, place in self._watch(self._sink.spans()):
            shipped = span.attributes.get(SHIPPED) is True
            if shipped and (span.attributes.get(ORIGIN) in others or _is_carrier(span)):
                continue  # what it carries has been judged, and it claims nothing more
            if span.name == UNRECORDED and not span.attributes:
                continue
            if shipped:
                records = list(self._sink.records_on(span))
            else:
                records = self._named_by(span)
            if records:
                wrong = _disagreements(span, records, may_be_cut=not shipped)
                if wrong:
                    self.result.altered.add(
                        f"the span of record {records[0].id} has another {wrong}: {place}"
                    )
            elif shipped or not (shared or span.end < pruned_until):
                self.result.foreign.add(f"the span {span.name[:80]!r} has no record in the log: {place}")

    def _named_by(self, live: SinkSpan) -> list[Record]:
        """The records whose IDs a live span has, if the log has them all."""
        ids: list[str] = []
        while isinstance(id_ := live.attributes.get(record_attribute(len(ids), "id")), str):
            ids.append(id_)
        entries = (entry for id_ in ids for entry in entries_with(self._store, "id", id_))
        records = [entry.record for entry in entries if entry.record]
        if len(records) != len(ids):
            return []
        return records

    def _name_other_logs(self) -> None:
        for origin, count, place in self._spool.totals():
            if origin != self._key.name:
                self.result.foreign.add(f"{count:,} from another log, {origin[:80]}: {place}", count)

    def _records_of(self, event: Event) -> list[Record]:
        return [entry.record for entry in entries_with(self._store, "event", event) if entry.record]


def _runs(numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
    """The first and last of each stretch of consecutive numbers."""
    run: tuple[int, int] | None = None
    for number in numbers:
        if run and number != run[1] + 1:
            yield run
            run = None
        run = run[0] if run else number, number
    if run:
        yield run


def _is_carrier(span: SinkSpan) -> bool:
    return span.name in CARRIERS and all(map(SHIPPING_ATTRIBUTE.fullmatch, span.attributes))


def _disagreements(span: SinkSpan, records: list[Record], *, may_be_cut: bool) -> str:
    """Only what the span has is compared, since an allow-list may drop any attribute."""
    last, true = records[-1], span_attributes(records)
    envelope = {
        "name": (span.name, last.span.name),
        "trace ID": (span.trace_id.lower(), last.trace_id),
        "span ID": (span.span_id.lower(), last.span_id),
        "end time": (span.end, _end(last)),
    }
    wrong = [name for name, (value, expected) in envelope.items() if value != expected]
    for key, value in span.attributes.items():
        ours = key in true or (key.startswith("maf_audit.") and not SHIPPING_ATTRIBUTE.fullmatch(key))
        cut = may_be_cut and isinstance(value, str) and value and str(true.get(key)).startswith(value)
        if ours and value != true.get(key) and not cut:
            wrong.append(key[:80])
    return ", ".join(wrong[:5])


def _end(record: Record) -> int | None:
    try:
        return nanoseconds(record.time)
    except (ValueError, TypeError):  # the sink's own copy of a record may hold anything
        return None
