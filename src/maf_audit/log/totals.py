"""Running totals. Each amount is a row, with its key's total before it and after it.

So a window's total is the difference of two rows, however many lie between them, and nothing has to be
deleted as time passes. The sums are made here and not in SQL, since SQLite has no exact decimals.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import Any, NamedTuple

from maf_audit.evidence.share import EXACT, digits
from maf_audit.log.change import AddAmount, CancelAmount, NoteClock, Window
from maf_audit.log.database import Database, Statement
from maf_audit.log.lags import Lag, first_that_counts, is_behind
from maf_audit.log.schema import Table

_PAGE = 500
_ZERO = Decimal(0)
_END_OF_TIME = 2**62
_OF_KEY = f"FROM {Table.TOTALS} WHERE key = wanted.column1"


class StoredAmount(NamedTuple):
    """A row as it is stored. Whoever edits the database can put anything in it."""

    key: str
    at: int
    lasts: int
    record_id: str
    opening: str
    closing: str


class _Mark(NamedTuple):
    """A key's running total at a time."""

    at: int
    total: Decimal


def lookups(windows: Iterable[Window]) -> list[Statement]:
    """Queries for the first amount in each window, the last amount of its key, and whether that has lags."""
    return [
        (
            "SELECT column1, column2, column3,"
            f" (SELECT opening {_OF_KEY} AND taken >= wanted.column2 ORDER BY taken LIMIT 1),"
            f" (SELECT taken || ' ' || closing {_OF_KEY} ORDER BY taken DESC LIMIT 1),"
            f" EXISTS (SELECT 1 FROM {Table.LAGS} WHERE key = wanted.column1)"
            f" FROM (VALUES {', '.join(['(?, ?, ?)'] * len(some))}) AS wanted",
            [*chain(*some)],
        )
        for some in _pages(list(dict.fromkeys(windows)))
    ]


class StoredTotals:
    """One transaction's view of the table. Amounts that share a commit add up in memory."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._first: dict[Window, Decimal | None] = {}
        """The running total at the start of each window, if a stored amount lies in it."""
        self._last: dict[str, _Mark] = {}
        self._added: defaultdict[str, list[_Mark]] = defaultdict(list)
        """The running total before each amount that is not stored yet."""
        self._rows: list[StoredAmount] = []
        self._lagging: set[str] = set()
        """The keys that have lags."""

    def learn(self, rows: Iterable[Any]) -> None:
        """Take in the answers to `lookups`."""
        for key, since, lasts, opening, last, has_lags in rows:
            window = Window(key, since, lasts)
            if has_lags:
                self._lagging.add(key)
            if has_lags and opening is not None:
                opening = self._opening_despite_lags(window)
            self._first[window] = None if opening is None else Decimal(opening)
            at, closing = (last or "0 0").split()
            self._last.setdefault(key, _Mark(int(at), Decimal(closing)))

    def totals(self, windows: Sequence[Window]) -> list[Decimal]:
        for query in lookups(window for window in windows if window not in self._first):
            self.learn(self._database.execute(*query))
        return list(map(self._total, windows))

    def add(self, new: AddAmount) -> None:
        """It is dated after its key's last amount, so a slow clock gains nothing."""
        last = self._last_of(new.key)
        at = max(new.at, last.at + 1)
        total = EXACT.add(last.total, new.amount)
        self._last[new.key] = _Mark(at, total)
        self._added[new.key].append(_Mark(at, last.total))
        self._rows.append(
            StoredAmount(new.key, at, new.lasts, new.record_id, digits(last.total), digits(total))
        )
        self.note_clock(NoteClock(new.key, new.record_id, new.at))

    def note_clock(self, seen: NoteClock) -> None:
        last = self._last_of(seen.key)
        if is_behind(seen.at, last.at):
            sql = f"INSERT INTO {Table.LAGS} VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
            self._database.defer(sql, (seen.key, seen.at, last.at, seen.record_id))
            self._lagging.add(seen.key)
        elif (
            seen.key in self._lagging and seen.at > last.at
        ):  # a slow clock's next amount is dated after this
            self.add(AddAmount(seen.key, seen.record_id, seen.at, 0, _ZERO))

    def cancel(self, added: CancelAmount) -> None:
        """Empty its row, and lower those after it. They are few, since an amount is cancelled at once."""
        self.flush()
        sql = (
            f"SELECT taken, start_id, opening, closing FROM {Table.TOTALS}"
            " WHERE key = ? AND taken >= ? ORDER BY taken"
        )
        less = _ZERO
        for taken, record_id, *totals in self._database.execute(sql, (added.key, added.at)):
            opening, closing = (EXACT.subtract(Decimal(total), less) for total in totals)
            if record_id == added.record_id:
                less = EXACT.subtract(closing, opening)
                closing = opening
            if less:
                self._database.defer(
                    f"UPDATE {Table.TOTALS} SET opening = ?, closing = ? WHERE key = ? AND taken = ?",
                    (digits(opening), digits(closing), added.key, taken),
                )

    def flush(self) -> None:
        """Send the new rows to the database. What was read is then out of date."""
        for some in _pages(self._rows):
            marks = ", ".join(["(?, ?, ?, ?, ?, ?)"] * len(some))
            self._database.defer(f"INSERT INTO {Table.TOTALS} VALUES {marks}", [*chain(*some)])
        self._first, self._last, self._added, self._rows = {}, {}, defaultdict(list), []

    def _last_of(self, key: str) -> _Mark:
        if key not in self._last:
            self.totals([Window(key, _END_OF_TIME, 0)])
        return self._last[key]

    def _opening_despite_lags(self, window: Window) -> str | None:
        def last_before(dated: int) -> Lag | None:
            sql = f"SELECT dated, taken FROM {Table.LAGS} WHERE key = ? AND dated < ? ORDER BY dated DESC"
            return next(map(Lag._make, self._database.execute(f"{sql} LIMIT 1", (window.key, dated))), None)

        newest = last_before(_END_OF_TIME)
        if newest:
            since = first_that_counts(window, newest, last_before)
        else:
            since = window.since
        sql = f"SELECT opening FROM {Table.TOTALS} WHERE key = ? AND taken >= ? ORDER BY taken LIMIT 1"
        return next((opening for (opening,) in self._database.execute(sql, (window.key, since))), None)

    def _total(self, window: Window) -> Decimal:
        opening = self._first[window]
        if opening is None:
            opening = next((mark.total for mark in self._added[window.key] if mark.at >= window.since), None)
        if opening is None:
            return _ZERO
        return EXACT.subtract(self._last[window.key].total, opening)


