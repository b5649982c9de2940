"""Runs and calls that are under way. They have no table: each end must follow its one start."""

from collections.abc import Iterator, Mapping

import msgspec

from maf_audit.evidence.events import STARTS, Event
from maf_audit.evidence.facts import Approval, Correlation
from maf_audit.evidence.record import Record
from maf_audit.log.scratch import SpillMap
from maf_audit.state.replay import Fail, Replay, Rule
from maf_audit.tlog.ranges import Ranges

_START_OF: dict[str, str] = {
    Event.RUN_FINISHED: Event.RUN_STARTED,
    Event.TOOL_COMPLETED: Event.TOOL_STARTED,
    Event.TOOL_FAILED: Event.TOOL_STARTED,
}


class OpenStart(msgspec.Struct, array_like=True, gc=False):
    id: str
    index: int
    event: str
    call: tuple[str | None, str | None, Correlation | None, Approval | None]
    """What its end must repeat."""


class StartsReplay(Replay):
    def __init__(self, fail: Fail, *, rebuilds: bool) -> None:
        super().__init__(fail, rebuilds=rebuilds)
        self.open = SpillMap(OpenStart)

    def rules(self) -> Mapping[str, Rule]:
        return {**dict.fromkeys(STARTS, self._start), **dict.fromkeys(_START_OF, self._end)}

    def forget(self, pruned: Ranges) -> None:
        self.open.discard(lambda start: start.index in pruned)

    def open_indexes(self, at: str) -> Iterator[int]:
        return (start.index for start in self.open.values())

    def continues(self, record: Record) -> Iterator[int]:
        if record.data.start_id:
            start = self.open.get(record.data.start_id)
            if start:
                yield start.index

    def _start(self, index: int, record: Record) -> None:
        facts = record.data
        decision = facts.decision
        if decision and decision.enforced and decision.outcome != "allow":
            if decision.outcome == "deny":
                self.wrong(index, record, "starts what its own decision denies")
            elif not (facts.approval and facts.approval.grant_record):
                self.wrong(index, record, "needed an approval and names no grant")
        if self.open.pop(record.id):
            self.wrong(index, record, "repeats the ID of an earlier start")
        call = record.run_id, facts.tool, facts.correlation, facts.approval
        self.open.put(record.id, OpenStart(record.id, index, record.event, call))

    def _end(self, index: int, record: Record) -> None:
        facts = record.data
        call = record.run_id, facts.tool, facts.correlation, facts.approval
        start = self.open.pop(facts.start_id or "")
        if start is None:
            self.wrong(index, record, "ends a start that is not on record, or that has already ended")
        elif start.event != _START_OF[record.event] or start.call != call:
            self.wrong(
                index, record, f"differs from its start, record {start.index}, in run, call or approval"
            )
