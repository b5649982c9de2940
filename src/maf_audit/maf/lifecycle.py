"""A run from its first record to its last, however it ends."""

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import Any

from agent_framework import (
    AgentContext,
    AgentMiddleware,
    AgentResponse,
    AgentResponseUpdate,
    Content,
    Message,
    MiddlewareTermination,
    ResponseStream,
)

from maf_audit.evidence.facts import Status
from maf_audit.gate import inputs, workflow
from maf_audit.gate.history import tools_behind
from maf_audit.gate.run import Run, error_type
from maf_audit.maf import a2a, denied_input, undocumented
from maf_audit.maf.answers import Answers
from maf_audit.maf.history import results_in
from maf_audit.maf.middleware import ToolLoops, with_ours_first
from maf_audit.maf.position import Position, at, running_tool
from maf_audit.maf.unsent_results import UnsentResults

Next = Callable[[], Awaitable[None]]


class Lifecycle:
    """Sees to it that one `Run` begins and ends on record, whether it returns, raises or streams."""

    def __init__(
        self,
        run: Run,
        context: AgentContext,
        open_runs: dict[str, "Lifecycle"],
        adopter: AgentMiddleware | None = None,
    ) -> None:
        """Keeps `context` only weakly, so that an abandoned stream can be collected."""
        saved_as_sent = getattr(context.agent, "require_per_service_call_history_persistence", False)
        unsent = UnsentResults(context.session, saved_as_sent=bool(saved_as_sent))
        self._run = run
        self._loops = ToolLoops(
            run, Answers(run, context.messages, context.session), unsent, _cannot_pause(context)
        )
        self.position = Position(run, weakref.ref(context), self._loops.new_middleware, adopter=adopter)
        self._open_runs = open_runs
        self._process = os.getpid()
        self.paused = False
        self._stream_ending: tuple[Status, str | None] = ("closed", None)
        self._finalizer: Any = None

    async def drive(self, context: AgentContext, call_next: Next) -> None:
        """Take an agent's run from its input to its end."""
        run, answers = self._run, self._loops.answers
        self._open()
        try:
            # 1. Answers in the input say whom the run goes on for, which its first record must name.
            resumed_run_id = await answers.look_up()
            of_workflow = workflow.running()
            if resumed_run_id and of_workflow:
                run.caller = run.caller.resumed_by(run.asserted and run.asserted.host)
                of_workflow.take_user_from_request(run.caller)

            # 2. Judge the input, and record the start or the denial.
            context.messages = denied_input.without_denied(context.messages)
            text = partial(_text, context.messages)
            said = partial(_said, run, context.messages)
            history = tools_behind(results_in(context.messages, ()))
            denial = await inputs.begin(run, text, said, resumed_run_id, history)
            if denial:
                await self._end_denied(context, denial.reason)
                return

            # 3. Record the answers before MAF has them, since a no never comes to the gate.
            if answers.are_given:
                await answers.record_votes()
                await answers.record_rejections()
                await answers.stop_if_halted()
                context.messages = answers.normalised(context.messages)

            # 4. Let the agent work, with our chat and function middleware in front of any other.
            self._loops.watch_client(context, self.position)
            # Earlier middleware may run us twice on one context, so replace what we put there before.
            ours = partial(self._loops.new_middleware, self.position)
            present = context.client_kwargs.get("middleware")
            context.client_kwargs["middleware"] = with_ours_first(present, ours, keep_ours=False)
            try:
                with self.inside():
                    await call_next()
            except MiddlewareTermination as termination:
                if context.result is None:
                    context.result = termination.result
                await self._returned(context.result)
                raise
            await self._returned(context.result)
        except MiddlewareTermination:  # no failure: `_returned` has seen to the run's end
            raise
        except BaseException as error:
            await self._end(*_ending(error), is_raising=True)
            raise

    async def _end_denied(self, context: AgentContext, reason: str | None) -> None:
        self._loops.unsent.keep_those_of(context.messages)
        self.finish("failed")
        await self._run.flush()
        text = f"Denied by policy: {reason or 'no reason was given'}"
        context.result = denied_input.reply(text, context.messages, context.stream)

    @asynccontextmanager
    async def without_agent(self) -> AsyncIterator[None]:
        """The caller records its start: a resumed workflow must first load whose it is."""
        self._open()
        try:
            yield
        except GeneratorExit:  # the reader of a workflow's stream has closed it
            await self._end("closed")
            raise
        except BaseException as error:
            await self._end(*_ending(error), is_raising=True)
            raise
        await self._end("completed")

    def _open(self) -> None:
        try:
            self._run.require_working_log()
        except BaseException:
            self._run.span.end_unrecorded()
            raise
        self._open_runs[self._run.id] = self

    def finish(self, status: Status, error: str | None = None) -> None:
        """Queue the run's last records. Only the first call counts, from whichever thread."""
        if self._open_runs.pop(self._run.id, None) is None or self._process != os.getpid():
            return
        if self._finalizer:
            self._finalizer.detach()
        self._run.status = status
        self._loops.record_leftovers(ended_early=status in ("failed", "cancelled"), paused=self.paused)
        self._run.finish("paused" if self.paused and status == "completed" else status, error)

    async def _end(self, status: Status, error: str | None = None, *, is_raising: bool = False) -> None:
        """Finish, and wait for the records. A caller who cancelled does not wait: they follow."""
        self.finish(status, error)
        if self._run.fault and is_raising:
            self._run.fail(self._run.fault)  # it is on its way to the caller, and must be up to date
        elif status != "cancelled":
            await self._run.flush()

    async def _returned(self, result: object) -> None:
        if isinstance(result, ResponseStream):
            self._follow(result)
            return
        if isinstance(result, AgentResponse):
            for message in result.messages:
                self._loops.unsent.follow_output(message.role, message.contents)
            await self._follow_output(
                [content for message in result.messages for content in message.contents]
            )
        await self._end("completed")

    async def _follow_output(self, contents: Sequence[Content]) -> None:
        self._loops.follow_output(contents)
        requests = []
        for content in contents:
            self.paused |= bool(content.user_input_request)
            if content.type == "function_approval_request":
                requests.append(content)
        if requests:
            await self._loops.answers.close_dropped()
            await self._loops.calls.record_requests(requests)

    @contextmanager
    def inside(self) -> Iterator[None]:
        with at(self.position), self._run.span.active():
            yield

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
            with self.inside():
                yield
        except BaseException as error:
            self._stream_ending = _ending(error)
            raise

    async def _on_update(self, update: AgentResponseUpdate) -> AgentResponseUpdate:
        self._loops.unsent.follow_output(update.role, update.contents)
        try:
            await self._follow_output(update.contents)
        except BaseException as error:
            self._stream_ending = _ending(error)
            raise
        return update

    async def _on_cleanup(self) -> None:
        status, error = self._stream_ending
        await self._end(status, error, is_raising=status in ("failed", "cancelled"))

    def _on_collected(self, loop: asyncio.AbstractEventLoop) -> None:
        """The collector can interrupt anything, even code that holds the SDK's locks. So defer if we can."""
        if loop.is_running():
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(self.finish, "abandoned")
                return
        self.finish("abandoned")


