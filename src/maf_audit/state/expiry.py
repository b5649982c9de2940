"""Closing the requests whose time is up, though nobody comes back to them, and later erasing their calls."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.stamps import nanoseconds, now
from maf_audit.log import request_index
from maf_audit.log.journal import Journal
from maf_audit.log.signing import Keys
from maf_audit.log.store import Store
from maf_audit.state.approvals import rows
from maf_audit.state.approvals.listing import rows_of
from maf_audit.state.approvals.request import Request
from maf_audit.state.commit import commit_blocking
from maf_audit.state.logs import ThreadLog
from maf_audit.telemetry.live import Telemetry

P = ParamSpec("P")
T = TypeVar("T")

logger = logging.getLogger("maf_audit")

INTERVAL = 60
"""Seconds between two looks for the requests of other processes."""

_BATCH = 200  # agents wait while a transaction holds the lock


class Expiry:
    """It has no thread until it is first asked to `watch`."""

    def __init__(self, journal: Journal, telemetry: Telemetry) -> None:
        self._journal = journal
        self._log = ThreadLog(journal, telemetry)
        self._next = float("inf")
        self._woken = threading.Event()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopped = False

    def watch(self, due: str) -> None:
        """Look again at the time `due`, or sooner."""
        at = min(nanoseconds(due) / 1e9, time.time() + INTERVAL)
        if at >= self._next and self._thread and self._thread.is_alive():
            return
        with self._lock:
            self._next = min(self._next, at)
            if not (self._stopped or (self._thread and self._thread.is_alive())):  # a fork leaves it behind
                self._woken = threading.Event()
                self._thread = threading.Thread(target=self._run, name="maf-audit-expiry", daemon=True)
                self._thread.start()
            self._woken.set()

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()
        if self._thread:
            self._thread.join(1)

    def sweep(self) -> int:
        """Close all that are overdue, and return how many this call closed. It blocks."""
        count = 0
        while not self._stopped and (overdue := self._journal.query(self._overdue)):
            count += commit_blocking(self._log, partial(rows.expire, keys=[each.key for each in overdue]))
        return count

    def read(self, find: Callable[Concatenate[Store, Keys, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """`find` in the log, once nothing there is overdue. It blocks."""

        def found(store: Store) -> T:
            return find(store, self._journal.keys, *args, **kwargs)

        for result in self._journal.query(lambda store: [] if self._overdue(store) else [found(store)]):
            return result  # as a rule nothing is, and one connection does for both
        self.sweep()
        return self._journal.query(found)

    def _overdue(self, store: Store) -> list[Request]:
        """Some of them. If there are none, watch for the next."""
        at, first = now(), request_index.next_due(store.database, 1)
        if first and first[0][0] <= at:
            keys = [key for due, key in request_index.next_due(store.database, _BATCH) if due <= at]
            return [row for row in rows_of(store, keys) if row.is_due]
        if first:
            self.watch(first[0][0])
        return []

    def _run(self) -> None:
        while not (self._stopped or self._journal.closed):
            if self._woken.wait(min(INTERVAL, max(0, self._next - time.time()))):
                self._woken.clear()
                continue
            with self._lock:
                self._next = time.time() + INTERVAL
            try:
                self.sweep()
            except AuditError as error:
                if not (self._stopped or self._journal.closed):
                    logger.warning("Overdue requests were not closed this time: %s", error)
