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

from maf_audit.maf import ag_ui, batches, direct_calls, invocation, scoped_runs, undocumented, wrapper_clients
from maf_audit.maf.middleware import listed, with_ours_first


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
    undocumented.on_mcp_answer(invocation.hear_server)
    _wrap(FunctionTool, "__call__", direct_calls.call)
    _wrap(undocumented.FunctionMiddlewarePipeline, "execute", direct_calls.dispatch)
    _wrap(AgentMiddlewareLayer, "run", scoped_runs.run)
    for module, name in undocumented.WORKFLOWS.items():  # MAF loads them on first use
        register_post_import_hook(partial(_keep_scopes_of, name), module)
    _wrap(FunctionInvocationLayer, "get_response", _get_response)
    undocumented.wrap_batches(batches.execute)
    ag_ui.install(for_every_agent)
    undocumented.improve_tokens(lambda: invocation.position.get() is not None)


def _keep_scopes_of(workflow_class: str, module: object) -> None:
    _wrap(getattr(module, workflow_class), "run", scoped_runs.run)


def _get_response(original: Callable[..., Any], client: object, args: Any, kwargs: dict[str, Any]) -> Any:
    """A tool loop starts. Agent middleware or a wrapper client may have dropped our middleware on the way."""
    messages = args[0] if args else kwargs.get("messages")
    here = invocation.position.get() or wrapper_clients.position_of(messages)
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
        for each in own or passed or for_every_agent:
            each._bypassed_by(agent, kwargs.get("session"), chosen=chosen)
        return scoped_runs.run(original, agent, args, kwargs)
    return original(*args, **kwargs)


def _wrap_everywhere(base: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method, and each override of it in the subclasses that exist or ever will."""
    wrapped: set[type] = set()

    def cover(cls: type) -> None:
        owner = None if issubclass(cls, AgentMiddlewareLayer) else _owner(cls, name)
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

    def method(self: object, /, *args: Any, **kwargs: Any) -> Any:
        bound = original.__get__(self, type(self)) if hasattr(original, "__get__") else original
        return wrapper(bound, self, args, kwargs)

    async def coroutine(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return await method(self, *args, **kwargs)

    setattr(owner, name, wraps(original)(coroutine if inspect.iscoroutinefunction(original) else method))


def _owner(cls: type, name: str) -> type | None:
    return next((each for each in cls.__mro__ if name in vars(each)), None)