def _cannot_pause(context: AgentContext) -> str | None:
    """Why this run could not be resumed after a request. None if it could."""
    if context.session is None:
        return "a run with no session cannot be resumed. Pass session= to agent.run"
    tool = running_tool.get()
    if tool is None and a2a.is_serving.get():
        return "a run that A2A serves cannot be resumed"
    delegate = undocumented.delegates_as(tool)
    if delegate:
        return f"{delegate} cannot be resumed"
    return None


def _text(messages: Sequence[Message]) -> dict[str, str] | None:
    """The texts of a `RunInput`. There are none in a run that only answers requests, or returns results."""
    kinds = {content.type for message in messages for content in message.contents}
    if kinds and all(kind.startswith("function_") or kind.endswith("_tool_result") for kind in kinds):
        return None
    said = [message for message in messages if message.text]
    return {
        "text": "\n".join(message.text for message in said),
        "user_message": next((message.text for message in reversed(said) if message.role == "user"), ""),
    }


def _said(run: Run, messages: Sequence[Message]) -> dict[str, str] | None:
    """What the user has written since the model last spoke. A sub-agent's input is a model's words."""
    if run.caller.facts.parent or running_tool.get():
        return None
    if run.budget.first_run != run.id:  # middleware has started it again, and may quote the model to it
        return None
    new = takewhile(lambda message: message.role not in ("assistant", "tool"), reversed(messages))
    said = [message for message in new if message.role == "user" and message.text]
    of_workflow = workflow.running()
    if of_workflow:  # its steps and agents send each other messages in the user's role
        said = [message for message in said if message.text in of_workflow.was_sent]
    if not said:
        return None
    return _text(said[::-1])


def _ending(error: BaseException) -> tuple[Status, str | None]:
    if isinstance(error, StopAsyncIteration):
        return "completed", None
    if isinstance(error, Exception):
        return "failed", error_type(error)
    return "cancelled", None
