"""Requests a page at a time, with their total, and searches of what they show.

A page starts after a position, and not at a number, so nothing is skipped when others leave the list.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from maf_audit.evidence.facts import python_values
from maf_audit.log import request_index
from maf_audit.log.request_index import Position, Selection
from maf_audit.log.signing import Keys
from maf_audit.log.store import Store
from maf_audit.state.approvals import changes, listing, sealed
from maf_audit.state.approvals.listing import ApprovalRequest
from maf_audit.state.approvals.request import SEALED_CALL, SEALED_CHANGE, Request

SEARCH_DEPTH = 10_000
"""How many requests one search opens. Their values are encrypted, so no index can hold them."""
_BATCH = 250

Matcher = Callable[[Request, Mapping[str, Any]], bool]
"""Given a request and its arguments."""


class Browse(NamedTuple):
    """Which requests, in which order. Those that go by their answer come newest first."""

    wanted: Selection
    after: Position | None = None
    matcher: Matcher | None = None
    search_after: Position | None = None
    """Where a search begins, if an earlier one stopped short of the end."""


class Searched(NamedTuple):
    """How far a search looked."""

    skipped: int
    opened: int
    among: int
    stopped_at: Position | None
    """None if it came to the end."""


class Sheet(NamedTuple):
    """One page. It is empty only if `total` is 0."""

    rows: list[tuple[Position, ApprovalRequest]]
    total: int
    earlier: int
    """How many are on the pages before."""
    previous: Position | None
    """The page before starts after this, or with None at the very start."""
    next: Position | None
    searched: Searched | None


class _Listed:
    """The positions that the index selects."""

    def __init__(self, store: Store, wanted: Selection) -> None:
        self._database = store.database
        self._wanted = wanted

    def count(self, after: Position | None = None) -> int:
        return request_index.count(self._database, self._wanted, after, newest_first=self._wanted.by_answer)

    def take(self, after: Position | None, limit: int, *, backwards: bool = False) -> list[Position]:
        newest_first = self._wanted.by_answer != backwards
        return request_index.page(self._database, self._wanted, after, limit, newest_first=newest_first)


class _Found:
    """The positions that a search found, to page through like `_Listed`."""

    def __init__(self, positions: list[Position], *, newest_first: bool) -> None:
        self._positions = positions
        self._newest_first = newest_first

    def count(self, after: Position | None = None) -> int:
        return len(self.take(after, len(self._positions)))

    def take(self, after: Position | None, limit: int, *, backwards: bool = False) -> list[Position]:
        descending = self._newest_first != backwards
        ordered = sorted(self._positions, reverse=descending)
        if after:
            ordered = [each for each in ordered if (each < after if descending else each > after)]
        return ordered[:limit]


def sheet(store: Store, keys: Keys, browse: Browse, size: int) -> Sheet:
    positions: _Listed | _Found = _Listed(store, browse.wanted)
    searched = None
    if browse.matcher:
        positions, searched = _search(store, keys, browse)

    total = positions.count()
    if browse.after:
        left = positions.count(browse.after)
    else:
        left = total
    if left:
        here = positions.take(browse.after, size)
    else:  # the page has emptied, so the last one takes its place
        left = min(total, (total - 1) % size + 1)
        here = positions.take(None, left, backwards=True)[::-1]
    before = []
    if here and left < total:
        before = positions.take(here[0], size + 1, backwards=True)

    by_key = {position[1]: position for position in here}
    requests = listing.shown(store, keys, _rows_at(store, browse, here))
    return Sheet(
        rows=[(by_key[request._row.key], request) for request in requests],
        total=total,
        earlier=total - left,
        previous=before[size] if len(before) > size else None,
        next=here[-1] if here and left > len(here) else None,
        searched=searched,
    )


def next_request(
    store: Store, keys: Keys, browse: Browse, is_wanted: Callable[[ApprovalRequest], bool]
) -> ApprovalRequest | None:
    """The first that is wanted after `browse.after`, or else from the start."""
    listed = _Listed(store, browse.wanted)
    starts = dict.fromkeys([browse.after, browse.search_after])
    positions = chain.from_iterable(listed.take(start, SEARCH_DEPTH) for start in starts)
    for row in _matching(store, keys, browse, list(dict.fromkeys(positions))):
        [request] = listing.shown(store, keys, [row])
        if is_wanted(request):
            return request
    return None


def _search(store: Store, keys: Keys, browse: Browse) -> tuple[_Found, Searched]:
    listed = _Listed(store, browse.wanted)
    opened = listed.take(browse.search_after, SEARCH_DEPTH)
    matches = {row.key for row in _matching(store, keys, browse, opened)}
    found = _Found([each for each in opened if each[1] in matches], newest_first=browse.wanted.by_answer)
    among, left = listed.count(), listed.count(browse.search_after)
    return found, Searched(among - left, len(opened), among, opened[-1] if left > len(opened) else None)


def _matching(store: Store, keys: Keys, browse: Browse, positions: Sequence[Position]) -> Iterator[Request]:
    for start in range(0, len(positions), _BATCH):
        rows = _rows_at(store, browse, positions[start : start + _BATCH])
        if browse.matcher is None:
            yield from rows
            continue
        calls = sealed.opened(keys, store, [row.asked for row in rows if row.keeps_call], SEALED_CALL)
        edits = sealed.opened(keys, store, [row.change for row in rows if row.change], SEALED_CHANGE)
        for row in rows:
            call = calls.get(row.asked.id)
            if call:
                values = sealed.unchecked_arguments(call)
            else:
                values = python_values(row.asked.data.recorded)
            edit = edits.get(row.proposal.id)
            if edit:
                values = {**values, **changes.values_in(edit, "to")}
            if browse.matcher(row, values):
                yield row


def _rows_at(store: Store, browse: Browse, positions: Sequence[Position]) -> list[Request]:
    rows = listing.rows_of(store, [key for _, key in positions])
    return [row for row in rows if listing.is_of(row, browse.wanted.tenant)]
