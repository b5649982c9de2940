"""Sending a log to an OTLP endpoint, from where the last acknowledgement left off."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from maf_audit.export import cursor
from maf_audit.export.cursor import Cursor
from maf_audit.export.delivery import Delivery
from maf_audit.export.spans import Shipped, checkpoint_span, read_rows, record_span, whole_spans
from maf_audit.log.database import Location, StoreError
from maf_audit.log.signing import Contradiction
from maf_audit.log.store import Store, read_store

PAGE = 500


class Shipper:
    """It reads a page, lets go of the log, and only then sends: an outage holds no snapshot open."""

    def __init__(self, location: Location, delivery: Delivery, cursor_file: Path | None = None) -> None:
        self.location = location
        self._delivery = delivery
        with read_store(location) as store:
            self._path = cursor_file or cursor.default_path(store, delivery.settings.name)
            self.cursor = cursor.load(self._path, store.head().key.name)
        cursor.save(self._path, self.cursor)  # if it cannot be kept, say so before anything is sent

    def size(self) -> int:
        with read_store(self.location) as store:
            return store.head().tree.size

    def ship(self, size: int) -> Iterator[int]:
        """Send the log up to `size` records, and their checkpoints. Yields each index that is dealt with."""
        while True:
            with read_store(self.location) as store:
                self._require_same_log(store)
                spans, after = self._next_page(store, size)
            if after == self.cursor:
                return
            self._delivery.deliver(spans)
            cursor.save(self._path, after)
            before, self.cursor = self.cursor, after
            yield from range(before.size, after.size)

    def follow(self, interval: float) -> NoReturn:
        failure = None
        while True:
            try:
                for _ in self.ship(self.size()):
                    pass
                failure = None
            except StoreError as error:
                if not error.transient:
                    raise
                if failure != str(error):
                    self._delivery.report(f"{error}. Trying again.")
                failure = str(error)
            time.sleep(interval)

    def _next_page(self, store: Store, size: int) -> tuple[list[Shipped], Cursor]:
        key, at = store.head().key, self.cursor
        end = max(at.size, min(at.size + PAGE, size))
        rows = read_rows(store, "idx >= ? AND idx < ?", at.size, end)
        if len(rows) != end - at.size:
            raise Contradiction(
                f"{store.database.name} lacks a record between {at.size} and {end - 1}. "
                "Run `maf-audit verify`."
            )
        # A start whose end is on a later page goes with that end, so that their span is sent once.
        due = (span for span in whole_spans(store, rows, size) if span[-1].position < end)
        spans = [record_span(key.name, span) for span in due]
        sql = "SELECT size, note FROM maf_audit_checkpoints WHERE size > ? AND size <= ? ORDER BY size"
        notes = store.database.execute(sql, (at.checkpoint, end))
        spans += (checkpoint_span(key, str(note)) for _, note in notes)
        last_hash = rows[-1].hash if rows else at.last_hash
        return spans, Cursor(at.origin, end, last_hash, notes[-1][0] if notes else at.checkpoint)

    def _require_same_log(self, store: Store) -> None:
        at = self.cursor
        last = [row.hash for row in read_rows(store, "idx = ?", at.size - 1)]
        if store.head().key.name != at.origin or (at.size and last != [at.last_hash]):
            raise Contradiction(
                f"{store.database.name} is no longer the log whose first {at.size:,} records were shipped: "
                "it was restored from a backup, replaced or changed. `maf-audit reconcile` shows how it "
                f"differs from a sink. To ship it from its start, delete {self._path}."
            )
