"""Where in a governed run the current code is: the run, the call on its way, and the tool that is running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agent_framework import AgentContext, AgentMiddleware, Content, FunctionInvocationContext, FunctionTool

from maf_audit.evidence.facts import Parent, Ran
from maf_audit.gate.call import Call
from maf_audit.gate.caller import Caller
from maf_audit.gate.run import Run
from maf_audit.maf import undocumented
from maf_audit.maf.results import Screening
from maf_audit.state.approvals.request import Shown


@dataclass(slots=True)
class Dispatch:
    """A model's call, on its way through function middleware. Middleware may try it more than once."""

    call: Call
    tool: FunctionTool
    content: Content
    shown: Shown
    token: object
    """MAF's token of its arguments before any middleware saw them. Equal arguments have equal tokens."""
    answered: bool = False
    cannot_pause: str | None = None
    of_guest: bool = False
    """An agent that has no `Governance` made it, inside a tool."""
    answer_is_edited: bool = False
    tool_asks: bool = False
    tries: int = 0
    """How often it has come to the gate."""
    request: Content | None = None
    """What MAF gets in place of a result, once the call has paused or is held."""
    stopped_as: str | None = None
    """Why the gate stopped its last try, if it did."""
    is_released: bool = False
    hands_off: bool = False
    """MAF has taken it as a handoff."""


@dataclass(slots=True)
class Release:
    """A call that the gate has let through."""

    tool: FunctionTool
    final: dict[str, Any]
    as_call: Parent
    caller: Caller
    """Whom it runs for, as does all that it starts."""
    observed: bool
    context: FunctionInvocationContext
    token: object = None
    """Of `final`, as it was handed over."""
    passed: set[object] = field(default_factory=set)
    """The classes whose `invoke` it has come through."""
    ran: Ran | None = None
    screening: Screening | None = None
    notes: list[str] = field(default_factory=list)
    """For the model, about this call and those that its code makes."""


class Position(NamedTuple):
    """Where in a governed run the current code is."""

    run: Run
    context: Callable[[], AgentContext | None]
    new_middleware: Callable[["Position"], list[Any]]
    """Makes the middleware that follows one tool loop."""
    dispatch: Dispatch | None = None
    """The call whose function middleware this code is, if any."""
    inside: Release | None = None
    """The call whose tool this code is, if any."""
    adopter: AgentMiddleware | None = None
    """Only a run with no agent has one. It governs the agents that start there."""
    answered_request_id: str | None = None
    """The ID of a declarative action's own request, while that action handles its answer."""

    @property
    def caller(self) -> Caller:
        if self.inside:
            return self.inside.caller
        if self.adopter:
            return self.run.caller.with_scope()
        return self.run.caller

    @property
    def has_outlived_run(self) -> bool:
        """A task that a run has left behind may serve others by now. A background agent is the run's own."""
        if self.run.status is None:
            return False
        return not undocumented.delegates_as(self.inside.tool if self.inside else None)


position: ContextVar[Position | None] = ContextVar("maf_audit.position", default=None)
running_tool: ContextVar[FunctionTool | None] = ContextVar("maf_audit.tool", default=None)
"""Set outside governed runs too, since a governed agent may be an ungoverned one's tool."""
host_takes_repeats: ContextVar[bool] = ContextVar("maf_audit.host_takes_repeats", default=True)
"""Whether a run may pause again on a request that has been answered. AG-UI fails if it does."""
REGISTERED = "maf_audit.registered"
"""Among a tool's additional properties. If false, its name may be any text, and stays out of labels."""
DISPATCHED = "_maf_audit_position"
"""The attribute that holds a call's position on its context. Middleware may go on in another task."""


@contextmanager
def at(here: Position | None) -> Iterator[None]:
    token = position.set(here)
    try:
        yield
    finally:
        position.reset(token)
