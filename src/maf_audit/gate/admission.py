"""From a judged call to its record: read the state, `decide`, and write on condition that it still holds.

The first attempt reads as little as it can. It guesses that no halt is new and that the call's shares fit,
and the log checks that in the start's own transaction.
"""

import logging
from datetime import UTC, datetime

from msgspec.structs import replace

from maf_audit.evidence.digest import off_loop
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.record import Record
from maf_audit.evidence.stamps import now
from maf_audit.gate import new_requests, requests, waiting
from maf_audit.gate.call import Denied, Parameters, Paused, ProposedCall, Refused, Waiting
from maf_audit.gate.decide import Ask, Candidate, Deny, Disposition, Known, Refuse, Start, decide
from maf_audit.gate.judgement import Judgement
from maf_audit.gate.memory import Additions, Outdated
from maf_audit.gate.run import Run, error_type
from maf_audit.log.change import Change, HasRecord
from maf_audit.policy.judge import Ruling
from maf_audit.state import limits
from maf_audit.state.approvals import rows
from maf_audit.state.approvals.refusals import REFUSALS, Refusal
from maf_audit.state.approvals.request import Request
from maf_audit.state.commit import Attempt, commit
from maf_audit.state.halts import NO_HALTS
from maf_audit.telemetry.live import Step

logger = logging.getLogger("maf_audit")

Admitted = Record | Denied | Refused | Paused | Waiting
"""The call's start record, or what becomes of it instead."""


