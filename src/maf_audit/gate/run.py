"""One `agent.run`: whom it is for, what it has spent, and its way to the policy and the log."""

import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec.structs import replace

from maf_audit.evidence.decision import Counters, RunInput, ToolCall
from maf_audit.evidence.digest import Undigestible
from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, Link, OfferedTool, Setup, Status
from maf_audit.evidence.identity import Gap, checked_name
from maf_audit.evidence.record import Record
from maf_audit.gate.budget import Budget, WatchedCounters
from maf_audit.gate.call import Arguments, Call
from maf_audit.gate.caller import Caller
from maf_audit.gate.host import Asserted
from maf_audit.gate.memory import Additions, EntryKeys, Memory, Outdated
from maf_audit.gate.offers import Offers
from maf_audit.gate.outage import BestEffortLog, Outage
from maf_audit.gate.recording import Recorder
from maf_audit.gate.settings import Settings
from maf_audit.log.change import Change, HasRecord
from maf_audit.log.journal import Journal
from maf_audit.log.store import Store
from maf_audit.policy.judge import Judge, Ruling, Snapshot
from maf_audit.state.approvals.request import Request
from maf_audit.state.commit import Attempt, commit
from maf_audit.state.expiry import Expiry
from maf_audit.state.halts import LastSeen
from maf_audit.state.logs import ThreadLog, WorkerLog
from maf_audit.state.memory_rows import Copies
from maf_audit.state.tools import with_tools
from maf_audit.state.watch import Watch
from maf_audit.telemetry.live import Step, Telemetry

T = TypeVar("T")


@dataclass(slots=True)
class Services:
    """What all the runs of one `Governance` share."""

    settings: Settings
    journal: Journal
    judge: Judge
    telemetry: Telemetry
    failure: type[AuditError] = AuditError
    """The kind of error that the framework passes on to the caller."""
    shadow: Judge | None = None
    outage: Outage | None = None
    """Set if runs go on while the log is down."""
    halts: LastSeen = field(default_factory=LastSeen)
    offers: Offers = field(default_factory=Offers)
    copies: Copies = field(init=False)
    """Of what conversations remember."""
    expiry: Expiry = field(init=False)
    watch: Watch = field(init=False)
    log: WorkerLog = field(init=False)
    """For changes outside any run."""

    def __post_init__(self) -> None:
        self.copies = Copies(self.journal.keys)
        self.expiry = Expiry(self.journal, self.telemetry)
        self.watch = Watch(ThreadLog(self.journal, self.telemetry))
        self.log = WorkerLog(self.journal, self.telemetry)

    @property
    def has_flags(self) -> bool:
        return bool(self.judge.flags or (self.shadow and self.shadow.flags))