def total_before_format_3(database: Database, window: Window) -> Decimal:
    """What the window holds of the amounts that were added before the store was migrated."""
    last = f"(SELECT taken FROM {Table.FORMER_TOTALS} WHERE key = ?)"
    amounts = f"FROM {Table.TOTALS} WHERE key = ? AND taken >= ? AND taken <= {last} ORDER BY taken"
    sql = f"SELECT (SELECT opening {amounts} LIMIT 1), (SELECT closing {amounts} DESC LIMIT 1)"
    [(opening, closing)] = database.execute(sql, (window.key, window.since, window.key) * 2)
    if opening is None:
        return _ZERO
    return EXACT.subtract(Decimal(closing), Decimal(opening))


def last_before_format_3(database: Database, key: str) -> int:
    """The time of the key's last such amount, or 0."""
    rows = database.execute(f"SELECT taken FROM {Table.FORMER_TOTALS} WHERE key = ?", (key,))
    return int(rows[0][0]) if rows else 0


def stored_amounts(database: Database) -> Iterator[StoredAmount]:
    """Every row, by key and time."""
    sql = f"SELECT * FROM {Table.TOTALS} WHERE (key, taken) > (?, ?) ORDER BY key, taken LIMIT {_PAGE}"
    after = ("", 0)
    while page := database.execute(sql, after):
        yield from map(StoredAmount._make, page)
        after = page[-1][:2]


class StoredLag(NamedTuple):
    key: str
    dated: int
    record_id: str
    last_record_id: str | None
    """Of the amount that it names as its key's last."""


def stored_lags(database: Database) -> Iterator[StoredLag]:
    last = f"SELECT start_id FROM {Table.TOTALS} WHERE key = lag.key AND taken = lag.taken"
    sql = f"SELECT key, dated, record_id, ({last}) FROM {Table.LAGS} AS lag WHERE (key, dated) > (?, ?)"
    after = ("", 0)
    while page := database.execute(f"{sql} ORDER BY key, dated LIMIT {_PAGE}", after):
        yield from map(StoredLag._make, page)
        after = page[-1][:2]


def drop_amounts(database: Database, before: Callable[[int], int]) -> None:
    """Delete each that is dated before `before(its lasts)`, in transactions of a page each."""
    old = ((row.key, row.at) for row in stored_amounts(database) if row.at < before(row.lasts))
    while page := list(islice(old, _PAGE)):
        with database.writing():
            for row in page:
                database.defer(f"DELETE FROM {Table.TOTALS} WHERE key = ? AND taken = ?", row)
            for row in dict(page).items():  # each key's last
                database.defer(f"DELETE FROM {Table.LAGS} WHERE key = ? AND taken <= ?", row)


def _pages(values: Sequence[Any]) -> Iterable[Sequence[Any]]:
    return (values[offset : offset + _PAGE] for offset in range(0, len(values), _PAGE))
