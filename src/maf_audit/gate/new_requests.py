"""Putting a run's approval requests on record, each bound to the call that was shown."""

import dataclasses
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from maf_audit.evidence.decision import Decision
from maf_audit.evidence.digest import Undigestible, off_loop
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Approval, Binding, Changed, Facts, RequestKind
from maf_audit.evidence.identity import Gap, checked_id, fingerprint
from maf_audit.evidence.stamps import timestamp
from maf_audit.evidence.terms import Terms, joined
from maf_audit.gate.call import Call, Parameters, Paused, ProposedCall, Waiting
from maf_audit.gate.judgement import Judgement
from maf_audit.gate.requests import refuse, why_refused
from maf_audit.gate.run import Run
from maf_audit.gate.settings import Settings
from maf_audit.gate.showing import Question, for_approver
from maf_audit.log.schema import Table
from maf_audit.policy.judge import Ruling
from maf_audit.state.approvals import rows
from maf_audit.state.approvals.ids import OWN_HANDLE, REPLACEMENT, request_handle, request_key
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.request import Request, Shown
from maf_audit.state.approvals.sealed import with_call
from maf_audit.state.approvals.table import State
from maf_audit.state.commit import Attempt, StepLike, commit


class Draft(NamedTuple):
    """A request before it is on record."""

    call: Call
    id: object
    kind: RequestKind
    shown: Shown
    facts: Facts
    policy_version: str | None
    approvers: Terms = ()
    expires: timedelta | None = None
    unsent: tuple[int, ...] = ()
    runs: dict[str, Any] | None = None
    """These two are as in a `Question`."""
    waits: bool = False
    editable: tuple[str, ...] = ()
    changed: Changed | None = None
    of_action: bool = False
    """A workflow's action has no occurrence ID, and its request has an ID all the same."""


async def record(run: Run, drafts: Sequence[Draft]) -> None:
    """Record requests that others made, all or none."""
    await commit(run, partial(_record, run=run, drafts=drafts))


async def _record(attempt: Attempt, run: Run, drafts: Sequence[Draft]) -> None:
    for draft in drafts:
        key = request_key(draft.id)
        attempt.guess(Table.APPROVALS, key, None)
        taken = await rows.read(attempt, key)
        if taken is None:
            await _open(run, attempt, attempt.new_step(), draft, None)
            continue
        if taken.is_open:
            taken = rows.move(attempt, taken, Event.APPROVAL_VOIDED, taken.facts(reason=Refusal.AMBIGUOUS))
        await _open(run, attempt, attempt.new_step(), _without_its_id(draft), None, reuses_id=True)
        rows.put(attempt, replace(taken, state=State.AMBIGUOUS), taken)


async def record_in_place_of(run: Run, earlier: Request, answered: Shown, draft: Draft) -> Refusal | None:
    """Record what other middleware asks about a call that came `answered`, or why that may not be."""
    refusal = await why_refused(run, earlier, answered, draft.policy_version)

    async def plan(attempt: Attempt) -> Refusal | None:
        current = await rows.read_again(attempt, earlier)
        why = refusal or (current.closed_because() if current else Refusal.STALE)
        if why:
            await refuse(attempt, earlier, why, replace(draft.facts, decision=None))
        else:
            call = dataclasses.replace(draft.call, caller=draft.call.caller.going_on_from(earlier, run.keys))
            shared = call.caller.facts
            facts = replace(
                draft.facts,
                host=shared.host,
                conversation=shared.conversation,
                gaps=draft.facts.gaps | shared.gaps,
            )
            await _open(run, attempt, attempt.new_step(), draft._replace(call=call, facts=facts), current)
        return why

    return await commit(run, plan)


async def question_for(judgement: Judgement, tool: Parameters) -> Question | None:
    """None if JSON cannot show the call."""
    judged, enforced, unexpanded = judgement.judged, judgement.enforced, judgement.proposed.unexpanded
    if unexpanded is not None:
        if enforced is not judged:  # a transform of hidden content would disclose it
            return None
        judged = enforced = unexpanded
    try:
        return await off_loop(enforced.final, for_approver, tool, judged, enforced)
    except ValueError:
        return None


