"""The chat and function middleware that follow a tool loop. They tell the gate which call it sees."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
from agent_framework import (
    AgentContext,
    AgentSession,
    ChatContext,
    ChatMiddleware,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    FunctionInvocationContext,
    FunctionMiddleware,
    Message,
    MiddlewareTermination,
    ResponseStream,
)

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.identity import Gap
from maf_audit.gate import history
from maf_audit.gate.run import Run, error_type
from maf_audit.maf import batches, invocation, offered, setup, undocumented, wrapper_clients
from maf_audit.maf.answers import Answers, is_edited, tell_of_changes
from maf_audit.maf.arguments import as_dict, shown_by
from maf_audit.maf.call_tracker import CallTracker, call_of, sort_calls, tells_of_a_call
from maf_audit.maf.history import results_in
from maf_audit.maf.position import DISPATCHED, Dispatch, Position, position
from maf_audit.maf.stopped_calls import mark_not_run, not_run
from maf_audit.maf.unsent_results import UnsentResults

logger = logging.getLogger("maf_audit")

Next = Callable[[], Awaitable[None]]


class ToolLoops:
    """What the tool loops of one run share."""

    def __init__(self, run: Run, answers: Answers, unsent: UnsentResults, cannot_pause: str | None) -> None:
        self.run = run
        self.answers = answers
        self.unsent = unsent
        self.calls = CallTracker(run, has_session=unsent.session is not None)
        self.cannot_pause = cannot_pause
        self.asked_model = False
        self.open_turns: set[_Turns] = set()
        """The loops whose model has begun to stream calls."""
        self.reached_loop = False
        """Whether a tool loop has called our middleware."""
        self.stopped: dict[str | None, str] = {}
        """Why the gate stopped each call that it did, by the call's occurrence ID."""
        self.handoffs: list[Dispatch] = []
        self._watch: wrapper_clients.ClientWatch | None = None

    def watch_client(self, context: AgentContext, here: Position) -> None:
        self._watch = wrapper_clients.watch(context, here)

    def follow_output(self, contents: Sequence[Content]) -> None:
        if self._watch:
            self._watch.follow_output(contents)
        for content in contents:
            if content.type == "function_result":
                self._mark_if_not_run(content)

    def _mark_if_not_run(self, result: Content) -> None:
        """Only as it leaves the run. Any sooner, MAF would count it as an error, and stop after a few."""
        why = self.stopped.pop(result.id or result.call_id, None)
        if why:
            mark_not_run(result, why)
        elif undocumented.is_rejection(result):
            mark_not_run(result, self.answers.what_closed(result.id).value)

    def new_middleware(self, here: Position) -> list[Any]:
        """For one tool loop. A loop that starts inside a tool is a guest's: an agent with no `Governance`."""
        return [_Calls(self, here), _Turns(self, here)]

    def record_leftovers(self, *, ended_early: bool, paused: bool) -> None:
        for turns in list(self.open_turns):
            turns.record_interrupted_stream()
        self.calls.record_skipped()
        self._record_handoffs(is_lost=ended_early or paused)
        self.answers.record_unused(waiting=not (ended_early or self.asked_model))
        if ended_early:
            self.answers.leave_unfinished()
        else:
            self.answers.mark_session_told()
        if self._watch:
            self._watch.end()
            if self._watch.tools_ran and not self.reached_loop:
                self._record_missed_tools()

    def _record_handoffs(self, *, is_lost: bool) -> None:
        """MAF follows only the first, and only if the run ends with it."""
        for dispatch in self.handoffs:
            if not is_lost:
                self.run.note(Event.RUN_HANDED_OFF, dispatch.call.facts())
            elif not dispatch.tries:  # else the gate has recorded the call
                self.calls.record_undispatched(dispatch.call, dispatch.content, dispatch.tool)
            is_lost = True

    def _record_missed_tools(self) -> None:
        run = self.run
        problem = (
            "The chat client ran tools where maf-audit could not govern or record them. "
            "Have it pass client_kwargs on to the client that it wraps"
        )
        run.tool_ran = True
        gaps = run.caller.facts.gaps | {"tools": Gap("not_governed")}
        run.note(Event.RUN_OBSERVED, msgspec.structs.replace(run.caller.facts, gaps=gaps))
        if run.services.settings.enforcing:
            run.fail(AuditError(problem))
        else:
            logger.warning("%s.", problem)


def listed(middleware: object) -> list[Any]:
    """MAF takes one middleware or several."""
    if isinstance(middleware, Sequence):
        return list(middleware)
    if not middleware:
        return []
    return [middleware]


def with_ours_first(present: object, ours: Callable[[], list[Any]], *, keep_ours: bool) -> list[Any]:
    """The `present` middleware, behind ours. Ours must see a call before any other can block or change it."""
    if not present:
        return ours()
    others = listed(present)
    found = [each for each in others if type(each) in (_Calls, _Turns)]
    if keep_ours and len(found) == len(others):
        return found
    return [*(found if found and keep_ours else ours()), *(each for each in others if each not in found)]


