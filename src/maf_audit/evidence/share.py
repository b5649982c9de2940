"""What a call takes of a limit: an exact amount, under a key, for a window of time."""

import re
from datetime import UTC, datetime, time, timedelta
from decimal import Context, Decimal, DecimalException, Inexact, InvalidOperation
from functools import lru_cache
from typing import Literal
from zoneinfo import ZoneInfo

import msgspec

from maf_audit.evidence.durations import duration

DIGITS = 30
"""The most that an amount has before its point, and after it."""
EXACT = Context(prec=4 * DIGITS, traps=[Inexact, InvalidOperation])
"""For all sums. A thread's own context rounds to 28 digits, or to whatever the application has set."""
LONGEST_WINDOW = timedelta(days=3650)
SEALED = "sealed"
"""In a record, the `amount` of a share that would disclose a sealed value."""

_SMALLEST = Decimal(f"1e-{DIGITS}")
_PLAIN = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_CALENDAR = {"day": timedelta(days=2), "month": timedelta(days=32)}
"""Longer than any day or month, whatever the clocks do."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class Share(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """It repeats its limit's terms, so that the records alone are enough to add the totals up again."""

    id: str
    """The limit's."""
    key: str
    """Names the total: a keyed digest of the limit's ID and meaning, and of this call's `per` values."""
    amount: str
    max: str
    window: str
    zone: str | None = None
    decision: Literal["deny", "require_approval"] = "deny"
    enforced: bool = True
    over: bool = False
    """With this call, the total would pass `max`."""
    former_key: str | None = None
    """The key that the call would have had in format 2, which did not see its defaults."""
    carried: str = "0"
    """What format 2 added up under `former_key`, as far as the window holds it. It counts in the total."""


def exact(value: object) -> Decimal:
    """`value` as an amount. The ValueError completes "the amount ...", and does not quote it."""
    if isinstance(value, str) and len(value) <= 4 * DIGITS and _PLAIN.fullmatch(value):
        value = Decimal(value)
    elif isinstance(value, float):
        value = Decimal(repr(value))  # 0.1 as it was written, not as the nearest double
    if isinstance(value, bool) or not isinstance(value, int | Decimal):
        raise ValueError("is missing" if value is None else "is no number")
    if isinstance(value, Decimal) and not value.is_finite():
        raise ValueError("is not finite")
    if value < 0:
        raise ValueError("is negative")
    if value >= 10**DIGITS:  # before anything spells it out: 1e999999999 has a billion digits
        raise ValueError(f"has over {DIGITS} digits")
    try:
        return EXACT.normalize(EXACT.quantize(value, _SMALLEST)).copy_abs()
    except DecimalException:
        raise ValueError(f"has over {DIGITS} digits after the point") from None


def digits(amount: Decimal) -> str:
    """`amount` with no exponent."""
    return f"{amount:f}"


def microseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


@lru_cache(maxsize=256)
def length_of(window: str) -> int:
    """The most microseconds for which a share counts. Raises ValueError if `window` is none."""
    if window in _CALENDAR:
        return _CALENDAR[window] // _MICROSECOND
    length = duration(window)
    if not length or length > LONGEST_WINDOW:
        raise ValueError("window must be day, month, or a length of up to ten years, such as 30m, 24h or 7d")
    return length // _MICROSECOND


def zone_of(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        raise ValueError(
            f"{name[:60]!r} is no time zone such as Europe/Berlin, or this machine has no tzdata"
        ) from None


def window_start(share: Share, moment: datetime) -> int:
    """The first microsecond whose shares count against a call at `moment`."""
    if share.window not in _CALENDAR:
        return microseconds(moment) - length_of(share.window) + 1
    zone = zone_of(share.zone) if share.zone else UTC
    day = moment.astimezone(zone).date()
    # Where the clocks skip or repeat midnight, Python takes the moment at which the date changes.
    return microseconds(datetime.combine(day if share.window == "day" else day.replace(day=1), time(), zone))
