"""A run's use of approval requests: checking an answer against its request, and spending or closing that."""

import dataclasses

from msgspec.structs import replace

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.record import Record
from maf_audit.gate.call import Call, ProposedCall
from maf_audit.gate.caller import Caller
from maf_audit.gate.decide import refuses
from maf_audit.gate.run import Run
from maf_audit.state import restores
from maf_audit.state.approvals import rows
from maf_audit.state.approvals.answering import refuses_copy
from maf_audit.state.approvals.ids import request_key
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.request import Request, Shown
from maf_audit.state.approvals.table import State
from maf_audit.state.commit import Attempt, StepLike, commit


async def load_for_use(run: Run, request_id: object) -> Request | None:
    await restores.close_requests(run, run.services.journal)
    return await rows.load(run, request_id)


async def find_for_answer(run: Run, proposed: ProposedCall) -> tuple[ProposedCall, Request | None]:
    """The request that an answered call refers to. The call takes its salt, so that equal actions match."""
    request = None
    if proposed.handle:
        request = await load_for_use(run, proposed.handle)
    if request is None:
        return proposed, None
    if request.state is State.AMBIGUOUS:
        return proposed._replace(call=proposed.call.with_reused_occurrence()), None
    return proposed._replace(call=with_salt_of(run, request, proposed.call)), request


def with_salt_of(run: Run, request: Request, call: Call) -> Call:
    if request.is_pruned:
        return call
    return dataclasses.replace(call, salt_id=request.salt_id, salt=run.keys.salt(request.salt_id))


async def why_refused(
    run: Run,
    request: Request,
    shown: Shown,
    policy_version: str | None,
    *,
    edited: bool = False,
    caller: Caller | None = None,
) -> Refusal | None:
    """Why the call that the session holds may not use `request`. The answer's own copy may be `edited`."""
    # Even if it is refused, whoever asked owns the sealed values of the records about it.
    run.recorder.requests[request.asked.id] = request.asked.data
    return (
        request.refuses_tenant((caller or run.caller).tenant)
        or (Refusal.WAITS_IN_PLACE if request.terms.waits else None)
        or await refuses_copy(run.keys, request, shown)
        or refuses(request, policy_version, run.services.settings)
        or (Refusal.ALTERED if edited else None)
    )


async def refuse(
    attempt: Attempt, request: Request, refusal: Refusal, facts: Facts, step: StepLike | None = None
) -> None:
    """Record a refusal. A request of another policy is closed, so that no worker of that one can use it."""
    if refusal is Refusal.POLICY_CHANGED:
        current = await rows.read_again(attempt, request)
        if current and current.is_open:
            rows.move(attempt, current, Event.APPROVAL_VOIDED, current.facts(reason=refusal))
    facts = replace(facts, approval=request.reference(), reason=refusal.value)
    attempt.note(Event.APPROVAL_REFUSED, facts, request.links, step)


def spend(attempt: Attempt, request: Request, event: Event, facts: Facts, step: StepLike) -> Record:
    """Spend `request`, and return the record of the execution for the caller to add."""
    granted = request
    if request.state is State.PENDING and not request.is_held:  # a plain response is its grant
        grant = attempt.note(
            Event.APPROVAL_GRANTED, request.plain_answer(), request.links, about=request.asked
        )
        granted = request.after(grant)
    execution = step.site.record(event, granted.authorising(facts), granted.links)
    rows.put(attempt, granted.after(execution), request)
    return execution


async def close_dropped(run: Run, request_id: str, session_id: str) -> None:
    """Void a request that its session has let go. A foreign session, or an old copy, closes nothing."""

    async def plan(attempt: Attempt) -> None:
        request = await rows.read(attempt, request_key(request_id))
        if not (request and request.is_open and request.was_asked_in(session_id)):
            return
        is_newer = request.refuses_id(request_id)
        if not (is_newer or request.refuses_tenant(run.caller.tenant)):
            rows.move(attempt, request, Event.APPROVAL_VOIDED, request.facts(reason=Refusal.DROPPED))

    await commit(run, plan)


async def close_unpaused(run: Run, attempt: Attempt, request: Request) -> None:
    """Void a request whose session goes on without it, since a later grant could never run."""
    correlation = run.caller.facts.correlation
    current = await rows.read_again(attempt, request)
    if current and current.is_open and correlation and current.was_asked_in(correlation.session_id):
        rows.move(attempt, current, Event.APPROVAL_VOIDED, current.facts(reason=Refusal.DROPPED))


async def reject_plainly(attempt: Attempt, request: Request) -> Request | None:
    """Close `request` with a no that names nobody. If it is no longer pending, returns what it is now."""
    current = await rows.read_again(attempt, request)
    if current is None or current.state is not State.PENDING:
        return current or await rows.read(attempt, request.key)
    rows.move(attempt, current, Event.APPROVAL_REJECTED, current.plain_answer())
    return None
