"""Sending a log on from where the last acknowledgement left off, and the metrics of doing so."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, NoReturn

from msgspec.structs import replace
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import MeterProvider

from maf_audit.evidence.errors import MafAuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.stamps import nanoseconds
from maf_audit.export.destinations import Destination
from maf_audit.export.gauges import add_request_gauges
from maf_audit.export.spans import (
    DecodedEntry,
    ShippedSpan,
    checkpoint_span,
    decoded,
    record_span,
    whole_spans,
)
from maf_audit.log.database import Location
from maf_audit.log.follow import Cursor, Follower, default_cursor_file, keep_up, next_page
from maf_audit.log.source import StoreSource
from maf_audit.log.store import Store, read_store
from maf_audit.telemetry import SCOPE
from maf_audit.telemetry.attributes import EVENT

_STILL_COSIGNED = 100
"""Witnesses may cosign a checkpoint after it was sent. This many of the newest are watched for that."""


def _cosigned(store: Store, size: int) -> dict[bytes, str]:
    """The latest cosigned notes up to `size`, by digest."""
    notes = map(str, StoreSource(store).cosigned(0, size, _STILL_COSIGNED))
    return {sha256(note.encode()).digest()[:9]: note for note in notes}


class _Shipment(NamedTuple):
    spans: list[ShippedSpan]
    events: list[str]
    """Of those of its records that are ours."""
    indexes: range


class Shipper:
    def __init__(self, location: Location, destination: Destination, cursor_file: Path | None = None) -> None:
        self.location = location
        self.destination = destination
        self.events: Counter[str] = Counter()
        """How many records of each of our events this process has had acknowledged."""
        self.shipped = 0
        """How many records of any kind."""
        if cursor_file is None:  # a named one goes by the address alone, and so outlasts an API key
            cursor_file = default_cursor_file(location, "ship", destination.address + destination.tenant)
        self._follower = Follower(location, cursor_file, f"ship {destination.address}")

    @property
    def cursor(self) -> Cursor:
        return self._follower.cursor

    def size(self) -> int:
        with read_store(self.location) as store:
            return store.head().tree.size

    def ship(self) -> Iterator[int]:
        """Send the records and checkpoints that are new. Yields each acknowledged index."""
        if self._is_lost():
            self.destination.report(
                f"{self.destination.name} lacks what was last shipped there. Sending the log from its start."
            )
            self._follower.begin_again()
        for shipment in self._follower.batches(self._gather, self._with_last_object):
            self.destination.deliver(shipment.spans)
            self.events.update(shipment.events)
            self.shipped += len(shipment.indexes)
            yield from shipment.indexes

    def follow(self) -> NoReturn:
        keep_up(self._catch_up, self.destination.report, self.destination.poll_seconds)

    def _catch_up(self) -> None:
        for _ in self.ship():
            pass

    def _is_lost(self) -> bool:
        return self.cursor.size > 0 and self.destination.lacks(self.cursor.last_object)

    def _with_last_object(self, after: Cursor) -> Cursor:
        """If the sink was made anew during this delivery, the old name stays, and the next pass misses it."""
        if self._is_lost():
            return after
        return replace(after, last_object=self.destination.last_object or after.last_object)

    def _gather(self, store: Store, start: Cursor, size: int) -> tuple[_Shipment, Cursor]:
        """One page, or as many as the destination likes to get at once."""
        spans: list[ShippedSpan] = []
        events: list[str] = []
        at, gathered = start, 0
        while True:
            page, at = next_page(store, at, size)
            entries = list(map(decoded, page))
            events += (entry.record.event for entry in entries if entry.record and entry.record.is_ours)
            checkpoints, at = _checkpoint_spans(store, at)
            added = _record_spans(store, entries, at.size, size) + checkpoints
            spans += added
            gathered += sum(shipped.span.ByteSize() for shipped in added)
            if at.size >= size or gathered >= self.destination.least_bytes:
                return _Shipment(spans, events, range(start.size, at.size)), at


def _record_spans(store: Store, page: list[DecodedEntry], page_end: int, size: int) -> list[ShippedSpan]:
    """A start whose end is on a later page goes with that end, so that their span is sent once."""
    origin = store.head().key.name
    due = (span for span in whole_spans(store, page, size) if span[-1].position < page_end)
    return [record_span(origin, span) for span in due]


def _checkpoint_spans(store: Store, at: Cursor) -> tuple[list[ShippedSpan], Cursor]:
    """The new checkpoints up to the cursor and those with new cosignatures, and the cursor after them."""
    new = StoreSource(store).notes(at.checkpoint + 1, at.size + 1)
    notes = [note for _, note in new]
    notes += (note for digest, note in _cosigned(store, at.checkpoint).items() if digest not in at.cosigned)
    last = new[-1][0] if new else at.checkpoint
    key = store.head().key
    spans = [checkpoint_span(key, note) for note in notes]
    return spans, replace(at, checkpoint=last, cosigned=tuple(_cosigned(store, last)))


def add_gauges(provider: MeterProvider, shipper: Shipper) -> None:
    """They read the log themselves, so they go on while the shipper waits for its endpoint."""

    def lag(_: CallbackOptions) -> Iterator[Observation]:
        with suppress(MafAuditError):  # the shipper reports a log that cannot be read
            shipped = shipper.cursor.size
            yield Observation(shipper.size() - shipped)

    def age(_: CallbackOptions) -> Iterator[Observation]:
        with suppress(MafAuditError), read_store(shipper.location) as store:
            last = store.last_checkpoint()
            if last:
                yield Observation(max(0, time.time_ns() - nanoseconds(last[1])) / 1e9)

    def records(_: CallbackOptions) -> Iterator[Observation]:
        # With the zeros, since Prometheus sees no increase in a series that begins at 1.
        return (Observation(shipper.events[event], {EVENT: event.value}) for event in Event)

    meter = provider.get_meter(SCOPE)
    meter.create_observable_counter("maf_audit.ship.records", [records], "{record}", "Records shipped")
    meter.create_observable_gauge("maf_audit.ship.lag", [lag], "{record}", "Records not yet acknowledged")
    meter.create_observable_gauge("maf_audit.ship.checkpoint.age", [age], "s", "Age of the last checkpoint")
    add_request_gauges(provider, shipper.location)
