"""Checking each recorded decision against the text of the policy that made it.

Each is judged on the state that its own record shows, since workers decide side by side. The verifier
checks that state against the earlier records.
"""

from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

import msgspec

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Verdict
from maf_audit.evidence.record import Record
from maf_audit.evidence.share import Share
from maf_audit.gate.decide import Candidate, Known, Refuse, decide
from maf_audit.log.scratch import SpillMap
from maf_audit.log.source import Query
from maf_audit.policy.asking import Policy
from maf_audit.policy.combine import combine
from maf_audit.policy.judge import Charge, Ruling
from maf_audit.policy.limits import Limit, limits_of
from maf_audit.policy.remember import RememberEntry, entries_of
from maf_audit.review.phrases import kind_of
from maf_audit.state.charges import charged
from maf_audit.trial.partial import amount_on_record, for_recorded_calls, lacking_for, limits_on, ruling_on
from maf_audit.trial.recorded_call import RecordedCall, Undecided, Unseal, recorded_call
from maf_audit.trial.remembered import RecordedMemory, problem_at_start, with_partial_reads
from maf_audit.trial.tally import Difference, Replayer, is_judged, request_behind

_BEFORE_THE_POLICY = ("identity", "limit")
_NO_TOTAL = Decimal("-Infinity")


class _InForce(NamedTuple):
    policy: Policy
    limits: tuple[Limit, ...]
    remember: list[RememberEntry]


