"""A run keeps the scope in which `run` was called, though it does its work when it is read or awaited."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from agent_framework import ResponseStream

from maf_audit.gate import host


def run(original: Callable[..., Any], runner: object, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stands in for the `run` of an agent or a workflow."""
    kept = host.keep_scope()
    result = original(*args, **kwargs)
    if kept is None:
        return result
    if isinstance(result, ResponseStream):
        return result.with_pull_context_manager(kept.entered)
    if inspect.iscoroutine(result):
        return _awaited_in(kept, result)
    return result


async def _awaited_in(kept: host.KeptScope, result: Awaitable[Any]) -> Any:
    with kept.entered():
        return await result
