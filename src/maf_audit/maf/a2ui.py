"""AG-UI's `A2UIAgent` runs a turn's tools itself, after the agent's run, unless that is MAF's usual loop.

If the run was governed, those calls get a run of their own that goes on from it.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from maf_audit.maf.position import Position, position

Sequel = Callable[[], AbstractAsyncContextManager[None]]


@dataclass(slots=True)
class _Planner:
    position: Position | None = None
    sequel: Sequel | None = None
    """Opens a run that goes on from the agent's latest."""


_planner: ContextVar[_Planner | None] = ContextVar("maf_audit.a2ui_planner", default=None)


def register_run(sequel: Sequel) -> None:
    """A governed agent starts. One that starts deeper down is a sub-agent, and did not plan the turn."""
    planner = _planner.get()
    if planner and planner.position is position.get():
        planner.sequel = sequel


async def stream(original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> AsyncGenerator[Any]:
    """Stands in for the generator that runs the agent, and then its tools."""
    planner = _Planner()
    async with aclosing(original(*args, **kwargs)) as updates:
        while True:
            planner.position = position.get()
            token = _planner.set(planner)
            try:
                update = await anext(updates, None)
            finally:
                _planner.reset(token)
            if update is None:
                return
            yield update


async def run_tools(original: Callable[..., Awaitable[Any]], _: object, args: Any, kwargs: Any) -> Any:
    planner = _planner.get()
    if planner is None or planner.sequel is None:
        return await original(*args, **kwargs)
    async with planner.sequel():
        return await original(*args, **kwargs)
