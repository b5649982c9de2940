"""On a version of MAF that we have not tested, a quick trial of what the gate relies on.

It drives MAF's own tool loop with a scripted model. It uses no policy and no log, and leaves no record.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Annotated, Any

import agent_framework
from agent_framework import (
    AgentResponse,
    AgentSession,
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    FunctionInvocationContext,
    FunctionInvocationLayer,
    FunctionMiddleware,
    FunctionTool,
    Message,
    MiddlewareFailure,
    RawAgent,
    ResponseStream,
)
from pydantic import AfterValidator

from maf_audit.maf import batches, undocumented

_TOOL = "maf_audit_self_check"
_TIMEOUT = 30


def require_working_maf() -> None:
    """Raises `MafAuditError` if this version of MAF fails the trial."""
    version = agent_framework.__version__
    if version not in undocumented.TESTED:
        problem = _problem_with(version)
        if problem:
            raise undocumented.unsupported(problem)


@cache
def _problem_with(version: str) -> str | None:
    for module, name in undocumented.WORKFLOWS.items():
        undocumented.require([f"{module}:{name}.run", f"{module}:{name}.{undocumented.WORKFLOW_EVENTS}"])
    undocumented.require([undocumented.WORKFLOW_FUNCTION])
    # The caller may be inside an event loop or a governed run. A new thread is in neither.
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(asyncio.run, _try_everything()).result()
        except _Failed as failure:
            return str(failure)
        except Exception as error:
            return f"a trial of its tool loop raised {type(error).__name__}: {error}"
    return None


async def _try_everything() -> None:
    async with asyncio.timeout(_TIMEOUT):
        for stream in (False, True):
            await _try_a_call(_Trial(stream, calls=1))
            await _try_a_pause(_Trial(stream, calls=3, asks=True))
            await _try_a_no(_Trial(stream, calls=1, asks=True))
            await _try_a_failure(_Trial(stream, calls=1, fails=True))


async def _try_a_call(trial: "_Trial") -> None:
    await trial.run("go")
    _expect(trial.ids == [("call_0", True)], "it does not give function middleware each call with its IDs")
    _expect(trial.tool.invoked == 1, "its tool loop goes round FunctionTool.invoke, where the gate stands")
    _expect(trial.tool.called == 1, "FunctionTool.invoke goes round FunctionTool.__call__")
    _expect(trial.tool.ran == [1], "it does not pass on the very arguments that were judged")


async def _try_a_pause(trial: "_Trial") -> None:
    requests = (await trial.run("go")).user_input_requests
    _expect(len(requests) == 1 and not trial.tool.ran, "a request for approval does not pause the turn")
    waiting = list(undocumented.pending_requests(trial.session))
    _expect(waiting == [requests[0].id], "its session does not tell which requests it waits for")
    await trial.run(Message("user", [requests[0].to_function_approval_response(True)]))
    _expect(trial.tool.ran == [1, 11, 21], "a turn that is resumed does not run each call once, in order")


async def _try_a_no(trial: "_Trial") -> None:
    [request] = (await trial.run("go")).user_input_requests
    response = await trial.run(Message("user", [request.to_function_approval_response(False)]))
    contents = [content for message in response.messages for content in message.contents]
    _expect(not trial.tool.ran, "it runs a call that was rejected")
    _expect(any(map(undocumented.is_rejection, contents)), "it tells of a rejection in another way")


async def _try_a_failure(trial: "_Trial") -> None:
    try:
        await trial.run("go")
    except MiddlewareFailure:
        return
    raise _Failed("a MiddlewareFailure does not reach the caller, so a failure of the log would not")


class _Failed(Exception):
    pass


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise _Failed(otherwise)


class _Trial(FunctionMiddleware):
    """One session, and the middleware that stands in for ours."""

    def __init__(self, stream: bool, *, calls: int, asks: bool = False, fails: bool = False) -> None:
        self.tool, self.session = _Tool(), AgentSession()
        self.ids: list[tuple[object, bool]] = []
        """Of each call: the provider's ID, and whether it had an occurrence ID."""
        self._stream, self._asks, self._fails = stream, asks, fails
        self._calls = {
            f"call_{n}": Content.from_function_call(f"call_{n}", _TOOL, arguments={"amount": 10 * n})
            for n in range(calls)
        }
        # A `RawAgent`, since the instrumentor would govern an `Agent`.
        self._agent = RawAgent(_Model(list(self._calls.values())), tools=[self.tool])

    async def run(self, message: str | Message) -> AgentResponse[Any]:
        options: dict[str, Any] = {"session": self.session, "client_kwargs": {"middleware": [self]}}
        response: AgentResponse[Any]
        if self._stream:
            response = await self._agent.run(message, stream=True, **options).get_final_response()
        else:
            response = await self._agent.run(message, **options)
        return response

    async def process(
        self, context: FunctionInvocationContext, call_next: Callable[[], Awaitable[None]]
    ) -> None:
        call_id = context.metadata.get("call_id")
        occurrence_id = context.metadata.get("function_call_occurrence_id")
        self.ids.append((call_id, bool(occurrence_id)))
        if self._fails:
            raise MiddlewareFailure("A trial")
        if not self._asks or "approval_response" in context.metadata:
            await call_next()
            return
        arguments, batch = self._calls[str(call_id)].arguments, batches.current()
        call = Content.from_function_call(str(call_id), _TOOL, arguments=arguments, id=occurrence_id)
        if batch.must_hold:
            context.result = batch.hold(call)
        else:
            context.result = Content.from_function_approval_request(str(occurrence_id), call)
            batch.has_paused = True


class _Tool(FunctionTool):
    """Hands its arguments over as the gate does. Its validator adds one, so a second pass would show."""

    def __init__(self) -> None:
        def function(amount: Annotated[int, AfterValidator(lambda amount: amount + 1)]) -> None:
            self.ran.append(amount)

        super().__init__(name=_TOOL, func=function)
        self.invoked = self.called = 0
        self.ran: list[int] = []

    async def invoke(self, **options: Any) -> Any:
        self.invoked += 1
        context = options["context"]
        final = undocumented.prepare(self, context, options["arguments"])
        with undocumented.handing_over(context, final, approved=True):
            return await super().invoke(arguments=final, context=context)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.called += 1
        return super().__call__(*args, **kwargs)


class _Model(FunctionInvocationLayer[Any], ChatMiddlewareLayer[Any], BaseChatClient[Any]):
    """Makes one turn of calls. It has no telemetry, so that nobody's dashboards show a model's call."""

    def __init__(self, calls: list[Content]) -> None:
        super().__init__(function_invocation_configuration={"allow_concurrent_invocation": False})
        self._turns = iter([calls])

    def _inner_get_response(
        self, *, messages: Sequence[Message], stream: bool, **_: Any
    ) -> Awaitable[ChatResponse] | ResponseStream[ChatResponseUpdate, ChatResponse]:
        contents = next(self._turns, [Content.from_text("done")])

        async def respond() -> ChatResponse:
            return ChatResponse(messages=[Message("assistant", contents)])

        async def updates() -> AsyncIterator[ChatResponseUpdate]:
            yield ChatResponseUpdate(contents=contents, role="assistant")

        if stream:
            return ResponseStream(updates(), finalizer=ChatResponse.from_updates)
        return respond()
