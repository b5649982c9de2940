"""Opening the runs of one `Governance`: whom each is for, and which run it is inside."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, cast

from agent_framework import (
    AgentContext,
    AgentMiddleware,
    AgentSession,
    BaseAgent,
    RawAgent,
    SupportsAgentRun,
    SupportsChatGetResponse,
)
from msgspec.structs import replace

from maf_audit.evidence.errors import MafAuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import FRAMEWORK, Agent, Correlation, Facts, Workflow
from maf_audit.evidence.identity import Gap, Gaps, checked_id, checked_name
from maf_audit.evidence.stamps import new_id
from maf_audit.gate import host, workflow
from maf_audit.gate.budget import Budget
from maf_audit.gate.caller import Caller
from maf_audit.gate.run import Run
from maf_audit.gate.services import Services
from maf_audit.maf import a2ui, scoped_runs, setup
from maf_audit.maf.lifecycle import Lifecycle, Next
from maf_audit.maf.places import place_in_workflow
from maf_audit.maf.position import Position, position

logger = logging.getLogger("maf_audit")

BY_INSTRUMENTOR = "maf_audit.by_instrumentor"
"""Among a run's metadata if nobody chose its agent for the policy. One that we cannot govern may then run."""


def governing(context: AgentContext) -> Services | None:
    """The services of the run that is already open around `context`."""
    here = position.get()
    if here and here.context() is context:
        return here.run.services
    return None


