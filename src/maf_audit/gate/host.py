"""What the application asserts about a run: its tenant, its user, its place in a workflow, and facts."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar, Token
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from maf_audit.evidence.copies import detach
from maf_audit.evidence.facts import Host
from maf_audit.evidence.identity import Gap, Gaps, checked_id, checked_person, fingerprint
from maf_audit.state.approvals.answering import Answer
from maf_audit.state.approvals.request import UNKNOWN_TENANT, Shown
from maf_audit.state.approvals.votes import Voter, checked_voter

logger = logging.getLogger("maf_audit")

T = TypeVar("T")
Coordinates = Mapping[str, str | Collection[str] | Mapping[str, Any] | None]
Resolver = Callable[[T], Coordinates | Awaitable[Coordinates | None] | None]

_FIELDS = {
    "tenant": checked_person,
    "user": checked_person,
    "workflow_id": checked_id,
    "checkpoint_id": checked_id,
    "request_id": checked_id,
}


class Asserted(NamedTuple):
    host: Host | None
    tenant: str | None
    """The tenant's fingerprint. It holds even when the name is not fit for a record."""
    gaps: Gaps
    approver: Voter | None = None
    """Whose plain answers the input holds. Only the records of those answers name them."""

    def plain_answer(self, request_id: object, shown: Shown | None, *, approved: bool) -> Answer:
        """A response that names nobody, as the answer of `approver`."""
        assert self.approver
        return Answer(
            request_id=request_id,
            approved=approved,
            approver=self.approver.name,
            roles=self.approver.roles,
            account=self.approver.account,
            shown=shown,
            host=self.host,
            tenant=self.tenant,
            gaps=self.gaps,
        )


@dataclass(slots=True, eq=False)
class _Layer:
    """What one `scope` block asserts."""

    values: Mapping[str, object]
    facts: Mapping[str, Any]
    left_behind: Token[None] | None = None
    """Set if the block ended in another context. Only the one in which it began can use this token."""


_layers: ContextVar[tuple[_Layer, ...]] = ContextVar("maf_audit.scope", default=())
_began_here: ContextVar[None] = ContextVar("maf_audit.scope.began_here")


@contextmanager
def scope(facts: Mapping[str, Any] | None = None, **values: object) -> Iterator[None]:
    """A generator's block may end out of order, or in another task. So each takes away only its own layer."""
    layer = _Layer(_given(values), _copied(facts))
    _layers.set((*_open_layers(), layer))
    token = _began_here.set(None)
    try:
        yield
    finally:
        _remove(layer)
        if not _is_from_this_context(token):
            layer.left_behind = token


class KeptScope:
    """The scope in which a run was called, for when the run does its work."""

    def __init__(self, at_call: _Layer) -> None:
        self._at_call = at_call
        self._layers: tuple[_Layer, ...] = ()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """A stream enters it for each pull. A block that the stream opens stays open in between."""
        readers = _layers.get()
        _layers.set(self._layers or self._first_layers())
        try:
            yield
        finally:
            self._layers = _layers.get()
            _layers.set(readers)

    def _first_layers(self) -> tuple[_Layer, ...]:
        """The reader's scope fills in what the call's left out, unless it is somebody else's."""
        reader, called = _in_force(), self._at_call.values
        for field in ("tenant", "user"):
            if field in called and reader.values.get(field, called[field]) != called[field]:
                return (self._at_call,)
        return reader, self._at_call


def keep_scope() -> KeptScope | None:
    """None outside any scope."""
    if not _open_layers():
        return None
    return KeptScope(_in_force())


def in_scope() -> Asserted:
    return _checked(_in_force().values, {})


def facts_in_scope() -> Mapping[str, Any]:
    return _in_force().facts


async def resolve(
    resolver: Resolver[T] | None, context: T, timeout: float
) -> tuple[Asserted, Mapping[str, Any]]:
    """The resolver's coordinates and facts, and over them the scope's. The facts are for the policy alone."""
    if resolver is None and not _layers.get():
        return Asserted(None, None, {}), {}
    scoped = _in_force()
    if resolver is None:
        return _checked(scoped.values, {}), scoped.facts
    try:
        found = resolver(context)
        if inspect.isawaitable(found):
            async with asyncio.timeout(timeout):
                found = await found
        values = {**found} if found is not None else {}
        facts = _copied(values.pop("facts", None))
        given = _given(values)
    except Exception as error:
        logger.warning("The resolver failed with %s", type(error).__name__)
        return _checked(scoped.values, {"host": Gap("resolver_failed")}), scoped.facts
    gaps: Gaps = {}
    if values.keys() - {*_FIELDS, "approver", "roles", "account"}:
        logger.warning("The resolver may return only facts, approver, roles, account, %s", ", ".join(_FIELDS))
        gaps["host"] = Gap("undeclared_field")
    return _checked({**given, **scoped.values}, gaps), {**facts, **scoped.facts}


def _in_force() -> _Layer:
    """The open layers as one. An inner block overrides an outer."""
    values: dict[str, object] = {}
    facts: dict[str, Any] = {}
    for layer in _open_layers():
        values.update(layer.values)
        facts.update(layer.facts)
    return _Layer(values, facts)


def _open_layers() -> tuple[_Layer, ...]:
    """Drops what a generator left in its reader's context. A task that began in the block keeps its scope."""
    for layer in _layers.get():
        if layer.left_behind and _is_from_this_context(layer.left_behind):
            _remove(layer)
    return _layers.get()


def _remove(layer: _Layer) -> None:
    _layers.set(tuple(each for each in _layers.get() if each is not layer))


def _is_from_this_context(token: Token[None]) -> bool:
    """Uses the token up if it is."""
    try:
        _began_here.reset(token)
    except (ValueError, RuntimeError):
        return False
    return True


def _copied(facts: object) -> dict[str, Any]:
    if facts is None:
        return {}
    if not isinstance(facts, Mapping) or not all(isinstance(name, str) for name in facts):
        raise TypeError("facts must be a mapping whose keys are text")
    return {name: detach(value) for name, value in facts.items()}


def _given(values: Mapping[str, Any]) -> dict[str, object]:
    given = {field: values[field] for field in _FIELDS if values.get(field) is not None}
    if values.get("approver") is not None:  # as one value, so that nobody gets another's roles
        given["approver"] = checked_voter(
            values["approver"], values.get("roles") or (), values.get("account")
        )
    return given


def _checked(values: Mapping[str, Any], gaps: Gaps) -> Asserted:
    name = values.get("tenant")
    # A tenant that could not be told must not pass for "no tenant", which is a tenant of its own.
    unknown = None
    if name is not None or gaps:
        unknown = UNKNOWN_TENANT
    fields = {
        field: _FIELDS[field](f"host.{field}", value, gaps)
        for field, value in values.items()
        if field in _FIELDS
    }
    host = Host("host", **fields) if fields else None
    return Asserted(
        host, fingerprint(name) if isinstance(name, str) else unknown, gaps, values.get("approver")
    )
