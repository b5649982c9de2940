"""Dropping the shares of limits that no policy in the log can count any more.

A row has the length of its window, and not its limit's ID. So it stays for the longest window of any limit
that has had one of that length.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cache

from maf_audit.evidence.errors import PolicyError
from maf_audit.evidence.record import decode
from maf_audit.evidence.share import LONGEST_WINDOW, length_of, microseconds
from maf_audit.log.lags import SKEW
from maf_audit.log.schema import Table
from maf_audit.log.source import Query, StoreSource
from maf_audit.log.store import Store
from maf_audit.log.totals import drop_amounts
from maf_audit.policy.rules import Rules, recording_of

_LONGEST = length_of(f"{LONGEST_WINDOW.days}d")


@dataclass(frozen=True)
class Windows:
    """What the log's policies count."""

    by_limit: tuple[frozenset[int], ...]
    """The lengths that each limit's window has had."""
    may_sum_sealed: bool

    @property
    def longest(self) -> int:
        return max(map(max, self.by_limit), default=_LONGEST)

    def kept_for(self, lasts: int) -> int:
        """In microseconds, for a share whose own window is `lasts` long."""
        longest_of_each = (max(lengths) for lengths in self.by_limit if lasts in lengths)
        return max(longest_of_each, default=max(lasts, self.longest)) + SKEW


def windows_in(store: Store) -> Windows:
    by_limit: defaultdict[str, set[int]] = defaultdict(set)
    seals = sums = False  # of any two policies, since they may be combined
    for text in _texts(store):
        try:
            rules = Rules(text)
        except PolicyError:  # an earlier release took it, and it may count anything
            return Windows((), may_sum_sealed=True)
        seals |= any(entry.sealed or entry.facts for entry in recording_of(rules))
        for limit in rules.limits:
            by_limit[limit.id].add(length_of(limit.terms.window))
            sums |= limit.sum is not None
    return Windows(tuple(map(frozenset, by_limit.values())), seals and sums)


def drop_uncounted(store: Store, windows: Windows, now: datetime, before: datetime) -> None:
    """Of those that were taken before `before`. A record of `now` or later must allow it."""
    latest, present = microseconds(before), microseconds(now)
    drop_amounts(store.database, cache(lambda lasts: min(latest, present - windows.kept_for(lasts))))


def _texts(store: Store) -> Iterator[str]:
    for _, _, record_id in store.state_rows(Table.POLICIES):
        for entry in StoreSource(store).find(Query(equal={"id": record_id.decode(errors="replace")})):
            policy = None
            if entry.body:
                policy = decode(entry.body).data.policy
            if policy:
                yield policy.text
