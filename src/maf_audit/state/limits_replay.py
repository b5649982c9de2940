"""Adding the limits up again from the records, and comparing the result with the table of shares."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import msgspec
from msgspec.structs import replace

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import LIMIT
from maf_audit.evidence.record import Record, decode
from maf_audit.evidence.share import EXACT, SEALED, Share, digits, exact, microseconds
from maf_audit.evidence.stamps import nanoseconds
from maf_audit.log.schema import Table
from maf_audit.log.scratch import SpillMap
from maf_audit.log.signing import Contradiction
from maf_audit.log.source import Query, StoreSource
from maf_audit.log.totals import StoredAmount, StoredLag, last_before_format_3, stored_amounts, stored_lags
from maf_audit.state.limits import STOPS, Totals, amount_of, clocks_of, gives_back, is_over, window_of
from maf_audit.state.replay import DAMAGE, Fail, Replay, Rule, TableMismatch
from maf_audit.tlog.ranges import Ranges

_LIMITS_KEY = re.compile(r"\blimits\W?\s*:")


class _Expected(msgspec.Struct, array_like=True, gc=False):
    """A row that the table should have."""

    index: int
    version: int
    at: int
    lasts: int
    amount: Decimal | None
    """None if it is sealed."""


class LimitsReplay(Replay):
    def __init__(self, fail: Fail, *, rebuilds: bool) -> None:
        super().__init__(fail, rebuilds=rebuilds)
        self.has_limits = False
        self._totals: Totals | None = None
        self._expected = SpillMap(_Expected)
        self._dropped_at = 0
        """The latest date at which shares were dropped whose own windows had passed."""
        self._restored: int | None = None
        self._unread = Counter[str]()
        """By a limit's ID, how many sealed amounts were left out of its totals."""
        self._began_earlier: dict[str, int] = {}
        """By a limit's ID, the start of the first window that reaches back past the period."""

    def rules(self) -> Mapping[str, Rule]:
        return {
            Event.TOOL_STARTED: self._start,
            Event.TOOL_FAILED: self._end,
            Event.TOOL_COMPLETED: self._end,
            Event.POLICY_LOADED: self._policy,
            Event.LOG_PRUNED: self._drop,
            Event.LOG_FORGOTTEN: self._drop,
            Event.LOG_RESTORED: self._restore,
            **dict.fromkeys(STOPS, self._stop),
        }

    def skip(self) -> None:
        """A record that was pruned may have given a share back, so the totals begin anew."""
        self._totals = None

    def forget(self, pruned: Ranges) -> None:
        self._expected.discard(lambda row: row.index in pruned)

    def caveats(self) -> Iterator[str]:
        for limit_id, start in self._began_earlier.items():
            yield (
                f"Totals of the limit {limit_id} began before the period, from {_day(start)} on. They were "
                "added up without the earlier calls, so one could have been exceeded unseen."
            )

        for limit_id, count in self._unread.items():
            why = "sealed. Without `verify --unseal` on the database, it"
            if self.unseal:
                why = "erased, so it"
            yield f"Amounts of the limit {limit_id} ({count:,}) are {why} could have been exceeded unseen."

        if self.has_limits and self._restored is not None:
            yield (
                f"Limits were added up without the calls that may be lost before record {self._restored}, "
                "so a total could have been exceeded unseen."
            )

    def _restore(self, index: int, record: Record) -> None:
        self._restored = index

    def _drop(self, index: int, record: Record) -> None:
        """See `admin.shares`."""
        with suppress(*DAMAGE):  # then it only frees nothing
            at = nanoseconds(record.time) // 1000
            self._dropped_at = max(self._dropped_at, at)
            if self._totals:
                self._totals.drop_ended(at)

    def _stop(self, index: int, record: Record) -> None:
        if self._totals and record.data.limits and record.v > 1:
            with suppress(*DAMAGE):  # then it only frees nothing
                for clock in clocks_of(record):
                    self._totals.note_clock(clock)

    def _policy(self, index: int, record: Record) -> None:
        if record.data.policy and _LIMITS_KEY.search(record.data.policy.text):
            self.has_limits = True

    def _start(self, index: int, record: Record) -> None:
        if not record.data.limits:
            return
        self.has_limits = True
        try:
            self._take(index, record)
        except (*DAMAGE, Contradiction) as error:
            self.wrong(index, record, f"has a share of a limit that cannot be added up: {error}")

    def _take(self, index: int, record: Record) -> None:
        totals = self._totals = self._totals or Totals()
        moment = datetime.fromisoformat(record.time)
        granted = record.data.approval and record.data.approval.grant_record
        for recorded in record.data.limits:
            amount = self._amount(record, recorded)
            if amount == recorded.amount:
                share = recorded
            else:
                share = replace(recorded, amount=amount or "0")
            window = window_of(share, moment)
            if self.since and window.since < nanoseconds(self.since) // 1000 <= microseconds(moment):
                self._began_earlier.setdefault(share.id, window.since)
            total = totals.total(window)
            added = amount_of(share, moment, record.id)
            approved = share.over and share.decision == "require_approval" and granted
            if is_over(share, total) and share.enforced and not approved:
                reached = digits(EXACT.add(total, added.amount))
                self.wrong(index, record, f"takes the limit {share.id} to {reached}, over its {share.max}")
            totals.add(added, notes_clock=record.v > 1)
            if self._rebuilds:
                row = _Expected(index, record.v, added.at, added.lasts, added.amount if amount else None)
                self._expected.put(share.key + record.id, row)

    def _amount(self, record: Record, share: Share) -> str | None:
        """None if it is sealed, and cannot be read."""
        if share.amount != SEALED:
            return share.amount
        if LIMIT + share.id not in (record.data.sealed or ()):
            raise ValueError("its amount is neither there nor sealed")
        opening = None
        if self.unseal:
            opening = self.unseal(record)[LIMIT + share.id]
        if opening is None:
            self._unread[share.id] += 1
            return None
        return digits(exact(opening.value))

    def _end(self, index: int, record: Record) -> None:
        if not (record.data.limits and gives_back(record)):
            return
        start_id = record.data.start_id or ""
        for share in record.data.limits:
            if self._totals:
                self._totals.cancel(share.key, start_id)
            row = self._expected.pop(share.key + start_id)
            if row:
                row.amount = Decimal(0)
                self._expected.put(share.key + start_id, row)

    def differences(self, source: StoreSource, *, pruned: bool) -> Iterator[TableMismatch]:
        """Workers go by the table, so a share that it lacks or lowers would free that much."""
        if not source.store.has(Table.TOTALS):
            return
        before = None
        for row in stored_amounts(source.store.database):
            expected = self._expected.pop(f"{row.key}{row.record_id}")
            if expected is None and not pruned and row.opening != row.closing:
                yield TableMismatch(f"the table of shares has a share of {row.record_id}, which took none")
            elif not _agrees(row, before, expected):
                index = expected.index if expected else None
                yield TableMismatch(f"the table of shares has another share than {row.record_id} took", index)
            elif expected and expected.version == 1 and _is_not_carried(source, row):
                lacks = f"the table of former shares lacks what {row.record_id} took"
                yield TableMismatch(lacks, expected.index)
            before = row
        if source.store.has(Table.LAGS):
            for lag in stored_lags(source.store.database):
                if not _is_on_record(source, lag, pruned=pruned):
                    yield TableMismatch(f"the table of lags has a time that {lag.record_id} did not give")
        now = microseconds(datetime.now(UTC))
        for missing in self._expected.values():
            # `prune` once deleted a share as soon as its own window had passed, even with no record.
            ended = missing.at + missing.lasts
            may_be_dropped = ended < now and (pruned or missing.version == 1 or ended < self._dropped_at)
            if not may_be_dropped:
                yield TableMismatch(
                    f"the table of shares lacks what record {missing.index} took", missing.index
                )
                return


