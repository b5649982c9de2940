"""The gate. Every try of every call comes through `govern`, and leaves it with a record."""

import dataclasses
import logging
from contextlib import nullcontext

from msgspec.structs import replace

from maf_audit.evidence.digest import off_loop
from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.identity import Gap
from maf_audit.evidence.record import Event, Facts, Parent, Record
from maf_audit.gate import controls, requests
from maf_audit.gate.call import Denied, Outcome, Paused, ProposedCall, Refused, Returned, Tool
from maf_audit.gate.controls import Stopped
from maf_audit.gate.judgement import Judgement, judge
from maf_audit.gate.run import Run, error_type
from maf_audit.log.change import Change
from maf_audit.policy.judge import Ruling
from maf_audit.state.approvals.table import REFUSALS, UNKNOWN_TENANT, Refusal, Request, State
from maf_audit.telemetry.live import Step

logger = logging.getLogger("maf_audit")

MAX_ROUNDS = 3
"""How often one call may pause a run. Middleware could change its arguments for ever."""


async def govern(proposed: ProposedCall, tool: Tool) -> Outcome:
    """Judge the call, record its start, run it and record its end. What the tool raises passes through."""
    run = proposed.call.run
    step = run.step(nested=True)
    try:
        run.admit()
        if run.status == "abandoned" and proposed.call.parent is None:
            raise run.fail(AuditError("The run is over, so it can record no more calls"))
        policy = run.policy()

        # 1. An answer only refers to a request. See in the log that it is open, and for this call.
        proposed, request = await requests.claimed(proposed) if proposed.answered else (proposed, None)
        if request:
            assert proposed.shown is not None
            if refusal := await requests.refusal(run, request, proposed.shown, policy.version):
                return await _refuse(step, proposed, request, refusal)
            run.resume(request)

        # 2. Ask the policy, on resume too: an approval never lifts a deny.
        with step.active() if policy.may_wait else nullcontext():  # `Rules` make no spans of their own
            judgement = await judge(proposed, tool, policy, resumed=request is not None)
        judgement = requests.rejudged(judgement, request)

        # 3. Admit the call. One transaction checks the halts, takes its shares of the limits, spends its
        # approval and makes its start durable.
        judgement = await controls.limited(judgement, request)
        controlled = await controls.at_first_sight(judgement)
        while (start := await _admit(step, controlled, request, tool)) is Stopped.LOOK_AGAIN:
            controlled = await controls.looked_again(judgement)
        if not isinstance(start, Record):
            return start

        # 4. Run it, and record the end.
        return await _run(step, start, judgement, tool)
    except BaseException:
        if not step.ended:
            run.note(Event.TOOL_SKIPPED, _unjudged(proposed, reason=_why_skipped(run)), step=step)
        raise


async def observe(proposed: ProposedCall, tool: Tool) -> Returned | Denied:
    """Record a call that is not ours to judge, and run it unless it is halted."""
    call, final = proposed.call, proposed.arguments.final
    call.run.admit()
    with call.run.step(nested=True) as step:
        facts = await off_loop(final, call.unjudged, proposed.arguments)
        while True:
            record = step.site.record(Event.TOOL_OBSERVED, facts)
            if await controls.write_start(call.run, Change([record])):
                break
            if halt := await controls.halt_on(call.run, facts):
                call.run.note(Event.TOOL_DENIED, controls.denied_by(halt, facts), step=step)
                return Denied(controls.halted(halt))
        step.end(record)
    call.run.tool_ran = True
    with step.active():
        return Returned(
            await tool.run(proposed.arguments, Parent(call.run.id, record.id, call.occurrence_id))
        )


