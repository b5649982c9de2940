"""Waiting on an event loop for the log's writer."""

import asyncio
from collections.abc import Callable
from contextvars import Context

Woken = asyncio.Future[None]


class Waits:
    """The waits of one loop for one writer. They share a timer, and those that begin together share a call.

    A timer for each would cost more than encoding the record that it waits for.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, timeout: float, hurry: Callable[[], None]) -> None:
        self._loop = loop
        self._timeout = timeout
        self._hurry_writer = hurry
        self._deadlines: dict[Woken, float] = {}
        """Earliest first, since every wait is as long."""
        self._has_timer = False
        self._will_hurry = False

    def begin(self) -> Woken:
        """A future that is done after the timeout at the latest. Give it to `end` in any case."""
        woken = self._loop.create_future()
        self._deadlines[woken] = deadline = self._loop.time() + self._timeout
        if not self._has_timer:
            self._set_timer(deadline)
        return woken

    def end(self, woken: Woken) -> None:
        del self._deadlines[woken]

    def hurry_soon(self) -> None:
        """Ask for a commit after the tasks that are ready have run, so that they share one flush."""
        if not self._will_hurry:
            self._loop.call_soon(self._hurry)
            self._will_hurry = True

    def _hurry(self) -> None:
        self._will_hurry = False
        self._hurry_writer()

    def _set_timer(self, deadline: float) -> None:
        # It outlasts the wait that sets it, so it must not keep that run's context alive.
        self._loop.call_at(deadline, self._expire, deadline, context=Context())
        self._has_timer = True

    def _expire(self, due: float) -> None:
        self._has_timer, now = False, max(due, self._loop.time())  # a coarse clock lets a timer go off early
        for woken, deadline in self._deadlines.copy().items():
            if deadline > now:
                self._set_timer(deadline)
                return
            wake(woken)


def wake(*futures: Woken) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
