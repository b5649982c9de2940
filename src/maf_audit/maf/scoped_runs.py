"""A run keeps the scope in which `run` was called, though it does its work when it is read or awaited."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any

from agent_framework import ResponseStream

from maf_audit.gate import host


def run(original: Callable[..., Any], runner: object, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stands in for the `run` of an agent or a workflow."""
    kept = host.keep_scope()
    result = original(*args, **kwargs)
    return result if kept is None else within(kept.entered, result)


def within(entered: Callable[[], AbstractContextManager[None]], result: Any) -> Any:
    """A run's stream or coroutine, with `entered` round its work."""
    if isinstance(result, ResponseStream):
        return result.with_pull_context_manager(entered)
    if inspect.iscoroutine(result):
        return _awaited_in(entered, result)
    return result


async def _awaited_in(entered: Callable[[], AbstractContextManager[None]], result: Awaitable[Any]) -> Any:
    with entered():
        return await result
