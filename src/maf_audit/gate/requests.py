"""A run's use of approval requests: putting them on record, checking a claim on one, and spending it."""

import dataclasses
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from maf_audit.evidence.decision import Decision
from maf_audit.evidence.digest import Undigestible, off_loop
from maf_audit.evidence.identity import Gap, checked_id, fingerprint, person
from maf_audit.evidence.record import Approval, Event, Facts, Record, RequestKind, timestamp
from maf_audit.evidence.terms import Terms, asks_no_more, joined
from maf_audit.gate import controls
from maf_audit.gate.call import OWN_HANDLE, Arguments, Call, Parameters, Paused, ProposedCall, for_approver
from maf_audit.gate.controls import Stopped
from maf_audit.gate.judgement import Judgement
from maf_audit.gate.run import Run
from maf_audit.log.change import Change, SealedRow
from maf_audit.state.approvals.sealed import with_call
from maf_audit.state.approvals.table import (
    REPLACEMENT,
    Refusal,
    Request,
    Shown,
    State,
    request_handle,
    request_key,
)
from maf_audit.state.approvals.votes import requester_of
from maf_audit.telemetry.live import Step


class Draft(NamedTuple):
    """A request before it is on record."""

    call: Call
    id: object
    kind: RequestKind
    shown: Shown
    facts: Facts
    policy_version: str | None
    replaces: Request | None = None
    approvers: Terms = ()
    expires: timedelta | None = None


# Putting requests on record.


async def record(run: Run, drafts: Sequence[Draft]) -> bool:
    """Record requests that others made, all or none. False if one that they replace has moved since."""
    with ExitStack() as stack:
        steps = [stack.enter_context(run.step()) for _ in drafts]
        while True:
            records: list[Record] = []
            requests: dict[str, Request] = {}
            for draft, step in zip(drafts, steps, strict=True):
                key = request_key(draft.id)
                taken = None if draft.replaces else requests.get(key) or await run.approvals.load(draft.id)
                made, request = await _made(_without_its_id(draft) if taken else draft, step)
                records.append(made)
                if request := replace(taken, state=State.AMBIGUOUS) if taken else request:
                    requests[key] = request
            if await run.write(Change(records, [each.row() for each in requests.values()])):
                break
            if any(draft.replaces for draft in drafts):
                return False
        for step, made in zip(steps, records, strict=True):
            step.end(made)
    return True


async def ask(
    step: Step, judgement: Judgement, facts: Facts, earlier: Request | None, tool: Parameters
) -> Paused | Refusal | None:
    """Record a request of our own, in place of the `earlier` one. None if JSON cannot show the call."""
    proposed, judged, enforced = judgement.proposed, judgement.judged, judgement.enforced
    call, run = proposed.call, proposed.call.run
    assert proposed.shown is not None
    if proposed.unexpanded is not None:
        if enforced is not judged:  # a transform of hidden content would disclose it
            return None
        judged = enforced = Arguments(proposed.unexpanded, proposed.unexpanded)
    try:
        arguments, original = await off_loop(enforced.final, for_approver, tool, judged, enforced)
    except ValueError:
        return None
    first = not proposed.answered or (earlier is not None and earlier.is_held)
    version = judgement.policy.version_of(judgement.ruling)
    wanted = _in_force(judgement)
    usable = call.occurrence_id or call.gaps.get("occurrence_id") == Gap("reissued")
    handle = (usable and proposed.handle) or OWN_HANDLE + uuid.uuid4().hex

    while True:
        # The framework binds an old answer to a new request for the same call, unless the ID differs.
        request_id = f"{handle}{REPLACEMENT}{uuid.uuid4().hex}" if proposed.answered else handle
        note = {"request_id": request_id} | ({"original": original} if original else {})
        shown = proposed.shown._replace(
            arguments=arguments, note=note if proposed.answered or original else None
        )
        kind: RequestKind = "policy" if first else "asked_again"
        draft = Draft(
            call, request_id, kind, shown, facts, version, earlier, wanted.approvers, wanted.expires
        )
        made, request = await _made(draft, step)
        if request is None:
            return None
        if await run.approvals.store(request, made):
            step.end(made)
            return Paused(request_id, shown)
        if earlier is None:  # another call has this ID, so go by one of our own
            handle, facts = OWN_HANDLE + uuid.uuid4().hex, _without_its_id(draft).facts
        elif isinstance(current := await reloaded(run, earlier), Refusal):
            return current
        else:
            earlier = current


async def carry_counters(run: Run, request_ids: Iterable[object]) -> None:
    """A paused call's siblings may have spent more since it was put on record."""
    for request_id in request_ids:
        while request := await run.approvals.load(request_id):
            counters = run.budget.counters
            if request.asked.run_id != run.id or request.counters == counters:
                break
            await run.approvals.store(replace(request, counters=counters))


