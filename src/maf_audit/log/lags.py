"""Totals when clocks disagree, as pure functions.

An amount is never dated before the last one of its key, so that a slow clock frees nothing. But then one fast
clock would hold all later amounts in the future with it. Nobody can tell which of the two clocks is wrong,
and nobody has to: once a whole window has passed on the slower one, it has passed.
"""

from collections.abc import Callable
from typing import NamedTuple

from maf_audit.log.change import Window

SKEW = 3600 * 10**6
"""The microseconds by which clocks may differ before a lag is noted."""


class Lag(NamedTuple):
    """When a writer's clock read `dated`, the last amount of a key had the much later date `taken`."""

    dated: int
    taken: int


def is_behind(clock: int, taken: int) -> bool:
    return taken > clock + SKEW


def first_that_counts(window: Window, newest: Lag, last_before: Callable[[int], Lag | None]) -> int:
    """The earliest date that an amount in `window` can have. `last_before` finds a lag by its `dated`."""
    end = window.since + window.lasts
    if is_behind(end, newest.taken):  # so is this caller's clock, which is then that of the lags
        passed = last_before(window.since)
        if not (passed and is_behind(end, passed.taken)):
            passed = None
    else:  # the lags' clock may be another, so only the time between two of them is known to have passed
        passed = last_before(min(window.since, newest.dated - window.lasts))
    if passed:
        return max(window.since, passed.taken + 1)
    return window.since
