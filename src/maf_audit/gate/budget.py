"""A run's counters. Parallel calls are judged side by side, and still cannot overspend."""

import asyncio
import threading
from collections import defaultdict
from typing import Any

from maf_audit.evidence.decision import Counters


class Budget:
    """It takes a thread's lock, because a sandbox may make its calls from a loop of its own."""

    def __init__(self) -> None:
        self.counters = Counters()
        self.first_run: str | None = None
        self.paused_again: set[str] = set()
        """The keys of the requests that got an answer before their votes."""
        self._rejections: set[str] = set()
        self._lock = threading.Lock()
        self._policy_locks: defaultdict[asyncio.AbstractEventLoop, asyncio.Lock] = defaultdict(asyncio.Lock)

    def policy_lock(self) -> asyncio.Lock:
        """Where calls take turns at a policy that reads the counters."""
        return self._policy_locks[asyncio.get_running_loop()]

    def count_call(self, seen: Counters | None, tool: str | None) -> bool:
        """Count a call of `tool`, if any. False if the policy has `seen` counters that are now old."""
        with self._lock:
            if seen is not None and seen is not self.counters:
                return False
            if tool is not None:
                self.counters = self.counters.with_call(tool)
            return True

    def give_back(self, tool: str) -> None:
        with self._lock:
            self.counters = self.counters.with_call(tool, -1)

    def count_denial(self) -> None:
        with self._lock:
            self.counters = self.counters.with_denial()

    def count_rejection(self, request_id: str, asked_with: Counters) -> None:
        """A no is a denial, once. It comes on top of those of the run that asked."""
        with self._lock:
            if request_id not in self._rejections:
                self._rejections.add(request_id)
                self.counters = self.counters.at_least(asked_with).with_denial()

    def take_over(self, earlier: Counters) -> None:
        """Carry on from the run that asked for an approval, so that a pause resets nothing."""
        with self._lock:
            self.counters = self.counters.at_least(earlier)


class WatchedCounters(Counters):
    """A policy's copy of the counters, which notes whether the policy looked at them."""

    was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name in Counters.__match_args__:
            vars(self)["was_read"] = True
        return super().__getattribute__(name)

    def __eq__(self, other: object) -> bool:
        return Counters(self.calls, self.denials, self.by_tool) == other
