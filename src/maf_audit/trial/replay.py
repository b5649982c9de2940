"""What other rules would have changed, had they been enforced on a period's calls.

Calls from before the period count as they happened. A call that waited for an approval is judged when it
was asked for and again when it came back, as the gate does, and counts once.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

import msgspec

from maf_audit.evidence.decision import Decision
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import RECORDED, Conversation, Verdict
from maf_audit.evidence.record import Record
from maf_audit.evidence.share import Share
from maf_audit.evidence.terms import Terms, asks_no_more
from maf_audit.gate.decide import Ask, Candidate, Deny, Known, Refuse, Start, decide
from maf_audit.log.scratch import SpillMap
from maf_audit.log.source import Query
from maf_audit.policy.judge import Judge, Ruling
from maf_audit.policy.limits import Limit
from maf_audit.policy.rules import Rules, tool_rules, variables_of
from maf_audit.review.phrases import kind_of
from maf_audit.state.approvals.request import UNKNOWN_TENANT
from maf_audit.state.halts import NO_HALTS
from maf_audit.state.limits import charged, gives_back
from maf_audit.trial.partial import amount_on_record, for_recorded_calls, lacking_for, limits_on, ruling_on
from maf_audit.trial.possible import Fate, PossibleCounters, PossibleTotals
from maf_audit.trial.recorded_call import RecordedCall, Undecided, Unseal, recorded_call
from maf_audit.trial.remembered import ReplayedMemory, problem_at_start
from maf_audit.trial.tally import Difference, Replayer, is_judged, request_behind

ASKS = "require_approval"
_ALLOWED = Ruling(Decision.allow(), "policy")


class _Request(msgspec.Struct, array_like=True, gc=False):
    """One that the policy in force really made."""

    time: str
    terms: Terms
    is_counted: bool
    is_settled: bool = False
    """The replay did not wait for it, so its answer changes nothing."""
    over: tuple[str, ...] = ()
    """The limits that the replay's own request would have named."""


class _Answer(NamedTuple):
    disposition: Start | Ask | Deny
    to_run: RecordedCall
    sets: tuple[str, ...] = ()
    """The arguments that a transform has set."""

    @property
    def decision(self) -> Decision:
        return self.disposition.ruling.decision

    @property
    def shares(self) -> list[Share]:
        return [charge.share for charge in self.disposition.ruling.charges]

    @property
    def effect(self) -> object:
        """Equal for two answers that do the same to the call."""
        decision = self.decision
        return type(self.disposition), decision.rule, decision.arguments, decision.approvers


