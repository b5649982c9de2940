"""Approvals of tools that the provider runs. Passing the yes on is what uses one."""

from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from maf_audit.evidence.decision import Decision
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.identity import Gap
from maf_audit.gate import new_requests, requests
from maf_audit.gate.call import Arguments, Call
from maf_audit.gate.decide import Candidate, Deny, Known, Refuse, Start, decide
from maf_audit.gate.run import Run
from maf_audit.policy.judge import Ruling
from maf_audit.state import halts
from maf_audit.state.approvals import rows
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.request import Request, Shown
from maf_audit.state.commit import Attempt, commit


async def note_if_halted(run: Run, call: Call, request: Request) -> bool:
    """Whether a halt keeps an open approval from being passed on. If so, record that."""
    facts = call.facts()
    halt = (await run.read(halts.in_force)).stopping(facts)
    if halt is None:
        return False
    facts = replace(facts, approval=request.reference(), reason=Refusal.HALTED.value, halt_id=halt.id)
    run.note(Event.APPROVAL_REFUSED, facts, request.links)
    return True


async def forward(run: Run, call: Call, request_id: object, shown: Shown, *, edited: bool) -> Refusal | None:
    """Spend the approval, or record why it may not be passed on."""
    arguments = Arguments(shown.arguments, shown.arguments)
    request = await requests.load_for_use(run, request_id)
    if request is None:
        # It dates from before the plugin was enabled, and only the provider could ask it again.
        facts = run.unjudged(call.with_gap("request", Gap("not_seen")), arguments)
        await new_requests.record(run, [new_requests.Draft(call, request_id, "hosted", shown, facts, None)])
        request = await rows.load(run, request_id)
    if request is None:
        run.note(Event.APPROVAL_REFUSED, run.unjudged(call, arguments, reason=Refusal.UNKNOWN.value))
        return Refusal.UNKNOWN

    facts = run.unjudged(requests.with_salt_of(run, request, call), arguments)
    version = run.services.judge.version
    refusal = await requests.why_refused(run, request, shown, version, edited=edited)
    if refusal:
        await commit(run, partial(requests.refuse, request=request, refusal=refusal, facts=facts))
        return refusal
    refusal = await commit(run, partial(_spend, run=run, claimed=request, facts=facts, version=version))
    run.tool_ran |= refusal is None
    return refusal


async def _spend(
    attempt: Attempt, run: Run, claimed: Request, facts: Facts, version: str | None
) -> Refusal | None:
    request = await rows.read_again(attempt, claimed)
    refusal = Refusal.STALE
    if request:
        asked = request.asked.data.correlation
        call = Candidate(
            facts.tool, facts, identity=asked.enforced_identity if asked else None, answered=True
        )
        state = Known(request, await run.services.halts.read(attempt))
        no_policy = Ruling(Decision.allow(), "no_policy", version)
        match decide(call, no_policy, state, datetime.now(UTC), run.services.settings):
            case Start():
                step = attempt.new_step()
                attempt.add(requests.spend(attempt, request, Event.APPROVAL_FORWARDED, facts, step), step)
                return None
            case Deny(ruling):
                refusal, facts = Refusal.HALTED, replace(facts, halt_id=ruling.halt_id)
            case Refuse(why):
                refusal = why
    await requests.refuse(attempt, claimed, refusal, facts)
    return refusal
