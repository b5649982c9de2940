"""Checking that no decision missed what its conversation remembered, and comparing the table with that."""

from collections.abc import Iterator, Mapping

import msgspec

from maf_audit.evidence.events import STARTS, Event
from maf_audit.evidence.facts import UNCHECKED, Recalled
from maf_audit.evidence.record import Record
from maf_audit.log.schema import Table
from maf_audit.log.scratch import SpillMap
from maf_audit.log.source import StoreSource
from maf_audit.state.memory_rows import ERASURES, Addition, row_key
from maf_audit.state.replay import Fail, Replay, Rule, TableMismatch
from maf_audit.tlog.ranges import Ranges


class _Expected(msgspec.Struct, array_like=True, gc=False):
    """A row that the table should have."""

    index: int
    addition: Addition


class MemoryReplay(Replay):
    def __init__(self, fail: Fail, *, rebuilds: bool) -> None:
        super().__init__(fail, rebuilds=rebuilds)
        self._rows = SpillMap(_Expected)
        self._has_all = True
        """False once a record is pruned, which may have made any addition that we have not seen."""

    def rules(self) -> Mapping[str, Rule]:
        decisions = (Event.TOOL_DENIED, Event.APPROVAL_REQUESTED, Event.RUN_DENIED)
        additions = (Event.TOOL_COMPLETED, Event.TOOL_FAILED, Event.POLICY_REMEMBERED)
        return {
            **dict.fromkeys(decisions, self._decide),
            **dict.fromkeys(additions, self._add),
            **dict.fromkeys(STARTS, self._start),
        }

    def skip(self) -> None:
        self._has_all = False

    def forget(self, pruned: Ranges) -> None:
        self._has_all = False
        self._rows.discard(lambda row: row.index in pruned)

    def needs(self, record: Record) -> Iterator[int]:
        for recalled in record.data.recalled:
            rows = (self._rows.get(row_key(recalled.key, origin.place)) for origin in recalled.origins)
            yield from (row.index for row in rows if row)

    def _start(self, index: int, record: Record) -> None:
        if record.data.recalled or record.data.remembered:
            self._decide(index, record)
            self._add(index, record)

    def _decide(self, index: int, record: Record) -> None:
        if not record.data.recalled or UNCHECKED.keys() & record.data.gaps.keys():
            return
        for recalled in record.data.recalled:
            missed = self._rows.get(row_key(recalled.key, recalled.count))
            if missed:
                what = f"what record {missed.index} added to {recalled.id}"
                self.wrong(index, record, f"was decided without {what}")
            elif not self._is_on_record(recalled):
                self.wrong(index, record, f"relies on an addition to {recalled.id} that is not on record")

    def _is_on_record(self, recalled: Recalled) -> bool:
        for origin in recalled.origins:
            row = self._rows.get(row_key(recalled.key, origin.place))
            if origin.place >= recalled.count or (row and row.addition.origin != origin):
                return False
        return self._has_places(recalled.key, recalled.count)

    def _has_places(self, key: str, count: int) -> bool:
        may_lack = self.since is not None or not self._has_all
        return count == 0 or may_lack or self._rows.get(row_key(key, count - 1)) is not None

    def _add(self, index: int, record: Record) -> None:
        for remembered in record.data.remembered:
            row = row_key(remembered.key, remembered.place)
            if self._rows.get(row) or not self._has_places(remembered.key, remembered.place):
                self.wrong(index, record, f"adds to {remembered.id} out of turn")
            else:
                self._rows.put(row, _Expected(index, Addition.made_by(record, remembered)))

    def differences(self, source: StoreSource, *, pruned: bool) -> Iterator[TableMismatch]:
        """Workers go by the table, so a row that it lacks would clear a flag."""
        if not source.store.has(Table.MEMORY):
            return
        for key, _, body in source.store.state_rows(Table.MEMORY):
            expected = self._rows.pop(key)
            if expected and expected.addition.encode() != body:
                message = f"the table of what is remembered differs from record {expected.index}"
                yield TableMismatch(message, expected.index)
            elif not (expected or pruned or key == ERASURES):
                yield TableMismatch("the table of what is remembered has a row that no record added")
        for missing in self._rows.values():
            message = f"the table of what is remembered lacks what record {missing.index} added"
            yield TableMismatch(message, missing.index)
            return
