"""The calls of one turn, across a pause that middleware or the policy makes.

MAF does two things for its own `always_require` alone, and we do them for those pauses too. It resumes a
turn once all its requests have answers: else the model would be sent a call with no result, which providers
refuse. And it keeps the model's order if `allow_concurrent_invocation` is off.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from agent_framework import AgentSession, Content

from maf_audit.maf import undocumented

Results = tuple[list[list[Content]], bool]
"""What each call came to, and whether middleware has ended the loop."""


class OurMiddleware(ABC):
    """Our function middleware."""

    @abstractmethod
    def asks_at_the_gate(self, session: AgentSession | None) -> bool:
        """Whether the calls of this turn would wait in place, or one of them may be changed."""


@dataclass(slots=True)
class Batch:
    in_order: bool = False
    asks_at_the_gate: bool = False
    """The gate asks about `always_require` tools, so MAF must not."""
    has_paused: bool = False
    held: list[Content] = field(default_factory=list)
    """A request for each call that waits behind the pause. Nobody sees it, and MAF answers it on resume."""

    @property
    def must_hold(self) -> bool:
        return self.in_order and self.has_paused

    def hold(self, call: Content, marks: dict[str, Any] | None = None) -> Content:
        """`marks` are the properties of the answer that `call` came with. They come back with it."""
        request_id = str(call.id or call.call_id)
        request = Content.from_function_approval_request(request_id, call, additional_properties=marks)
        self.held.append(request)
        return request


_batch: ContextVar[Batch] = ContextVar("maf_audit.batch")


def current() -> Batch:
    return _batch.get(None) or Batch()


def asks_at_the_gate() -> bool:
    return current().asks_at_the_gate


async def execute(original: Callable[..., Awaitable[Results]], _: object, args: Any, kwargs: Any) -> Results:
    """Stands round MAF's running of one turn's calls."""
    batch = Batch(in_order=not kwargs["config"].get("allow_concurrent_invocation", True))
    ours = undocumented.first_middleware(kwargs.get("middleware_pipeline"))
    if isinstance(ours, OurMiddleware):
        batch.asks_at_the_gate = ours.asks_at_the_gate(kwargs.get("invocation_session"))
    token = _batch.set(batch)
    try:
        groups, ends_loop = await original(*args, **kwargs)
    finally:
        _batch.reset(token)
    if not batch.has_paused:
        return groups, ends_loop

    hidden = set(map(id, batch.held))
    requests = [each for group in groups for each in group if each.type == "function_approval_request"]
    shown = [request for request in requests if id(request) not in hidden]
    held = [request for request in requests if id(request) in hidden]
    if not shown:  # middleware on the client has answered in the request's place
        return groups, ends_loop
    if held or len(shown) > 1:
        undocumented.resume_together(kwargs["invocation_session"], shown, held, order=requests)
    return [group for group in groups if hidden.isdisjoint(map(id, group))], ends_loop
