"""A run's way to the log. Any failure of the log becomes the run's one fault."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, Link
from maf_audit.evidence.record import Record
from maf_audit.gate.caller import Caller
from maf_audit.gate.memory import Additions, Outdated
from maf_audit.gate.outage import BestEffortLog
from maf_audit.gate.recording import Recorder
from maf_audit.gate.services import Services
from maf_audit.log.change import Change, HasRecord
from maf_audit.log.store import Store
from maf_audit.state.commit import Attempt, commit
from maf_audit.telemetry.live import Step

T = TypeVar("T")


class RunLog:
    """The part of a `Run` that is a `state.commit.Log`."""

    def __init__(self, services: Services, caller: Caller, within: "RunLog | None") -> None:
        self.services = services
        self.keys = services.journal.keys
        self.id = caller.run_id
        self.caller = caller
        self.recorder = Recorder()
        self.span: Step = Step(services.telemetry, self.id, within.span if within else None, nested=True)
        self.tool_ran = False
        """Whether a retry of the run could repeat a side effect."""
        self.fault: AuditError | None = None
        self._cause = ""

    def step(self, about: Record | None = None, *, nested: bool = False) -> Step:
        return Step(self.services.telemetry, self.id, self.span, nested=nested)

    def require_working_log(self) -> None:
        """Let new work begin, unless its evidence would be lost."""
        if self.fault:
            raise self.fault
        if self.services.outage:
            return
        try:
            self.services.journal.admit()
        except AuditError as error:
            raise self.fail(error) from None

    def note(
        self, event: Event, facts: Facts, links: tuple[Link, ...] = (), step: Step | None = None
    ) -> None:
        """Queue a record that is the whole of its span."""
        step = step or self.step()
        record = step.site.record(event, facts, links)
        self.queue(Change([record]))
        step.end(record)

    def queue(self, change: Change) -> None:
        """A fault is raised at the run's next step, so this is safe in any clean-up."""
        if self.services.outage and self.services.outage.drops(change):
            return
        try:
            if self.recorder.unwritten:
                change = self._with_sealed(change)
                self.recorder.written(change)
            self.services.journal.queue(change)
        except AuditError as error:
            self.fail(error)

    async def write(self, change: Change) -> bool:
        metrics, began = self.services.telemetry.metrics, time.perf_counter()
        try:
            if self.recorder.unwritten:
                change = self._with_sealed(change)
            landed = await self.services.journal.write(change)
            if landed and self.recorder.unwritten:
                self.recorder.written(change)
            return landed
        except Exception as error:
            raise self.fail(error) from None
        finally:
            metrics.record_since(metrics.write_time, began)

    def _with_sealed(self, change: Change) -> Change:
        return self.recorder.with_rows(change, self.keys, self.caller.around)

    def commit_if_able(self, plan: Callable[[Attempt], Awaitable[T]]) -> Awaitable[T]:
        """`commit`, for a plan that touches no approval. Only that may go on while the log is down."""
        log = self.log_if_able()
        if isinstance(log, BestEffortLog):
            return log.commit(plan)
        return commit(log, plan)

    def log_if_able(self) -> "RunLog | BestEffortLog":
        """If runs go on while the log is down, a read of this may raise `Unreachable`."""
        if self.services.outage is None:
            return self
        journal, outage = self.services.journal, self.services.outage
        return BestEffortLog(self, journal, outage, self._with_sealed, self.recorder.written)

    async def read(self, query: Callable[[Store], T]) -> T:
        try:
            return await self.services.journal.read(query)
        except Exception as error:
            raise self.fail(error) from None

    async def flush(self) -> None:
        if self.fault:
            raise self.fail(self.fault)
        if self.services.outage:
            await self.services.outage.flush()
        else:
            await self.write(Change())

    def fail(self, error: Exception) -> AuditError:
        """The fault to raise. Its message is rewritten each time, as a sibling may have started since."""
        if self.fault is None:
            if isinstance(error, AuditError):
                self._cause = str(error)
            else:
                self._cause = f"{type(error).__name__} in a write"
            self.fault = self.services.failure(self._cause)
        self.fault.tool_ran = self.tool_ran
        advice = "No tool ran in this run"
        if self.tool_ran:
            advice = "A tool may have run: check before a retry"
        self.fault.args = (f"{self._cause.removesuffix('.')}. {advice}.",)
        return self.fault

    # Records that add to what the conversation remembers.

    async def record_with_additions(
        self, plain: Change, caller: Caller, plan: Callable[[Attempt, Additions], Awaitable[Record]]
    ) -> Record:
        """Commit the record of `plain` as `plan` completes it. If that is cut short, it lands as it is."""
        [record] = plain.records
        if self.services.outage and self.services.outage.drops(plain):
            return record

        async def whole_plan(attempt: Attempt) -> tuple[Record, Additions]:
            additions = Additions(attempt, self.keys, caller)
            planned = await plan(attempt, additions)
            planned = replace(planned, data=additions.said_in(planned.data))
            attempt.records.append(planned)
            additions.put(planned)
            return planned, additions

        try:
            record, additions = await self.commit_if_able(whole_plan)
        except Outdated:
            raise
        except BaseException:  # it may have landed. Only the log can tell
            unchecked = replace(record, data=replace(record.data, recalled=()))
            self.queue(
                Change(conditions=[HasRecord(record.id)], otherwise=plain._replace(records=[unchecked]))
            )
            raise
        self.keep(additions)
        return record

    def keep(self, additions: Additions) -> None:
        """Bring this worker's copies up to date, unless the log may have been away and lack them."""
        if self.services.outage is None:
            additions.landed()
