"""One `agent.run`: its identity, its counters, and its way to the log."""

import asyncio
import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from agent_framework import AgentContext, FunctionTool, MiddlewareFailure

from maf_audit.evidence.approval import Pending
from maf_audit.evidence.decision import Counters, RunInput, ToolCall
from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.identity import checked_id, checked_name
from maf_audit.evidence.record import FRAMEWORK, Agent, Correlation, Facts, Link, Record
from maf_audit.log.transaction import Transaction
from maf_audit.middleware import host
from maf_audit.middleware.services import Services
from maf_audit.policy.judge import Ruling
from maf_audit.telemetry.live import Step, contained

T = TypeVar("T")


class AuditFailure(AuditError, MiddlewareFailure):
    """An `AuditError` that MAF hands to the caller. It would tell any other exception to the model."""


class Run:
    def __init__(self, services: Services, context: AgentContext, place: host.Place) -> None:
        """Keeps no reference to `context`, so that an abandoned stream can be collected."""
        self.services = services
        self.id = str(uuid.uuid4())
        self.tenant = place.tenant
        self.counters = Counters()
        self.judging = asyncio.Lock()
        """Held from a question until its answer is counted, so that parallel calls cannot overspend."""
        self.released: dict[str, FunctionTool | None] = {}
        """The tools that were let loose, by the key of their occurrence. None for a provider's."""
        self._provider_ran_a_tool = False
        self.fault: AuditFailure | None = None
        self.finished = False

        gaps, agent, session = dict(place.gaps), context.agent, context.session
        self.has_session = session is not None
        self.in_tool = context.stream and host.inside_as_tool()
        self.correlation = Correlation(
            FRAMEWORK, checked_id("session_id", session and session.session_id, gaps)
        )
        self.agent = Agent(
            checked_id("agent.id", agent.id, gaps),
            checked_name("agent.name", agent.name, gaps) if agent.name else None,
        )
        self.facts = Facts(
            correlation=self.correlation,
            agent=self.agent,
            host=place.host,
            workflow=host.workflow(gaps),
            parent=host.enclosing_call.get(),
            gaps=gaps,
        )
        """What every record of the run says."""
        self.span = Step(services.telemetry, self.id)

    def step(self, *, nested: bool = False) -> Step:
        return Step(self.services.telemetry, self.id, self.span, nested=nested)

    def identity(self) -> dict[str, Any]:
        """What every question to the policy says."""
        asserted = self.facts.host
        return {
            "run_id": self.id,
            "session_id": self.correlation.session_id,
            "agent": self.agent.name,
            "agent_id": self.agent.id,
            "tenant": asserted and asserted.tenant,
            "user": asserted and asserted.user,
            "counters": Counters(self.counters.calls, self.counters.denials, dict(self.counters.by_tool)),
        }

    async def ask(self, question: ToolCall | RunInput) -> Ruling:
        began = time.perf_counter()
        ruling = await self.services.judge.ask(question)
        with contained:
            self.services.telemetry.metrics.policy_time.record(time.perf_counter() - began)
        return ruling

    def resume(self, pending: Pending) -> None:
        """Take over the counters of the run that asked, so that a pause resets no budget."""
        self.counters = self.counters.at_least(pending.counters)

    def note(self, event: str, facts: Facts, links: tuple[Link, ...] = (), step: Step | None = None) -> None:
        """Queue a record that is the whole of its span."""
        step = step or self.step()
        record = step.record(event, facts, links)
        self.append(record)
        step.end(record)

    def observe(self, facts: Facts) -> None:
        """Record a tool that the provider ran, which a retry would run again."""
        self._provider_ran_a_tool = True
        self.note("tool.observed", facts)

    def admit(self) -> None:
        """Let new work begin, unless its evidence would be lost."""
        if self.fault:
            raise self.fault
        try:
            self.services.journal.admit()
            if self.finished:
                raise AuditError("The run is over, so it can record no more calls")
        except AuditError as error:
            raise self.fail(error) from None

    def append(self, record: Record, also: Callable[[Transaction], object] | None = None) -> None:
        """Like `keep`. A record that cannot be stored fails the run, where the writer could only drop it."""
        try:
            self.services.journal.append(record, also)
        except AuditError as error:
            self.fail(error)

    def keep(self, work: Callable[[Transaction], object]) -> None:
        """Queue `work`. A fault is raised at the run's next step, so this is safe in any clean-up."""
        try:
            self.services.journal.keep(work)
        except AuditError as error:
            self.fail(error)

    async def commit(self, work: Callable[[Transaction], T]) -> T:
        began = time.perf_counter()
        try:
            return await self.services.journal.commit(work)
        except Exception as error:
            raise self.fail(error) from None
        finally:
            with contained:
                self.services.telemetry.metrics.write_time.record(time.perf_counter() - began)

    def fail(self, error: Exception) -> AuditFailure:
        """The run's one fault. Its message is rewritten each time, as a sibling may have started since."""
        if self.fault is None:
            self._cause = (
                str(error) if isinstance(error, AuditError) else f"{type(error).__name__} in a write"
            )
            self.fault = AuditFailure(self._cause)
        ran = self.fault.tool_ran = bool(self.released) or self._provider_ran_a_tool
        advice = "A tool may have run: check before a retry" if ran else "No tool ran in this run"
        self.fault.args = (f"{self._cause}. {advice}.",)
        return self.fault


def error_type(error: BaseException | None) -> str | None:
    return None if error is None else checked_name("error_type", type(error).__name__, {}) or "Exception"