async def _admit(
    step: Step, judgement: Judgement, request: Request | None, tool: Tool
) -> Record | Outcome | Stopped:
    """The call's start record, or what becomes of it instead."""
    proposed, run = judgement.proposed, judgement.proposed.call.run
    policy_asks = judgement.outcome == "require_approval"
    facts = _covered(judgement, request) if request and requests.has_terms_of(request, judgement) else None

    if request and await requests.voided(run, request, judgement.policy.version_of(judgement.ruling)):
        _give_back(judgement)
        return await _refuse(step, proposed, request, Refusal.POLICY_CHANGED)
    if judgement.outcome == "deny":
        _give_back(judgement)
        return await _deny(step, judgement, request)
    if facts is None and (policy_asks or proposed.answered):
        _give_back(judgement)
        return await _ask(step, judgement, request, tool)
    if request and request.lacks_votes:
        _give_back(judgement)
        return await _wait_for_votes(step, proposed, request)
    if request and requests.lacks_approver(run, request, policy_asks=policy_asks):
        _give_back(judgement)
        logger.warning("An approval was refused: %s", REFUSALS[Refusal.APPROVER_REQUIRED])
        return await _refuse(step, proposed, request, Refusal.APPROVER_REQUIRED)

    start = await _start(run, step, facts or judgement.facts(), request)
    if not isinstance(start, Refusal):
        return start
    assert request is not None
    _give_back(judgement)
    return await _refuse(step, proposed, request, start)


async def _start(run: Run, step: Step, facts: Facts, request: Request | None) -> Record | Refusal | Stopped:
    tried: list[Record] = []
    try:
        if request:
            return await requests.spend(run, step, Event.TOOL_STARTED, facts, request, tried.append)
        tried.append(step.site.record(Event.TOOL_STARTED, facts))
        return tried[0] if await controls.write_start(run, Change(tried)) else Stopped.LOOK_AGAIN
    except BaseException as error:
        if tried:  # the tool will not run, but the start may have landed. Only the log can tell
            failed = step.site.end_of(tried[-1], Event.TOOL_FAILED, ran="no", error_type=error_type(error))
            skipped = step.site.record(
                Event.TOOL_SKIPPED, replace(facts, decision=None, shadow=None, reason=_why_skipped(run))
            )
            undoing = controls.ending(tried[-1], failed)
            run.queue(dataclasses.replace(undoing, requires=tried[-1].id, otherwise=Change([skipped])))
            step.end_unrecorded()
        raise


async def _run(step: Step, start: Record, judgement: Judgement, tool: Tool) -> Returned:
    call, failure = judgement.proposed.call, None
    run = call.run
    run.tool_ran = True
    try:
        with step.active():
            return Returned(await tool.run(judgement.enforced, Parent(run.id, start.id, call.occurrence_id)))
    except BaseException as error:
        failure = error
        if isinstance(error, run.services.failure) and type(error) is not AuditError:
            raise run.fail(error) from None  # a child's fault: its `tool_ran` is not the whole truth here
        raise
    finally:
        event = Event.TOOL_COMPLETED if failure is None else Event.TOOL_FAILED
        end = step.site.end_of(start, event, ran=tool.ran(failure), error_type=error_type(failure))
        failure = None  # or this frame and the error's traceback would keep each other alive
        run.queue(controls.ending(start, end))
        step.end(start, end)


async def _deny(step: Step, judgement: Judgement, request: Request | None) -> Denied | Paused:
    proposed, run = judgement.proposed, judgement.proposed.call.run
    if not judgement.halt_id:  # a rule on denials would close the approval that the halt leaves open
        run.budget.count_denial()
    denied = Denied(judgement.ruling.decision.reason)
    if request is None:
        run.note(Event.TOOL_DENIED, judgement.facts(), step=step)
        return denied
    record = step.site.record(Event.TOOL_DENIED, judgement.facts(approval=request.reference()), request.links)
    while (closed := request.after(record)).state is not request.state:
        if await run.approvals.store(closed, record):
            step.end(record)
            return denied
        if isinstance(current := await requests.reloaded(run, request), Refusal):
            break
        request = current

    # The request stays as it is. After a halt or a policy's failure, pause again so that it can be used.
    if judgement.halt_id:  # it counts as no round. Once in a run, since middleware may answer each pause
        again = closed.is_open and not proposed.cannot_pause and request.key not in run.budget.paused_again
        run.budget.paused_again.add(request.key)
        rows = []
    else:
        again = closed.state is State.GRANTED and request.round < MAX_ROUNDS and not proposed.cannot_pause
        rows = [replace(request, round=request.round + 1).row()] if again else []
    written = await run.write(Change([record], rows, otherwise=Change([record])))
    step.end(record)
    if again and written and proposed.shown and request.terms.request_id:
        return Paused(request.terms.request_id, proposed.shown)
    return denied


