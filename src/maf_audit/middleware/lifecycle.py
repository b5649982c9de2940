"""A run from its first record to its last, however it ends."""

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Literal

from agent_framework import (
    AgentContext,
    AgentResponse,
    AgentResponseUpdate,
    Content,
    Message,
    MiddlewareTermination,
    ResponseStream,
)
from msgspec.structs import replace

from maf_audit.evidence.decision import RunInput
from maf_audit.evidence.record import Record
from maf_audit.middleware import host
from maf_audit.middleware.answers import Answers
from maf_audit.middleware.evaluation import with_engine
from maf_audit.middleware.ledger import Ledger
from maf_audit.middleware.run import Run, error_type
from maf_audit.middleware.seats import take_seats
from maf_audit.middleware.services import Services
from maf_audit.middleware.unsent import Unsent

Status = Literal["completed", "paused", "failed", "cancelled", "closed", "abandoned"]

_current: ContextVar["Lifecycle | None"] = ContextVar("maf_audit.run", default=None)


def governing(context: AgentContext) -> Services | None:
    """The services of the run that is already open around `context`."""
    current = _current.get()
    return current.run.services if current and current.context() is context else None


async def govern(
    services: Services,
    unfinished: dict[str, "Lifecycle"],
    context: AgentContext,
    call_next: Callable[[], Awaitable[None]],
) -> None:
    place = await host.locate(services.resolver, context, services.resolver_timeout)
    await Lifecycle(Run(services, context, place), context, unfinished).drive(context, call_next)