async def ask(
    run: Run,
    attempt: Attempt,
    step: StepLike,
    judgement: Judgement,
    ruling: Ruling,
    question: Question,
    earlier: Request | None,
) -> Paused:
    """Record a request of our own, in place of the `earlier` one."""
    proposed, call = judgement.proposed, judgement.proposed.call
    assert proposed.shown is not None
    facts = judgement.as_shown().facts(run.recorder, ruling)

    # The row is found again by the call's handle, so that must be valid and unique. Else we make one.
    has_our_handle = call.gaps.get("occurrence_id") == Gap("reissued")
    if proposed.handle and (call.occurrence_id or has_our_handle):
        handle = proposed.handle
    else:
        handle = OWN_HANDLE + uuid.uuid4().hex
    if earlier is None:
        attempt.guess(Table.APPROVALS, request_key(handle), None)
        if await attempt.row(Table.APPROVALS, request_key(handle)):  # another call has this ID
            facts = _marked_as_reused(facts, "occurrence_id", handle)
            handle = OWN_HANDLE + uuid.uuid4().hex

    # The framework binds an old answer to a new request for the same call, unless the ID differs.
    request_id = handle
    if proposed.answered:
        request_id = f"{handle}{REPLACEMENT}{uuid.uuid4().hex}"
    note = None
    if question.original:
        note = {"request_id": request_id, "original": question.original}
    elif proposed.answered:
        note = {"request_id": request_id}
    shown = proposed.shown._replace(arguments=question.arguments, note=note)

    draft = _draft(proposed, request_id, shown, facts, ruling, earlier)
    await _open(run, attempt, step, draft._replace(unsent=question.unsent, runs=question.runs), earlier)
    return Paused(request_id, shown)


async def ask_in_place(
    run: Run,
    attempt: Attempt,
    step: StepLike,
    judgement: Judgement,
    ruling: Ruling,
    question: Question,
    earlier: Request | None,
) -> Waiting:
    """Like `ask`, for a call that waits where it is. The framework never sees the request."""
    proposed, call = judgement.proposed, judgement.proposed.call
    if earlier:
        handle = proposed.handle
        request_id = f"{handle}{REPLACEMENT}{uuid.uuid4().hex}"
    else:
        handle = request_id = OWN_HANDLE + uuid.uuid4().hex
        attempt.guess(Table.APPROVALS, request_key(handle), None)
    shown = Shown(
        call.tool, call.call_id, question.arguments, text=proposed.shown.text if proposed.shown else None
    )
    facts = judgement.as_shown().facts(run.recorder, ruling)
    draft = _draft(proposed, request_id, shown, facts, ruling, earlier)
    await _open(run, attempt, step, draft._replace(runs=question.runs, waits=True), earlier)
    # `judged` is our own copy, which no other task can edit meanwhile.
    return Waiting(request_id, proposed._replace(arguments=judgement.judged, handle=handle, answered=True))


def _draft(
    proposed: ProposedCall,
    request_id: str,
    shown: Shown,
    facts: Facts,
    ruling: Ruling,
    earlier: Request | None,
) -> Draft:
    is_first = not proposed.answered or (earlier is not None and earlier.is_held)
    if ruling.enforced:
        wanted = ruling.decision
    else:
        wanted = Decision.allow()
    kind: RequestKind = "policy" if is_first else "asked_again"
    if is_first and proposed.tool_asks and ruling.outcome != "require_approval":
        kind, facts = "always_require", replace(facts, decision=None, shadow=None)  # or it would say "allow"
    draft = Draft(
        proposed.call, request_id, kind, shown, facts, ruling.bound_version, wanted.approvers, wanted.expires
    )
    can_be_changed = proposed.unexpanded is None and proposed.call.name
    changed = None
    if earlier and earlier.changed:
        changed = replace(earlier.changed, number=0)
    return draft._replace(
        editable=wanted.editable if can_be_changed else (), changed=changed, of_action=proposed.of_action
    )