class Recheck(Replayer):
    def __init__(self, period: Query, unseal: Unseal | None) -> None:
        super().__init__(period, unseal)
        self._in_force: dict[str | None, _InForce] = {}
        self._memory = RecordedMemory()
        self._waiting = SpillMap(bool)
        """By a request's ID: whether its call is listed already. It is judged again, and counts once."""

    def _read(self, record: Record) -> None:
        if self._is_in_period(record):
            self._check(record)
        if record.data.remembered:
            self._memory.add(record, self._unsealed(record))

    def _check(self, record: Record) -> None:
        if not is_judged(record):
            is_of_input = record.event in (Event.RUN_STARTED, Event.RUN_DENIED)
            self.tally.inputs += is_of_input and record.data.decision is not None
            self.tally.results += bool(record.data.result_rules)
            return
        request = request_behind(record)
        is_listed = self._waiting.pop(request) if request else None
        self.tally.calls += is_listed is None
        try:
            difference = self._difference(record)
        except Undecided as cause:
            if not is_listed:
                self.tally.undecided(str(cause), record)
            is_listed = True
        else:
            if difference:  # a wrong decision is never hidden behind another
                self.tally.changed(difference, record)
                is_listed = True
        if record.event == Event.APPROVAL_REQUESTED:
            self._waiting.put(record.id, bool(is_listed))
        elif request and record.event == Event.TOOL_DENIED:  # its request may stay open
            self._waiting.put(request, bool(is_listed))

    def _difference(self, record: Record) -> Difference | None:
        verdict = record.data.decision
        assert verdict is not None
        if verdict.source == "no_policy" and verdict.policy_version is None:
            return None
        if verdict.outcome == "deny" and verdict.source in (*_BEFORE_THE_POLICY, "halt"):
            return None  # the policy did not decide
        approval = record.data.approval
        if (
            (verdict.source, verdict.rule, verdict.outcome) == ("approval", None, "deny")
            and approval
            and approval.changed
        ):
            return None  # an approver's change was not valid, so the policy was not asked
        if record.data.tool is None:
            raise Undecided("the tool's name is not on record")

        in_force = self._policy_of(verdict)
        call = self._call(record, in_force)
        ruling = ruling_on(in_force.policy, call)._replace(enforced=verdict.enforced)
        transforms = ruling.decision.arguments is not None
        if ruling.outcome != "deny":
            ruling = self._decided(record, call, in_force, ruling)

        given = ruling.decision
        if (given.outcome, given.rule) == (verdict.outcome, verdict.rule):
            if transforms or not verdict.transformed:
                return None
        elif verdict.source == "policy_error" and (
            call.on_record.was_missed or transforms or in_force.remember
        ):
            raise Undecided("the policy failed, perhaps on a value that is not on record")
        elif record.v == 1 and ruling.source == "policy_error":
            raise Undecided("an earlier release did not record the types of its values")
        return Difference(verdict.rule, kind_of(verdict), given.rule, given.outcome)

    def _policy_of(self, verdict: Verdict) -> _InForce:
        version = verdict.policy_version
        if version not in self._in_force:
            found = self.policies.members(version)
            members = [rules for rules in found if rules]
            if len(members) < len(found):
                raise Undecided("its policy is code, or a text that the log does not have")
            partial = list(map(for_recorded_calls, members))
            policy = combine(*partial) if len(partial) > 1 else partial[0]
            entries = with_partial_reads(entries_of(each.remember for each in members))
            self._in_force[version] = _InForce(policy, limits_of(each.limits for each in members), entries)
        return self._in_force[version]

    def _call(self, record: Record, in_force: _InForce) -> RecordedCall:
        call = recorded_call(record, self._unsealed(record))
        if record.data.counters:
            call = replace(call, counters=record.data.counters)
            call.on_record.whole.add(("counters",))
        if record.data.judged_at is None:
            call.on_record.holes["now",] = "is not on record as the policy saw it"
        if in_force.remember:
            return self._memory.shown(record, in_force.remember, call)
        return call

    def _decided(self, record: Record, call: RecordedCall, in_force: _InForce, ruling: Ruling) -> Ruling:
        facts = record.data
        assert facts.decision is not None
        limits = limits_on(call, in_force.limits)
        totals = None
        if limits:
            ruling = self._with_shares(record, limits, ruling)
            totals = [Decimal("Infinity") if share.over else _NO_TOTAL for share, _ in ruling.charges]
        was_stuck = facts.decision.source == "approval"
        candidate = Candidate(
            facts.tool,
            facts,
            answered=was_stuck or facts.approval is not None,
            cannot_pause="its record says so" if was_stuck else None,
        )
        disposition = decide(candidate, ruling, Known(totals=totals), datetime.fromisoformat(record.time))
        assert not isinstance(disposition, Refuse)  # it is given no request
        if (
            in_force.remember
            and record.event != Event.APPROVAL_REQUESTED
            and disposition.ruling.outcome != "deny"
        ):
            call = recorded_call(record, self._unsealed(record), as_run=True)
            problem = problem_at_start(in_force.remember, call)
            if problem:
                return disposition.ruling.overruled("policy_error", problem)
        return disposition.ruling

    def _with_shares(self, record: Record, limits: list[Limit], ruling: Ruling) -> Ruling:
        """`ruling` with the recorded shares. It denies if the call lacks one that its limits demand."""
        call = recorded_call(record, self._unsealed(record), as_run=True)
        shares = {share.id: share for share in record.data.limits}
        charges = []
        for limit in limits:
            lacking, share, due = lacking_for(limit, call), shares.get(limit.id), None
            if not lacking:
                worked_out = charged(ruling, [limit], call, bytes.hex)
                if not worked_out.charges:  # the limit fails on this call
                    ruling = worked_out
                    continue
                due = worked_out.charges[0].share
            if share and _agrees(share, amount_on_record(share, self._unsealed(record)), limit, due):
                # The totals that stand in for the real ones need an amount, and any will do.
                charges.append(Charge(msgspec.structs.replace(share, amount="0"), limit.decision))
            elif lacking and record.data.decision and record.data.decision.source == "policy_error":
                raise Undecided(lacking)
            else:
                denial = replace(limit.decision, outcome="deny", approvers=(), expires=None)
                ruling = ruling._replace(decision=denial, source="policy_limit")
        return ruling._replace(charges=tuple(charges))


def _agrees(share: Share, amount: str | None, limit: Limit, due: Share | None) -> bool:
    """`amount` is the share's, and `due` what the call's values make it. Either may be unknown."""
    if amount and due and amount != due.amount:
        return False
    return all(
        getattr(share, name) == getattr(limit.terms, name) for name in ("max", "window", "zone", "decision")
    )
