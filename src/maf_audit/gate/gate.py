"""The gate. Every try of every call comes through `govern`, and leaves it with a record."""

import dataclasses
from contextlib import nullcontext
from functools import partial

from msgspec.structs import replace

from maf_audit.evidence.decision import Decision
from maf_audit.evidence.digest import off_loop
from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, Parent
from maf_audit.evidence.record import Record
from maf_audit.gate import changed_calls, requests, waiting
from maf_audit.gate.admission import Admission, unjudged_facts, why_skipped
from maf_audit.gate.call import (
    CallOutcome,
    Denied,
    Parameters,
    ProposedCall,
    Refused,
    Returned,
    Tool,
    Waiting,
)
from maf_audit.gate.decide import halted
from maf_audit.gate.judgement import Judgement, judge
from maf_audit.gate.memory import Outdated
from maf_audit.gate.results import ResultCheck, has_use_for_result
from maf_audit.gate.run import Run, error_type
from maf_audit.log.change import Change
from maf_audit.policy.judge import Ruling
from maf_audit.policy.results import Withheld
from maf_audit.state.approvals.request import Request
from maf_audit.state.commit import Attempt, commit
from maf_audit.state.limits import given_back
from maf_audit.telemetry.live import Step


async def govern(run: Run, proposed: ProposedCall, tool: Tool) -> CallOutcome:
    """Judge the call, record its start, run it and record its end. What the tool raises passes through."""
    outcome = await _judge_and_run(run, proposed, tool)
    if isinstance(outcome, Waiting):
        return await _wait_in_place(run, outcome, tool)
    return outcome


async def _judge_and_run(
    run: Run, proposed: ProposedCall, tool: Tool, granted: Request | None = None
) -> CallOutcome | Waiting:
    """`granted` is the request for which the call has waited in place."""
    step = run.step(nested=True)
    try:
        run.require_working_log()
        if run.status == "abandoned" and proposed.call.parent is None:
            raise run.fail(AuditError("The run is over, so it can record no more calls"))
        policy = run.policy()
        if proposed.call.handoff is not None:
            policy = policy.for_handoff(proposed.call.tool)

        # 1. An answer only refers to a request. See in the log that it is open, and for this call.
        request = granted
        if proposed.answered and not granted:
            proposed, request = await requests.find_for_answer(run, proposed)
            if request:
                refused = await _check_answer(run, step, proposed, request, policy.version)
                if refused:
                    return refused
                proposed = _for_whoever_asked(run, proposed, request)
                if not proposed.of_action:
                    run.resume(request)

        while True:
            # 2. Ask the policy, on resume too: an approval never lifts a deny.
            with step.active() if policy.may_suspend else nullcontext():  # `Rules` make no spans of their own
                judgement = await judge(run, proposed, tool, policy, request)
            if request and request.changed and request.changed.names and judgement.identity:
                tool.tell(changed_calls.note_for_model(tool, judgement.enforced, request.changed.names))

            # 3. Decide, and record that. A start is durable, with all that it spends, before the tool runs.
            try:
                admitted = await Admission(run, step, judgement, request, tool).decide_and_commit()
                break
            except Outdated:  # the conversation has remembered more than the policy was shown
                await judgement.memories[0].refresh(run.log_if_able())
        if not isinstance(admitted, Record):  # denied, refused, paused or waiting
            return admitted

        # 4. Run it, and record the end.
        return await _run(run, step, admitted, judgement, tool)
    except BaseException:
        if not step.ended:
            _record_skipped(run, step, proposed)
        raise


async def _wait_in_place(run: Run, first: Waiting, tool: Tool) -> CallOutcome:
    """For a call whose run cannot pause. With a grant, it comes through the whole gate again."""
    outcome: CallOutcome | Waiting = first
    try:
        while isinstance(outcome, Waiting):
            granted = await waiting.for_grant(run, outcome.request_id)
            if isinstance(granted, Refused):
                return granted
            outcome = await _judge_and_run(run, outcome.answered, tool, granted)
        return outcome
    finally:
        await waiting.end(run, first.request_id)


async def _check_answer(
    run: Run, step: Step, proposed: ProposedCall, request: Request, policy_version: str | None
) -> Refused | None:
    """If the call may not use `request`, record the refusal and return it."""
    assert proposed.shown is not None
    caller, edited = proposed.call.caller, proposed.answer_is_edited
    refusal = await requests.why_refused(
        run, request, proposed.shown, policy_version, edited=edited, caller=caller
    )
    if refusal is None:
        return None
    facts = await unjudged_facts(run, proposed)
    await commit(run, partial(requests.refuse, request=request, refusal=refusal, facts=facts, step=step))
    return Refused(refusal)


