"""Following a log: each matching record at least once, in order, from where a cursor left off."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from maf_audit.export.cursor import Bookmark, Cursor, whole_page
from maf_audit.export.retry import Report
from maf_audit.log.database import Location
from maf_audit.log.source import Query, StoreSource
from maf_audit.log.store import Store, read_store
from maf_audit.review.phrases import count_text
from maf_audit.review.sources import LoggedRecord, decode_entries
from maf_audit.tlog.merkle import leaf_hash

PAGE = 500
POLL_SECONDS = 1.0


class Feed:
    """It reads a page and lets go of the log before it hands the page on: a slow reader holds up nobody."""

    def __init__(self, location: Location, wanted: Query, cursor_file: Path | None, report: Report) -> None:
        """`wanted.since` says only where a new feed begins: "2h ago" must skip nothing after an outage."""
        self.location = location
        self.met_damage = False
        self._wanted = replace(wanted, since=None)
        self._report = report
        with read_store(location) as store:
            self._bookmark = Bookmark(store, cursor_file)
            if wanted.since and not self.cursor.size:
                self._begin_at(store, wanted.since)

    @property
    def cursor(self) -> Cursor:
        return self._bookmark.cursor

    def pages(self) -> Iterator[list[LoggedRecord]]:
        """What is new. The cursor passes a page once the next one is asked for."""
        size = None
        while size is None or self.cursor.size < size:
            with read_store(self.location) as store:
                self._bookmark.require_same_log(store)
                size = store.head().tree.size if size is None else size
                entries = whole_page(store, self.cursor.size, min(self.cursor.size + PAGE, size))
                source = StoreSource(store)
            steps = list(decode_entries(source, (e for e in entries if e.body is not None), self._wanted))
            for problem in source.problems:
                self.met_damage = True
                self._report(f"{problem}.")
            if pruned := sum(entry.body is None for entry in entries):
                self._report(f"Passed over {count_text(pruned, 'pruned record')}.")
            if steps:
                yield steps
            if entries:
                self._move(entries[-1].position + 1, entries[-1].hash)

    def acknowledge(self, step: LoggedRecord) -> None:
        """Move past a record of the current page now, so that a restart does not repeat it."""
        self._move(step.position + 1, leaf_hash(step.body))

    def _begin_at(self, store: Store, since: str) -> None:
        first = next(StoreSource(store).find(Query(since=since)), None)
        if size := first.position if first else store.head().tree.size:
            self._move(size, whole_page(store, size - 1, size)[0].hash)

    def _move(self, size: int, last_hash: bytes | None) -> None:
        if size != self.cursor.size:
            self._bookmark.move(Cursor(self.cursor.origin, size, last_hash or b""))
