"""Where a run takes place: what the host asserts, and what MAF shows."""

import asyncio
import inspect
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType, MappingProxyType
from typing import NamedTuple

from agent_framework import AgentContext
from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan

from maf_audit.evidence.approval import UNKNOWN_TENANT
from maf_audit.evidence.identity import Gap, Gaps, checked_id, checked_name, fingerprint
from maf_audit.evidence.record import Host, Parent, Workflow

logger = logging.getLogger("maf_audit")

Coordinates = Mapping[str, str | None]
Resolver = Callable[[AgentContext], Coordinates | Awaitable[Coordinates | None] | None]

_FIELDS = ("tenant", "user", "workflow_id", "checkpoint_id", "request_id")
_scope: ContextVar[Mapping[str, object]] = ContextVar("maf_audit.scope", default=MappingProxyType({}))

enclosing_call: ContextVar[Parent | None] = ContextVar("maf_audit.call", default=None)


class Place(NamedTuple):
    host: Host | None
    tenant: str | None
    """The tenant's fingerprint. It holds even when the name is not fit for a record."""
    gaps: Gaps


@contextmanager
def scope(values: Mapping[str, object]) -> Iterator[None]:
    token = _scope.set({**_scope.get(), **_given(values)})
    try:
        yield
    finally:
        _scope.reset(token)


def scoped() -> Place:
    return _place(_scope.get(), {})


async def locate(resolver: Resolver | None, context: AgentContext, timeout: float) -> Place:
    """The resolver's coordinates, and over them the scope's."""
    if resolver is None:
        return scoped()
    try:
        found = resolver(context)
        if inspect.isawaitable(found):
            async with asyncio.timeout(timeout):
                found = await found
        values = {**found} if found is not None else {}
    except Exception as error:
        logger.warning("The resolver failed with %s", type(error).__name__)
        return _place(_scope.get(), {"host": Gap("resolver_failed")})
    gaps: Gaps = {}
    if values.keys() - _FIELDS:
        logger.warning("The resolver may return only %s", ", ".join(_FIELDS))
        gaps["host"] = Gap("undeclared_field")
    return _place({**_given(values), **_scope.get()}, gaps)


def _given(values: Mapping[str, object]) -> dict[str, object]:
    return {field: values[field] for field in _FIELDS if values.get(field) is not None}


def _place(values: Mapping[str, object], gaps: Gaps) -> Place:
    name = values.get("tenant")
    # A tenant that could not be told must not pass for "no tenant", which is a tenant of its own.
    tenant = (
        fingerprint(name) if isinstance(name, str) else UNKNOWN_TENANT if name is not None or gaps else None
    )
    fields = {field: checked_id(f"host.{field}", value, gaps) for field, value in values.items()}
    return Place(Host("host", **fields) if fields else None, tenant, gaps)


def workflow(gaps: Gaps) -> Workflow | None:
    """What MAF's current span names: the executor in a graph workflow, the workflow in a functional one."""
    span = trace.get_current_span()
    attributes = (span.attributes if isinstance(span, ReadableSpan) else None) or {}
    names = {
        field: checked_name(f"workflow.{field}", attributes[key], gaps)
        for field, key in (("name", "gen_ai.workflow.name"), ("executor", "executor.id"))
        if key in attributes
    }
    return Workflow(**names) if names else None


def inside_as_tool() -> bool:
    """Whether `as_tool` is running this agent. MAF says so nowhere, and never resumes such a run."""
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_qualname.startswith("BaseAgent.as_tool."):
        frame = frame.f_back
    return frame is not None
