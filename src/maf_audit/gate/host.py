"""What the application asserts about a run: its tenant, its user, its place in a workflow, and facts."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from maf_audit.evidence.digest import detach
from maf_audit.evidence.identity import Gap, Gaps, checked_id, checked_person, fingerprint
from maf_audit.evidence.record import Host
from maf_audit.state.approvals.table import UNKNOWN_TENANT

logger = logging.getLogger("maf_audit")

T = TypeVar("T")
Coordinates = Mapping[str, str | Mapping[str, Any] | None]
Resolver = Callable[[T], Coordinates | Awaitable[Coordinates | None] | None]

_FIELDS = {
    "tenant": checked_person,
    "user": checked_person,
    "workflow_id": checked_id,
    "checkpoint_id": checked_id,
    "request_id": checked_id,
}
_scope: ContextVar[Mapping[str, object]] = ContextVar("maf_audit.scope", default=MappingProxyType({}))
_facts: ContextVar[Mapping[str, Any]] = ContextVar("maf_audit.facts", default=MappingProxyType({}))


class Asserted(NamedTuple):
    host: Host | None
    tenant: str | None
    """The tenant's fingerprint. It holds even when the name is not fit for a record."""
    gaps: Gaps


@contextmanager
def scope(facts: Mapping[str, Any] | None = None, **values: object) -> Iterator[None]:
    facts_token = _facts.set({**_facts.get(), **_copied(facts)})
    token = _scope.set({**_scope.get(), **_given(values)})
    try:
        yield
    finally:
        _scope.reset(token)
        _facts.reset(facts_token)


def in_scope() -> Asserted:
    return _checked(_scope.get(), {})


async def resolve(
    resolver: Resolver[T] | None, context: T, timeout: float
) -> tuple[Asserted, Mapping[str, Any]]:
    """The resolver's coordinates and facts, and over them the scope's. The facts are for the policy alone."""
    if resolver is None:
        return in_scope(), _facts.get()
    try:
        found = resolver(context)
        if inspect.isawaitable(found):
            async with asyncio.timeout(timeout):
                found = await found
        values = {**found} if found is not None else {}
        facts = _copied(values.pop("facts", None))
    except Exception as error:
        logger.warning("The resolver failed with %s", type(error).__name__)
        return _checked(_scope.get(), {"host": Gap("resolver_failed")}), _facts.get()
    gaps: Gaps = {}
    if values.keys() - _FIELDS:
        logger.warning("The resolver may return only facts, %s", ", ".join(_FIELDS))
        gaps["host"] = Gap("undeclared_field")
    return _checked({**_given(values), **_scope.get()}, gaps), {**facts, **_facts.get()}


def _copied(facts: object) -> dict[str, Any]:
    if facts is None:
        return {}
    if not isinstance(facts, Mapping) or not all(isinstance(name, str) for name in facts):
        raise TypeError("facts must be a mapping whose keys are text")
    return {name: detach(value) for name, value in facts.items()}


def _given(values: Mapping[str, object]) -> dict[str, object]:
    return {field: values[field] for field in _FIELDS if values.get(field) is not None}


def _checked(values: Mapping[str, object], gaps: Gaps) -> Asserted:
    name = values.get("tenant")
    # A tenant that could not be told must not pass for "no tenant", which is a tenant of its own.
    unknown = UNKNOWN_TENANT if name is not None or gaps else None
    fields = {field: _FIELDS[field](f"host.{field}", value, gaps) for field, value in values.items()}
    host = Host("host", **fields) if fields else None
    return Asserted(host, fingerprint(name) if isinstance(name, str) else unknown, gaps)