class Run:
    """It is a `state.commit.Log`."""

    def __init__(
        self, services: Services, caller: Caller, budget: Budget, within: "Run | None" = None
    ) -> None:
        self.services = services
        self.keys = services.journal.keys
        self.id = caller.run_id
        self.caller = caller
        self.asserted: Asserted | None = None
        """What the host said of this very run. `caller` may be whoever it goes on for."""
        self.only_answers = False
        """Its input has nothing new but answers and results."""
        self.budget = budget
        budget.first_run = budget.first_run or self.id
        self.recorder = Recorder()
        self.untold: dict[str | None, list[str]] = {}
        """By a call's ID, what the model is yet to read beside that call's error."""
        self.offered: list[OfferedTool] = []
        """Those of its tools that the log may lack."""
        self.setup: Setup | None = None
        """As it is configured, and from the model's first turn on, as the last turn was given it."""
        self.span: Step = Step(services.telemetry, self.id, within.span if within else None, nested=True)
        self.tool_ran = False
        """Whether a retry of the run could repeat a side effect."""
        self.fault: AuditError | None = None
        self.status: Status | None = None
        """How it ended, once it has. A task that it started may still make calls."""
        self._start: Record | None = None
        self._cause = ""
        self._entry_keys: tuple[Caller | None, dict[Judge, EntryKeys]] = None, {}
        """Of the last caller that needed them. Most calls of a run have the same."""
        self._judges: set[Judge] = set()

    def step(self, about: Record | None = None, *, nested: bool = False) -> Step:
        return Step(self.services.telemetry, self.id, self.span, nested=nested)

    # Its first and last records.

    def began_with(self, first: Record) -> None:
        """`first` is on its way to the log. A denial of the input is the run's only record."""
        if first.event == Event.RUN_DENIED:
            self.span.end(first)
        else:
            self._start = first

    def finish(self, status: Status, error: str | None = None) -> None:
        self.status = status
        if not self.span.ended:  # as it has if the input was denied
            start = self._start or self.record_start(
                self.caller.facts
            )  # cut short while its input was judged
            if self.fault:
                status, error = "failed", error_type(self.fault)
            changes = {"status": status, "error_type": error, "counters": self.budget.counters}
            end = self.span.site.end_of(start, Event.RUN_FINISHED, setup=self.setup, **changes)
            tools = self.offered and self.services.offers.take(self.offered)
            self.queue(with_tools(end, tools) if tools else Change([end]))
            self.span.end(start, end)
        self.services.judge.run_finished(self.id, *self._judges)

    def record_start(self, facts: Facts) -> Record:
        self._start = self.new_start(facts)
        self.queue(Change([self._start]))
        return self._start

    def new_start(self, facts: Facts) -> Record:
        if self.services.settings.approval_wait:
            facts = replace(facts, may_wait=True)
        if self.budget.first_run != self.id:
            facts = replace(facts, counts_with=self.budget.first_run)
        facts = replace(facts, setup=self.setup, best_effort=bool(self.services.outage))
        return self.span.site.record(Event.RUN_STARTED, facts)

    def resume(self, request: Request) -> None:
        """Go on for the run that asked. Only a user who says something new takes the conversation over."""
        self.budget.take_over(request.counters)
        caller = self.caller
        if self.only_answers or caller.user is None:
            self.caller = caller.going_on_from(request, self.keys)
        else:
            self.caller = caller._replace(around=(*caller.around, request.asked.data))

    # Its calls.

    def unjudged(self, call: Call, arguments: Arguments | None, **changes: Any) -> Facts:
        """The facts of a call that no policy has seen."""
        gaps, identity = call.caller.facts.gaps | call.gaps, None
        try:
            identity = arguments and call.identity(arguments.final)
        except Undigestible as error:
            gaps["input_identity"] = Gap(error.code)
        if recording := self.services.judge.recording:
            changes |= self.recorder.arguments(recording, call, arguments, arguments, gaps)
        return call.facts(identity, identity, gaps=gaps, **changes)

    # The policy.

    def policy(self) -> Snapshot:
        """The policy in force, for one call or input. It hears of the run's end even if it is replaced."""
        self._judges.add(judge := self.services.judge)
        return judge.snapshot()

    def shadow(self) -> Judge | None:
        if judge := self.services.shadow:
            self._judges.add(judge)
        return judge

    async def ask(self, policy: Snapshot, question: ToolCall | RunInput) -> Ruling:
        metrics, began = self.services.telemetry.metrics, time.perf_counter()
        ruling = await policy.ask(question)
        metrics.record_since(metrics.policy_time, began)
        return ruling

    async def ask_and_count(
        self,
        policy: Snapshot,
        question: Callable[[Counters, type[Counters]], ToolCall],
        counts: Callable[[Ruling], bool],
    ) -> tuple[Ruling, Counters]:
        """Ask about a call, and count it if the ruling `counts`. An answer from old counters is void.

        Returns the ruling, and the counters that the policy was shown.
        """
        judge, budget = policy.judge, self.budget
        while True:
            async with budget.queue() if judge.reads_counters else nullcontext():
                counters = budget.counters
                call = question(counters, WatchedCounters if policy.may_wait else Counters)
                ruling = await self.ask(policy, call)
                unread = isinstance(call.counters, WatchedCounters) and not call.counters.was_read
                judge.reads_counters |= policy.may_wait and not unread
                if budget.settle(None if unread else counters, call.tool if counts(ruling) else None):
                    return ruling, counters

    # What its conversation remembers.

    def memories(self, judge: Judge, caller: Caller, *, is_known: bool = True) -> tuple[Memory, ...]:
        """Of the policy in force and of the shadow, if they remember anything."""
        shadow = self.services.shadow
        if not (judge.remember or (shadow and shadow.remember)):
            return ()
        last_caller, known = self._entry_keys  # in one step, since a sandbox calls from another thread
        if last_caller is not caller or not is_known:
            known = {}
            self._entry_keys = (caller if is_known else None), known
        memories = []
        for each, is_shadow in ((judge, False), (shadow, True)):
            if not (each and each.remember):
                continue
            if each not in known:
                name = caller.conversation_name if is_known else None
                known[each] = EntryKeys.of(self.keys, each, name, shadow=is_shadow)
            memories.append(Memory(self.services.copies, known[each], each, shadow=is_shadow))
        return tuple(memories)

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

    # The log. Any failure of it becomes the run's one fault.

    def admit(self) -> None:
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
        return log.commit(plan) if isinstance(log, BestEffortLog) else commit(log, plan)

    def log_if_able(self) -> "Run | BestEffortLog":
        """If runs go on while the log is down, a read of this may raise `Unreachable`."""
        if self.services.outage is None:
            return self
        return BestEffortLog(self, self.services.journal, self.services.outage, self._with_sealed)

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
            self._cause = (
                str(error) if isinstance(error, AuditError) else f"{type(error).__name__} in a write"
            )
            self.fault = self.services.failure(self._cause)
        self.fault.tool_ran = self.tool_ran
        advice = "A tool may have run: check before a retry" if self.tool_ran else "No tool ran in this run"
        self.fault.args = (f"{self._cause.removesuffix('.')}. {advice}.",)
        return self.fault


def error_type(error: BaseException | None) -> str | None:
    return None if error is None else checked_name("error_type", type(error).__name__, {}) or "Exception"