class Replay(Replayer):
    def __init__(self, rules: Rules, period: Query, unseal: Unseal | None) -> None:
        super().__init__(period, unseal)
        self._rules = for_recorded_calls(rules)
        self._counters = PossibleCounters() if "counters" in variables_of(rules) else None
        self._sets = {rule.id: tuple(rule.changes) for rule in tool_rules(rules) if rule.changes}
        """The arguments that each transform sets."""
        self._totals = PossibleTotals()
        self._memory = ReplayedMemory(rules, self.policies) if rules.remember else None
        self._halts = NO_HALTS
        self._judge = Judge(rules, timeout=1)
        self._judged_handoffs = SpillMap(bool)
        self._requests = SpillMap(_Request)
        self._taken = SpillMap(list[str])
        """The keys of the totals that each running call has a share of."""

    def _lack_records(self, until: str) -> None:
        self._totals.lack(None, datetime.fromisoformat(until), "records that are not here")
        if self._counters:
            self._counters.lack_records()
        if self._memory:
            self._memory.lack_records()

    def _read(self, record: Record) -> None:
        if self._period.until and record.time >= self._period.until:
            return
        if is_judged(record):
            self._read_call(record)
            if record.data.handoff and record.event == Event.TOOL_STARTED:
                self._judged_handoffs.put(record.run_id or "", True)
        elif record.event in (Event.TOOL_COMPLETED, Event.TOOL_FAILED):
            self._read_end(record)
        elif record.event in (Event.LOG_HALTED, Event.LOG_LIFTED):
            self._halts = self._halts.after(record)
        elif record.event == Event.RUN_HANDED_OFF:
            self._read_handoff(record)
        elif self._counters and record.event == Event.APPROVAL_REJECTED and record.data.approval:
            request = self._requests.pop(request_behind(record) or "")
            if not (request and request.is_settled):
                self._counters.count(record.run_id or record.data.approval.asked_in_run, "", Fate.DENIED)
        elif self._counters and record.event == Event.RUN_STARTED:
            self._counters.begin(record)
        elif self._counters and record.event == Event.TOOL_DENIED:  # by other middleware
            self._counters.count(record.run_id, "", Fate.DENIED)
        if self._memory:
            self._memory.read(record, self._unsealed(record) if record.data.remembered else None)

    def _read_handoff(self, record: Record) -> None:
        """A handoff comes to the gate only if the policy names it."""
        was_judged = self._judged_handoffs.pop(record.run_id or "")
        if not was_judged and self._judge.names_handoff(record.data.tool or ""):
            facts = msgspec.structs.replace(record.data, decision=Verdict("allow", True, False, "no_policy"))
            self._read_call(msgspec.structs.replace(record, event=Event.TOOL_STARTED, data=facts))

    def _read_end(self, end: Record) -> None:
        start_id = end.data.start_id or ""
        keys = self._taken.pop(start_id) if self._rules.limits else None
        if keys and gives_back(end):
            self._totals.cancel(keys, start_id)
        if self._memory and self._memory.waits_for_result(end):
            unsealed = self._unsealed(end)
            self._memory.end(end, recorded_call(end, unsealed, as_run=True), unsealed)

    def _read_call(self, record: Record) -> None:
        approval, behind = record.data.approval, request_behind(record)
        request = self._requests.pop(behind) if behind else None
        if self._counters and approval:
            self._counters.resume(record.run_id, approval.asked_in_run)

        after = request
        if request and request.is_settled:
            if self._memory:  # whatever it returned, the replay did not run it now
                self._memory.start(record, recorded_call(record, None), Fate.WAITS)
        else:
            after = self._replay(record, request) if self._is_in_period(record) else self._as_it_was(record)
        if after and record.event == Event.APPROVAL_REQUESTED:
            self._requests.put(record.id, after)
        elif request and behind and record.event == Event.TOOL_DENIED:  # its request may stay open
            request.is_counted |= self._is_in_period(record)
            request.is_settled |= bool(after and after.is_settled)
            self._requests.put(behind, request)

    def _as_it_was(self, record: Record) -> _Request:
        if self._counters or self._rules.limits or self._memory:
            self._apply(record, recorded_call(record, self._unsealed(record), as_run=True), _fate_of(record))
        return _Request(record.time, _terms_of(record), is_counted=False)

    def _replay(self, record: Record, request: _Request | None) -> _Request:
        tally = self.tally
        tally.calls += not (request and request.is_counted)
        call = recorded_call(record, self._unsealed(record))
        try:
            answer = self._answer(record, call)
            difference, fate = self._compare(record, answer, request)
        except Undecided as cause:
            tally.undecided(str(cause), record)
            self._apply(record, call, Fate.OPEN, may_differ=bool(self._sets) or _was_transformed(record))
            return _Request(record.time, (), is_counted=True, is_settled=True)

        over = tuple(share.id for share in answer.shares if share.over)
        tally.fired.update(over, [answer.decision.rule])
        if difference:
            tally.changed(difference, record)
        self._apply(record, answer.to_run, fate, answer.shares)
        return _Request(record.time, _terms_of(record), True, difference is not None, over)

    # The new answer.

    def _answer(self, record: Record, call: RecordedCall) -> _Answer:
        """The one that every possible state gives."""
        verdict = record.data.decision
        assert verdict is not None
        if verdict.source in ("identity", "limit"):  # it never came to a policy
            return _Answer(Deny(Ruling(Decision("deny"), verdict.source)), call)
        if record.data.tool is None:
            raise Undecided("the tool's name is not on record")
        if record.v == 1:
            _doubt_absences(record, call)
        if self._memory:
            call = self._memory.shown(record, call)
        if self._counters is None:
            return self._decide(record, call)

        possible = self._counters.of(record.run_id)
        if not possible:
            call.on_record.holes["counters",] = "depend on calls that are undecided, or not here"
            return self._decide(record, call)
        call.on_record.whole.add(("counters",))
        first, *others = (self._decide(record, replace(call, counters=each)) for each in possible)
        if any(other.effect != first.effect for other in others):
            raise Undecided("counters depend on earlier calls that may or may not have run")
        return first

    def _decide(self, record: Record, call: RecordedCall) -> _Answer:
        ruling, to_run = ruling_on(self._rules, call), call
        if ruling.source == "policy_error" and record.v == 1:
            raise Undecided("an earlier release did not record the types of its values")
        sets = self._sets.get(ruling.decision.rule or "", ())
        if ruling.decision.arguments is not None:
            to_run = call.after_transform(ruling.decision.arguments, sets)
        if ruling.outcome != "deny" and (limits := limits_on(call, self._rules.limits)):
            as_it_ran = to_run is call and not _was_transformed(record)
            limits = [self._workable(limit, record, to_run, as_it_ran=as_it_ran) for limit in limits]
            ruling = charged(ruling, limits, _as_limits_see(record, to_run), bytes.hex)

        candidate = _candidate(record)
        bounds = [self._totals.bounds(charge.share, call.now) for charge in ruling.charges]
        least, most = [each[0] for each in bounds], [each[1] for each in bounds]
        answer = _Answer(self._disposition(candidate, ruling, least, call.now), to_run, sets)
        if least != most:
            other = _Answer(self._disposition(candidate, ruling, most, call.now), to_run, sets)
            if other.effect != answer.effect:
                pairs = zip(answer.shares, other.shares, bounds, strict=True)
                name, why = next((one.id, each[2]) for one, two, each in pairs if one.over != two.over)
                raise Undecided(f"the total of the limit {name} depends on {why}")
        starts = isinstance(answer.disposition, Start)
        if starts and self._memory and (problem := problem_at_start(self._memory.entries, to_run)):
            return _Answer(Deny(ruling.overruled("policy_error", problem)), to_run)
        if isinstance(answer.disposition, Ask) and record.data.parent and not record.data.approval:
            raise Undecided("it would need an approval inside another call, which may be unable to pause")
        return answer

    def _disposition(
        self, candidate: Candidate, ruling: Ruling, totals: Sequence[Decimal], now: datetime
    ) -> Start | Ask | Deny:
        disposition = decide(candidate, ruling, Known(None, self._halts, totals or None), now)
        assert not isinstance(disposition, Refuse)  # it is given no request
        return disposition

    def _workable(self, limit: Limit, record: Record, call: RecordedCall, *, as_it_ran: bool) -> Limit:
        """`limit`, if the call's share of it can be worked out. Else one that has the recorded amount."""
        lacking = lacking_for(limit, call)
        if lacking is None:
            return limit
        share = next((each for each in record.data.limits if each.id == limit.id), None)
        amount = amount_on_record(share, self._unsealed(record)) if share and as_it_ran else None
        members = self.policies.members(record.data.decision.policy_version) if record.data.decision else []
        if amount and any(
            limit.meaning == each.meaning for rules in members if rules for each in rules.limits
        ):
            fixed = replace(limit, sum=None, terms=msgspec.structs.replace(limit.terms, amount=amount))
            lacking = lacking_for(fixed, call)
            if lacking is None:
                return fixed
        raise Undecided(lacking)

    # What that changes.

    def _compare(
        self, record: Record, answer: _Answer, request: _Request | None
    ) -> tuple[Difference | None, Fate]:
        """Against what really happened, which in observe mode is not what the policy said."""
        was, new = _fate_of(record), answer.disposition
        was_asked = record.event == Event.APPROVAL_REQUESTED
        if isinstance(new, Deny):
            self.tally.approvals -= was_asked
            fate = Fate.WAITS if new.ruling.halt_id else Fate.DENIED
            return None if record.event == Event.TOOL_DENIED else _difference(record, answer), fate

        has_its_yes = _is_answered(record) and (isinstance(new, Start) or _covers(record, request, answer))
        if record.data.halt_id and (has_its_yes or isinstance(new, Start)):
            return None, was
        if isinstance(new, Start) or has_its_yes:
            is_same = was is Fate.RUNS and self._runs_alike(record, answer)
            self.tally.approvals -= was_asked
            return None if is_same else _difference(record, answer), Fate.RUNS
        has_same_terms = set(_terms_of(record)) == set(answer.decision.approvers)
        if was_asked and has_same_terms and self._runs_alike(record, answer):
            return None, Fate.WAITS
        self.tally.approvals += not was_asked
        return _difference(record, answer), Fate.OPEN

    def _runs_alike(self, record: Record, answer: _Answer) -> bool:
        """Whether the tool would get the arguments that it got."""
        changed = answer.decision.arguments
        if changed is None:
            return not _was_transformed(record)
        ran = recorded_call(record, self._unsealed(record), as_run=True)
        for name in answer.sets:
            if lacking := ran.on_record.lacks(("arguments", name)):
                raise Undecided(lacking)
        return dict(ran.arguments) == dict(changed)

    # What it leaves for later calls.

    def _apply(
        self,
        record: Record,
        call: RecordedCall,
        fate: Fate,
        shares: Sequence[Share] | None = None,
        *,
        may_differ: bool = False,
    ) -> None:
        """`call` has the arguments that run, unless those `may_differ`."""
        if self._counters:
            self._counters.count(record.run_id, call.tool, fate)
        if self._memory:
            self._memory.start(record, call, fate)
        if fate in (Fate.DENIED, Fate.WAITS) or not self._rules.limits:
            return
        if shares is None:
            shares = self._shares(record, call, may_differ)
        self._totals.add(shares, call.now, record.id, fate)
        if shares and record.event == Event.TOOL_STARTED:
            self._taken.put(record.id, [share.key for share in shares])

    def _shares(self, record: Record, call: RecordedCall, may_differ: bool) -> list[Share]:
        shares: list[Share] = []
        for limit in limits_on(call, self._rules.limits):
            workable = None
            if not (may_differ and (limit.sum or limit.per)):
                with suppress(Undecided):
                    workable = self._workable(limit, record, call, as_it_ran=True)
            if workable is None:
                self._totals.lack(limit.id, call.now, "earlier calls whose values are not on record")
            else:
                ruling = charged(_ALLOWED, [workable], _as_limits_see(record, call), bytes.hex)
                shares += (charge.share for charge in ruling.charges)
        return shares