class _Turns(ChatMiddleware):
    """Sees each turn of the model."""

    def __init__(self, loops: ToolLoops, here: Position) -> None:
        self._loops = loops
        self._guest_of = here.inside and here.inside.as_call
        self._here = here
        self._sent: ChatContext | None = None
        """The turn that is under way, if a policy has flags."""
        self._tools: Sequence[object] = ()
        self._updates: list[ChatResponseUpdate] = []

    async def process(self, context: ChatContext, call_next: Next) -> None:
        loops = self._loops
        self.record_interrupted_stream()
        if not self._guest_of:
            loops.calls.record_skipped(self)
            loops.asked_model = loops.reached_loop = True
            self._tools = (context.options or {}).get("tools") or ()
            await loops.answers.forward_hosted(context.messages)
            if context.session is loops.unsent.session:
                context.messages = loops.unsent.added_to(context.messages)
            await loops.answers.tell_why_rejected(context.messages)
        self._sent = context if loops.run.services.has_flags else None
        if self._sent:
            await self._set_flags(context.messages)
        if loops.run.notes_for_errors:
            tell_of_changes(loops.run, context.messages)
        try:
            await call_next()
        finally:  # other middleware may end the turn early, with a response
            if not self._guest_of:  # only now, since they may also have changed what the model is given
                loops.run.setup = setup.as_sent(loops.run.keys, context)
                self._note_tools(context)
            if isinstance(context.result, ResponseStream):
                # The first in these lists run last, so they see what MAF will act on.
                context.stream_transform_hooks.insert(0, self._on_update)
                context.stream_result_hooks.insert(0, self._on_response)
            elif isinstance(context.result, ChatResponse):
                await self._on_response(context.result)

    def _note_tools(self, context: ChatContext) -> None:
        run = self._loops.run
        if run.setup and run.setup.tools:
            agent = None
            if run.caller.facts.agent:
                agent = run.caller.facts.agent.name
            run.offered += run.services.offers.new_among(
                agent,
                run.setup.tools,
                run.services.judge,
                lambda: offered.described(listed((context.options or {}).get("tools")), agent),
            )

    def record_interrupted_stream(self) -> None:
        """Take in the calls of a stream that broke off before it had a response."""
        if self._updates:
            self._track_calls(ChatResponse.from_updates(self._updates))

    def _on_update(self, update: ChatResponseUpdate) -> ChatResponseUpdate:
        if any(map(tells_of_a_call, update.contents)):
            self._updates.append(update)
            self._loops.open_turns.add(self)
        return update

    async def _on_response(self, response: ChatResponse) -> None:
        self._track_calls(response)
        if self._sent:  # middleware behind ours may have added a history, and the provider may have run tools
            await self._set_flags([*self._sent.messages, *response.messages])
            self._sent = None
        if self._loops.cannot_pause or not self._loops.calls.has_editable_call():  # else the gate will ask
            await self._loops.calls.show_what_will_run(self)

    async def _set_flags(self, messages: Sequence[Message]) -> None:
        await history.set_flags(
            self._loops.run, self._here.caller, partial(results_in, messages, self._tools)
        )

    def _track_calls(self, response: ChatResponse) -> None:
        self._updates = []
        self._loops.open_turns.discard(self)
        calls = self._loops.calls
        contents = [content for message in response.messages for content in message.contents]
        if not self._guest_of:
            calls.track_turn(contents, self._tools, self)
            return
        for runner, content in sort_calls(contents):  # its pauses and unknown tools are its own affair
            if runner == "provider":
                calls.record_foreign(content, runner, self._guest_of)


