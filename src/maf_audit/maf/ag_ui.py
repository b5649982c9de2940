"""AG-UI answers a no or a cancellation by itself, and no middleware of the agent's sees that."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

from agent_framework import AgentSession
from wrapt import register_post_import_hook, wrap_function_wrapper

from maf_audit.gate import host, requests
from maf_audit.maf import undocumented
from maf_audit.maf.middleware import listed
from maf_audit.maf.position import host_takes_repeats, position
from maf_audit.state.approvals import rows
from maf_audit.state.approvals.answering import offer_answer
from maf_audit.state.approvals.table import State
from maf_audit.state.commit import commit
from maf_audit.state.logs import WorkerLog


class Rejection(NamedTuple):
    request_id: str | None
    session: AgentSession | None
    """The one that AG-UI found the request in."""
    only_cancels: bool


_rejections: ContextVar[list[Rejection] | None] = ContextVar("maf_audit.rejections", default=None)


@runtime_checkable
class RecordsRejections(Protocol):
    async def _rejected_outside_a_run(self, rejection: Rejection) -> None: ...


def install(for_every_agent: Sequence[object]) -> None:
    """Takes effect when the application imports AG-UI, if it ever does."""

    def run(original: Callable[..., Any], endpoint: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = (*listed(getattr(endpoint.agent, "middleware", None)), *for_every_agent)
        recorder = next((each for each in given if isinstance(each, RecordsRejections)), None)
        events = original(*args, **kwargs)
        if recorder:
            return _recording(events, recorder)
        return events

    def on_import(module: Any) -> None:
        undocumented.on_rejection(_collect)
        wrap_function_wrapper(module.AgentFrameworkAgent, "run", run)

    register_post_import_hook(on_import, "agent_framework_ag_ui")


async def record(log: WorkerLog, rejection: Rejection) -> None:
    """Close the request with a no. No resolver can run here, so the session vouches for the tenant."""
    request_id, session, only_cancels = rejection
    request = await rows.load(log, request_id)
    if request is None or request.is_held or request.refuses_id(request_id):
        return
    if not (session and request.was_asked_in(session.session_id)):
        return
    scoped = host.in_scope()
    if scoped.approver and not only_cancels and request.state is State.PENDING:
        await offer_answer(log, log.journal, scoped.plain_answer(request_id, None, approved=False))
    await commit(log, partial(requests.reject_plainly, request=request))


def _collect(request_id: str | None, session: AgentSession | None, only_cancels: bool) -> None:
    rejections = _rejections.get()
    if rejections is not None and position.get() is None:  # a run records its own
        rejections.append(Rejection(request_id, session, only_cancels))


async def _recording(
    events: AsyncGenerator[Any, None], recorder: RecordsRejections
) -> AsyncGenerator[Any, None]:
    """MAF tells of a no where nothing can wait. It is recorded before the browser gets the next event."""
    rejections: list[Rejection] = []
    async with aclosing(events):
        while True:
            token, repeats = _rejections.set(rejections), host_takes_repeats.set(False)
            try:
                event = await anext(events, None)
            finally:
                _rejections.reset(token)
                host_takes_repeats.reset(repeats)
                while rejections:
                    await recorder._rejected_outside_a_run(rejections.pop(0))
            if event is None:
                return
            yield event
