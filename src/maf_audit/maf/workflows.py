"""The runs of MAF's workflows: one conversation each, and under the instrumentor a governed run too."""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, aclosing, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from agent_framework import AgentSession, Content, Message

from maf_audit.evidence.facts import Facts, Workflow
from maf_audit.evidence.identity import checked_id, checked_name
from maf_audit.gate import workflow
from maf_audit.gate.caller import Caller
from maf_audit.gate.workflow import Resume, StateSlot, WorkflowRun
from maf_audit.maf import scoped_runs, undocumented
from maf_audit.maf.lifecycle import Lifecycle
from maf_audit.maf.middleware import listed
from maf_audit.maf.position import Position, at, position

STATE_KEY = "maf_audit"

for_every_workflow: list[Callable[[Workflow], AbstractAsyncContextManager[Lifecycle]]] = []
"""Opens a governed run round a workflow that is in none. The instrumentor adds its own."""

Events = AsyncGenerator[Any]

_session: ContextVar[str | None] = ContextVar("maf_audit.workflow_session", default=None)
_starting: ContextVar[tuple[object, WorkflowRun] | None] = ContextVar("maf_audit.starting", default=None)


def events(original: Callable[..., Events], instance: Any, args: Any, kwargs: dict[str, Any]) -> Events:
    """Stands in for the generator that does a workflow's work, streamed or not."""
    if isinstance(kwargs.get("responses"), Mapping):
        kwargs = kwargs | {"responses": dict(kwargs["responses"])}  # for `_forget_approvals`
    return _governed(original(*args, **kwargs), instance, kwargs, position.get())


def execute_function(original: Callable[..., Any], instance: object, args: Any, kwargs: Any) -> Any:
    """Stands round a functional workflow's function. Only now does its state exist."""
    starting = _starting.get()
    if starting and starting[0] is instance:
        state = undocumented.functional_state(args[0])
        starting[1].keep_in(StateSlot(partial(state.get, STATE_KEY), partial(state.__setitem__, STATE_KEY)))
    return original(*args, **kwargs)


async def lone_step(original: Callable[..., Any], _: object, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stands round one step. Durable Task runs each on any worker, with no `workflow.run` round it."""
    if not for_every_workflow or position.get() is not None:
        return await original(*args, **kwargs)
    state = undocumented.state_of_step(original, args, kwargs)
    run = WorkflowRun(Workflow(), Resume(answers_requests=False, says_something=False), frozenset())
    run.keep_in(_in_graph(state), is_governed=True)
    async with for_every_workflow[0](Workflow()) as lifecycle:
        run.record_start_of(lifecycle.position.run)
        try:
            with lifecycle.inside(), workflow.inside(run):
                return await original(*args, **kwargs)
        finally:
            run.end()


def as_agent(running: Any, session: object) -> Any:
    """`running` is a run of a workflow that poses as an agent. Its session is the workflow's."""
    if not isinstance(session, AgentSession):
        return running
    session_id = checked_id("session_id", session.session_id, {})
    return scoped_runs.within(partial(_setting, _session, session_id), running)


async def _governed(
    events: Events, instance: Any, options: Mapping[str, Any], at_call: Position | None
) -> Events:
    """The workflow's events. We are current only while it works, and never in its reader's code."""
    here = position.get() or at_call
    async with AsyncExitStack() as stack:
        lifecycle = None
        if here is None and for_every_workflow:
            try:
                lifecycle = await stack.enter_async_context(for_every_workflow[0](_name_of(instance)))
            except BaseException:
                async with aclosing(events):  # its clean-up frees the instance, but only once it has begun
                    await anext(events)
                raise
            here = lifecycle.position

        run = workflow.running()
        if run is None or lifecycle or options.get("checkpoint_id") is not None:  # else it is a part of that
            run = _begin(instance, options, here, is_own_run=lifecycle is not None)
            stack.callback(run.end)
            starting = instance, run
        else:
            starting = None
        if lifecycle:
            run.record_start_of(lifecycle.position.run)

        await stack.enter_async_context(aclosing(events))
        while True:
            with ExitStack() as current:
                current.enter_context(lifecycle.inside() if lifecycle else at(here))
                current.enter_context(workflow.inside(run))
                current.enter_context(_setting(_starting, starting))
                event = await anext(events, None)
            if event is None:
                return
            if event.type == "superstep_started":
                _forget_approvals(options.get("responses") or {})
            if lifecycle and event.type == "request_info":
                lifecycle.paused = True
            yield event


def _forget_approvals(responses: dict[str, Any]) -> None:
    """They are delivered by now. MAF hides a request whose ID is here, but a run may pause on it again."""
    for request_id in [key for key, each in responses.items() if _is_approval(each)]:
        del responses[request_id]


def _is_approval(response: object) -> bool:
    if undocumented.is_action_answer(response):
        return True
    return isinstance(response, Content) and response.type == "function_approval_response"


def _begin(
    instance: Any, options: Mapping[str, Any], here: Position | None, *, is_own_run: bool
) -> WorkflowRun:
    run = WorkflowRun(_name_of(instance), _resume(options), _texts(options))
    if here is None or here.has_outlived_run:
        caller = Caller.in_scope("", Facts(gaps={}))
        run.starts(caller, run_id=None, session_id=_session.get(), is_settled=False)
    elif is_own_run:
        run.starts(here.caller, run_id=here.run.id, session_id=_session.get(), is_settled=False)
    else:
        around = here.caller.conversation
        run.starts(here.caller, run_id=around.run_id, session_id=around.session_id, is_settled=True)
    state = undocumented.graph_state(instance)
    if state:
        instance_id = checked_id("workflow_id", instance.id, {})
        run.keep_in(_in_graph(state), instance_id, is_governed=_has_governed_agent(instance))
    return run


def _has_governed_agent(graph: Any) -> bool:
    agents = (getattr(each, "agent", None) for each in graph.executors.values())
    middleware = (each for agent in agents for each in listed(getattr(agent, "middleware", None)))
    return any(hasattr(each, "_bypassed_by") for each in middleware)  # as only a `Governance` has


def _in_graph(state: Any) -> StateSlot:
    return StateSlot(partial(state.get, STATE_KEY), partial(state.set, STATE_KEY))


def _name_of(instance: Any) -> Workflow:
    name = undocumented.given_name(instance)
    return Workflow(checked_name("workflow.name", name, {}) if name else None)


def _resume(options: Mapping[str, Any]) -> Resume | None:
    if options.get("responses") is None and options.get("checkpoint_id") is None:
        return None
    sent = _sent(options)
    return Resume(
        any(map(_is_approval, sent)),
        any(isinstance(each, Message) and each.role == "user" and each.text for each in sent),
    )


def _texts(options: Mapping[str, Any]) -> frozenset[str]:
    texts = (each.text if isinstance(each, Message | Content) else each for each in _sent(options))
    return frozenset(text for text in texts if isinstance(text, str))


def _sent(options: Mapping[str, Any]) -> list[object]:
    values = [options.get("message"), *(options.get("responses") or {}).values()]
    return [each for value in values for each in (value if isinstance(value, list) else [value])]


@contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
