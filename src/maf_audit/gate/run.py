"""One `agent.run`: whom it is for, what it has spent, and its way to the policy and the log."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, get_args

from msgspec.structs import replace

from maf_audit.evidence.decision import Counters, Decision, RunInput, ToolCall
from maf_audit.evidence.digest import detach
from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.identity import Gap, Gaps, checked_id, checked_name
from maf_audit.evidence.record import (
    Correlation,
    Event,
    Facts,
    Host,
    Link,
    Record,
    RequestKind,
    Setup,
    Status,
    new_id,
)
from maf_audit.gate.budget import Budget, WatchedCounters
from maf_audit.gate.recording import Recorder
from maf_audit.gate.shadow import ask_shadow
from maf_audit.log.change import Change, Table, Take
from maf_audit.log.journal import Journal
from maf_audit.policy.judge import Judge, Ruling, Snapshot
from maf_audit.state.approvals.answering import Approvals
from maf_audit.state.approvals.table import Request
from maf_audit.state.approvals.votes import requester_of
from maf_audit.state.expiry import Expiry
from maf_audit.state.halting import Halts
from maf_audit.telemetry.live import Step, Telemetry, contained

Mode = Literal["enforce", "observe"]
PlainApprovals = Literal["always_require", "all", "none"]
OnCallIdGap = Literal["default", "deny", "allow"]
OnPolicyChange = Literal["void", "rejudge"]

_LONGEST_TTL = timedelta(days=3650)


@dataclass(frozen=True, slots=True)
class Settings:
    """See `Governance`."""

    mode: Mode = "enforce"
    approval_ttl: timedelta = timedelta(days=1)
    plain_approvals: PlainApprovals = "always_require"
    on_call_id_gap: OnCallIdGap = "default"
    inherit: bool = True
    on_policy_change: OnPolicyChange = "void"
    inbox: bool = False

    def __post_init__(self) -> None:
        for name, kind in (
            ("mode", Mode),
            ("plain_approvals", PlainApprovals),
            ("on_call_id_gap", OnCallIdGap),
            ("on_policy_change", OnPolicyChange),
        ):
            if getattr(self, name) not in get_args(kind):
                raise ValueError(f"{name} must be one of {', '.join(map(repr, get_args(kind)))}")
        if not (
            isinstance(self.approval_ttl, timedelta) and timedelta(0) < self.approval_ttl <= _LONGEST_TTL
        ):
            raise ValueError("approval_ttl must be a timedelta above zero, and ten years at most")

    @property
    def enforcing(self) -> bool:
        return self.mode == "enforce"

    def accepts_plain(self, kind: RequestKind) -> bool:
        """Whether an approval that names nobody is enough for this kind of request."""
        if self.plain_approvals == "always_require":
            return kind in ("always_require", "middleware", "hosted")
        return self.plain_approvals == "all"

    def denies(self, call_id_gap: Gap) -> bool:
        if self.on_call_id_gap == "default":
            return call_id_gap.reason not in ("too_long", "substituted")
        return self.on_call_id_gap == "deny"


@dataclass(slots=True)
class Services:
    """What all the runs of one `Governance` share."""

    settings: Settings
    journal: Journal
    judge: Judge
    telemetry: Telemetry
    failure: type[AuditError] = AuditError
    """The kind of error that the framework passes on to the caller."""
    policy_reads_counters: bool = False
    """Learnt from the policy itself. From then on, the calls of a run take turns at it."""
    shadow: Judge | None = None
    halts: Halts = field(default_factory=Halts)
    expiry: Expiry = field(init=False)

    def __post_init__(self) -> None:
        self.expiry = Expiry(self.journal, self.telemetry)


class Run:
    def __init__(
        self,
        services: Services,
        facts: Facts,
        tenant: str | None,
        budget: Budget,
        within: "Run | None" = None,
    ) -> None:
        self.services = services
        self.id = new_id()
        self.facts = facts
        """What every record of the run says."""
        self.tenant = tenant
        self.host_facts: Mapping[str, Any] = {}
        """What the application tells the policy. No record says it."""
        self.budget = budget
        self.recorder = Recorder()
        self.setup: Setup | None = None
        """As it is configured, and from the model's first turn on, as the last turn was given it."""
        self._around: tuple[Facts, ...] = (within.facts, *within._around) if within else ()
        self.span: Step = Step(services.telemetry, self.id, within.span if within else None, nested=True)
        self.tool_ran = False
        """Whether a retry of the run could repeat a side effect."""
        self.fault: AuditError | None = None
        self.status: Status | None = None
        """How it ended, once it has. A task that it started may still make calls."""
        self._start: Record | None = None
        self._cause = ""
        self._judges: set[Judge] = set()

    @cached_property
    def approvals(self) -> Approvals:
        return Approvals(self, self.services.journal.keys, self.step)

    def step(self, *, nested: bool = False) -> Step:
        return Step(self.services.telemetry, self.id, self.span, nested=nested)

    # Its first and last records.

    async def begin(
        self, text: Callable[[], Mapping[str, str] | None], resumed_run_id: str | None = None
    ) -> Decision | None:
        """Judge the input, if it has `text` to judge, and record the start. Returns the denial, if any."""
        facts = replace(self.facts, resumed_run_id=resumed_run_id) if resumed_run_id else self.facts
        policy, shadow, enforcing = self.policy(), self.shadow(), self.services.settings.enforcing
        if shadow and shadow.judges_input and (words := text()) is not None:
            second = await ask_shadow(shadow, RunInput(**{**words, **self.identity(self.budget.counters)}))
            facts = replace(facts, shadow=second.verdict, gaps=facts.gaps | second.gaps)
        if policy.judges_input and (words := text()) is not None:
            with self.span.active():
                ruling = await self.ask(policy, RunInput(**{**words, **self.identity(self.budget.counters)}))
            gaps = dict(facts.gaps)
            verdict = policy.verdict(ruling, gaps, enforced=enforcing)
            correlation = with_engine(facts.correlation, ruling, gaps)
            facts = replace(facts, decision=verdict, correlation=correlation, gaps=gaps)
            if enforcing and verdict.outcome == "deny":
                self.note(Event.RUN_DENIED, facts, step=self.span)
                return ruling.decision
        self._record_start(facts)
        return None

    def finish(self, status: Status, error: str | None = None) -> None:
        self.status = status
        if not self.span.ended:  # as it has if the input was denied
            start = self._start or self._record_start(self.facts)  # cut short while its input was judged
            if self.fault:
                status, error = "failed", error_type(self.fault)
            changes = {"status": status, "error_type": error, "counters": self.budget.counters}
            end = self.span.site.end_of(start, Event.RUN_FINISHED, setup=self.setup, **changes)
            self.queue(Change([end]))
            self.span.end(start, end)
        self.services.judge.run_finished(self.id, *self._judges)

    def _record_start(self, facts: Facts) -> Record:
        self._start = self.span.site.record(Event.RUN_STARTED, replace(facts, setup=self.setup))
        self.queue(Change([self._start]))
        return self._start

    def resume(self, request: Request) -> None:
        """Go on for the run that asked: with its counters, and for its user unless this run has one."""
        self.budget.take_over(request.counters)
        mine, asked = self.facts, request.asked.data
        self._around += (asked,)
        if (mine.host and mine.host.user) or "host.user" in mine.gaps:
            return
        if user := requester_of(request.asked):  # not whoever resumed the run in which it was asked again
            self.facts = replace(mine, host=replace(mine.host or Host("host"), user=user))
        elif gap := asked.gaps.get("host.user"):
            self.facts = replace(mine, gaps=mine.gaps | {"host.user": gap})

    # The policy.

    def policy(self) -> Snapshot:
        """The policy in force, for one call or input. It hears of the run's end even if it is replaced."""
        self._judges.add(judge := self.services.judge)
        return judge.snapshot()

    def shadow(self) -> Judge | None:
        if judge := self.services.shadow:
            self._judges.add(judge)
        return judge

    def identity(self, counters: Counters, kind: type[Counters] = Counters) -> dict[str, Any]:
        """What every question to the policy says."""
        facts = self.facts
        return {
            "run_id": self.id,
            "session_id": facts.correlation and facts.correlation.session_id,
            "agent": facts.agent and facts.agent.name,
            "agent_id": facts.agent and facts.agent.id,
            "tenant": facts.host and facts.host.tenant,
            "user": facts.host and facts.host.user,
            "counters": kind(counters.calls, counters.denials, dict(counters.by_tool)),
            "facts": {name: detach(value) for name, value in self.host_facts.items()},
            "dropped": dropped_in(facts),
        }

    async def ask(self, policy: Snapshot, question: ToolCall | RunInput) -> Ruling:
        began = time.perf_counter()
        ruling = await policy.ask(question)
        with contained:
            self.services.telemetry.metrics.policy_time.record(time.perf_counter() - began)
        return ruling

    async def ask_and_count(
        self, policy: Snapshot, question: Callable[..., ToolCall], counts: Callable[[Ruling], bool]
    ) -> tuple[Ruling, Counters]:
        """Ask about a call, and count it if the ruling `counts`. An answer from old counters is void.

        Returns the ruling, and the counters that the policy was shown.
        """
        services, budget = self.services, self.budget
        while True:
            async with budget.queue() if services.policy_reads_counters else nullcontext():
                counters = budget.counters
                call = question(**self.identity(counters, WatchedCounters if policy.may_wait else Counters))
                ruling = await self.ask(policy, call)
                unread = isinstance(call.counters, WatchedCounters) and not call.counters.was_read
                services.policy_reads_counters |= policy.may_wait and not unread
                if budget.settle(None if unread else counters, call.tool if counts(ruling) else None):
                    return ruling, counters

    # The log. Any failure of it becomes the run's one fault.

    def admit(self) -> None:
        """Let new work begin, unless its evidence would be lost."""
        if self.fault:
            raise self.fault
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
        try:
            self.services.journal.queue(change := self._with_sealed(change))
            self.recorder.written(change)
        except AuditError as error:
            self.fail(error)

    async def write(self, change: Change) -> bool:
        began = time.perf_counter()
        try:
            if landed := await self.services.journal.write(change := self._with_sealed(change)):
                self.recorder.written(change)
            return landed
        except Exception as error:
            raise self.fail(error) from None
        finally:
            with contained:
                self.services.telemetry.metrics.write_time.record(time.perf_counter() - began)

    def _with_sealed(self, change: Change) -> Change:
        if not self.recorder.unwritten:
            return change
        return self.recorder.with_rows(change, self.services.journal.keys, self._around)

    async def read(self, table: Table, *keys: str) -> list[bytes | None]:
        try:
            return await self.services.journal.read(table, *keys)
        except Exception as error:
            raise self.fail(error) from None

    async def totals(self, takes: Sequence[Take]) -> list[Decimal]:
        try:
            return await self.services.journal.totals(takes)
        except Exception as error:
            raise self.fail(error) from None

    async def flush(self) -> None:
        if self.fault:
            raise self.fail(self.fault)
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


def with_engine(correlation: Correlation | None, ruling: Ruling, gaps: Gaps) -> Correlation | None:
    """`correlation` with an outside engine's own identities beside ours."""
    if correlation is None or (engine := ruling.decision.engine) is None:
        return correlation
    values = {
        "engine": engine.name,
        "engine_input_identity": engine.input_identity,
        "engine_enforced_identity": engine.enforced_identity,
    }
    checked = {field: checked_id(field, value, gaps) for field, value in values.items() if value is not None}
    return replace(correlation, **checked)


def dropped_in(facts: Facts) -> frozenset[str]:
    """The names that the run has and we cannot give. A rule must not take them for absent."""
    if not (gaps := facts.gaps):
        return frozenset()
    fields = {"host.user": "user", "host.tenant": "tenant", "agent.name": "agent"}
    dropped = {name for field, name in fields.items() if field in gaps and gaps[field].reason != "empty"}
    if "host" in gaps:  # the resolver failed, or misspelt a field
        dropped |= {name for name in ("user", "tenant") if not (facts.host and getattr(facts.host, name))}
        dropped.add("facts")
    return frozenset(dropped)