class _Calls(FunctionMiddleware, batches.OurMiddleware):
    """Sees each call that MAF dispatches."""

    def __init__(self, loops: ToolLoops, here: Position) -> None:
        self._loops = loops
        self._here = here

    def asks_at_the_gate(self, session: AgentSession | None) -> bool:
        if not self._cannot_pause(session):
            return self._loops.calls.has_editable_call()
        settings = self._loops.run.services.settings
        is_judged = settings.inherit or not self._here.inside
        return bool(settings.approval_wait and settings.enforcing and is_judged)

    async def process(self, context: FunctionInvocationContext, call_next: Next) -> None:
        run = self._loops.run
        here: Position | None = getattr(context, DISPATCHED, None)
        if here is None:  # else middleware in front of ours tries the call again
            self._loops.reached_loop = True
            here = self._here._replace(dispatch=await self._dispatch(context))
            setattr(context, DISPATCHED, here)
        dispatch = here.dispatch
        assert dispatch is not None
        if batches.current().must_hold and not dispatch.request:
            context.result = await self._hold(here, dispatch, context)
            self._note_if_stopped(dispatch)
            return
        if dispatch.request:  # middleware on the client retries a call that waits
            context.result = dispatch.request
            return
        tries_before, raised = dispatch.tries, None
        token = position.set(here)
        try:
            await call_next()
        except BaseException as error:
            raised = error  # it is raised below, unless a failure of the log goes before it
            if not isinstance(error, Exception):
                raise
        finally:
            position.reset(token)
            has_result = raised is None or isinstance(raised, MiddlewareTermination)
            asks = has_result and _is_request(context.result)
            came_to_gate = dispatch.tries > tries_before
            if dispatch.hands_off and not dispatch.of_guest:
                self._loops.handoffs.append(dispatch)
            elif not (came_to_gate or asks or dispatch.of_guest):
                self._record_unjudged(dispatch, context.result, raised)

        if asks and not (run.fault or dispatch.of_guest):
            await self._record_request(context, dispatch)
        self._note_if_stopped(dispatch)
        if run.fault:  # even if other middleware swallowed it
            raise run.fault
        if raised is not None:  # an exception may be falsy
            raise raised

    def _record_unjudged(self, dispatch: Dispatch, result: object, raised: BaseException | None) -> None:
        calls = self._loops.calls
        if isinstance(raised, Exception | None):
            calls.record_blocked(dispatch.call, dispatch.content, dispatch.tool, result, error_type(raised))
        else:  # it was cancelled on its way to the gate
            calls.record_undispatched(dispatch.call, dispatch.content, dispatch.tool)

    def _note_if_stopped(self, dispatch: Dispatch) -> None:
        call_key = dispatch.content.id or dispatch.content.call_id
        if dispatch.stopped_as and not dispatch.of_guest:
            self._loops.stopped[call_key] = dispatch.stopped_as
        else:  # middleware may have tried it again
            self._loops.stopped.pop(call_key, None)

    async def _record_request(self, context: FunctionInvocationContext, dispatch: Dispatch) -> None:
        calls, request = self._loops.calls, context.result
        if dispatch.request is None:
            answered = dispatch.shown if dispatch.answered else None
            refusal = await calls.record_middleware_request(dispatch.call, dispatch.tool, request, answered)
            if refusal:
                context.result, dispatch.stopped_as = not_run(refusal), refusal.value
                return
        calls.mark_on_record(request)
        batches.current().has_paused = not dispatch.cannot_pause

    async def _hold(self, here: Position, dispatch: Dispatch, context: FunctionInvocationContext) -> object:
        """The result for a call behind a pause. Other middleware sees it only once its turn is resumed."""
        if dispatch.answered:  # it has its request, which stays open
            marks = context.metadata["approval_response"].additional_properties
            dispatch.request = batches.current().hold(dispatch.content, marks)
            return dispatch.request

        calls = self._loops.calls
        try:
            is_handoff = undocumented.is_handoff(dispatch.tool)  # only MAF's middleware knows its target
            if is_handoff:
                result = None
            else:
                result = await invocation.ask_ahead(here, context)
            if result is None:
                await calls.record_held(dispatch.call, dispatch.content, dispatch.tool)
        except BaseException:
            calls.record_undispatched(dispatch.call, dispatch.content, dispatch.tool)
            raise
        if result is None:
            dispatch.request = result = batches.current().hold(dispatch.content)
        elif dispatch.request:
            calls.mark_on_record(dispatch.request)
        return result

    async def _dispatch(self, context: FunctionInvocationContext) -> Dispatch:
        loops, tool, metadata = self._loops, context.function, context.metadata
        run, calls, guest_of = loops.run, loops.calls, self._here.inside
        call_id, occurrence_id = metadata.get("call_id"), metadata.get("function_call_occurrence_id")
        answer: Content | None = None
        if not guest_of:
            answer = metadata.get("approval_response")
        if answer and (content := answer.function_call):  # it is back with a yes
            await calls.record_pause(content)
            if not batches.current().must_hold:
                loops.answers.claim(answer.id)
            call = call_of(run, content, tool)
        elif not guest_of and (content := calls.claim(tool, call_id, occurrence_id)):  # the model's new call
            call = calls.new_call(content, tool)
        else:  # a guest's, one that middleware made up, or one that waited beside the application's call
            arguments = as_dict(context.arguments)
            content = Content(
                "function_call", id=occurrence_id, call_id=call_id, name=tool.name, arguments=arguments
            )
            call = call_of(run, content, tool)
            if guest_of:
                call = replace(call, parent=guest_of.as_call, caller=guest_of.caller)

        invocation.cover_own_invoke(tool)
        shown = shown_by(content)
        token = undocumented.prepared_token(context) or undocumented.token(shown.arguments)
        return Dispatch(
            call,
            tool,
            content,
            shown,
            token,
            answered=answer is not None,
            cannot_pause=self._cannot_pause(context.session),
            of_guest=guest_of is not None,
            answer_is_edited=answer is not None and is_edited(answer),
            tool_asks=tool.approval_mode == "always_require" and batches.asks_at_the_gate(),
        )

    def _cannot_pause(self, session: AgentSession | None) -> str | None:
        if self._here.inside:
            return "an agent that runs inside a tool with no Governance of its own cannot be resumed"
        if session is None and not self._loops.cannot_pause:
            return "the chat client does not pass the session on, so the run cannot be resumed"
        return self._loops.cannot_pause


def _is_request(result: object) -> bool:
    return (
        isinstance(result, Content)
        and result.type == "function_approval_request"
        and bool(result.function_call)
    )
