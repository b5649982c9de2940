"""One `agent.run`: whom it is for, what it has spent, and its way to the policy and the log."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec.structs import replace

from maf_audit.evidence.decision import Counters, Decision, RunInput, ToolCall
from maf_audit.evidence.digest import Undigestible
from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.identity import Gap, checked_name
from maf_audit.evidence.record import Event, Facts, Link, OfferedTool, Record, Setup, Status
from maf_audit.gate.budget import Budget, WatchedCounters
from maf_audit.gate.call import Arguments, Call
from maf_audit.gate.caller import Caller
from maf_audit.gate.offers import Offers
from maf_audit.gate.outage import BestEffortLog, Outage
from maf_audit.gate.recording import Recorder, with_engine
from maf_audit.gate.settings import Settings
from maf_audit.gate.shadow import ask_shadow
from maf_audit.log.change import Change
from maf_audit.log.journal import Journal
from maf_audit.log.store import Store
from maf_audit.policy.judge import Judge, Ruling, Snapshot
from maf_audit.state.approvals.table import Request
from maf_audit.state.commit import Attempt, commit
from maf_audit.state.expiry import Expiry
from maf_audit.state.halts import LastSeen
from maf_audit.state.logs import ThreadLog, WorkerLog
from maf_audit.state.tools import with_tools
from maf_audit.state.watch import Watch
from maf_audit.telemetry.live import Step, Telemetry, contained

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
    expiry: Expiry = field(init=False)
    watch: Watch = field(init=False)
    log: WorkerLog = field(init=False)
    """For changes outside any run."""

    def __post_init__(self) -> None:
        self.expiry = Expiry(self.journal, self.telemetry)
        self.watch = Watch(ThreadLog(self.journal, self.telemetry))
        self.log = WorkerLog(self.journal, self.telemetry)


class Run:
    """It is a `state.commit.Log`."""

    def __init__(
        self, services: Services, caller: Caller, budget: Budget, within: "Run | None" = None
    ) -> None:
        self.services = services
        self.keys = services.journal.keys
        self.id = caller.run_id
        self.caller = caller
        self.only_answers = False
        """Its input has nothing new but answers and results."""
        self.budget = budget
        budget.first_run = budget.first_run or self.id
        self.recorder = Recorder()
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
        self._judges: set[Judge] = set()

    def step(self, about: Record | None = None, *, nested: bool = False) -> Step:
        return Step(self.services.telemetry, self.id, self.span, nested=nested)

    # Its first and last records.

    async def begin(
        self, text: Callable[[], Mapping[str, str] | None], resumed_run_id: str | None = None
    ) -> Decision | None:
        """Judge the input, if it has `text` to judge, and record the start. Returns the denial, if any."""
        facts = self.caller.facts
        if resumed_run_id:
            facts = replace(facts, resumed_run_id=resumed_run_id)
        policy, shadow = self.policy(), self.shadow()
        shadow_judges = shadow is not None and shadow.judges_input
        words = text() if policy.judges_input or shadow_judges else None
        if words is None:
            self._record_start(facts)
            return None

        def question() -> RunInput:
            return RunInput(**{**words, **self.caller.question(self.budget.counters)})

        second = await ask_shadow(shadow, question()) if shadow and shadow_judges else None
        ruling = None
        if policy.judges_input:
            with self.span.active():
                ruling = await self.ask(policy, question())
            ruling = ruling._replace(enforced=self.services.settings.enforcing)
        gaps = dict(facts.gaps)
        fields = self.recorder.verdicts(policy.recording, "", ruling, second, gaps)
        correlation = with_engine(facts.correlation, ruling, gaps) if ruling else facts.correlation
        facts = replace(facts, correlation=correlation, gaps=gaps, **fields)
        if ruling and ruling.outcome == "deny":
            self.note(Event.RUN_DENIED, facts, step=self.span)
            return ruling.decision
        self._record_start(facts)
        return None

    def finish(self, status: Status, error: str | None = None) -> None:
        self.status = status
        if not self.span.ended:  # as it has if the input was denied
            start = self._start or self._record_start(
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

    def _record_start(self, facts: Facts) -> Record:
        if self.budget.first_run != self.id:
            facts = replace(facts, counts_with=self.budget.first_run)
        self._start = self.span.site.record(
            Event.RUN_STARTED, replace(facts, setup=self.setup, best_effort=bool(self.services.outage))
        )
        self.queue(Change([self._start]))
        return self._start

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
        began = time.perf_counter()
        ruling = await policy.ask(question)
        with contained:
            self.services.telemetry.metrics.policy_time.record(time.perf_counter() - began)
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
        began = time.perf_counter()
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
            with contained:
                self.services.telemetry.metrics.write_time.record(time.perf_counter() - began)

    def _with_sealed(self, change: Change) -> Change:
        return self.recorder.with_rows(change, self.keys, self.caller.around)

    def commit_if_able(self, plan: Callable[[Attempt], Awaitable[T]]) -> Awaitable[T]:
        """`commit`, for a plan that touches no approval. Only that may go on while the log is down."""
        if self.services.outage is None:
            return commit(self, plan)
        return BestEffortLog(self, self.services.journal, self.services.outage, self._with_sealed).commit(
            plan
        )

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
