"""A length of time as people write it: in a rule's terms, in a limit's window and on the command line."""

import re
from datetime import timedelta

_WRITTEN = re.compile(r"([0-9]{1,9}) ?([smhdw])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_MOST_SECONDS = timedelta.max.days * 86_400


def duration(text: str) -> timedelta | None:
    """What `90s`, `30m`, `4h`, `7d` or `2w` stands for. None for other text. Callers set their own bounds."""
    found = _WRITTEN.fullmatch(text.strip())
    if found is None:
        return None
    return timedelta(seconds=min(int(found[1]) * _SECONDS[found[2]], _MOST_SECONDS))
