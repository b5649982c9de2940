"""A run keeps what was known where `run` was called, though it does its work when it is read or awaited."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from weakref import WeakSet

from agent_framework import ResponseStream

from maf_audit.gate import host
from maf_audit.maf import sent_answers

with_resolver: WeakSet[object] = WeakSet()
"""While a `Governance` has a resolver, any run may turn out to name an approver."""


def run(original: Callable[..., Any], runner: object, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stands in for the `run` of an agent or a workflow."""
    kept = host.keep_scope()
    if sent_answers.is_inside_a_run():
        result = original(*args, **kwargs)
    else:
        result = _outermost(original, args, kwargs, may_name_approver=bool(kept or with_resolver))
    if kept:
        return within(kept.entered, result)
    return result


def _outermost(
    original: Callable[..., Any], args: Any, kwargs: dict[str, Any], *, may_name_approver: bool
) -> Any:
    sent = sent_answers.given_to_run(args, kwargs)
    if not (sent or may_name_approver):
        return original(*args, **kwargs)
    during_run = partial(sent_answers.during_run, sent)
    with during_run():
        return within(during_run, original(*args, **kwargs))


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
