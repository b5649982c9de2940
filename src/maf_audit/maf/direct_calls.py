"""Middleware that calls the model's tool as a plain function, and so goes round `invoke` and the gate.

Such a call cannot wait for a policy or for the log, so it is refused. Observe mode records it instead.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from agent_framework import FunctionInvocationContext, FunctionTool

from maf_audit.evidence.events import Event
from maf_audit.gate.call import Arguments, Call
from maf_audit.maf import invocation, undocumented
from maf_audit.maf.arguments import as_dict
from maf_audit.maf.position import DISPATCHED, Position, position, running_tool
from maf_audit.maf.stopped_calls import NotRun

logger = logging.getLogger("maf_audit")

_in_middleware: dict[FunctionInvocationContext, Position] = {}
"""The calls that governed runs are dispatching, with where each began."""


async def dispatch(
    original: Callable[..., Awaitable[Any]], pipeline: object, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Stands round all function middleware. That of a chat client runs before ours."""
    here = position.get()
    if here is None:
        return await original(*args, **kwargs)
    context = args[0] if args else kwargs["context"]
    _in_middleware[context] = here
    try:
        return await original(*args, **kwargs)
    finally:
        _in_middleware.pop(context, None)


def call(original: Callable[..., Any], tool: FunctionTool, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stands in for `FunctionTool.__call__`."""
    here = _middleware_that_calls(tool, kwargs)
    if here is None:
        return invocation.enter_function(original, tool, args, kwargs)
    if here.run.services.settings.enforcing:
        problem = (
            f"{tool.name} was not run: it was called as a plain function, which no policy can judge. "
            "In middleware, use `await call_next()` or `await context.function.invoke(context=context)`."
        )
        logger.warning("%s", problem)  # MAF tells the model only that the function failed
        raise NotRun(problem)
    _record(here, tool, None if args else Arguments(kwargs, kwargs))
    return original(*args, **kwargs)


def _middleware_that_calls(tool: FunctionTool, keywords: dict[str, Any]) -> Position | None:
    """Where the calling code is, if it is middleware round a call of this very function."""
    here = position.get()
    if here and here.dispatch and here.dispatch.tool.func is tool.func:
        return here
    if running_tool.get() is tool:
        return None
    for context, began in _in_middleware.copy().items():
        if context.function.func is not tool.func:
            continue
        if here and here.run is began.run and here.inside is began.inside:
            return here
        # An executor's thread has no context variables, so only the arguments tell whose call it is.
        if here is None and undocumented.token(keywords) == undocumented.token(as_dict(context.arguments)):
            return getattr(context, DISPATCHED, began)
    return None


def _record(here: Position, tool: FunctionTool, arguments: Arguments | None) -> None:
    if here.dispatch:
        here.dispatch.tries += 1  # so that it is not taken for blocked
        made = here.dispatch.call
    else:
        made = Call.of(here.run.caller, here.run.keys, tool.name, None, None)
    here.run.tool_ran = True
    here.run.note(Event.TOOL_OBSERVED, here.run.unjudged(made, arguments))