async def _made(draft: Draft, step: Step) -> tuple[Record, Request | None]:
    """The record, and the row if an approval can be bound to the request."""
    run, earlier, held = draft.call.run, draft.replaces, draft.kind == "held"
    gaps = dict(draft.facts.gaps)
    trusted = "request_id" not in gaps and (
        "occurrence_id" not in gaps or str(draft.id).startswith(OWN_HANDLE)
    )
    digests = None
    if trusted and draft.id and draft.facts.salt_id:
        with suppress(Undigestible):  # such a call is denied when it comes back
            digests = await off_loop(draft.shown.arguments, draft.shown.digests, draft.call.salt)
    # To be asked again must be no way round the terms. Only a new policy may ask for less.
    kept = earlier.terms.approvers if earlier and earlier.policy_version == draft.policy_version else ()
    requester = requester_of(earlier.asked) if earlier else None
    expires = timestamp(datetime.now(UTC) + (draft.expires or run.services.settings.approval_ttl))
    terms = Approval(
        request_id=None if held else checked_id("request_id", draft.id, gaps),
        kind=draft.kind,
        expires=expires,
        replaces=earlier.asked.id if earlier else None,
        approvers=joined(kept, draft.approvers),
        requester=None if draft.facts.host and draft.facts.host.user == requester else requester,
    )
    event = Event.TOOL_HELD if held else Event.APPROVAL_REQUESTED
    made = step.site.record(
        event, replace(draft.facts, approval=terms, gaps=gaps), earlier.links if earlier else ()
    )
    if digests is None:
        return made, None
    to_seal: list[SealedRow] = []
    if not held:
        run.services.expiry.watch(expires)
        if run.services.settings.inbox:
            keys = run.services.journal.keys
            made, to_seal = await off_loop(draft.shown.arguments, with_call, keys, made, draft.shown)
    request = Request(
        key=request_key(draft.id),
        id_fingerprint=fingerprint(str(draft.id)),
        asked=made,
        binding=digests[0],
        note=digests[1],
        tenant=run.tenant,
        policy_version=draft.policy_version,
        counters=run.budget.counters,
        to_seal=to_seal,
    )
    return made, replace(request, round=earlier.round + 1, stored=earlier.stored) if earlier else request


def _without_its_id(draft: Draft) -> Draft:
    """The draft of a request whose ID another call has used."""
    facts, field = draft.facts, "request_id" if draft.call.hosted else "occurrence_id"
    assert facts.correlation is not None
    gaps = facts.gaps | {field: Gap("reused", fingerprint(request_handle(draft.id)))}
    return draft._replace(
        facts=replace(facts, correlation=replace(facts.correlation, occurrence_id=None), gaps=gaps)
    )


# Their terms.


def _in_force(judgement: Judgement) -> Decision:
    return judgement.ruling.decision if judgement.binds else Decision.allow()


def lacks_requester(judgement: Judgement, earlier: Request | None) -> bool:
    """Whether the terms bar a requester whom nobody has named. Who resumes a run need not be who asked."""
    host = judgement.proposed.call.run.facts.host
    requester = requester_of(earlier.asked) if earlier else host and host.user
    return any(each.not_requester for each in _in_force(judgement).approvers) and not person(requester or "")


def has_terms_of(request: Request, judgement: Judgement) -> bool:
    """Whether `request` asks all that the policy asks now. One that the framework made has no terms."""
    wanted = _in_force(judgement)
    if wanted.expires and datetime.fromisoformat(request.asked.time) + wanted.expires <= datetime.now(UTC):
        return False
    return asks_no_more(wanted.approvers, request.terms.approvers)


# Using them.


async def claimed(proposed: ProposedCall) -> tuple[ProposedCall, Request | None]:
    """The request that an answered call refers to. The call takes its salt, so that equal actions match."""
    call = proposed.call
    request = await call.run.approvals.load(proposed.handle) if proposed.handle else None
    if request is None:
        return proposed, None
    if request.state is State.AMBIGUOUS:
        return proposed._replace(call=call.with_reused_occurrence()), None
    return proposed._replace(call=_with_salt_of(request, call)), request


def _with_salt_of(request: Request, call: Call) -> Call:
    return call if request.is_pruned else dataclasses.replace(call, salt_id=request.salt_id)


async def refusal(run: Run, request: Request, shown: Shown, policy_version: str | None) -> Refusal | None:
    """Why the call that the session holds may not use `request`."""
    run.recorder.requests[request.asked.id] = request.asked.data
    return (
        request.refuses_tenant(run.tenant)
        or await run.approvals.refuses_copy(request, shown)
        or request.closed_because()
        or (Refusal.POLICY_CHANGED if await voided(run, request, policy_version) else None)
    )


