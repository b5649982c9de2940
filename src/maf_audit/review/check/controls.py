"""Whether the halts and the limits held, from the records alone. It replays the gate's own tables."""

import re
from collections.abc import Callable

from maf_audit.evidence.record import TERMINALS, Event, Record
from maf_audit.evidence.share import EXACT, digits
from maf_audit.log.change import HALTS_KEY, Table
from maf_audit.log.store import Store
from maf_audit.review.check.verification import Verification, add_aside
from maf_audit.state.halts import InForce, releases
from maf_audit.state.limits import Totals, gives_back, marked, taken_by

_HALTING = frozenset({Event.LOG_HALTED, Event.LOG_LIFTED})
_LIMITS_KEY = re.compile(r"\blimits\W?\s*:")


class ControlsReplay:
    def __init__(self, fail: Callable[[str, int], None]) -> None:
        self._fail = fail
        self._halts = InForce()
        self._totals = Totals()
        self._has_limits = False

    def read(self, index: int, record: Record) -> None:
        if record.event in _HALTING:
            if record.event == Event.LOG_LIFTED and not self._halts.get(record.data.halt_id):
                self._wrong(index, record, "lifts a halt that is not in force")
            self._halts = self._halts.after(record)
        elif self._halts.records and releases(record) and (halt := self._halts.stopping(record.data)):
            self._wrong(index, record, f"starts a tool while the halt {halt.id} covers it")
        if record.data.limits and record.event == Event.TOOL_STARTED:
            self._has_limits = True
            try:
                self._take(index, record)
            except (ValueError, TypeError, ArithmeticError) as error:
                self._wrong(index, record, f"has a share of a limit that cannot be added up: {error}")
        elif record.data.limits and record.event in TERMINALS and gives_back(record):
            for share in record.data.limits:
                self._totals.give_back(share.key, record.data.start_id or "")
        elif (policy := record.data.policy) and _LIMITS_KEY.search(policy.text):
            self._has_limits = True

    def skip(self) -> None:
        """A record that was pruned may have given a share back, so the totals begin anew."""
        self._totals = Totals()

    def _take(self, index: int, record: Record) -> None:
        shares, approval = record.data.limits, record.data.approval
        wanted = taken_by(record)
        totals = list(map(self._totals.total, wanted))
        for share, take, total in zip(marked(shares, totals), wanted, totals, strict=True):
            approved = share.decision == "require_approval" and approval and approval.grant_record
            if share.over and share.enforced and not (approved and take.max is None):
                reached = digits(EXACT.add(total, take.amount))
                self._wrong(index, record, f"takes the limit {share.id} to {reached}, over its {share.max}")
            self._totals.add(take)

    def add_caveats(self, result: Verification) -> None:
        if self._has_limits and result.pruned and result.prunings:
            add_aside(
                result,
                "Limits were added up without the pruned records, so a total could have been exceeded unseen "
                f"in a window that began before {max(each.before for each in result.prunings)}.",
            )

    def check_store(self, store: Store, result: Verification) -> None:
        """Workers go by the table, so a halt that it lacks would stop nothing."""
        if store.head().format == 1:
            return
        try:
            agrees = InForce.decode(store.row(Table.HALTS, HALTS_KEY)).records == self._halts.records
        except (ValueError, TypeError, RecursionError):
            agrees = False
        if not agrees:
            result.fail("store", "the table of halts differs from the halts that the log has in force")

    def _wrong(self, index: int, record: Record, what: str) -> None:
        self._fail(f"record {index} ({record.event}) {what}", index)
