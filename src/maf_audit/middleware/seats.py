"""A run's own chat and function middleware, seated around everyone else's."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from agent_framework import (
    AgentContext,
    ChatContext,
    ChatMiddleware,
    ChatResponse,
    Content,
    FunctionInvocationContext,
    FunctionMiddleware,
    ResponseStream,
)

from maf_audit.evidence.digest import detach
from maf_audit.middleware import hosted
from maf_audit.middleware.answers import Answers
from maf_audit.middleware.arguments import Arguments, as_dict, parsed
from maf_audit.middleware.call import Call
from maf_audit.middleware.gate import Gate
from maf_audit.middleware.ledger import Ledger
from maf_audit.middleware.run import Run, error_type
from maf_audit.middleware.unsent import Unsent

Next = Callable[[], Awaitable[None]]


class _First(FunctionMiddleware):
    """Sees each call before other middleware can block it or change its IDs."""

    def __init__(self, run: Run, ledger: Ledger, answers: Answers) -> None:
        self._run, self._ledger, self._answers = run, ledger, answers
        self.gates: WeakKeyDictionary[FunctionInvocationContext, Gate] = WeakKeyDictionary()

    async def process(self, context: FunctionInvocationContext, call_next: Next) -> None:
        gate = self.gates.get(context) or self.gates.setdefault(context, await self._gate(context))
        approved = detach(context.arguments) if gate.resumed else {}
        failure = None
        try:
            await call_next()
        except BaseException as error:
            failure = error_type(error) if isinstance(error, Exception) else None
            if self._run.fault is None or not isinstance(error, Exception):
                raise
        finally:
            if not gate.recorded:
                reason = "not_dispatched" if gate.attempts else "blocked"
                facts = gate.call.as_asked(
                    reason="audit_failure" if self._run.fault else reason, error_type=failure
                )
                self._run.note("tool.skipped", facts)
        if self._run.fault:  # even if other middleware swallowed it
            raise self._run.fault
        if gate.request:
            self._ledger.asked(gate.request)
        if gate.resumed and gate.attempts and not gate.execution.released:
            context.arguments = approved  # or MAF would take our answer for a changed call, and ask again

    async def _gate(self, context: FunctionInvocationContext) -> Gate:
        tool, metadata = context.function, context.metadata
        call_id, occurrence_id = metadata.get("call_id"), metadata.get("function_call_occurrence_id")
        answer: Content | None = metadata.get("approval_response")
        if answer and answer.function_call:
            await self._ledger.pause_if_holding(answer.function_call)
            self._answers.claim(answer.id)
            call: Call | None = Call(self._run, answer.function_call, tool)
        else:
            call = self._ledger.claim(tool, call_id, occurrence_id)
        if call:
            asked = Arguments.of(tool, parsed(call.content))
        else:  # middleware on the client made it up, or it waited in the session beside a host's call
            arguments = as_dict(context.arguments)
            content = Content(
                "function_call", id=occurrence_id, call_id=call_id, name=tool.name, arguments=arguments
            )
            call, asked = Call(self._run, content, tool), Arguments(arguments, arguments)
        return Gate(call, asked, context.arguments, resumed=answer is not None)


class _Last(FunctionMiddleware):
    def __init__(self, first: _First) -> None:
        self._gates = first.gates

    async def process(self, context: FunctionInvocationContext, call_next: Next) -> None:
        await self._gates[context].enter(context, call_next)


class _Watch(ChatMiddleware):
    """Sees each turn of the model."""

    def __init__(self, run: Run, ledger: Ledger, answers: Answers, unsent: Unsent) -> None:
        self._run, self._ledger, self._answers, self._unsent = run, ledger, answers, unsent

    async def process(self, context: ChatContext, call_next: Next) -> None:
        self._ledger.begin_turn((context.options or {}).get("tools") or ())
        await hosted.forward(self._run, self._answers, context.messages)
        context.messages = self._unsent.before(context.messages)
        try:
            await call_next()
        finally:  # other middleware may end the turn early, with a response
            if isinstance(context.result, ResponseStream):
                # The first in these lists run last, so they see what MAF will act on.
                context.stream_transform_hooks.insert(0, self._ledger.hear_update)
                context.stream_result_hooks.insert(0, self._ledger.hear)
            elif isinstance(context.result, ChatResponse):
                self._ledger.hear(context.result)


class _SeatedContext(AgentContext):
    """Seats us whenever its `client_kwargs` are read. MAF reads them last, after all agent middleware."""

    seats: tuple[_First, _Watch, _Last]

    @property
    def client_kwargs(self) -> dict[str, Any]:
        kwargs: dict[str, Any] = vars(self)["client_kwargs"]
        present = kwargs.get("middleware") or ()
        others = [
            each
            for each in (present if isinstance(present, Sequence) else [present])
            if not isinstance(each, _First | _Watch | _Last)
        ]
        first, watch, last = self.seats
        kwargs["middleware"] = [first, watch, *others, last]
        return kwargs

    @client_kwargs.setter
    def client_kwargs(self, kwargs: dict[str, Any]) -> None:
        vars(self)["client_kwargs"] = kwargs


def take_seats(context: AgentContext, run: Run, ledger: Ledger, answers: Answers, unsent: Unsent) -> None:
    """Later agent middleware may add to the list, or replace it. Neither must get it past the gate."""
    context.__class__ = _SeatedContext
    assert isinstance(context, _SeatedContext)
    first = _First(run, ledger, answers)
    context.seats = (first, _Watch(run, ledger, answers, unsent), _Last(first))