class Lifecycle:
    def __init__(self, run: Run, context: AgentContext, unfinished: dict[str, "Lifecycle"]) -> None:
        self.run = run
        self.context = weakref.ref(context)
        self._ledger = Ledger(run, context.session)
        self._answers = Answers(run, context.messages)
        self._unsent = Unsent(context.session)
        self._unfinished = unfinished
        self._process = os.getpid()
        self._start: Record | None = None
        self._paused = False
        self._stream_error: tuple[Status, str | None] = ("closed", None)
        self._finalizer: Any = None

    async def drive(self, context: AgentContext, call_next: Callable[[], Awaitable[None]]) -> None:
        self.run.admit()
        if denial := await self._begin(context):
            context.result = _reply(denial, context.stream)
            return
        try:
            await self._answers.record_rejections()
            context.messages = self._answers.normalised(context.messages)
            take_seats(context, self.run, self._ledger, self._answers, self._unsent)
            try:
                with self._inside():
                    await call_next()
            except MiddlewareTermination as termination:
                if context.result is None:
                    context.result = termination.result
                await self._returned(context.result)
                raise
            await self._returned(context.result)
        except MiddlewareTermination:
            raise
        except BaseException as error:
            await self._fail(error)
            raise

    def finish(self, status: Status, error: str | None = None) -> None:
        """Queue the run's last records. Only the first call counts, from whichever thread."""
        run, start = self.run, self._start
        if self._unfinished.pop(run.id, None) is None or self._process != os.getpid():
            return
        assert start is not None
        run.finished = True
        if self._finalizer:
            self._finalizer.detach()
        self._ledger.settle()
        self._answers.settle(
            waiting=status in ("completed", "closed", "abandoned") and not self._ledger.asked_model
        )
        if run.fault:
            status, error = "failed", error_type(run.fault)
        elif self._paused and status == "completed":
            status = "paused"
        facts = replace(start.data, start_id=start.id, status=status, error_type=error, counters=run.counters)
        end = run.span.record("run.finished", facts)
        run.append(end)
        run.span.end(start, end)
        run.services.judge.run_finished(run.id)

    async def _begin(self, context: AgentContext) -> str | None:
        """Judge the input and record the start. Returns what to answer if the run is denied."""
        run, judge = self.run, self.run.services.judge
        facts = run.facts
        if resumed := await self._answers.look_up():
            facts = replace(facts, resumed_run_id=resumed)
        if judge.judges_input:
            text = "\n".join(message.text for message in context.messages if message.text)
            try:
                with run.span.active():
                    ruling = await run.ask(RunInput(text=text, **run.identity()))
            except BaseException:
                judge.run_finished(run.id)
                raise
            gaps = dict(facts.gaps)
            verdict = judge.verdict(ruling, gaps, enforced=run.services.enforcing)
            correlation = with_engine(run.correlation, ruling, gaps)
            facts = replace(facts, decision=verdict, correlation=correlation, gaps=gaps)
            if verdict.enforced and verdict.outcome == "deny":
                run.note("run.denied", facts, step=run.span)
                self._answers.settle(waiting=False)
                judge.run_finished(run.id)
                await self._flush()
                return f"Denied by policy: {ruling.decision.reason or 'no reason was given'}"
        self._start = run.span.record("run.started", facts)
        run.append(self._start)
        self._unfinished[run.id] = self
        return None

    async def _returned(self, result: object) -> None:
        if isinstance(result, ResponseStream):
            self._follow(result)
            return
        if isinstance(result, AgentResponse):
            for message in result.messages:
                self._unsent.hear(message.role, message.contents)
            await self._surface([content for message in result.messages for content in message.contents])
        self.finish("completed")
        await self._flush()

    async def _fail(self, error: BaseException) -> None:
        self.finish(*_ending(error))
        if self.run.fault is None and isinstance(error, Exception):
            await self._flush()
        elif self.run.fault is None:
            with suppress(Exception):  # a cancellation must stay one
                await self._flush()
        elif error is self.run.fault:
            self.run.fail(self.run.fault)

    async def _flush(self) -> None:
        if self.run.fault:
            raise self.run.fail(self.run.fault)
        await self.run.commit(lambda txn: None)

    async def _surface(self, contents: Sequence[Content]) -> None:
        self._paused |= any(content.user_input_request for content in contents)
        if requests := [content for content in contents if content.type == "function_approval_request"]:
            await self._ledger.surface(requests)

    @contextmanager
    def _inside(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with self.run.span.active():
                yield
        finally:
            _current.reset(token)

    # A stream does its work after `drive` has returned, one pull at a time.

    def _follow(self, stream: ResponseStream[AgentResponseUpdate, AgentResponse[Any]]) -> None:
        stream.with_pull_context_manager(self._pulling)
        stream.with_transform_hook(self._on_update)
        stream.with_cleanup_hook(self._on_cleanup)
        self._finalizer = weakref.finalize(stream, self._on_collected, asyncio.get_running_loop())
        self._finalizer.atexit = False  # `Governance.close` sees to that, before the log closes

    @contextmanager
    def _pulling(self) -> Iterator[None]:
        try:
            with self._inside():
                yield
        except BaseException as error:
            self._stream_error = _ending(error)
            raise

    async def _on_update(self, update: AgentResponseUpdate) -> AgentResponseUpdate:
        self._unsent.hear(update.role, update.contents)
        await self._surface(update.contents)
        return update

    async def _on_cleanup(self) -> None:
        status, error = self._stream_error
        self.finish(status, error)
        if self.run.fault is None or status in ("completed", "closed"):
            await self._flush()
        else:  # the stream is raising it
            self.run.fail(self.run.fault)

    def _on_collected(self, loop: asyncio.AbstractEventLoop) -> None:
        """The collector can interrupt anything, even code that holds the SDK's locks. So defer if we can."""
        if loop.is_running():
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(self.finish, "abandoned")
                return
        self.finish("abandoned")


def _ending(error: BaseException) -> tuple[Status, str | None]:
    if isinstance(error, StopAsyncIteration):
        return "completed", None
    return ("failed", error_type(error)) if isinstance(error, Exception) else ("cancelled", None)


def _reply(
    text: str, stream: bool
) -> AgentResponse[Any] | ResponseStream[AgentResponseUpdate, AgentResponse[Any]]:
    async def updates() -> AsyncIterator[AgentResponseUpdate]:
        yield AgentResponseUpdate(contents=[Content.from_text(text)], role="assistant")

    if stream:
        return ResponseStream(updates(), finalizer=AgentResponse.from_updates)
    return AgentResponse(messages=[Message("assistant", [text])])
