"""The answers in a run's input. Function middleware sees only the approvals that MAF accepts."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

from agent_framework import AgentSession, Content, Message
from msgspec.structs import replace

from maf_audit.evidence.errors import ApprovalError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import ASKED, RECORDED, Approval, Facts
from maf_audit.evidence.identity import checked_id
from maf_audit.gate import hosted, requests
from maf_audit.gate.run import Run
from maf_audit.maf import sent_answers, undocumented
from maf_audit.maf.arguments import shown_by
from maf_audit.maf.call_tracker import call_of
from maf_audit.maf.stopped_calls import mark_not_run, not_run
from maf_audit.state.approvals import rows
from maf_audit.state.approvals.answering import offer_answer, refuses_copy
from maf_audit.state.approvals.ids import request_handle, request_key
from maf_audit.state.approvals.refusals import REFUSALS, Refusal
from maf_audit.state.approvals.request import Request
from maf_audit.state.approvals.sealed import reason_of
from maf_audit.state.approvals.table import State
from maf_audit.state.commit import commit

T = TypeVar("T")

_REQUEST, _RESPONSE = "function_approval_request", "function_approval_response"
_EDITED = "maf_audit.edited"
_UNFINISHED = "maf_audit.unfinished"
_COUNTED = "maf_audit.counted"


class Answers:
    def __init__(self, run: Run, messages: Sequence[Message], session: AgentSession | None) -> None:
        self._run = run
        self._session = session
        new = _new_contents(messages)
        self._open = [content for content in new if content.type == _RESPONSE]
        """The answers whose effect is not on record yet."""
        self.are_given = bool(self._open)
        self._requests: dict[str, Request] = {}
        self._followed: list[str] = []
        """The IDs of the requests for which the run goes on."""
        self._awaited = undocumented.awaited_calls(session) if session else {}
        """The requests that the session waited for as the run began, by their IDs."""
        self._unanswered = dict(zip(map(request_key, self._awaited), self._awaited, strict=True))
        """The IDs of those that this run has no answer to, by their keys."""
        for answer in self._open:
            self._unanswered.pop(request_key(answer.id), None)
        run.only_answers = not any(map(_says_something, new))

    async def look_up(self) -> str | None:
        """Read the requests that the run follows from. Returns the ID of the run that asked."""
        run, resumed = self._run, None
        unfinished = None
        if self._session:
            unfinished = self._session.state.pop(_UNFINISHED, None)
        for request_id in unfinished if isinstance(unfinished, list) else ():
            request = await rows.load(run, request_id)
            if request:
                self._follow(request, str(request_id))
        for answer in self._open:
            request = await rows.load(run, answer.id)
            if request is None:
                continue
            if not request.is_held:  # nobody was asked about a held call
                self._requests[request.key] = request
            # An old answer beside a new message must not let its sender act as that request's user.
            if run.only_answers or request.state is not State.SPENT:
                self._follow(request, str(answer.id))
            if not request.refuses_tenant(run.caller.tenant):
                run.budget.take_over(request.counters)
                resumed = request.asked.run_id
        return resumed

    def _follow(self, request: Request, request_id: str) -> None:
        """Go on for whoever asked. The ID of a foreign request lends nobody its user."""
        run = self._run
        if not (self._session and request.was_asked_in(self._session.session_id)):
            return
        self._followed.append(request_id)
        if not request.refuses_tenant(run.caller.tenant):
            run.resume(request)
        elif run.caller.tenant is None:
            run.caller = run.caller.with_host_lost()

    def leave_unfinished(self) -> None:
        """The run has failed. Its retry goes on for the same requests, whatever it is sent."""
        if self._session and self._followed:
            self._session.state[_UNFINISHED] = list(dict.fromkeys(self._followed))

    def normalised(self, messages: list[Message]) -> list[Message]:
        """`messages`, with what MAF needs of each answer, and what we need once MAF has passed it on."""
        mended = {}
        for answer in self._open:
            call, handle, request = answer.function_call, request_handle(answer.id), self._request(answer)
            if request is None or call is None:
                continue
            changes: dict[str, object] = {}
            if request.kind != "hosted" and call.id != handle:  # MAF would drop it, though its own ID fits
                changes["function_call"] = _with(call, id=handle)
            if self._has_other_arguments(answer):  # MAF would put the request's back, and keep only this mark
                changes["additional_properties"] = {**answer.additional_properties, _EDITED: True}
            if changes:
                mended[id(answer)] = _with(answer, **changes)
        if not mended:
            return messages
        return [_with(each, contents=[mended.get(id(c), c) for c in each.contents]) for each in messages]

    def _has_other_arguments(self, answer: Content) -> bool:
        """An answer need not repeat the arguments. If it does, they are what its sender said yes to."""
        asked = self._awaited.get(str(answer.id))
        if not (asked and asked.function_call and answer.function_call):
            return False
        if answer.function_call.arguments == asked.function_call.arguments:
            return False  # parsing large arguments twice would stall the event loop
        repeated = shown_by(answer.function_call).arguments
        return bool(repeated) and repeated != shown_by(asked.function_call).arguments

    async def close_dropped(self) -> None:
        """A session waits for one batch. When it gets a new one, nothing can resume the one before."""
        if not (self._session and self._unanswered):
            return
        still_awaited = set(map(request_key, undocumented.awaited_calls(self._session)))
        for key in self._unanswered.keys() - still_awaited:
            await requests.close_dropped(self._run, self._unanswered.pop(key), self._session.session_id)

    async def record_votes(self) -> None:
        """If the host names an approver, the answers that the application sent are that person's."""
        run, session = self._run, self._session
        if not (session and run.asserted and run.asserted.approver):
            return
        for answer in self._first_answers():
            request = self._request(answer)
            if not (request and request.state is State.PENDING and self._is_a_vote(answer, request)):
                continue
            asked = self._awaited.get(str(answer.id), answer)  # a UI may drop the note that we left on it
            shown = None
            if asked.function_call:
                shown = shown_by(asked.function_call)
            if shown is None or await refuses_copy(run.keys, request, shown):  # the gate records that
                continue
            vote = run.asserted.plain_answer(answer.id, shown, approved=answer.approved is True)
            await offer_answer(run, run.services.journal, vote)
            request = self._requests[request.key] = await rows.load(run, answer.id) or request
            if request.state is State.PENDING and vote.approved:
                session.state[_COUNTED] = [*session.state.get(_COUNTED, ()), request.key]

    def _is_a_vote(self, answer: Content, request: Request) -> bool:
        assert self._session
        if not (sent_answers.holds(answer) and request.was_asked_in(self._session.session_id)):
            return False
        # An answer that waits for its batch comes again with the transcript, which another person may send.
        if answer.approved is True and request.key in self._session.state.get(_COUNTED, ()):
            return False
        return not (self._refusal(answer) or request.terms.waits or self._has_other_arguments(answer))

    def _first_answers(self) -> list[Content]:
        """Of several to one request, MAF takes the first."""
        first: dict[str, Content] = {}
        for answer in self._open:
            first.setdefault(str(answer.id), answer)
        return list(first.values())

    async def record_rejections(self) -> None:
        first = {str(answer.id): answer for answer in self._first_answers()}
        for answer in self._open:
            if (first[str(answer.id)].approved is True) != (answer.approved is True):
                self._refuse(answer, Refusal.CONFLICT)
        self._open = [answer for answer in first.values() if answer.approved is True]
        for answer in first.values():
            if answer.approved is not True:
                await self._reject(answer)
            if self._refusal(answer) is Refusal.REJECTED:
                self._count_rejection(self._requests[request_key(answer.id)])

    def _count_rejection(self, request: Request) -> None:
        self._run.budget.count_rejection(request.asked.id, request.counters)

    async def stop_if_halted(self) -> None:
        """End the run if a halt covers a hosted approval, before MAF takes its request out of the session."""
        for answer in self._open:
            call, request = answer.function_call, self._request(answer)
            if not (call and request and request.kind == "hosted") or self._refusal(answer):
                continue
            if await hosted.note_if_halted(self._run, call_of(self._run, call, None), request):
                self.claim(answer.id)
                raise _halted()

    def claim(self, request_id: object) -> None:
        """The gate has the call that this answer is for, and records what comes of it."""
        key = request_key(request_id)
        self._unanswered.pop(key, None)
        if self._session and key in (counted := self._session.state.get(_COUNTED, ())):
            self._session.state[_COUNTED] = [each for each in counted if each != key]
        answers = [each for each in self._open if request_key(each.id) == key]
        if answers:
            taken = min(answers, key=lambda answer: self._refusal(answer) is Refusal.STALE)
            self._open = [answer for answer in self._open if answer is not taken]

    def record_unused(self, *, waiting: bool) -> None:
        """Record the approvals that had no effect. MAF is `waiting` if their batch lacks other answers."""
        answers, self._open = self._open, []
        for answer in answers:
            refusal, request = self._refusal(answer), self._request(answer)
            if request and waiting and not refusal:
                self._run.note(Event.APPROVAL_DEFERRED, self._about(answer), request.links)
            else:
                self._refuse(answer, refusal or Refusal.NOT_RESUMED)

    def mark_session_told(self) -> None:
        """The session no longer waits for the closed requests that it was sent answers to."""
        for request in self._requests.values():
            if request.session_still_waits and not request.refuses_tenant(self._run.caller.tenant):
                self._run.queue(rows.session_told(request))

    def what_closed(self, request_id: object) -> Refusal:
        """For a call that got a no. That is also how a session goes on after an expiry."""
        request = self._requests.get(request_key(request_id))
        return (request and request.closed_because()) or Refusal.REJECTED

    async def tell_why_rejected(self, messages: Sequence[Message]) -> None:
        """MAF tells the model that a user said no, and no more. Add the reason, or what really happened."""
        for content in _new_contents(messages):
            is_hosted = content.type == _RESPONSE and not content.approved  # MAF passes that no on as it is
            if not (content.id and (is_hosted or undocumented.is_rejection(content))):
                continue
            request = await rows.load(self._run, content.id)
            if request is None or request.refuses_tenant(self._run.caller.tenant):
                continue
            if request.state is State.REJECTED and request.answer:
                self._count_rejection(request)  # a host such as AG-UI may have taken the answer itself
                reason = await reason_of(self._run.keys, self._run, request.answer)
                why = reason and not_run(Refusal.REJECTED, reason)
            else:
                closed = request.closed_because()
                if closed and not is_hosted:
                    why = not_run(closed)
                else:
                    why = None
            if not is_hosted:
                mark_not_run(content, self.what_closed(content.id).value)
            if why and not is_hosted:
                content.result, content.items = why, [Content.from_text(why)]
            elif why and not any(each.text == why for each in _new_contents(messages)):
                _replace(messages, content, [content, Content.from_text(why)])

    async def forward_hosted(self, messages: Sequence[Message]) -> None:
        """Spend each approval that is on its way to the provider, or keep it from getting there.

        MAF sends every approval in `messages`, however old, and without the link to the call that used it.
        """
        contents = [
            each for message in messages for each in message.contents if each.type in (_REQUEST, _RESPONSE)
        ]
        if not contents:
            return
        new = {id(answer) for answer in _new_answers(messages)}
        asked = {each.id: each for each in contents if each.type == _REQUEST}
        forwarded = False
        for answer in contents:
            call = answer.function_call
            if not (answer.type == _RESPONSE and call and call.hosted and answer.approved):
                continue
            if id(answer) not in new and answer.id in asked:
                request = await rows.load(self._run, answer.id)
                if request is None or request.state is State.SPENT:  # older than the plugin, or passed on
                    _replace(messages, answer, [])
                    _replace(messages, asked[answer.id], [])
                    continue
            self.claim(answer.id)
            refusal = await hosted.forward(
                self._run, call_of(self._run, call, None), answer.id, shown_by(call), edited=is_edited(answer)
            )
            if refusal is Refusal.HALTED and not forwarded:
                raise _halted()
            forwarded |= refusal is None
            if refusal:
                # A provider takes no further turn while its request has no answer.
                no = Content.from_function_approval_response(False, str(answer.id), call)
                _replace(
                    messages,
                    answer,
                    [no, Content.from_text(f"An approval was refused: {REFUSALS[refusal]}.")],
                )

    async def _reject(self, answer: Content) -> None:
        request = self._request(answer)
        if request and request.state is State.PENDING and not self._refusal(answer):
            moved = await commit(self._run, partial(requests.reject_plainly, request=request))
            if moved is None:
                self._count_rejection(request)
                return
            self._requests[request.key] = moved
        # A request that is rejected has its record, from `Governance.reject` or another copy of the session.
        refusal = self._refusal(answer) or Refusal.CONFLICT
        if refusal is not Refusal.REJECTED:
            self._refuse(answer, refusal)

    def _request(self, answer: Content) -> Request | None:
        return self._requests.get(request_key(answer.id))

    def _refusal(self, answer: Content) -> Refusal | None:
        request = self._request(answer)
        if request is None:
            return Refusal.UNKNOWN
        return (
            request.refuses_tenant(self._run.caller.tenant)
            or request.refuses_id(answer.id)
            or request.closed_because()
        )

    def _refuse(self, answer: Content, refusal: Refusal) -> None:
        request = self._request(answer)
        self._run.note(Event.APPROVAL_REFUSED, self._about(answer, refusal), request.links if request else ())

    def _about(self, answer: Content, refusal: Refusal | None = None) -> Facts:
        """An answer's own copy of the call is the sender's word, so nothing is taken from it."""
        mine = self._run.caller.facts
        request = self._request(answer)
        if request is None:
            gaps = dict(mine.gaps)
            approval = Approval(checked_id("request_id", answer.id, gaps))
            return replace(mine, approval=approval, reason=refusal and refusal.value, gaps=gaps)
        facts = request.facts(reason=refusal)
        assert facts.correlation is not None and mine.correlation is not None
        of_the_call = ("call_id", "occurrence_id", RECORDED, ASKED)
        gaps = {field: gap for field, gap in facts.gaps.items() if field.startswith(of_the_call)}
        correlation = replace(facts.correlation, session_id=mine.correlation.session_id)
        here = {"agent": mine.agent, "host": mine.host, "workflow": mine.workflow, "parent": mine.parent}
        return replace(facts, correlation=correlation, gaps=mine.gaps | gaps, **here)


