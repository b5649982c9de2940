"""Handoffs. MAF's middleware answers such a call itself, so it would never come to the gate.

A handoff has no side effect, and a policy's `default` leaves it alone. It goes through the gate only if
the policy names it, a halt covers it, or it has waited for an answer.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from agent_framework import FunctionInvocationContext, MiddlewareTermination

from maf_audit.evidence.identity import checked_name
from maf_audit.gate.outage import Unreachable
from maf_audit.gate.run import Run
from maf_audit.maf import undocumented
from maf_audit.maf.position import DISPATCHED, Dispatch, Position
from maf_audit.state import halts


async def process(
    original: Callable[..., Awaitable[None]], middleware: object, args: Any, kwargs: Any
) -> None:
    """Stands in for `process` of MAF's middleware for handoffs."""
    context: FunctionInvocationContext = args[0] if args else kwargs["context"]
    here: Position | None = getattr(context, DISPATCHED, None)
    target = undocumented.handoff_target(middleware, context.function)
    if here is None or here.dispatch is None or target is None:
        return await original(*args, **kwargs)

    dispatch, gaps = here.dispatch, dict(here.dispatch.call.gaps)
    dispatch.call = replace(dispatch.call, handoff=checked_name("handoff", target, gaps) or "", gaps=gaps)
    if await _is_for_the_gate(here.run, dispatch):
        result = await context.function.invoke(context=context)  # the tool itself does nothing
        if not dispatch.is_released:
            context.result = result
            return None
    try:
        return await original(*args, **kwargs)
    except MiddlewareTermination:
        dispatch.hands_off = True
        raise


async def _is_for_the_gate(run: Run, dispatch: Dispatch) -> bool:
    judges = (run.services.judge, run.services.shadow)
    if dispatch.answered or any(judge.names_handoff(dispatch.call.tool) for judge in judges if judge):
        return True
    try:
        in_force = await run.log_if_able().read(halts.in_force)
    except Unreachable:
        in_force = run.services.halts.halts
    return in_force.stopping(dispatch.call.facts()) is not None
