"""The arithmetic of limits: what a start takes, what an end gives back, and what that adds up to.

The log keeps the same sums in a table. `Totals` keeps them in memory, for `verify` and for policy tests.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal

from msgspec.structs import replace

from maf_audit.evidence.record import Record
from maf_audit.evidence.share import EXACT, Share, exact, length_of, microseconds, window_start
from maf_audit.log.change import Take

_FEWEST_TO_SWEEP = 1000


def takes(shares: Sequence[Share], moment: datetime, start_id: str = "") -> list[Take]:
    """What a start at `moment` asks of the log. A share that is known to be over is taken regardless."""
    at = microseconds(moment)
    return [
        Take(
            share.key,
            start_id,
            at,
            window_start(share, moment),
            length_of(share.window),
            Decimal(share.amount),
            None if share.over else Decimal(share.max),
        )
        for share in shares
    ]


def taken_by(start: Record) -> list[Take]:
    shares = start.data.limits
    return takes(shares, datetime.fromisoformat(start.time), start.id) if shares else []


def gives_back(end: Record) -> bool:
    """Only a call that surely did not run. One whose outcome is unknown may have moved money."""
    return end.data.ran == "no"


def marked(shares: Sequence[Share], totals: Sequence[Decimal]) -> tuple[Share, ...]:
    """`shares`, each saying whether it is over, given the total that its window holds without it."""
    return tuple(
        replace(share, over=EXACT.add(total, exact(share.amount)) > exact(share.max))
        for share, total in zip(shares, totals, strict=True)
    )


@dataclass(slots=True)
class _Window:
    shares: deque[tuple[int, str, Decimal]] = field(default_factory=deque)
    """When each was taken, by which start, and its amount."""
    total: Decimal = Decimal(0)
    ends: int = 0


class Totals:
    """It forgets a share once a call's window has passed it, so it never counts more than the log did."""

    def __init__(self) -> None:
        self._windows: dict[str, _Window] = {}
        self._sweep_at = _FEWEST_TO_SWEEP

    def total(self, take: Take) -> Decimal:
        """What is already in the window of `take`."""
        if (window := self._windows.get(take.key)) is None:
            return Decimal(0)
        while window.shares and window.shares[0][0] < take.since:
            window.total = EXACT.subtract(window.total, window.shares.popleft()[2])
        return window.total

    def add(self, take: Take) -> None:
        if len(self._windows) >= self._sweep_at:
            self._windows = {key: each for key, each in self._windows.items() if each.ends >= take.at}
            self._sweep_at = 2 * len(self._windows) + _FEWEST_TO_SWEEP
        window = self._windows.setdefault(take.key, _Window())
        at = max(take.at, window.shares[-1][0] + 1) if window.shares else take.at
        window.shares.append((at, take.start_id, take.amount))
        window.total, window.ends = EXACT.add(window.total, take.amount), at + take.lasts

    def give_back(self, key: str, start_id: str) -> None:
        window = self._windows.get(key, _Window())
        for back, (at, taker, amount) in enumerate(reversed(window.shares), 1):
            if taker == start_id:
                window.shares[-back] = (at, taker, Decimal(0))
                window.total = EXACT.subtract(window.total, amount)
                return