def _is_not_carried(source: StoreSource, row: StoredAmount) -> bool:
    store = source.store
    return store.has(Table.FORMER_TOTALS) and last_before_format_3(store.database, row.key) < row.at


def _is_on_record(source: StoreSource, lag: StoredLag, *, pruned: bool) -> bool:
    """A lag frees amounts, so it needs a record of that date and key, written after the last of them."""
    noted, last = (
        next(source.find(Query(equal={"id": str(each)})), None)
        for each in (lag.record_id, lag.last_record_id)
    )
    if not (noted and noted.body):
        return pruned
    try:
        record = decode(noted.body)
        is_its_own = nanoseconds(record.time) // 1000 == lag.dated
    except DAMAGE:
        return False
    is_later = noted.position >= last.position if last else pruned
    return is_its_own and is_later and any(share.key == lag.key for share in record.data.limits)


def _day(at: int) -> str:
    return str((datetime.fromtimestamp(0, UTC) + timedelta(microseconds=at)).date())


def _agrees(row: StoredAmount, before: StoredAmount | None, expected: _Expected | None) -> bool:
    try:
        opening, closing = Decimal(row.opening), Decimal(row.closing)
        amount = EXACT.subtract(closing, opening)
        follows = before is None or before.key != row.key or Decimal(before.closing) <= opening
        if expected is None:
            return follows and amount >= 0
        if expected.amount is None:
            is_as_much = amount >= 0
        else:
            is_as_much = amount == expected.amount
        return follows and is_as_much and row.at >= expected.at and row.lasts == expected.lasts
    except DAMAGE:
        return False
