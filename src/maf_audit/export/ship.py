"""Sending a log on from where the last acknowledgement left off, and the metrics of doing so."""

import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NoReturn

from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import MeterProvider

from maf_audit.evidence.errors import MafAuditError
from maf_audit.evidence.record import Event, nanoseconds
from maf_audit.export.cursor import Bookmark, Cursor, default_file, whole_page
from maf_audit.export.destinations import Destination
from maf_audit.export.gauges import add_request_gauges
from maf_audit.export.retry import keep_up
from maf_audit.export.spans import (
    Row,
    ShippedSpan,
    checkpoint_span,
    record_span,
    row_of,
    whole_spans,
)
from maf_audit.log.database import Location
from maf_audit.log.source import StoreSource
from maf_audit.log.store import Store, read_store
from maf_audit.telemetry import SCOPE
from maf_audit.telemetry.attributes import EVENT

PAGE = 500
_STILL_COSIGNED = 100
"""Witnesses may cosign a checkpoint after it was sent. This many of the newest are watched for that."""


def _cosigned(store: Store, size: int) -> dict[bytes, str]:
    """The latest cosigned notes up to `size`, by digest."""
    notes = map(str, StoreSource(store).cosigned(0, size, _STILL_COSIGNED))
    return {sha256(note.encode()).digest()[:9]: note for note in notes}


class Shipper:
    """It reads a page, lets go of the log, and only then sends: an outage holds no snapshot open."""

    def __init__(self, location: Location, destination: Destination, cursor_file: Path | None = None) -> None:
        self.location = location
        self.destination = destination
        self.events: Counter[str] = Counter()
        """How many records of each of our events this process has had acknowledged."""
        with read_store(location) as store:
            self._bookmark = Bookmark(store, cursor_file or default_file(store, "ship", destination.address))

    @property
    def cursor(self) -> Cursor:
        return self._bookmark.cursor

    def size(self) -> int:
        with read_store(self.location) as store:
            return store.head().tree.size

    def ship(self, size: int) -> Iterator[int]:
        """Send the log up to `size` records, and their checkpoints. Yields each acknowledged index."""
        while True:
            spans, events, after = self._gather(size)
            if after == self.cursor:
                return
            self.destination.deliver(spans)
            before = self.cursor
            self._bookmark.move(after)
            self.events.update(events)
            yield from range(before.size, after.size)

    def follow(self) -> NoReturn:
        keep_up(
            lambda: deque(self.ship(self.size()), 0), self.destination.poll_seconds, self.destination.report
        )

    def _gather(self, size: int) -> tuple[list[ShippedSpan], list[str], Cursor]:
        """One page, or as many as the destination likes to get at once."""
        spans: list[ShippedSpan] = []
        events: list[str] = []
        at, gathered = self.cursor, 0
        with read_store(self.location) as store:
            self._bookmark.require_same_log(store)
            while True:
                page, rows, at = self._next_page(store, at, size)
                spans += page
                events += (row.record.event for row in rows if row.record and row.record.is_ours)
                gathered += sum(shipped.span.ByteSize() for shipped in page)
                if at.size >= size or gathered >= self.destination.least_bytes:
                    return spans, events, at

    def _next_page(self, store: Store, at: Cursor, size: int) -> tuple[list[ShippedSpan], list[Row], Cursor]:
        key = store.head().key
        end = max(at.size, min(at.size + PAGE, size))
        rows = list(map(row_of, whole_page(store, at.size, end)))
        # A start whose end is on a later page goes with that end, so that their span is sent once.
        due = (span for span in whole_spans(store, rows, size) if span[-1].position < end)
        spans = [record_span(key.name, span) for span in due]
        notes = StoreSource(store).notes(at.checkpoint + 1, end + 1)
        spans += (checkpoint_span(key, note) for _, note in notes)
        last_hash = rows[-1].hash if rows else at.last_hash
        late = (note for digest, note in _cosigned(store, at.checkpoint).items() if digest not in at.cosigned)
        spans += (checkpoint_span(key, note) for note in late)
        last = notes[-1][0] if notes else at.checkpoint
        return spans, rows, Cursor(at.origin, end, last_hash, last, tuple(_cosigned(store, last)))


def add_gauges(provider: MeterProvider, shipper: Shipper) -> None:
    """They read the log themselves, so they go on while the shipper waits for its endpoint."""

    def lag(_: CallbackOptions) -> Iterator[Observation]:
        with suppress(MafAuditError):  # the shipper reports a log that cannot be read
            shipped = shipper.cursor.size
            yield Observation(shipper.size() - shipped)

    def age(_: CallbackOptions) -> Iterator[Observation]:
        with suppress(MafAuditError), read_store(shipper.location) as store:
            if last := store.last_checkpoint():
                yield Observation(max(0, time.time_ns() - nanoseconds(last[1])) / 1e9)

    def records(_: CallbackOptions) -> Iterator[Observation]:
        # With the zeros, since Prometheus sees no increase in a series that begins at 1.
        return (Observation(shipper.events[event], {EVENT: event.value}) for event in Event)

    meter = provider.get_meter(SCOPE)
    meter.create_observable_counter("maf_audit.ship.records", [records], "{record}", "Records shipped")
    meter.create_observable_gauge("maf_audit.ship.lag", [lag], "{record}", "Records not yet acknowledged")
    meter.create_observable_gauge("maf_audit.ship.checkpoint.age", [age], "s", "Age of the last checkpoint")
    add_request_gauges(provider, shipper.location)
