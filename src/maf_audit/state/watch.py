"""One watch on the log for all who wait for an answer, on any event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from maf_audit.evidence.errors import AuditError
from maf_audit.log.schema import Table
from maf_audit.log.store import Store
from maf_audit.state.approvals import rows
from maf_audit.state.approvals.request import Request
from maf_audit.state.commit import commit_blocking
from maf_audit.state.logs import ThreadLog

logger = logging.getLogger("maf_audit")

INTERVAL = 0.1
"""Seconds between two looks. While the log does not grow, a look reads one row."""


class _Waiter(NamedTuple):
    loop: asyncio.AbstractEventLoop
    moved: asyncio.Event
    seen: tuple[tuple[str, str], ...]
    """The key of each request, and the state in which the waiter saw it."""

    def wake(self) -> None:
        with suppress(RuntimeError):  # its loop is closed
            self.loop.call_soon_threadsafe(self.moved.set)


class Watch:
    """It only says when to look again: nothing is allowed on its word. It has a thread while anyone waits."""

    def __init__(self, log: ThreadLog) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._waiters: set[_Waiter] = set()
        self._thread: threading.Thread | None = None

    async def until_moved(self, requests: Sequence[Request], seconds: float = float("inf")) -> None:
        """Wait until one of these open requests is in another state or is due, for `seconds` at most."""
        for request in requests:
            if request.terms.expires:
                left = datetime.fromisoformat(request.terms.expires) - datetime.now(UTC)
                seconds = min(seconds, left.total_seconds())
        seen = tuple((request.key, request.state.value) for request in requests)
        waiter = _Waiter(asyncio.get_running_loop(), asyncio.Event(), seen)
        self._add(waiter)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await waiter.moved.wait()
        finally:
            with self._lock:
                self._waiters.discard(waiter)

    def withdraw_all(self) -> None:
        """The worker is closing, so no call of its own will act on an answer. It blocks."""
        with self._lock:
            keys = [key for waiter in self._waiters for key, _ in waiter.seen]
        if keys:
            with suppress(AuditError):  # they expire all the same
                commit_blocking(self._log, partial(rows.withdraw, keys=keys))

    def _add(self, waiter: _Waiter) -> None:
        with self._lock:
            self._waiters.add(waiter)
            if not (self._thread and self._thread.is_alive()):  # a fork leaves it behind
                self._thread = threading.Thread(target=self._run, name="maf-audit-watch", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        journal = self._log.journal
        size, checked, has_warned = -1, set[_Waiter](), False
        while True:
            time.sleep(INTERVAL)
            with self._lock:
                waiters = self._waiters.copy()
                if not waiters:
                    self._thread = None
                    return
            try:
                size, moved = journal.read_blocking(partial(_look, size, waiters, checked))
                checked, has_warned = waiters, False
            except AuditError as error:
                moved = list(waiters) if journal.closed else []
                if not (journal.closed or has_warned):
                    logger.warning("Answers cannot be read just now: %s", error)
                    has_warned = True
            for waiter in moved:
                waiter.wake()


def _look(
    last_size: int, waiters: set[_Waiter], checked: set[_Waiter], store: Store
) -> tuple[int, list[_Waiter]]:
    """The log's size, and those whose request has moved. No request moves without a record."""
    size = store.head().tree.size
    due = waiters - checked if size == last_size else waiters
    states = store.states(Table.APPROVALS, [key for waiter in due for key, _ in waiter.seen])
    return size, [waiter for waiter in due if any(states.get(key) != state for key, state in waiter.seen)]
