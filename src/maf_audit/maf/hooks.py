"""The wrappers that we put on MAF's classes. Outside governed runs and scopes, they change nothing."""

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, Protocol, runtime_checkable

from agent_framework import (
    AgentMiddlewareLayer,
    BaseAgent,
    ChatMiddleware,
    ChatMiddlewareLayer,
    FunctionInvocationLayer,
    FunctionTool,
)
from wrapt import register_post_import_hook

from maf_audit.maf import (
    a2a,
    a2ui,
    action_approvals,
    ag_ui,
    batches,
    direct_calls,
    handoffs,
    invocation,
    scoped_runs,
    steps,
    undocumented,
    workflows,
    wrapper_clients,
)
from maf_audit.maf.middleware import listed, with_ours_first
from maf_audit.maf.position import position


@runtime_checkable
class BypassListener(Protocol):
    """Middleware that must know when it is given to an agent that runs none."""

    def _bypassed_by(self, agent: BaseAgent, session: object, *, chosen: bool) -> None: ...


for_every_agent: list[BypassListener] = []
"""Told of each such agent that was given none. The instrumentor adds itself."""


@cache
def install() -> None:
    _wrap_everywhere(FunctionTool, "invoke", invocation.invoke)
    _wrap_everywhere(BaseAgent, "run", _run)
    _wrap(FunctionTool, undocumented.INVOKE_FUNCTION, invocation.invoke_function)
    undocumented.on_mcp_answer(invocation.keep_server_answer)
    undocumented.hide_mcp_errors(invocation.hides_errors)
    _wrap(FunctionTool, "__call__", direct_calls.call)
    _wrap(undocumented.FunctionMiddlewarePipeline, "execute", direct_calls.dispatch)
    _wrap(AgentMiddlewareLayer, "run", scoped_runs.run)
    _wrap(AgentMiddlewareLayer, "run", _adopt)
    for module, name in undocumented.WORKFLOWS.items():
        _wrap_once_loaded(f"{module}:{name}.run", scoped_runs.run)
        _wrap_once_loaded(f"{module}:{name}.{undocumented.WORKFLOW_EVENTS}", workflows.events)
    _wrap_once_loaded(undocumented.WORKFLOW_FUNCTION, workflows.execute_function)
    _wrap_once_loaded(undocumented.WORKFLOW_STEP, workflows.lone_step)
    undocumented.wrap_durable_responses(workflows.lone_step)
    _wrap(undocumented.MCPTool, "call_tool", steps.mcp_call)
    _wrap_once_loaded(undocumented.HANDOFFS, handoffs.process)
    _wrap_once_loaded(undocumented.FUNCTION_ACTION, steps.function)
    _wrap_once_loaded(undocumented.REQUEST_INFO, action_approvals.request_info)
    _wrap_once_loaded(undocumented.FIND_HANDLER, action_approvals.find_handler)
    _once_loaded(undocumented.MCP_HANDLER, partial(_stand_in_for_handler, steps.McpHandler))
    _once_loaded(undocumented.HTTP_HANDLER, partial(_stand_in_for_handler, steps.HttpHandler))
    _wrap(FunctionInvocationLayer, "get_response", _get_response)
    undocumented.wrap_batches(batches.execute)
    undocumented.skip_own_requests(batches.asks_at_the_gate)
    ag_ui.install(for_every_agent)
    _wrap_once_loaded(undocumented.A2UI_STREAM, a2ui.stream)
    _wrap_once_loaded(undocumented.A2UI_TOOLS, a2ui.run_tools)
    a2a.install()
    undocumented.improve_tokens(position.get)


def _once_loaded(path: str, change: Callable[[type, str], None]) -> None:
    """`path` is `module:Class.attribute`. MAF loads such modules on first use, and some are optional."""
    module_name, _, member = path.partition(":")
    class_name, _, attribute = member.partition(".")

    def loaded(module: object) -> None:
        # Each name that a method of the class uses. If ours is gone, the calls would go round the gate.
        owner = getattr(module, class_name, object)
        codes = [
            getattr(inspect.unwrap(each), "__code__", None) for each in vars(owner).values() if callable(each)
        ]
        if attribute not in vars(owner) and not any(attribute in code.co_names for code in codes if code):
            raise undocumented.unsupported(f"it has no {module_name}.{member}")
        change(owner, attribute)

    register_post_import_hook(loaded, module_name)


