"""Adding the limits up again from the records, and comparing the result with the table of shares."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import msgspec

from maf_audit.evidence.record import Event, Record, nanoseconds
from maf_audit.evidence.share import EXACT, digits, microseconds
from maf_audit.log.schema import Table
from maf_audit.log.scratch import SpillMap
from maf_audit.log.source import StoreSource
from maf_audit.log.totals import StoredAmount, last_before_format_3, stored_amounts
from maf_audit.state.limits import Totals, amount_of, gives_back, is_over, window_of
from maf_audit.state.replay import DAMAGE, Difference, Fail, Replay, Rule
from maf_audit.tlog.ranges import Ranges

_LIMITS_KEY = re.compile(r"\blimits\W?\s*:")


class _Expected(msgspec.Struct, array_like=True, gc=False):
    """A row that the table should have."""

    index: int
    version: int
    at: int
    lasts: int
    amount: Decimal


class LimitsReplay(Replay):
    def __init__(self, fail: Fail, *, rebuilds: bool) -> None:
        super().__init__(fail, rebuilds=rebuilds)
        self.has_limits = False
        self._totals: Totals | None = None
        self._expected = SpillMap(_Expected)
        self._began_earlier: dict[str, int] = {}
        """By a limit's ID, the start of the first window that reaches back past the period."""

    def rules(self) -> Mapping[str, Rule]:
        return {
            Event.TOOL_STARTED: self._start,
            Event.TOOL_FAILED: self._end,
            Event.TOOL_COMPLETED: self._end,
            Event.POLICY_LOADED: self._policy,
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

    def _policy(self, index: int, record: Record) -> None:
        if record.data.policy and _LIMITS_KEY.search(record.data.policy.text):
            self.has_limits = True

    def _start(self, index: int, record: Record) -> None:
        if not record.data.limits:
            return
        self.has_limits = True
        try:
            self._take(index, record)
        except DAMAGE as error:
            self.wrong(index, record, f"has a share of a limit that cannot be added up: {error}")

    def _take(self, index: int, record: Record) -> None:
        totals = self._totals = self._totals or Totals()
        moment = datetime.fromisoformat(record.time)
        granted = record.data.approval and record.data.approval.grant_record
        for share in record.data.limits:
            window = window_of(share, moment)
            if self.since and window.since < nanoseconds(self.since) // 1000 <= microseconds(moment):
                self._began_earlier.setdefault(share.id, window.since)
            total = totals.total(window)
            added = amount_of(share, moment, record.id)
            approved = share.over and share.decision == "require_approval" and granted
            if is_over(share, total) and share.enforced and not approved:
                reached = digits(EXACT.add(total, added.amount))
                self.wrong(index, record, f"takes the limit {share.id} to {reached}, over its {share.max}")
            totals.add(added)
            if self._rebuilds:
                row = _Expected(index, record.v, added.at, added.lasts, added.amount)
                self._expected.put(share.key + record.id, row)

    def _end(self, index: int, record: Record) -> None:
        if not (record.data.limits and gives_back(record)):
            return
        start_id = record.data.start_id or ""
        for share in record.data.limits:
            if self._totals:
                self._totals.cancel(share.key, start_id)
            if row := self._expected.pop(share.key + start_id):
                row.amount = Decimal(0)
                self._expected.put(share.key + start_id, row)

    def differences(self, source: StoreSource, *, pruned: bool) -> Iterator[Difference]:
        """Workers go by the table, so a share that it lacks or lowers would free that much."""
        if not source.store.has(Table.TOTALS):
            return
        before = None
        for row in stored_amounts(source.store.database):
            expected = self._expected.pop(f"{row.key}{row.record_id}")
            if expected is None and not pruned:
                yield Difference(f"the table of shares has a share of {row.record_id}, which took none")
            elif not _agrees(row, before, expected):
                index = expected.index if expected else None
                yield Difference(f"the table of shares has another share than {row.record_id} took", index)
            elif expected and expected.version == 1 and _is_not_carried(source, row):
                lacks = f"the table of former shares lacks what {row.record_id} took"
                yield Difference(lacks, expected.index)
            before = row
        now = microseconds(datetime.now(UTC))
        for missing in self._expected.values():
            # `prune` deletes the shares that no longer count. Before format 3 it could do so with no record.
            may_be_dropped = missing.at + missing.lasts < now and (pruned or missing.version == 1)
            if not may_be_dropped:
                yield Difference(f"the table of shares lacks what record {missing.index} took", missing.index)
                return


def _is_not_carried(source: StoreSource, row: StoredAmount) -> bool:
    store = source.store
    return store.has(Table.FORMER_TOTALS) and last_before_format_3(store.database, row.key) < row.at


def _day(at: int) -> str:
    return str((datetime.fromtimestamp(0, UTC) + timedelta(microseconds=at)).date())


def _agrees(row: StoredAmount, before: StoredAmount | None, expected: _Expected | None) -> bool:
    try:
        opening, closing = Decimal(row.opening), Decimal(row.closing)
        amount = EXACT.subtract(closing, opening)
        follows = before is None or before.key != row.key or Decimal(before.closing) <= opening
        if expected is None:
            return follows and amount >= 0
        return follows and row.at >= expected.at and (row.lasts, amount) == (expected.lasts, expected.amount)
    except DAMAGE:
        return False