def _for_whoever_asked(run: Run, proposed: ProposedCall, request: Request) -> ProposedCall:
    """An approved call runs for the user of its request, and not for whoever sent the answer."""
    caller = proposed.call.caller.going_on_from(request, run.keys)
    return proposed._replace(call=dataclasses.replace(proposed.call, caller=caller))


def _record_skipped(run: Run, step: Step, proposed: ProposedCall) -> None:
    """The call was cancelled, or the log failed, before a decision was on record."""
    facts = run.unjudged(
        proposed.call,
        proposed.arguments,
        reason=why_skipped(run),
        attempt=proposed.try_number,
        rewritten=proposed.rewritten,
    )
    run.note(Event.TOOL_SKIPPED, facts, step=step)


async def ask_ahead(run: Run, proposed: ProposedCall, tool: Parameters) -> CallOutcome | None:
    """For a new call that may not run yet: make its request now, if the policy or its tool asks for one."""
    run.require_working_log()
    judgement = await judge(run, proposed, tool, run.policy(), None)
    is_asked = judgement.ruling.outcome == "require_approval" or proposed.tool_asks
    if not is_asked:  # it is judged again when its turn comes
        if judgement.counted:
            run.budget.give_back(proposed.call.tool)
        return None
    with run.step(nested=True) as step:
        try:
            outcome = await Admission(run, step, judgement, None, tool).decide_and_commit()
        except Outdated:
            await judgement.memories[0].refresh(run.log_if_able())
            return await ask_ahead(run, proposed, tool)
    assert not isinstance(outcome, Record | Waiting)  # only a run that can pause holds calls back
    return outcome


async def _run(run: Run, step: Step, start: Record, judgement: Judgement, tool: Tool) -> Returned | Withheld:
    call = judgement.proposed.call
    as_call = Parent(run.id, start.id, call.occurrence_id)
    check = None
    if has_use_for_result(judgement):
        check = ResultCheck(run, judgement, start)
    failure = None
    run.tool_ran = True
    try:
        with step.active():
            result = await tool.run(judgement.enforced, as_call, call.caller, check)
    except BaseException as error:
        failure = error
        if isinstance(error, run.services.failure) and type(error) is not AuditError:
            raise run.fail(error) from None  # a child's fault: its `tool_ran` is not the whole truth here
        raise
    finally:
        if failure is None:
            event = Event.TOOL_COMPLETED
        else:
            event = Event.TOOL_FAILED
        end = step.site.end_of(start, event, ran=tool.ran(failure), error_type=error_type(failure))
        is_cancelled = not isinstance(failure, Exception | None)
        failure = None  # or this frame and the error's traceback would keep each other alive
        try:
            if check:
                end = await check.record(end, given_back(start, end), may_wait=not is_cancelled)
            else:
                run.queue(Change([end], given_back(start, end)))
        finally:
            step.end(start, end)
    if check and check.withheld and check.enforced:
        return check.withheld
    return Returned(result)


async def observe(run: Run, proposed: ProposedCall, tool: Tool) -> Returned | Denied:
    """Record a call that is not ours to judge, and run it unless it is halted."""
    run.require_working_log()
    with run.step(nested=True) as step:
        facts = await off_loop(proposed.arguments.final, run.unjudged, proposed.call, proposed.arguments)
        seen = await run.commit_if_able(partial(_note_unless_halted, run=run, step=step, facts=facts))
    if isinstance(seen, Denied):
        return seen
    run.tool_ran = True
    with step.active():
        as_call = Parent(run.id, seen.id, proposed.call.occurrence_id)
        return Returned(await tool.run(proposed.arguments, as_call, proposed.call.caller))


async def _note_unless_halted(attempt: Attempt, run: Run, step: Step, facts: Facts) -> Record | Denied:
    halts = await run.services.halts.read(attempt)
    halt = halts.stopping(facts)
    if halt is None:
        return attempt.note(Event.TOOL_OBSERVED, facts, step=step)
    ruling = halted(Ruling(Decision.allow(), "no_policy"), halt)
    verdict = run.recorder.verdicts((), "", ruling, None, facts.gaps)["decision"]
    attempt.note(Event.TOOL_DENIED, replace(facts, decision=verdict, halt_id=halt.id), step=step)
    return Denied(ruling.decision.reason, by_halt=True)
