"""`on_log_failure="continue"`: where nothing is enforced, runs go on while the log is down.

What the log does not take in time is queued, and what the queue cannot hold is counted as lost. Approvals
never come this way.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.events import STARTS
from maf_audit.evidence.facts import UNCHECKED
from maf_audit.evidence.record import Record
from maf_audit.log.change import Change, HasRecord, PutRow
from maf_audit.log.jobs import Job
from maf_audit.log.journal import Journal
from maf_audit.log.schema import Table
from maf_audit.log.store import Store
from maf_audit.state.commit import Attempt, Log, StepLike, commit

T = TypeVar("T")

PATIENCE = 0.25
"""Seconds that a run waits for the log. After that none waits, until the log has caught up."""


class Unreachable(Exception):
    pass


class Outage:
    """Whether one worker's log is behind."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._probe: Job | None = None
        self._lost_starts: set[str] = set()

    async def in_time(self, work: Callable[[], Awaitable[T]]) -> T:
        """Raises `Unreachable`. A write may then still land."""
        if self._probe and not self._probe.finished:
            raise Unreachable
        try:
            async with asyncio.timeout(PATIENCE):
                return await work()
        except (TimeoutError, AuditError):
            self._probe = self._journal.queue(Change())
            raise Unreachable from None

    async def flush(self) -> None:
        with suppress(Unreachable):
            await self.in_time(lambda: self._journal.write(Change()))

    def drops(self, change: Change) -> bool:
        """Whether `change` has no room in the queue. An end always shares the fate of its start."""
        if not change.records:
            return False
        start_id = change.records[-1].data.start_id
        if start_id is None and not self._journal.is_full:
            return False
        if start_id is not None and start_id not in self._lost_starts:
            return False
        self._lost_starts.discard(start_id or "")
        self._lost_starts.update(record.id for record in change.records if record.event in STARTS)
        self._journal.count_lost(change.records)
        return True


class BestEffortLog:
    """A run's log for one commit. If the log is away, the plan's first guess stands: the known halts hold."""

    def __init__(
        self,
        run: Log,
        journal: Journal,
        outage: Outage,
        sealed: Callable[[Change], Change],
        written: Callable[[Change], None],
    ) -> None:
        self._written = written
        self._run, self._journal, self._outage, self._sealed = run, journal, outage, sealed
        self._gave_up = False

    async def commit(self, plan: Callable[[Attempt], Awaitable[T]]) -> T:
        try:
            return await commit(self, plan)
        except Unreachable:  # in a read
            self._gave_up = True
            return await commit(self, plan)

    async def read(self, query: Callable[[Store], T]) -> T:
        return await self._outage.in_time(lambda: self._journal.read(query))

    async def write(self, change: Change) -> bool:
        sent = False

        async def send() -> bool:
            nonlocal sent
            sent = True
            whole = self._sealed(change)
            landed = await self._journal.write(whole)
            if landed:
                self._written(whole)
            return landed

        if not self._gave_up:
            with suppress(Unreachable):
                return await self._outage.in_time(send)
        effects = [
            each for each in change.effects if not (isinstance(each, PutRow) and each.table == Table.MEMORY)
        ]
        late = Change(list(map(_unchecked, change.records)), effects)
        self.queue(Change(conditions=[HasRecord(change.records[0].id)], otherwise=late) if sent else late)
        return True

    def queue(self, change: Change) -> None:
        self._run.queue(change)

    def step(self, about: Record | None = None) -> StepLike:
        return self._run.step(about)


def _unchecked(record: Record) -> Record:
    """It lands on no condition, so its place in the log may be after a halt that it knew nothing of.

    Nor can it add to what is remembered, since another record may have taken its place there.
    """
    return replace(record, data=replace(record.data, remembered=(), gaps=record.data.gaps | UNCHECKED))
