"""The counters and totals that a replay may have reached.

Nobody knows whether a new request would have been granted, or what became of an undecided call. So a
replay keeps each possibility, and a later call is decided only if they all agree on it.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from enum import StrEnum

import msgspec

from maf_audit.evidence.decision import Counters
from maf_audit.evidence.record import Record
from maf_audit.evidence.share import EXACT, Share, microseconds
from maf_audit.log.scratch import SpillMap
from maf_audit.state.limits import Totals, amount_of, window_of

_MOST_POSSIBILITIES = 32


class Fate(StrEnum):
    """What becomes of a call in the replay."""

    RUNS = "runs"
    DENIED = "denied"
    WAITS = "waits"
    """For an answer that the log has, or for a halt to end."""
    OPEN = "open"
    """Any of those."""


class _Run(msgspec.Struct, array_like=True, gc=False):
    possible: list[Counters]
    """Empty if there are too many to try."""
    holes: int
    """How often records had been missing when the run began."""
    resumed: list[str]


class PossibleCounters:
    def __init__(self) -> None:
        self._runs = SpillMap(_Run)
        self._shared = SpillMap(str)
        self._holes = 0

    def lack_records(self) -> None:
        self._holes += 1

    def begin(self, start: Record) -> None:
        run_id = start.run_id or ""
        if start.data.counts_with:
            self._shared.put(run_id, start.data.counts_with)
        else:
            self._runs.put(run_id, _Run([Counters()], self._holes, []))
        self.resume(run_id, start.data.resumed_run_id)

    def resume(self, run_id: str | None, asked_in: str | None) -> None:
        run = self._run(run_id)
        if run is None or asked_in in (None, run_id, *run.resumed) or self._run(asked_in) is run:
            return
        run.resumed.append(asked_in or "")
        earlier = self.of(asked_in)
        self._keep(run_id, run, (own.at_least(other) for own in run.possible for other in earlier))

    def of(self, run_id: str | None) -> list[Counters]:
        """Empty if they cannot be told."""
        run = self._run(run_id)
        return run.possible if run else []

    def count(self, run_id: str | None, tool: str, fate: Fate) -> None:
        run = self._run(run_id)
        if run is None or fate is Fate.WAITS:
            return
        possible = []
        for counters in run.possible:
            if fate is not Fate.DENIED:
                possible.append(counters.with_call(tool))
            if fate is not Fate.RUNS:
                possible.append(counters.with_denial())
            if fate is Fate.OPEN:
                possible.append(counters)
        self._keep(run_id, run, possible)

    def _key(self, run_id: str | None) -> str:
        return self._shared.get(run_id or "") or run_id or ""

    def _run(self, run_id: str | None) -> _Run | None:
        run = self._runs.get(self._key(run_id))
        if run and run.holes == self._holes:
            return run
        return None

    def _keep(self, run_id: str | None, run: _Run, possible: Iterable[Counters]) -> None:
        distinct = {(each.denials, *sorted(each.by_tool.items())): each for each in possible}
        if len(distinct) <= _MOST_POSSIBILITIES:
            run.possible = list(distinct.values())
        else:
            run.possible = []
        self._runs.put(self._key(run_id), run)


class PossibleTotals:
    def __init__(self) -> None:
        self._sure, self._maybe = Totals(), Totals()
        self._unknown: dict[str | None, tuple[int, str]] = {}
        """By a limit's ID, or None for all: until when it may have had any amount, and why."""

    def lack(self, limit_id: str | None, until: datetime, why: str) -> None:
        self._unknown[limit_id] = microseconds(until), why

    def add(self, shares: Sequence[Share], moment: datetime, start_id: str, fate: Fate) -> None:
        if fate in (Fate.RUNS, Fate.OPEN):
            for share in shares:
                (self._sure if fate is Fate.RUNS else self._maybe).add(amount_of(share, moment, start_id))

    def cancel(self, keys: Iterable[str], start_id: str) -> None:
        for key in keys:
            self._sure.cancel(key, start_id)
            self._maybe.cancel(key, start_id)

    def bounds(self, share: Share, moment: datetime) -> tuple[Decimal, Decimal, str]:
        """The least and the most that the share's window holds, and why they may differ."""
        window = window_of(share, moment)
        least = self._sure.total(window)
        for limit_id in (share.id, None):
            if limit_id in self._unknown and self._unknown[limit_id][0] >= window.since:
                return least, Decimal("Infinity"), self._unknown[limit_id][1]
        return (
            least,
            EXACT.add(least, self._maybe.total(window)),
            "earlier calls that may or may not have run",
        )
