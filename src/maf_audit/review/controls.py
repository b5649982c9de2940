"""Whether the halts held, told from the records alone. It replays the tables that the gate uses."""

from collections.abc import Callable

from maf_audit.controls.halts import InForce, releases
from maf_audit.evidence.record import Event, Record
from maf_audit.log.change import HALTS_KEY, Table
from maf_audit.log.store import Store
from maf_audit.review.verification import Verification


class ControlsReplay:
    def __init__(self, fail: Callable[[str, int], None]) -> None:
        self._fail = fail
        self._halts = InForce()

    def read(self, index: int, record: Record) -> None:
        if record.event in (Event.LOG_HALTED, Event.LOG_LIFTED):
            if record.event == Event.LOG_LIFTED and not self._halts.get(record.data.halt_id):
                self._wrong(index, record, "lifts a halt that is not in force")
            self._halts = self._halts.after(record)
        elif self._halts.records and releases(record) and (halt := self._halts.stopping(record.data)):
            self._wrong(index, record, f"starts a tool while the halt {halt.id} covers it")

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