def tell_of_changes(run: Run, messages: Sequence[Message]) -> None:
    """Add to the error of a call that an approver changed what it really ran with."""
    for content in _new_contents(messages):
        if content.type == "function_result" and content.call_id in run.notes_for_errors:
            text = "\n".join([*run.notes_for_errors.pop(content.call_id), str(content.result)])
            content.result, content.items = text, [Content.from_text(text)]


def is_edited(answer: Content) -> bool:
    return _EDITED in answer.additional_properties


def _halted() -> ApprovalError:
    """A no in its place would close the request at the provider, so the run ends before that is called."""
    message = f"The approval was not passed on: {REFUSALS[Refusal.HALTED]}. Send it again after the lift."
    return ApprovalError(message, Refusal.HALTED.value)


def _says_something(content: Content) -> bool:
    if content.type == "text":
        return bool(content.text and content.text.strip())
    return not (content.type.startswith("function_") or content.type.endswith("_tool_result"))


def _new_answers(messages: Sequence[Message]) -> list[Content]:
    return [content for content in _new_contents(messages) if content.type == _RESPONSE]


def _new_contents(messages: Sequence[Message]) -> list[Content]:
    """What the model has not spoken after. All before is history."""
    found: list[Content] = []
    for message in reversed(messages):
        if message.role == "assistant" and any(
            each.type not in (_REQUEST, _RESPONSE) for each in message.contents
        ):
            break
        found[:0] = message.contents
    return found


def _replace(messages: Sequence[Message], old: Content, new: list[Content]) -> None:
    for message in messages:  # the loop's own copies, which its later turns use too
        message.contents = [each for kept in message.contents for each in (new if kept is old else [kept])]


def _with(original: T, **changes: object) -> T:
    changed = copy.copy(original)
    vars(changed).update(changes)
    return changed
