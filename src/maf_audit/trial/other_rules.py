"""Other rules, with the state that they would have built up: their answer to a call, and what it leaves."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

import msgspec

from maf_audit.evidence.decision import Decision
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import RECORDED, Conversation
from maf_audit.evidence.record import Record
from maf_audit.evidence.share import Share
from maf_audit.gate.decide import Ask, Candidate, Deny, Known, Refuse, Start, decide
from maf_audit.log.scratch import SpillMap
from maf_audit.log.sealed import Unsealed
from maf_audit.policy.judge import Ruling
from maf_audit.policy.limits import Limit
from maf_audit.policy.rules import Rules, tool_rules, variables_of
from maf_audit.state.approvals.request import UNKNOWN_TENANT
from maf_audit.state.charges import charged
from maf_audit.state.halts import NO_HALTS
from maf_audit.state.limits import gives_back
from maf_audit.trial.logged_policies import LoggedPolicies
from maf_audit.trial.partial import amount_on_record, for_recorded_calls, lacking_for, limits_on, ruling_on
from maf_audit.trial.possible import Fate, PossibleCounters, PossibleTotals
from maf_audit.trial.recorded_call import RecordedCall, Undecided, recorded_call
from maf_audit.trial.remembered import ReplayedMemory, problem_at_start

_ALLOWED = Ruling(Decision.allow(), "policy")


class OtherDecision(NamedTuple):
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


class OtherRules:
    def __init__(
        self, rules: Rules, policies: LoggedPolicies, unsealed: Callable[[Record], Unsealed | None]
    ) -> None:
        self._rules, self._policies, self._unsealed = for_recorded_calls(rules), policies, unsealed
        self._sets = {rule.id: tuple(rule.changes) for rule in tool_rules(rules) if rule.changes}
        """The arguments that each transform sets."""
        self._counters = PossibleCounters() if "counters" in variables_of(rules) else None
        self._memory = ReplayedMemory(rules, policies) if rules.remember else None
        self._totals = PossibleTotals()
        self._halts = NO_HALTS
        self._taken = SpillMap(list[str])
        """The keys of the totals that each running call has a share of."""
        self._may_wait = SpillMap(bool)
        """By a run's ID."""

    # What happens around the calls.

    def lack_records(self, until: str) -> None:
        self._totals.lack(None, datetime.fromisoformat(until), "records that are not here")
        if self._counters:
            self._counters.lack_records()
        if self._memory:
            self._memory.lack_records()

    def read(self, record: Record) -> None:
        """Take in any record. That of a decision comes after its `apply`."""
        if record.event in (Event.TOOL_COMPLETED, Event.TOOL_FAILED):
            self._read_end(record)
        elif record.event in (Event.LOG_HALTED, Event.LOG_LIFTED):
            self._halts = self._halts.after(record)
        elif record.event == Event.RUN_STARTED:
            if record.data.may_wait:
                self._may_wait.put(record.run_id or "", True)
            if self._counters:
                self._counters.begin(record)
        if self._memory:
            self._memory.read(record, self._unsealed(record) if record.data.remembered else None)

    def resume(self, run_id: str | None, asked_in: str | None) -> None:
        if self._counters:
            self._counters.resume(run_id, asked_in)

    def count_denial(self, run_id: str | None) -> None:
        if self._counters:
            self._counters.count(run_id, "", Fate.DENIED)

    def _read_end(self, end: Record) -> None:
        start_id = end.data.start_id or ""
        keys = None
        if self._rules.limits:
            keys = self._taken.pop(start_id)
        if keys and gives_back(end):
            self._totals.cancel(keys, start_id)
        if self._memory and self._memory.waits_for_result(end):
            unsealed = self._unsealed(end)
            self._memory.end(end, recorded_call(end, unsealed, as_run=True), unsealed)

    # The new answer.

    def answer(self, record: Record, call: RecordedCall) -> OtherDecision:
        """The one that every possible state gives."""
        verdict = record.data.decision
        assert verdict is not None
        if verdict.source in ("identity", "limit"):  # it never came to a policy
            return OtherDecision(Deny(Ruling(Decision("deny"), verdict.source)), call)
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

    def _decide(self, record: Record, call: RecordedCall) -> OtherDecision:
        ruling, to_run = ruling_on(self._rules, call), call
        if ruling.source == "policy_error" and record.v == 1:
            raise Undecided("an earlier release did not record the types of its values")
        sets = self._sets.get(ruling.decision.rule or "", ())
        if ruling.decision.arguments is not None:
            to_run = call.after_transform(ruling.decision.arguments, sets)
        if ruling.outcome != "deny":
            limits = limits_on(call, self._rules.limits)
            if limits:
                as_it_ran = to_run is call and not was_transformed(record)
                limits = [self._workable(limit, record, to_run, as_it_ran=as_it_ran) for limit in limits]
                ruling = charged(ruling, limits, _as_limits_see(record, to_run), bytes.hex)

        may_wait = self._may_wait.get(record.run_id or "")
        candidate = _candidate(record, may_wait=bool(may_wait))
        bounds = [self._totals.bounds(charge.share, call.now) for charge in ruling.charges]
        least, most = [each[0] for each in bounds], [each[1] for each in bounds]
        answer = OtherDecision(self._disposition(candidate, ruling, least, call.now), to_run, sets)
        if least != most:
            other = OtherDecision(self._disposition(candidate, ruling, most, call.now), to_run, sets)
            if other.effect != answer.effect:
                pairs = zip(answer.shares, other.shares, bounds, strict=True)
                name, why = next((one.id, each[2]) for one, two, each in pairs if one.over != two.over)
                raise Undecided(f"the total of the limit {name} depends on {why}")
        starts = isinstance(answer.disposition, Start)
        if starts and self._memory:
            problem = problem_at_start(self._memory.entries, to_run)
            if problem:
                return OtherDecision(Deny(ruling.overruled("policy_error", problem)), to_run)
        is_sure_to_wait = may_wait or record.data.approval or not record.data.parent
        if isinstance(answer.disposition, Ask) and not is_sure_to_wait:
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
        amount = None
        if share and as_it_ran:
            amount = amount_on_record(share, self._unsealed(record))
        members = []
        if record.data.decision:
            members = self._policies.members(record.data.decision.policy_version)
        if amount and any(
            limit.meaning == each.meaning for rules in members if rules for each in rules.limits
        ):
            fixed = replace(limit, sum=None, terms=msgspec.structs.replace(limit.terms, amount=amount))
            lacking = lacking_for(fixed, call)
            if lacking is None:
                return fixed
        raise Undecided(lacking)

    # What a call leaves for later ones.

    def apply(self, record: Record, answer: OtherDecision, fate: Fate) -> None:
        self._apply(record, answer.to_run, fate, answer.shares)

    def apply_undecided(self, record: Record, call: RecordedCall) -> None:
        self._apply(record, call, Fate.OPEN, may_differ=bool(self._sets) or was_transformed(record))

    def apply_unjudged(self, record: Record, fate: Fate) -> None:
        if self._counters or self._rules.limits or self._memory:
            self._apply(record, recorded_call(record, self._unsealed(record), as_run=True), fate)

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


def was_transformed(record: Record) -> bool:
    verdict = record.data.decision
    return verdict is not None and verdict.transformed and verdict.enforced


def _candidate(record: Record, *, may_wait: bool) -> Candidate:
    facts, cannot_pause = record.data, None
    is_made_by_code = facts.correlation is None or _is_absent(record, "call_id", "occurrence_id")
    is_inside = facts.parent is not None and facts.parent.run_id == record.run_id
    was_stuck = facts.decision is not None and facts.decision.source == "approval"
    if was_stuck:
        cannot_pause = "its record says so"
    elif not (may_wait or facts.approval) and (
        _is_absent(record, "session_id") or is_made_by_code or is_inside
    ):
        cannot_pause = "it had no session to pause in"
    tenant = None
    if "host" in facts.gaps and not (facts.host and facts.host.tenant):
        tenant = UNKNOWN_TENANT
    answered = was_stuck and facts.approval is not None  # as when it had been asked about too often
    return Candidate(
        facts.tool, facts, tenant, answered=answered, cannot_pause=cannot_pause, mcp_names=facts.mcp_names
    )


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