def _fate_of(record: Record) -> Fate:
    if record.event == Event.TOOL_STARTED:
        return Fate.RUNS
    return Fate.DENIED if record.event == Event.TOOL_DENIED and not record.data.halt_id else Fate.WAITS


def _was_transformed(record: Record) -> bool:
    verdict = record.data.decision
    return verdict is not None and verdict.transformed and verdict.enforced


def _terms_of(record: Record) -> Terms:
    return record.data.approval.approvers if record.data.approval else ()


def _is_answered(record: Record) -> bool:
    """Whether the call came with a yes."""
    approval = record.data.approval
    return approval is not None and approval.request_record is not None and approval.kind != "held"


def _covers(record: Record, request: _Request | None, answer: _Answer) -> bool:
    """Whether the yes that the call came with is all that the new rules ask."""
    approval, verdict, wanted = record.data.approval, record.data.decision, answer.decision
    assert approval and verdict
    if request is None and approval.kind in ("policy", "asked_again"):
        raise Undecided("the request that it was approved on is not here")
    was_plain = record.event == Event.TOOL_STARTED and not approval.approver
    if was_plain and not (verdict.outcome == ASKS and verdict.enforced):
        return False  # by default, a policy's request takes an approver's name
    if approval.changed and not set(approval.changed.names) <= set(wanted.editable):
        return False
    if request is None:  # the tool's own
        return not wanted.approvers and not any(share.over for share in answer.shares)
    if wanted.expires and datetime.fromisoformat(request.time) + wanted.expires <= answer.to_run.now:
        return False
    is_named = not request.is_counted or all(each.id in request.over for each in answer.shares if each.over)
    return is_named and asks_no_more(wanted.approvers, request.terms)