class Admission:
    """Takes one judged call to its first record. `commit` may run `_plan` several times."""

    def __init__(
        self, run: Run, step: Step, judgement: Judgement, claimed: Request | None, tool: Parameters
    ) -> None:
        """`claimed` is the request that the call's answer refers to, as it was before the policy spoke."""
        is_rejudged = run.services.settings.on_policy_change == "rejudge"
        if claimed and is_rejudged and claimed.policy_version != judgement.ruling.bound_version:
            judgement = judgement._replace(earlier_version=claimed.policy_version or "unversioned")
        self._run, self._step, self._tool = run, step, tool
        self._judgement, self._claimed = judgement, claimed
        self._counted = judgement.counted
        self._disposition: Disposition | None = None
        self._start: Record | None = None
        """The last that was sent to the log."""
        self._waiting: Waiting | None = None
        self._additions: Additions | None = None

    async def decide_and_commit(self) -> Admitted:
        """Raises `Outdated`, with nothing recorded or counted, if the call must be judged again."""
        try:
            # No approval is asked for or spent without the log, even if other calls go on while it is down.
            if self._judgement.proposed.answered or self._judgement.proposed.tool_asks:
                admitted = await commit(self._run, self._plan)
            else:
                admitted = await self._run.commit_if_able(self._plan)
        except Outdated:
            self._count(starts=False)
            raise
        except BaseException as error:
            if self._start:
                self._undo(self._start, error)
            if self._waiting:  # its request may have landed
                await waiting.end(self._run, self._waiting.request_id)
            raise
        if self._additions:
            self._run.keep(self._additions)
        match self._disposition:
            case Deny(ruling) if not ruling.halt_id:  # a rule on denials would close what a halt leaves open
                self._run.budget.count_denial()
            case Deny(pauses=True) | Refuse(pauses=True):
                assert self._claimed
                self._run.budget.paused_again.add(self._claimed.key)
        return admitted

    async def _plan(self, attempt: Attempt) -> Admitted:
        admitted = await self._decide_and_record(attempt)
        if self._judgement.ruling.charges:
            limits.note_clocks(attempt)
        return admitted

    async def _decide_and_record(self, attempt: Attempt) -> Admitted:
        # 1. Another worker may have spent or replaced the request while the policy was asked.
        request = None
        if self._claimed:
            request = await rows.read_again(attempt, self._claimed)

        # 2. Decide. What an approver would see is made only if one would be asked, and that can fail.
        question = None
        disposition: Disposition
        if self._claimed and request is None:
            disposition = Refuse(Refusal.STALE)
        else:
            call, state = self._candidate(), await self._read(attempt, request)
            disposition = self._decide(call, state)
            if isinstance(disposition, Ask) or _would_ask(disposition, request):
                question = await new_requests.question_for(self._judgement, self._tool)
                if question is None:
                    call = call._replace(can_be_shown=False)
                    disposition = self._decide(call, state)
        if self._judgement.memories:
            disposition = await self._with_memories(attempt, disposition, request)
        self._disposition = disposition
        self._count(starts=isinstance(disposition, Start))

        # 3. Add its records and rows to the attempt.
        match disposition:
            case Start(ruling):
                return self._record_start(attempt, ruling, request)
            case Ask(ruling, waits=True):
                assert question
                self._waiting = await new_requests.ask_in_place(
                    self._run, attempt, self._step, self._judgement, ruling, question, request
                )
                return self._waiting
            case Ask(ruling):
                assert question
                return await new_requests.ask(
                    self._run, attempt, self._step, self._judgement, ruling, question, request
                )
            case Deny(ruling, pauses):
                self._record_denial(attempt, ruling, request)
                if pauses:
                    return self._paused()
                if request and ruling.source == "policy_error" and not request.terms.waits:
                    await requests.close_unpaused(self._run, attempt, request)
                return Denied(ruling.decision.reason, by_halt=bool(ruling.halt_id))
            case Refuse(refusal, pauses):
                await self._record_refusal(attempt, refusal, pauses)
                if pauses:
                    return self._paused()
                return Refused(refusal)

    def _candidate(self) -> Candidate:
        proposed, claimed = self._judgement.proposed, self._claimed
        caller = proposed.call.caller
        identity = None
        if claimed:
            identity = self._judgement.as_approved_by(claimed).identity
        return Candidate(
            tool=proposed.call.name,
            caller=caller.facts,
            tenant=caller.tenant_to_ask_in,
            identity=identity,
            answered=proposed.answered,
            cannot_pause=proposed.cannot_pause,
            may_repeat_request=proposed.may_repeat_request,
            mcp_names=proposed.call.mcp_names,
            tool_asks=proposed.tool_asks,
            paused_already=claimed is not None and claimed.key in self._run.budget.paused_again,
        )

    async def _read(self, attempt: Attempt, request: Request | None) -> Known:
        ruling, proposed = self._judgement.ruling, self._judgement.proposed
        if ruling.outcome == "deny":
            return Known(request, NO_HALTS)
        # This also gives each start a condition, and `commit` waits for the log only if there is one.
        halts = await self._run.services.halts.read(attempt)
        # Read the totals before anyone is asked, so that the approver sees which limits are passed.
        may_guess = (
            attempt.is_first and ruling.outcome == "allow" and not (proposed.answered or proposed.tool_asks)
        )
        if may_guess or not ruling.charges:
            return Known(request, halts)
        totals = await limits.read_totals(attempt, ruling.charges, datetime.fromisoformat(now()))
        return Known(request, halts, totals)

    def _decide(self, call: Candidate, state: Known) -> Disposition:
        return decide(call, self._judgement.ruling, state, datetime.now(UTC), self._run.services.settings)

    async def _with_memories(
        self, attempt: Attempt, disposition: Disposition, request: Request | None
    ) -> Disposition:
        """Hold the decision to what it has read, and prepare the flags that a start sets."""
        run, judgement = self._run, self._judgement
        for memory in judgement.memories:
            if not memory.is_shadow:
                await memory.require_current(attempt)
        self._additions = None
        if not isinstance(disposition, Start) or not judgement.remembers_at("start"):
            return disposition
        approval = None
        if request:
            approval = request.authorising(Facts(gaps={})).approval
        question = judgement.as_started(run, approval.names if approval else ())
        additions = Additions(attempt, run.keys, judgement.proposed.call.caller)
        for memory in judgement.memories:
            found = memory.find("start", question)
            if found.problem and not memory.is_shadow:
                denial = disposition.ruling.overruled("policy_error", found.problem)
                if denial.enforced:
                    return Deny(denial)
                disposition = Start(denial)
            await additions.prepare(memory, found)
        self._additions = additions
        return disposition

    def _count(self, *, starts: bool) -> None:
        """The run's counters hold only the calls that start."""
        budget, tool = self._run.budget, self._judgement.proposed.call.tool
        if self._counted and not starts:
            budget.give_back(tool)
        elif starts and self._judgement.counted and not self._counted:
            budget.count_call(None, tool)
        self._counted = starts and self._judgement.counted

    def _record_start(self, attempt: Attempt, ruling: Ruling, request: Request | None) -> Record:
        judgement = self._judgement
        if request and not request.is_held:
            judgement = judgement.as_approved_by(request)
        facts = judgement.facts(self._run.recorder, ruling)
        if self._additions is not None:
            facts = self._additions.said_in(facts)
        if request:
            start = requests.spend(attempt, request, Event.TOOL_STARTED, facts, self._step)
        else:
            start = self._step.site.record(Event.TOOL_STARTED, facts)
        attempt.records.append(start)  # its span goes on until the tool ends
        if self._additions:
            self._additions.put(start)
        if ruling.charges:
            limits.take(attempt, start, ruling.charges)
        self._start = start
        return start

    def _record_denial(self, attempt: Attempt, ruling: Ruling, request: Request | None) -> None:
        facts = self._judgement.facts(self._run.recorder, ruling, approval=request and request.reference())
        denial = attempt.note(Event.TOOL_DENIED, facts, request.links if request else (), self._step)
        if request and not ruling.halt_id:
            rows.follow(attempt, request, denial)

    async def _record_refusal(self, attempt: Attempt, refusal: Refusal, pauses: bool) -> None:
        request = self._claimed
        assert request
        facts = await unjudged_facts(self._run, self._judgement.proposed)
        if refusal is Refusal.VOTES_MISSING and pauses:  # nothing is wrong: the answer is early
            facts = replace(facts, approval=request.reference(), reason=refusal.value)
            attempt.note(Event.APPROVAL_DEFERRED, facts, request.links, self._step)
            return
        await requests.refuse(attempt, request, refusal, facts, self._step)
        if refusal in (Refusal.VOTES_MISSING, Refusal.APPROVER_REQUIRED):  # the application must change
            logger.warning("An approval was refused: %s", REFUSALS[refusal])
            if not pauses:
                await requests.close_unpaused(self._run, attempt, request)

    def _paused(self) -> Paused:
        shown, request_id = self._judgement.proposed.shown, self._claimed and self._claimed.terms.request_id
        assert shown and request_id
        return Paused(request_id, shown)

    def _undo(self, start: Record, error: BaseException) -> None:
        """The tool will not run, but its start may have landed. Only the log can tell."""
        site = self._step.site
        failed = site.end_of(start, Event.TOOL_FAILED, ran="no", error_type=error_type(error))
        facts = replace(start.data, decision=None, shadow=None, approval=None, reason=why_skipped(self._run))
        skipped = Change([site.record(Event.TOOL_SKIPPED, replace(facts, recalled=(), remembered=()))])
        self._run.queue(Change([failed], limits.given_back(start, failed), [HasRecord(start.id)], skipped))
        self._step.end_unrecorded()


def _would_ask(disposition: Disposition, request: Request | None) -> bool:
    """Whether only observe mode keeps the gate from asking."""
    if request or not isinstance(disposition, Start):
        return False
    return disposition.ruling.decision.outcome == "require_approval"


async def unjudged_facts(run: Run, proposed: ProposedCall) -> Facts:
    facts = await off_loop(proposed.arguments.final, run.unjudged, proposed.call, proposed.arguments)
    return replace(facts, attempt=proposed.try_number, rewritten=proposed.rewritten)


def why_skipped(run: Run) -> str:
    if run.fault:
        return "audit_failure"
    return "not_dispatched"