async def voided(run: Run, request: Request, policy_version: str | None) -> bool:
    """Close a request that another version of the policy made. No worker of that version can then use it."""
    if (
        not run.services.settings.enforcing
        or run.services.settings.on_policy_change == "rejudge"
        or request.kind == "hosted"
        or request.policy_version == policy_version
    ):
        return False
    current: Request | Refusal = request
    while isinstance(current, Request):
        facts = current.facts(reason=Refusal.POLICY_CHANGED)
        if await run.approvals.move(current, Event.APPROVAL_VOIDED, facts):
            break
        current = await reloaded(run, current)
    return True


def rejudged(judgement: Judgement, request: Request | None) -> Judgement:
    """`judgement`, naming the version that made `request` if that was another."""
    if (
        request is None
        or judgement.proposed.call.run.services.settings.on_policy_change != "rejudge"
        or request.policy_version == judgement.policy.version_of(judgement.ruling)
    ):
        return judgement
    return dataclasses.replace(judgement, earlier_version=request.policy_version or "unversioned")


def lacks_approver(run: Run, request: Request, *, policy_asks: bool = False) -> bool:
    """Whether all there is to go on is a plain response, where that is not enough."""
    accepts = run.services.settings.accepts_plain
    named = request.is_held or request.approver is not None
    return not (named or (accepts(request.kind) and (not policy_asks or accepts("policy"))))


async def spend(
    run: Run, step: Step, event: Event, facts: Facts, request: Request, trying: Callable[[Record], object]
) -> Record | Refusal | Stopped:
    """Write the record of an execution, and spend `request` in the same transaction.

    `trying` hears of each record before it is sent, since a write that fails may still have landed.
    """
    current: Request | Refusal = await reloaded(run, request) if request.is_overdue else request
    while isinstance(current, Request):
        if current.lacks_votes:
            return Refusal.VOTES_MISSING
        with ExitStack() as stack:
            records, granting = [], None
            if current.state is State.PENDING and not current.is_held:  # a plain response is its grant
                granting = stack.enter_context(run.step())
                records.append(
                    granting.site.record(Event.APPROVAL_GRANTED, current.plain_answer(), current.links)
                )
                current = current.after(records[0])
            execution = step.site.record(event, current.authorising(facts), current.links)
            trying(execution)
            change = Change([*records, execution], [current.after(execution).row()])
            if await controls.write_start(run, change):
                if granting:
                    granting.end(records[0], answers=current.asked)
                return execution
        expected, current = current.stored, await reloaded(run, current)
        if isinstance(current, Request) and current.stored == expected:  # so it was not the request
            return Stopped.LOOK_AGAIN
    return current


async def reloaded(run: Run, request: Request) -> Request | Refusal:
    """`request` as it is now, or the refusal that has arisen since it was read."""
    current = await run.approvals.reload(request)
    if current is None or current.asked.id != request.asked.id:
        return Refusal.STALE
    return current.closed_because() or current


async def held_by_halt(call: Call, request: Request) -> bool:
    """Whether a halt keeps an open approval of a hosted tool from being passed on. If so, record that."""
    run, facts = call.run, call.facts()
    if (halt := await controls.halt_on(run, facts)) is None:
        return False
    facts = replace(facts, approval=request.reference(), reason=Refusal.HALTED.value, halt_id=halt.id)
    run.note(Event.APPROVAL_REFUSED, facts, request.links)
    return True


async def forward(call: Call, request_id: object, shown: Shown) -> Refusal | None:
    """Spend the approval of a hosted tool. The provider runs that, so passing the yes on is what uses it."""
    run, arguments = call.run, Arguments(shown.arguments, shown.arguments)
    if (request := await run.approvals.load(request_id)) is None:
        # It dates from before the plugin was enabled, and only the provider could ask it again.
        facts = call.with_gap("request", Gap("not_seen")).unjudged(arguments)
        await record(run, [Draft(call, request_id, "hosted", shown, facts, None)])
        request = await run.approvals.load(request_id)
    if request is None:
        run.note(Event.APPROVAL_REFUSED, call.unjudged(arguments, reason=Refusal.UNKNOWN.value))
        return Refusal.UNKNOWN
    facts = _with_salt_of(request, call).unjudged(arguments)
    with run.step() as step:
        outcome = (
            await refusal(run, request, shown, run.services.judge.snapshot().version)
            or (Refusal.APPROVER_REQUIRED if lacks_approver(run, request) else None)
            or await spend(run, step, Event.APPROVAL_FORWARDED, facts, request, lambda _: None)
        )
        while outcome is Stopped.LOOK_AGAIN:
            if halt := await controls.halt_on(run, facts):
                outcome, facts = Refusal.HALTED, replace(facts, halt_id=halt.id)
            else:
                outcome = await spend(run, step, Event.APPROVAL_FORWARDED, facts, request, lambda _: None)
        if isinstance(outcome, Record):
            run.tool_ran = True
            step.end(outcome)
            return None
        facts = replace(facts, approval=request.reference(), reason=outcome.value)
        run.note(Event.APPROVAL_REFUSED, facts, request.links, step)
    return outcome