async def _open(
    run: Run,
    attempt: Attempt,
    step: StepLike,
    draft: Draft,
    earlier: Request | None,
    *,
    reuses_id: bool = False,
) -> None:
    """Add the request's record, and its row if an approval can be bound to it."""
    held, gaps = draft.kind == "held", dict(draft.facts.gaps)
    binding = None if reuses_id else await _binding(run, draft, earlier)
    request_id = None if held else checked_id("request_id", draft.id, gaps)
    # To be asked again must be no way round the terms. Only a new policy may ask for less, and
    # not for a call that an approver has changed.
    keeps_terms = earlier and (earlier.policy_version == draft.policy_version or earlier.changed)
    kept = earlier.terms.approvers if earlier and keeps_terms else ()
    expires = _expiry(run.services.settings, draft, earlier)
    terms = Approval(
        request_id=request_id,
        kind=draft.kind,
        expires=expires,
        replaces=earlier.asked.id if earlier else None,
        approvers=joined(kept, draft.approvers),
        key=None if request_id else request_key(draft.id),
        binding=binding,
        reuses_id=reuses_id,
        waits=draft.waits,
        keep_seconds=0 if held else run.services.settings.keep_seconds,
        editable=draft.editable,
        changed=draft.changed,
    )
    event = Event.TOOL_HELD if held else Event.APPROVAL_REQUESTED
    asked = step.site.record(
        event, replace(draft.facts, approval=terms, gaps=gaps), earlier.links if earlier else ()
    )
    if binding and not held:
        run.services.expiry.watch(expires)
        if run.services.settings.inbox:
            asked, sealed = await off_loop(
                draft.shown.arguments, with_call, run.keys, asked, draft.shown, draft.runs
            )
            attempt.effects += sealed
    attempt.add(asked, step)
    if binding:
        request = Request.opened_by(asked)
        await attempt.fetch(Table.APPROVALS, [request.key])
        rows.put(attempt, request, earlier)


def _expiry(settings: Settings, draft: Draft, earlier: Request | None) -> str:
    """A request lasts no longer than its call waits, so it closes in time even if the worker dies."""
    now = datetime.now(UTC)
    ends = [timestamp(now + (draft.expires or settings.approval_ttl))]
    if draft.waits and settings.approval_wait:
        ends.append(timestamp(now + settings.approval_wait))
    if earlier and earlier.terms.waits and earlier.terms.expires:
        ends.append(earlier.terms.expires)
    return min(ends)


async def _binding(run: Run, draft: Draft, earlier: Request | None) -> Binding | None:
    """None if the request's ID cannot be trusted, or its call has no digest. It is denied when it is back."""
    has_own_id = "occurrence_id" not in draft.facts.gaps or str(draft.id).startswith(OWN_HANDLE)
    if not ((has_own_id or draft.of_action) and draft.id and draft.facts.salt_id):
        return None
    with suppress(Undigestible):
        call, note = await off_loop(draft.shown.arguments, draft.shown.digests, draft.call.salt)
        caller = draft.call.caller
        return Binding(
            call,
            note,
            caller.tenant_to_ask_in,
            draft.policy_version,
            earlier.round + 1 if earlier else 1,
            run.budget.counters,
            caller.fact_digests(run.keys),
            draft.unsent,
            caller.conversation_name if caller.outermost else caller.outer_name,
        )
    return None


def _without_its_id(draft: Draft) -> Draft:
    field = "occurrence_id"
    if draft.call.hosted:
        field = "request_id"
    return draft._replace(facts=_marked_as_reused(draft.facts, field, draft.id))


def _marked_as_reused(facts: Facts, field: str, request_id: object) -> Facts:
    assert facts.correlation is not None
    gaps = facts.gaps | {field: Gap("reused", fingerprint(request_handle(request_id)))}
    return replace(facts, correlation=replace(facts.correlation, occurrence_id=None), gaps=gaps)


async def carry_counters(run: Run, request_ids: Iterable[object]) -> None:
    """A paused call's siblings may have spent more since it was put on record."""
    keys = list(map(request_key, request_ids))

    async def plan(attempt: Attempt) -> None:
        await attempt.fetch(Table.APPROVALS, keys)
        for key in keys:
            request = await rows.read(attempt, key)
            if request and request.asked.run_id == run.id:
                counters = request.counters.at_least(run.budget.counters)
                if counters != request.counters:
                    rows.put(attempt, replace(request, counters=counters), request)

    await commit(run, plan)