async def _ask(step: Step, judgement: Judgement, request: Request | None, tool: Tool) -> Outcome:
    proposed = judgement.proposed
    obstacle = proposed.cannot_pause
    if not obstacle and proposed.call.run.tenant == UNKNOWN_TENANT:
        obstacle = REFUSALS[Refusal.UNKNOWN_TENANT]
    if not obstacle and requests.lacks_requester(judgement, request):
        obstacle = "it must come from someone other than the requester, and the run names no user"
    if not obstacle and request and request.round >= MAX_ROUNDS:
        obstacle = "its arguments change each time it is approved"
        if judgement.earlier_version:
            obstacle = f"it has been asked {MAX_ROUNDS} times, and the policy has changed since"
    if not obstacle:
        match await requests.ask(step, judgement, _as_asked(judgement), request, tool):
            case Paused() as paused:
                return paused
            case Refusal() as refusal:
                assert request is not None
                return await _refuse(step, proposed, request, refusal)
        obstacle = "JSON cannot show its arguments exactly"
    denial = Ruling.denial("approval", f"The call needs an approval, but {obstacle}")
    return await _deny(step, judgement.overruled(denial), request)


async def _wait_for_votes(step: Step, proposed: ProposedCall, request: Request) -> Paused | Refused:
    """Pause again on the same request. Only once in a run: middleware may answer each pause, for ever."""
    run, request_id = proposed.call.run, request.terms.request_id
    if request.key in run.budget.paused_again or proposed.cannot_pause or not (request_id and proposed.shown):
        logger.warning("An approval was refused: %s", REFUSALS[Refusal.VOTES_MISSING])
        return await _refuse(step, proposed, request, Refusal.VOTES_MISSING)
    run.budget.paused_again.add(request.key)
    facts = await off_loop(proposed.arguments.final, _unjudged, proposed, Refusal.VOTES_MISSING.value)
    run.note(Event.APPROVAL_DEFERRED, replace(facts, approval=request.reference()), request.links, step)
    return Paused(request_id, proposed.shown)


async def _refuse(step: Step, proposed: ProposedCall, request: Request, refusal: Refusal) -> Refused:
    facts = await off_loop(proposed.arguments.final, _unjudged, proposed)
    facts = replace(facts, approval=request.reference(), reason=refusal.value)
    proposed.call.run.note(Event.APPROVAL_REFUSED, facts, request.links, step)
    return Refused(refusal)


def _covered(judgement: Judgement, request: Request) -> Facts | None:
    """The facts of the execution, if `request` was for the action that would now run."""
    if not controls.lets_pass(request, judgement):
        return None
    if request.is_held:  # nobody saw it, so no change to it needs anybody's consent
        return None if judgement.outcome == "require_approval" else judgement.facts()
    facts, asked = _as_asked(judgement), request.asked.data.correlation
    assert facts.correlation is not None
    return facts if asked and asked.enforced_identity == facts.correlation.enforced_identity else None


def _as_asked(judgement: Judgement) -> Facts:
    """The facts of a call that an approver is to see. Hidden content stays hidden, and the record says so."""
    proposed = judgement.proposed
    if proposed.unexpanded is None or judgement.enforced is not judgement.judged or not judgement.identity:
        return judgement.facts()
    proposed = proposed._replace(call=proposed.call.with_gap("arguments", Gap("shown_unexpanded")))
    identity = proposed.call.identity(proposed.unexpanded)
    return dataclasses.replace(judgement, proposed=proposed, identity=identity).facts()


def _give_back(judgement: Judgement) -> None:
    if judgement.counted:
        judgement.proposed.call.run.budget.give_back(judgement.proposed.call.tool)


def _unjudged(proposed: ProposedCall, reason: str | None = None) -> Facts:
    changes = {"reason": reason, "attempt": proposed.attempt, "rewritten": proposed.rewritten}
    return proposed.call.unjudged(proposed.arguments, **changes)


def _why_skipped(run: Run) -> str:
    return "audit_failure" if run.fault else "not_dispatched"
