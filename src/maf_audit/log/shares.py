"""The totals of limits. Each share is a row, with its key's running total before it and after it.

So a window's total is the difference of two rows, however many lie between them, and nothing has to be
deleted as time passes. The sums are made here and not in SQL, since SQLite has no exact decimals.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any, NamedTuple

from maf_audit.evidence.share import EXACT, digits
from maf_audit.log.change import Take
from maf_audit.log.database import Database, Statement

_PAGE = 500
_ZERO = Decimal(0)
_OF_KEY = "FROM maf_audit_shares WHERE key = wanted.column1"


class _Mark(NamedTuple):
    """A key's running total at a time."""

    at: int
    total: Decimal


def lookups(takes: Iterable[Take]) -> list[Statement]:
    """Queries for the first share in the window of each of `takes`, and for the last share of its key."""
    wanted = list(dict.fromkeys((take.key, take.since) for take in takes))
    return [
        (
            "SELECT column1, column2,"
            f" (SELECT opening {_OF_KEY} AND taken >= wanted.column2 ORDER BY taken LIMIT 1),"
            f" (SELECT taken || ' ' || closing {_OF_KEY} ORDER BY taken DESC LIMIT 1)"
            f" FROM (VALUES {', '.join(['(?, ?)'] * len(some))}) AS wanted",
            [*chain(*some)],
        )
        for some in _pages(wanted)
    ]


class Shares:
    """One transaction's view of the table. Calls that share a commit add up in memory."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._first: dict[tuple[str, int], Decimal | None] = {}
        """The running total at the start of each window, if a stored share lies in it."""
        self._last: dict[str, _Mark] = {}
        self._added: defaultdict[str, list[_Mark]] = defaultdict(list)
        """The running total before each share that is not stored yet."""
        self._rows: list[tuple[Any, ...]] = []

    def learn(self, rows: Iterable[Any]) -> None:
        """Take in the answers to `lookups`."""
        for key, since, opening, last in rows:
            self._first[key, since] = None if opening is None else Decimal(opening)
            if last is not None:
                at, closing = last.split()
                self._last.setdefault(key, _Mark(int(at), Decimal(closing)))

    def totals(self, takes: Sequence[Take]) -> list[Decimal]:
        """What is already in the window of each."""
        if unread := [take for take in takes if (take.key, take.since) not in self._first]:
            for query in lookups(unread):
                self.learn(self._database.execute(*query))
        return list(map(self._total, takes))

    def fit(self, takes: Sequence[Take]) -> bool:
        pairs = zip(takes, self.totals(takes), strict=True)
        return all(take.max is None or EXACT.add(total, take.amount) <= take.max for take, total in pairs)

    def add(self, take: Take) -> None:
        """It must have passed `fit`. It is dated after its key's last, so a slow clock gains nothing."""
        last = self._last.get(take.key, _Mark(0, _ZERO))
        now = self._last[take.key] = _Mark(max(take.at, last.at + 1), EXACT.add(last.total, take.amount))
        self._added[take.key].append(_Mark(now.at, last.total))
        self._rows.append(
            (take.key, now.at, take.lasts, take.start_id, digits(last.total), digits(now.total))
        )

    def give_back(self, take: Take) -> None:
        """Empty its row, and lower those after it. They are few: a call that does not run ends at once."""
        self.flush()
        sql = (
            "SELECT taken, start_id, opening, closing FROM maf_audit_shares"
            " WHERE key = ? AND taken >= ? ORDER BY taken"
        )
        less = _ZERO
        for taken, start_id, *totals in self._database.execute(sql, (take.key, take.at)):
            opening, closing = (EXACT.subtract(Decimal(total), less) for total in totals)
            if start_id == take.start_id:
                less, closing = EXACT.subtract(closing, opening), opening
            if less:
                self._database.defer(
                    "UPDATE maf_audit_shares SET opening = ?, closing = ? WHERE key = ? AND taken = ?",
                    (digits(opening), digits(closing), take.key, taken),
                )

    def flush(self) -> None:
        """Send the new rows to the database. What was read is then out of date."""
        for some in _pages(self._rows):
            marks = ", ".join(["(?, ?, ?, ?, ?, ?)"] * len(some))
            self._database.defer(f"INSERT INTO maf_audit_shares VALUES {marks}", [*chain(*some)])
        self._first, self._last, self._added, self._rows = {}, {}, defaultdict(list), []

    def _total(self, take: Take) -> Decimal:
        opening = self._first[take.key, take.since]
        if opening is None:
            opening = next((mark.total for mark in self._added[take.key] if mark.at >= take.since), None)
        return _ZERO if opening is None else EXACT.subtract(self._last[take.key].total, opening)


def drop_expired(database: Database, before: int, now: int) -> None:
    """Delete the shares from `before` that have left their window, in transactions of a page each."""
    old = "taken < ? AND taken + lasts < ?"
    sql = f"SELECT key, taken FROM maf_audit_shares WHERE (key, taken) > (?, ?) AND {old} ORDER BY key, taken"
    after = ("", 0)
    while page := database.execute(f"{sql} LIMIT {_PAGE}", (*after, before, now)):
        with database.writing():
            for row in page:
                database.defer("DELETE FROM maf_audit_shares WHERE key = ? AND taken = ?", row)
        after = page[-1]


def _pages(values: Sequence[Any]) -> Iterable[Sequence[Any]]:
    return (values[offset : offset + _PAGE] for offset in range(0, len(values), _PAGE))
