"""A run from its first record to its last, however it ends."""

import asyncio
import logging
import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import Any, cast

from agent_framework import (
    AgentContext,
    AgentMiddleware,
    AgentResponse,
    AgentResponseUpdate,
    AgentSession,
    BaseAgent,
    Content,
    Message,
    MiddlewareTermination,
    RawAgent,
    ResponseStream,
    SupportsAgentRun,
    SupportsChatGetResponse,
)
from msgspec.structs import replace

from maf_audit.evidence.errors import MafAuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import FRAMEWORK, Agent, Correlation, Facts, Status, Workflow
from maf_audit.evidence.identity import Gap, Gaps, checked_id, checked_name
from maf_audit.evidence.stamps import new_id
from maf_audit.gate import host, inputs, workflow
from maf_audit.gate.budget import Budget
from maf_audit.gate.caller import Caller
from maf_audit.gate.history import tools_behind
from maf_audit.gate.run import Run, error_type
from maf_audit.gate.services import Services
from maf_audit.maf import a2a, a2ui, denied_input, invocation, scoped_runs, setup, undocumented
from maf_audit.maf.answers import Answers
from maf_audit.maf.history import results_in
from maf_audit.maf.middleware import ToolLoops, with_ours_first
from maf_audit.maf.places import place_in_workflow
from maf_audit.maf.unsent_results import UnsentResults

logger = logging.getLogger("maf_audit")

Next = Callable[[], Awaitable[None]]

BY_INSTRUMENTOR = "maf_audit.by_instrumentor"
"""Among a run's metadata if nobody chose its agent for the policy. One that we cannot govern may then run."""