def _wrap_once_loaded(path: str, wrapper: Callable[..., Any]) -> None:
    _once_loaded(path, partial(_wrap, wrapper=wrapper))


def _stand_in_for_handler(stand_in: Any, executor: type, attribute: str) -> None:
    setattr(executor, attribute, steps.handler_property(attribute, stand_in))


def _adopter() -> Any:
    """The middleware for an agent that starts here, if this is a run with no agent."""
    here = position.get()
    if here and not here.inside:
        return here.adopter
    return None


def _adopt(original: Callable[..., Any], agent: object, args: Any, kwargs: dict[str, Any]) -> Any:
    adopter = _adopter()
    if adopter is None:
        return original(*args, **kwargs)
    given = [each for each in listed(kwargs.get("middleware")) if each not in (adopter, *for_every_agent)]
    return original(*args, **kwargs | {"middleware": [*given, adopter]})


def _get_response(original: Callable[..., Any], client: object, args: Any, kwargs: dict[str, Any]) -> Any:
    """A tool loop starts. Agent middleware or a wrapper client may have dropped our middleware on the way."""
    messages = args[0] if args else kwargs.get("messages")
    here = position.get() or wrapper_clients.position_of(messages)
    if here is None:
        return original(*args, **kwargs)

    def ours() -> list[Any]:
        takes_chat = isinstance(client, ChatMiddlewareLayer)
        made = here.new_middleware(here._replace(dispatch=None))
        return [each for each in made if takes_chat or not isinstance(each, ChatMiddleware)]

    options = kwargs.get("client_kwargs") or {}
    middleware = with_ours_first(options.get("middleware"), ours, keep_ours=True)
    return original(*args, **kwargs | {"client_kwargs": {**options, "middleware": middleware}})


def _run(owner: type, original: Callable[..., Any], agent: object, args: Any, kwargs: dict[str, Any]) -> Any:
    """Some agents take middleware and never call it, as `ClaudeAgent` and `RawAgent` do."""
    skips_middleware = isinstance(agent, BaseAgent) and not isinstance(agent, AgentMiddlewareLayer)
    if skips_middleware and owner is _owner(type(agent), "run"):  # once, however many `super().run` follow
        assert isinstance(agent, BaseAgent)
        own, passed = (
            [each for each in listed(middleware) if isinstance(each, BypassListener)]
            for middleware in (getattr(agent, "middleware", None), kwargs.get("middleware"))
        )
        # An application's own agent may pass the run's middleware on, to an agent that does call it.
        chosen = bool(own or (passed and type(agent).__module__.startswith("agent_framework")))
        for each in own or passed or listed(_adopter()) or for_every_agent:
            each._bypassed_by(agent, kwargs.get("session"), chosen=chosen)
        running = scoped_runs.run(original, agent, args, kwargs)
        if undocumented.is_workflow(agent):
            return workflows.as_agent(running, kwargs.get("session"))
        return running
    return original(*args, **kwargs)


def _wrap_everywhere(base: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method, and each override of it in the subclasses that exist or ever will."""
    wrapped: set[type] = set()

    def cover(cls: type) -> None:
        owner = None
        if not issubclass(cls, AgentMiddlewareLayer):
            owner = _owner(cls, name)
        if owner and owner not in wrapped:
            wrapped.add(owner)
            _wrap(owner, name, partial(wrapper, owner))
        subclasses: list[type] = cls.__subclasses__()
        for subclass in subclasses:
            cover(subclass)

    def on_subclass(cls: type, /, **options: Any) -> None:
        super(base, cls).__init_subclass__(**options)  # type: ignore[arg-type]
        cover(cls)

    base.__init_subclass__ = classmethod(on_subclass)  # type: ignore[method-assign,assignment]
    cover(base)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """With a plain function, since a proxy would break copies of, and weak references to, a bound method."""
    original = vars(owner)[name]
    bind = getattr(original, "__get__", lambda *_: original)

    def method(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(bind(self, type(self)), self, args, kwargs)

    async def coroutine(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return await wrapper(bind(self, type(self)), self, args, kwargs)

    setattr(owner, name, wraps(original)(coroutine if inspect.iscoroutinefunction(original) else method))


def _owner(cls: type, name: str) -> type | None:
    return next((each for each in cls.__mro__ if name in vars(each)), None)
