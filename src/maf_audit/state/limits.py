"""Limits: their totals, and what a start adds to them. `charges` holds a call against them."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from maf_audit.evidence.events import Event
from maf_audit.evidence.record import Record
from maf_audit.evidence.share import EXACT, Share, exact, length_of, microseconds, window_start
from maf_audit.log.change import AddAmount, CancelAmount, NoteClock, TotalAtMost, Window
from maf_audit.log.lags import Lag, first_that_counts, is_behind
from maf_audit.log.totals import StoredTotals
from maf_audit.state.commit import Attempt

if TYPE_CHECKING:  # `verify` loads no policy
    from maf_audit.policy.judge import Charge

STOPS = (Event.TOOL_DENIED, Event.APPROVAL_REQUESTED)

_FEWEST_TO_SWEEP = 1000


def is_over(share: Share, total: Decimal) -> bool:
    return total > _room(share)


def _room(share: Share) -> Decimal:
    """The most that the total under its key may be, for the share to fit."""
    return EXACT.subtract(_allowance(share.max, share.carried), exact(share.amount))


@lru_cache(maxsize=256)  # a limit's terms are the same for call after call
def _allowance(maximum: str, carried: str) -> Decimal:
    return EXACT.subtract(exact(maximum), exact(carried))


def window_of(share: Share, moment: datetime) -> Window:
    return Window(share.key, window_start(share, moment), length_of(share.window))


# In the log.


async def read_totals(attempt: Attempt, charges: Sequence["Charge"], moment: datetime) -> list[Decimal]:
    windows = [window_of(charge.share, moment) for charge in charges]
    return await attempt.log.read(lambda store: StoredTotals(store.database).totals(windows))


def take(attempt: Attempt, start: Record, charges: Sequence["Charge"]) -> None:
    """Add the shares of `start` to their totals. One that it does not call over must still fit."""
    moment = datetime.fromisoformat(start.time)
    for share, _ in charges:  # the record's own may have its amount sealed
        attempt.effects.append(amount_of(share, moment, start.id))
        if not share.over:
            attempt.conditions.append(TotalAtMost(window_of(share, moment), _room(share)))


def note_clocks(attempt: Attempt) -> None:
    attempt.effects += (clock for record in attempt.records for clock in clocks_of(record))


def clocks_of(stopped: Record) -> list[NoteClock]:
    """For a call that a limit denies or asks about. A key that is full must still see time pass."""
    if stopped.event not in STOPS:
        return []
    at = microseconds(datetime.fromisoformat(stopped.time))
    return [NoteClock(share.key, stopped.id, at) for share in stopped.data.limits if share.over]


def amount_of(share: Share, moment: datetime, start_id: str = "") -> AddAmount:
    return AddAmount(
        share.key, start_id, microseconds(moment), length_of(share.window), Decimal(share.amount)
    )


def gives_back(end: Record) -> bool:
    """Only a call that surely did not run. One whose outcome is unknown may have moved money."""
    return end.data.ran == "no"


def given_back(start: Record, end: Record) -> list[CancelAmount]:
    if not (start.data.limits and gives_back(end)):
        return []
    at = microseconds(datetime.fromisoformat(start.time))
    return [CancelAmount(share.key, start.id, at) for share in start.data.limits]


# In memory, for `verify` and for trials of a policy.


class _Taken(NamedTuple):
    at: int
    ends: int
    start_id: str
    amount: Decimal


@dataclass(slots=True)
class _Running:
    amounts: deque[_Taken] = field(default_factory=deque)
    total: Decimal = Decimal(0)
    last: int = 0
    """The date of the newest amount, also once that is forgotten."""
    ends: int = 0
    lags: list[Lag] = field(default_factory=list)
    """In the order of their dates."""

    def drop_oldest(self) -> None:
        self.total = EXACT.subtract(self.total, self.amounts.popleft().amount)

    def last_lag_before(self, dated: int) -> Lag | None:
        place = bisect_left(self.lags, (dated,))
        if not place:
            return None
        return self.lags[place - 1]


class Totals:
    """It forgets an amount once a call's window has passed it, so it never counts more than the log did."""

    def __init__(self) -> None:
        self._by_key: dict[str, _Running] = {}
        self._sweep_at = _FEWEST_TO_SWEEP

    def total(self, window: Window) -> Decimal:
        running = self._by_key.get(window.key)
        if running is None:
            return Decimal(0)
        since = window.since
        if running.lags:
            since = first_that_counts(window, running.lags[-1], running.last_lag_before)
        while running.amounts and running.amounts[0].at < since:
            running.drop_oldest()
        return running.total

    def add(self, new: AddAmount, *, notes_clock: bool = True) -> None:
        if len(self._by_key) >= self._sweep_at:
            self._by_key = {key: each for key, each in self._by_key.items() if each.ends >= new.at}
            self._sweep_at = 2 * len(self._by_key) + _FEWEST_TO_SWEEP
        running = self._by_key.setdefault(new.key, _Running())
        at = running.last = max(new.at, running.last + 1)
        running.amounts.append(_Taken(at, at + new.lasts, new.record_id, new.amount))
        running.total = EXACT.add(running.total, new.amount)
        running.ends = at + new.lasts
        if notes_clock:
            self.note_clock(NoteClock(new.key, new.record_id, new.at))

    def drop_ended(self, now: int) -> None:
        """Forget what has outlasted its own window. The log may do so too, before a longer one counts it."""
        for key, running in list(self._by_key.items()):
            while running.amounts and running.amounts[0].ends < now:
                running.drop_oldest()
            if not running.amounts:
                del self._by_key[key]

    def note_clock(self, seen: NoteClock) -> None:
        running = self._by_key.get(seen.key)
        if running and is_behind(seen.at, running.last):
            insort(running.lags, Lag(seen.at, running.last))
        elif running and running.lags:
            running.last = max(running.last, seen.at)

    def cancel(self, key: str, start_id: str) -> None:
        running = self._by_key.get(key, _Running())
        for back, taken in enumerate(reversed(running.amounts), 1):
            if taken.start_id == start_id:
                running.amounts[-back] = taken._replace(amount=Decimal(0))
                running.total = EXACT.subtract(running.total, taken.amount)
                return
