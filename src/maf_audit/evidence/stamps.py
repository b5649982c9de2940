"""New IDs, and times as records hold them."""

import os
import time
from collections import deque
from datetime import UTC, datetime, timedelta
from functools import lru_cache

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


_random: deque[str] = deque()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.clear)


def random_hex() -> str:
    """128 random bits. They are fetched in bulk, since each fetch hands the GIL to the log's writer."""
    while True:
        try:
            return _random.popleft()
        except IndexError:
            _random.extend(os.urandom(4096).hex(" ", 16).split())


def new_id() -> str:
    """A version 7 UUID. Its time prefix keeps index inserts on one page however large the log is."""
    clock, noise = f"{time.time_ns() // 1_000_000:012x}", random_hex()
    variant = "89ab"[int(noise[3], 16) & 3]
    return f"{clock[:8]}-{clock[8:]}-7{noise[:3]}-{variant}{noise[4:7]}-{noise[7:19]}"


def timestamp(moment: datetime) -> str:
    """UTC at a fixed width, so that timestamps sort as text."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds")[:-6] + "Z"


def now() -> str:
    seconds, fraction = divmod(time.time_ns(), 10**9)
    return f"{_second(seconds)}.{fraction // 1000:06}Z"


@lru_cache(maxsize=1)
def _second(seconds: int) -> str:
    return timestamp(datetime.fromtimestamp(seconds, UTC))[:19]


def nanoseconds(stamp: str) -> int:
    return (datetime.fromisoformat(stamp) - _EPOCH) // _MICROSECOND * 1000