def _difference(record: Record, answer: _Answer) -> Difference:
    verdict, new = record.data.decision, answer.decision
    assert verdict is not None
    was = kind_of(verdict)
    if record.event == Event.APPROVAL_REQUESTED:
        was = ASKS
    elif not verdict.enforced and was != "allow":
        was = f"allow (would_{was})"
    would_be: str = "transform" if new.outcome == "allow" and new.arguments is not None else new.outcome
    if answer.disposition.ruling.source == "approval":
        would_be = "deny (nobody could be asked)"
    elif answer.disposition.ruling.source == "policy_error":
        would_be = "deny (policy error)"
    return Difference(verdict.rule, was, new.rule, would_be)


def _candidate(record: Record) -> Candidate:
    facts, cannot_pause = record.data, None
    is_made_by_code = facts.correlation is None or _is_absent(record, "call_id", "occurrence_id")
    is_inside = facts.parent is not None and facts.parent.run_id == record.run_id
    if facts.decision and facts.decision.source == "approval":
        cannot_pause = "its record says so"
    elif facts.approval is None and (_is_absent(record, "session_id") or is_made_by_code or is_inside):
        cannot_pause = "it had no session to pause in"
    tenant = UNKNOWN_TENANT if "host" in facts.gaps and not (facts.host and facts.host.tenant) else None
    return Candidate(facts.tool, facts, tenant, cannot_pause=cannot_pause, mcp_names=facts.mcp_names)


def _is_absent(record: Record, *names: str) -> bool:
    gaps = record.data.gaps
    return all(name in gaps and gaps[name].reason == "absent" for name in names)


def _doubt_absences(record: Record, call: RecordedCall) -> None:
    """Formats 1 and 2 left a tool's defaults out, and rules now see them."""
    for name, gap in record.data.gaps.items():
        if name.startswith(RECORDED) and gap.reason == "absent":
            path = ("arguments", *name.removeprefix(RECORDED).split("."))
            call.on_record.holes[path] = "was not sent, and its default is not on record"


def _as_limits_see(record: Record, call: RecordedCall) -> RecordedCall:
    """A sub-agent or a resume does not start a total of its own."""
    facts = record.data
    if not (facts.conversation or facts.workflow):
        return call
    outer = facts.conversation or Conversation(call.run_id, call.session_id)
    session_id = outer.session_id or (outer.run_id if facts.workflow else None)
    return replace(call, session_id=session_id, run_id=outer.run_id)
