"""A worker's view of the halts in the log, and changing them from there."""

from collections.abc import Callable

from maf_audit.evidence.record import Event, Facts, Halt, Record
from maf_audit.log.change import HALTS_KEY, Change, Table
from maf_audit.state.approvals.answering import Log
from maf_audit.state.halts import InForce
from maf_audit.telemetry.live import Step


class Halts:
    def __init__(self) -> None:
        self.known = InForce()
        """As last read. It may be old: the log takes a start only if it is not."""

    async def read(self, log: Log) -> InForce:
        [body] = await log.read(Table.HALTS, HALTS_KEY)
        self.known = current = InForce.decode(body)
        return current

    async def halt(self, log: Log, new_step: Callable[[], Step], halt: Halt, actor: str, reason: str) -> str:
        facts = Facts(halt=halt, actor=actor, reason=reason, gaps={})
        while True:
            if record := await self._move(log, new_step, await self.read(log), Event.LOG_HALTED, facts):
                return record.id

    async def lift(self, log: Log, new_step: Callable[[], Step], halt_id: str, actor: str) -> None:
        while True:
            current = await self.read(log)
            if await self._move(log, new_step, current, Event.LOG_LIFTED, current.lifting(halt_id, actor)):
                return

    async def _move(
        self, log: Log, new_step: Callable[[], Step], current: InForce, event: Event, facts: Facts
    ) -> Record | None:
        """None if somebody else has changed the halts since they were read."""
        with new_step() as step:
            record = step.site.record(event, facts)
            if not await log.write(Change([record], [current.after(record).row()])):
                return None
            step.end(record)
        return record