class Runs:
    """The runs of one `Governance`."""

    def __init__(
        self, services: Services, resolver: host.Resolver[AgentContext] | None, timeout: float
    ) -> None:
        self.services = services
        self._resolve = partial(host.resolve, resolver, timeout=timeout)
        self._has_resolver = resolver is not None
        self._open: dict[str, Lifecycle] = {}
        self._warned_of: set[type] = set()
        if resolver:
            scoped_runs.with_resolver.add(self)

    async def govern(self, context: AgentContext, call_next: Next) -> None:
        """Open a run for this `agent.run`, and drive it to its end."""
        agent = context.agent
        chosen = BY_INSTRUMENTOR not in context.metadata
        uses_maf = isinstance(agent, RawAgent) or isinstance(
            getattr(agent, "client", None), SupportsChatGetResponse
        )
        gaps = {}
        if not uses_maf:
            gaps = self._cannot_govern(agent, "runs its tools outside MAF", chosen)
        # `AgentLoopMiddleware` in front of us starts a run for each iteration. They share one budget.
        budget = context.metadata.setdefault("maf_audit.budget", Budget())
        asserted, host_facts = await self._resolve(context)
        run = self._new_run(_named(agent, gaps), _id_of(context.session), asserted, host_facts, gaps, budget)
        run.asserted = asserted
        run.setup = setup.as_configured(self.services.journal.keys, context)
        a2ui.register_run(partial(self._going_on_from, run))
        await Lifecycle(run, context, self._open).drive(context, call_next)

    @asynccontextmanager
    async def _going_on_from(self, ended: Run) -> AsyncIterator[None]:
        """A run for the calls that an agent has left to its host."""
        facts = replace(ended.caller.facts, conversation=ended.caller.conversation)
        run = Run(self.services, ended.caller._replace(run_id=new_id(), facts=facts), ended.budget)
        context = AgentContext(agent=cast(SupportsAgentRun, BaseAgent()), messages=[])
        lifecycle = Lifecycle(run, context, self._open)
        async with lifecycle.without_agent():
            run.record_start(facts)
            with lifecycle.inside():
                yield

    @asynccontextmanager
    async def without_agent(
        self, name: str | Workflow, session_id: str | None, adopter: AgentMiddleware
    ) -> AsyncIterator["Lifecycle"]:
        """A run for a block of this `name`, or for a workflow. It is current only `inside` its lifecycle."""
        agent = Agent(name=name) if isinstance(name, str) else None
        session = None
        if session_id:
            session = AgentSession(session_id=session_id)
        stand_in = cast(SupportsAgentRun, BaseAgent(name=agent.name if agent else None))
        context = AgentContext(agent=stand_in, messages=[], session=session)
        asserted, host_facts = await self._resolve(context)
        gaps: Gaps = {}
        if self._has_resolver and not (asserted.host and asserted.host.user):
            gaps["host.user"] = Gap("unresolved")  # the resolver may read what only an agent's run has
        run = self._new_run(agent, session_id, asserted, host_facts, gaps, Budget(), has_agent=False)
        if isinstance(name, Workflow):
            run.caller = run.caller._replace(facts=replace(run.caller.facts, workflow=name))
        run.asserted = asserted
        context.session = None
        lifecycle = Lifecycle(run, context, self._open, adopter)
        async with lifecycle.without_agent():
            yield lifecycle

    def note_bypass(self, agent: BaseAgent, session: object, *, chosen: bool) -> None:
        """Refuse or record a run of an agent that calls no middleware."""
        gaps = self._cannot_govern(agent, "does not itself call middleware", chosen)
        run = self._new_run(_named(agent, gaps), _id_of(session), host.in_scope(), {}, gaps, Budget())
        run.note(Event.RUN_OBSERVED, run.caller.facts, step=run.span)
        if run.fault:
            raise run.fault

    def abandon(self) -> None:
        for lifecycle in list(self._open.values()):
            lifecycle.finish("abandoned")

    def _cannot_govern(self, agent: object, why: str, chosen: bool) -> Gaps:
        kind = type(agent)
        problem = f"maf-audit cannot govern the tools of {kind.__name__}, which {why}."
        if chosen and self.services.settings.enforcing and self.services.judge.has_policy:
            raise MafAuditError(
                f'{problem} Use MAF\'s Agent, or Governance(mode="observe") to record its runs.'
            )
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            logger.warning("%s Its records have a gap in their place.", problem)
        return {"tools": Gap("not_governed")}

    def _new_run(
        self,
        agent: Agent | None,
        session_id: object,
        asserted: host.Asserted,
        host_facts: Mapping[str, Any],
        gaps: Gaps,
        budget: Budget,
        *,
        has_agent: bool = True,
    ) -> Run:
        gaps = gaps | asserted.gaps
        here = position.get()
        parent = None
        if here and here.inside:  # a tool has started this run
            parent = here.inside.as_call
        elif here:
            parent = here.run.caller.facts.parent
        facts = Facts(
            correlation=Correlation(FRAMEWORK, checked_id("session_id", session_id, gaps)),
            agent=agent,
            host=asserted.host,
            workflow=place_in_workflow(gaps),
            parent=parent,
            gaps=gaps,
        )
        caller = Caller(new_id(), facts, asserted.tenant, host_facts)
        within = None
        if here and (facts.parent or here.adopter or not has_agent):
            within = here
        if within:
            caller = self._inside(within, caller)
        caller = workflow.joined(caller, self.services.journal.keys, has_resolver=self._has_resolver)
        return Run(self.services, caller, budget, within and within.run)

    def _inside(self, here: Position, caller: Caller) -> Caller:
        outer = here.caller
        if here.has_outlived_run:
            return caller._replace(around=(outer.facts, *outer.around))
        # The resolver has now seen a real agent's run, so it knows better than it did for the block.
        if (
            self._has_resolver
            and here.adopter
            and here.run.services is self.services
            and not caller.facts.parent
        ):
            facts = replace(caller.facts, conversation=outer.conversation)
            owner = None
            if "host" not in outer.facts.gaps:
                owner = outer.outermost or outer
            return caller._replace(facts=facts, around=(outer.facts, *outer.around), outermost=owner)
        return caller.inside(outer)


def _named(agent: SupportsAgentRun | BaseAgent, gaps: Gaps) -> Agent:
    name = None
    if agent.name:
        name = checked_name("agent.name", agent.name, gaps)
    return Agent(checked_id("agent.id", agent.id, gaps), name)


def _id_of(session: object) -> object:
    if not isinstance(session, AgentSession):
        return None
    return session.session_id