def governing(context: AgentContext) -> Services | None:
    """The services of the run that is already open around `context`."""
    here = invocation.position.get()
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
        agent, chosen = context.agent, BY_INSTRUMENTOR not in context.metadata
        uses_maf = isinstance(agent, RawAgent) or isinstance(
            getattr(agent, "client", None), SupportsChatGetResponse
        )
        gaps = {}
        if not uses_maf:
            gaps = self._cannot_govern(agent, "runs its tools outside MAF", chosen)
        # `AgentLoopMiddleware` in front of us starts a run for each iteration. They share one budget.
        budget = context.metadata.setdefault("maf_audit.budget", Budget())
        asserted, facts = await self._resolve(context)
        run = self._new_run(_named(agent, gaps), _id_of(context.session), asserted, facts, gaps, budget)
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
        asserted, facts = await self._resolve(context)
        gaps: Gaps = {}
        if self._has_resolver and not (asserted.host and asserted.host.user):
            gaps["host.user"] = Gap("unresolved")  # the resolver may read what only an agent's run has
        run = self._new_run(agent, session_id, asserted, facts, gaps, Budget(), has_agent=False)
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
        gaps, here = gaps | asserted.gaps, invocation.position.get()
        facts = Facts(
            correlation=Correlation(FRAMEWORK, checked_id("session_id", session_id, gaps)),
            agent=agent,
            host=asserted.host,
            workflow=place_in_workflow(gaps),
            parent=here and (here.inside.as_call if here.inside else here.run.caller.facts.parent),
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

    def _inside(self, here: invocation.Position, caller: Caller) -> Caller:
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


class Lifecycle:
    def __init__(
        self,
        run: Run,
        context: AgentContext,
        open_runs: dict[str, "Lifecycle"],
        adopter: AgentMiddleware | None = None,
    ) -> None:
        """Keeps `context` only weakly, so that an abandoned stream can be collected."""
        saved_as_sent = getattr(context.agent, "require_per_service_call_history_persistence", False)
        unsent = UnsentResults(context.session, saved_as_sent=bool(saved_as_sent))
        self._run = run
        self._loops = ToolLoops(
            run, Answers(run, context.messages, context.session), unsent, _cannot_pause(context)
        )
        self.position = invocation.Position(
            run, weakref.ref(context), self._loops.new_middleware, adopter=adopter
        )
        self._open_runs = open_runs
        self._process = os.getpid()
        self.paused = False
        self._stream_ending: tuple[Status, str | None] = ("closed", None)
        self._finalizer: Any = None

    async def drive(self, context: AgentContext, call_next: Next) -> None:
        run, answers = self._run, self._loops.answers
        self._admit()
        try:
            resumed_run_id = await answers.look_up()
            if resumed_run_id and (of_workflow := workflow.running()):
                run.caller = run.caller.resumed_by(run.asserted and run.asserted.host)
                of_workflow.take_user_from_request(run.caller)
            context.messages = denied_input.without_denied(context.messages)
            text, said = partial(_text, context.messages), partial(_said, run, context.messages)
            history = tools_behind(results_in(context.messages, ()))
            denial = await inputs.begin(run, text, said, resumed_run_id, history)
            if denial:
                self._loops.unsent.keep_those_of(context.messages)
                self.finish("failed")
                await run.flush()
                context.result = denied_input.reply(
                    f"Denied by policy: {denial.reason or 'no reason was given'}",
                    context.messages,
                    context.stream,
                )
                return
            if answers.are_given:
                await answers.record_votes()
                await answers.record_rejections()
                await answers.stop_if_halted()
                context.messages = answers.normalised(context.messages)
            self._loops.watch_client(context, self.position)
            # Earlier middleware may run us twice on one context, so replace what we put there before.
            ours = partial(self._loops.new_middleware, self.position)
            present = context.client_kwargs.get("middleware")
            context.client_kwargs["middleware"] = with_ours_first(present, ours, keep_ours=False)
            try:
                with self.inside():
                    await call_next()
            except MiddlewareTermination as termination:
                if context.result is None:
                    context.result = termination.result
                await self._returned(context.result)
                raise
            await self._returned(context.result)
        except MiddlewareTermination:
            raise
        except BaseException as error:
            await self._end(*_ending(error), raising=error)
            raise

    @asynccontextmanager
    async def without_agent(self) -> AsyncIterator[None]:
        """The caller records its start: a resumed workflow must first load whose it is."""
        self._admit()
        try:
            yield
        except GeneratorExit:  # the reader of a workflow's stream has closed it
            await self._end("closed")
            raise
        except BaseException as error:
            await self._end(*_ending(error), raising=error)
            raise
        await self._end("completed")

    def _admit(self) -> None:
        try:
            self._run.require_working_log()
        except BaseException:
            self._run.span.end_unrecorded()
            raise
        self._open_runs[self._run.id] = self

    def finish(self, status: Status, error: str | None = None) -> None:
        """Queue the run's last records. Only the first call counts, from whichever thread."""
        if self._open_runs.pop(self._run.id, None) is None or self._process != os.getpid():
            return
        if self._finalizer:
            self._finalizer.detach()
        self._run.status = status
        self._loops.record_leftovers(ended_early=status in ("failed", "cancelled"), paused=self.paused)
        self._run.finish("paused" if self.paused and status == "completed" else status, error)

    async def _end(self, status: Status, error: str | None = None, raising: object = None) -> None:
        """Finish, and wait for the records. A caller who cancelled does not wait: they follow."""
        self.finish(status, error)
        if self._run.fault and raising:
            self._run.fail(self._run.fault)  # it is on its way to the caller, and must be up to date
        elif status != "cancelled":
            await self._run.flush()

    async def _returned(self, result: object) -> None:
        if isinstance(result, ResponseStream):
            self._follow(result)
            return
        if isinstance(result, AgentResponse):
            for message in result.messages:
                self._loops.unsent.follow_output(message.role, message.contents)
            await self._follow_output(
                [content for message in result.messages for content in message.contents]
            )
        await self._end("completed")

    async def _follow_output(self, contents: Sequence[Content]) -> None:
        self._loops.follow_output(contents)
        requests = []
        for content in contents:
            self.paused |= bool(content.user_input_request)
            if content.type == "function_approval_request":
                requests.append(content)
        if requests:
            await self._loops.answers.close_dropped()
            await self._loops.calls.record_requests(requests)

    @contextmanager
    def inside(self) -> Iterator[None]:
        with invocation.at(self.position), self._run.span.active():
            yield

    # A stream does its work after `drive` has returned, one pull at a time.

    def _follow(self, stream: ResponseStream[AgentResponseUpdate, AgentResponse[Any]]) -> None:
        stream.with_pull_context_manager(self._pulling)
        stream.with_transform_hook(self._on_update)
        stream.with_cleanup_hook(self._on_cleanup)
        self._finalizer = weakref.finalize(stream, self._on_collected, asyncio.get_running_loop())
        self._finalizer.atexit = False  # `Governance.close` sees to that, before the log closes

    @contextmanager
    def _pulling(self) -> Iterator[None]:
        try:
            with self.inside():
                yield
        except BaseException as error:
            self._stream_ending = _ending(error)
            raise

    async def _on_update(self, update: AgentResponseUpdate) -> AgentResponseUpdate:
        self._loops.unsent.follow_output(update.role, update.contents)
        try:
            await self._follow_output(update.contents)
        except BaseException as error:
            self._stream_ending = _ending(error)
            raise
        return update

    async def _on_cleanup(self) -> None:
        status, error = self._stream_ending
        await self._end(status, error, raising=status in ("failed", "cancelled"))

    def _on_collected(self, loop: asyncio.AbstractEventLoop) -> None:
        """The collector can interrupt anything, even code that holds the SDK's locks. So defer if we can."""
        if loop.is_running():
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(self.finish, "abandoned")
                return
        self.finish("abandoned")


def _named(agent: SupportsAgentRun | BaseAgent, gaps: Gaps) -> Agent:
    name = None
    if agent.name:
        name = checked_name("agent.name", agent.name, gaps)
    return Agent(checked_id("agent.id", agent.id, gaps), name)


def _id_of(session: object) -> object:
    if not isinstance(session, AgentSession):
        return None
    return session.session_id


def _cannot_pause(context: AgentContext) -> str | None:
    if context.session is None:
        return "a run with no session cannot be resumed. Pass session= to agent.run"
    tool = invocation.running_tool.get()
    if tool is None and a2a.is_serving.get():
        return "a run that A2A serves cannot be resumed"
    delegate = undocumented.delegates_as(tool)
    return delegate and f"{delegate} cannot be resumed"


def _text(messages: Sequence[Message]) -> dict[str, str] | None:
    """The texts of a `RunInput`. There are none in a run that only answers requests, or returns results."""
    kinds = {content.type for message in messages for content in message.contents}
    if kinds and all(kind.startswith("function_") or kind.endswith("_tool_result") for kind in kinds):
        return None
    said = [message for message in messages if message.text]
    return {
        "text": "\n".join(message.text for message in said),
        "user_message": next((message.text for message in reversed(said) if message.role == "user"), ""),
    }


def _said(run: Run, messages: Sequence[Message]) -> dict[str, str] | None:
    """What the user has written since the model last spoke. A sub-agent's input is a model's words."""
    if run.caller.facts.parent or invocation.running_tool.get():
        return None
    if run.budget.first_run != run.id:  # middleware has started it again, and may quote the model to it
        return None
    new = takewhile(lambda message: message.role not in ("assistant", "tool"), reversed(messages))
    said = [message for message in new if message.role == "user" and message.text]
    of_workflow = workflow.running()
    if of_workflow:  # its steps and agents send each other messages in the user's role
        said = [message for message in said if message.text in of_workflow.was_sent]
    if not said:
        return None
    return _text(said[::-1])


def _ending(error: BaseException) -> tuple[Status, str | None]:
    if isinstance(error, StopAsyncIteration):
        return "completed", None
    if isinstance(error, Exception):
        return "failed", error_type(error)
    return "cancelled", None
