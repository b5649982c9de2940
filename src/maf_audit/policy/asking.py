"""Calling an application's policy: off the event loop, against the clock, and with its answer checked."""

import asyncio
import contextvars
import inspect
import threading
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import fields
from typing import Any, NoReturn

from maf_audit.evidence.decision import Decision, RunInput, ToolCall
from maf_audit.policy.rules import Rules
from maf_audit.policy.values import dropped_names

Policy = Callable[[ToolCall], Decision | Awaitable[Decision]]

_TICKS = 20

spare_threads: contextvars.ContextVar[threading.Semaphore | None] = contextvars.ContextVar(
    "maf_audit.spare_threads", default=None
)
"""If set, it bounds the threads that plain functions may hold."""


class BadAnswer(Exception):
    """The policy gave no usable answer. The message is ours, and may be recorded."""


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def checked_answer(answer: object, question: ToolCall | RunInput) -> Decision:
    if not isinstance(answer, Decision):
        raise BadAnswer(f"The policy returned {type(answer).__name__}, not a Decision")
    if isinstance(question, RunInput) and (
        answer.outcome == "require_approval" or answer.arguments is not None
    ):
        raise BadAnswer("A policy can only allow or deny a run's input")
    return answer


class Asking:
    """One question to a policy. Time in which another task blocks the event loop is not held against it."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._on_loop = 0.0
        """Seconds for which the policy's own code held the loop."""
        self._in_threads = 0.0

    async def in_time(self, work: Callable[[], Coroutine[Any, Any, Decision]]) -> Decision | BaseException:
        """What `work` returns or raises, or `BadAnswer` if it is late."""
        task = asyncio.create_task(_caught(work))
        tick, waited = self._timeout / _TICKS, 0.0
        try:
            # Ticks are counted, and not read from the clock: however long the loop stalls, that is one tick.
            while not task.done() and waited < self._timeout:
                before = self._on_loop
                await asyncio.wait([task], timeout=tick)  # unlike wait_for, even if it ignores a cancel
                waited += max(self._on_loop - before, 0 if task.done() else tick)
        finally:
            unfinished = task.cancel()
        if unfinished or waited > self._timeout or self._on_loop + self._in_threads > self._timeout:
            return BadAnswer(f"The policy gave no answer within {self._timeout:g} s")
        return task.result()

    async def ask(self, function: Callable[[Any], Any], question: ToolCall | RunInput) -> Decision:
        if (
            type(getattr(function, "__self__", function)) is Rules
        ):  # they are quick, and check their own reads
            return checked_answer(function(question), question)
        read: list[str] = []
        shown = question
        if dropped_names(question):
            shown = _guarded(question, read)
        if is_async(function):
            answer = function(shown)
        else:
            answer = await self._in_thread(function, shown)
        if inspect.isawaitable(answer):
            answer = await self._timed(_awaited(answer))
        if read:  # it caught the error and went on
            raise _read_dropped(read[0])
        return checked_answer(answer, question)

    async def _in_thread(self, function: Callable[[Any], object], question: object) -> object:
        """A thread of its own: in a pool, a policy that hangs would starve the tools and block the exit."""
        future: Future[tuple[object, BaseException | None]] = Future()
        future.set_running_or_notify_cancel()
        spare = spare_threads.get()
        if spare:
            if not spare.acquire(blocking=False):
                raise BadAnswer("The policy has yet to answer too many earlier questions")
            future.add_done_callback(lambda _: spare.release())

        def run() -> None:
            began, answer, failure = time.monotonic(), None, None
            try:
                answer = function(question)
            except BaseException as error:
                failure = error
            self._in_threads += time.monotonic() - began
            future.set_result((answer, failure))

        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(run,), name="maf-audit-policy", daemon=True).start()
        answer, failure = await asyncio.wrap_future(future)
        if failure is not None:
            raise failure
        return answer

    @types.coroutine
    def _timed(self, steps: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await `steps`, and add up how long it runs between its own awaits."""
        resume: Callable[[Any], Any] = steps.send
        value: Any = None
        while True:
            began = time.monotonic()
            try:
                waiting_for = resume(value)
            except StopIteration as done:
                return done.value
            finally:
                self._on_loop += time.monotonic() - began
            try:
                resume, value = steps.send, (yield waiting_for)
            except BaseException as error:  # such as a cancel, which the policy must see
                resume, value = steps.throw, error


async def _awaited(answer: Awaitable[Any]) -> Any:
    return await answer


async def _caught(work: Callable[[], Awaitable[Decision]]) -> Decision | BaseException:
    try:
        return await work()
    except BaseException as error:  # SystemExit in a task would stop the loop
        return error


def _guarded(question: Any, read: list[str]) -> Any:
    """A copy of `question` whose dropped names raise when they are read, and are then added to `read`."""
    dropped = dropped_names(question)

    class Guarded(type(question)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            if name == "facts" and name in dropped and question._lost_facts is not None:
                return _RemainingFacts(question, read)
            if name in dropped:
                read.append(name)
                raise _read_dropped(name)
            return super().__getattribute__(name)

        def __repr__(self) -> str:
            return repr(question)

    return Guarded(**{field.name: getattr(question, field.name) for field in fields(question)})


class _RemainingFacts(Mapping[str, Any]):
    """For when we know which facts were lost. To ask for one of those raises, as does a listing."""

    def __init__(self, question: ToolCall | RunInput, read: list[str]) -> None:
        self._question, self._read = question, read

    def __getitem__(self, name: str) -> Any:
        if self._question._lacks_fact(name):
            self._refuse()
        return self._question.facts[name]

    def __iter__(self) -> Iterator[str]:
        self._refuse()

    def __len__(self) -> int:
        self._refuse()

    def _refuse(self) -> NoReturn:
        self._read.append("facts")
        raise _read_dropped("facts")


def _read_dropped(name: str) -> BadAnswer:
    return BadAnswer(f"The policy read the {name}, which {'were' if name == 'facts' else 'was'} dropped")
