"""What other rules would have changed, had they been enforced on a period's calls.

Calls from before the period count as they happened. A call that waited for an approval is judged when it
was asked for and again when it came back, as the gate does, and counts once.
"""

import msgspec

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Verdict
from maf_audit.evidence.record import Record
from maf_audit.log.scratch import SpillMap
from maf_audit.log.source import Query
from maf_audit.policy.judge import Judge
from maf_audit.policy.rules import Rules
from maf_audit.trial.comparing import RealRequest, compare, fate_of, terms_of
from maf_audit.trial.other_rules import OtherRules
from maf_audit.trial.possible import Fate
from maf_audit.trial.recorded_call import Undecided, Unseal, recorded_call
from maf_audit.trial.tally import Replayer, is_judged, request_behind


class PolicyReplay(Replayer):
    def __init__(self, rules: Rules, period: Query, unseal: Unseal | None) -> None:
        super().__init__(period, unseal)
        self._rules = OtherRules(rules, self.policies, self._unsealed)
        self._names_handoff = Judge(rules, timeout=1).names_handoff
        self._requests = SpillMap(RealRequest)
        self._judged_handoffs = SpillMap(bool)
        """By a run's ID."""

    def _lack_records(self, until: str) -> None:
        self._rules.lack_records(until)

    def _read(self, record: Record) -> None:
        if self._period.until and record.time >= self._period.until:
            return
        if is_judged(record):
            self._read_call(record)
            if record.data.handoff and record.event == Event.TOOL_STARTED:
                self._judged_handoffs.put(record.run_id or "", True)
        elif record.event == Event.RUN_HANDED_OFF:
            self._read_handoff(record)
        elif record.event == Event.APPROVAL_REJECTED and record.data.approval:
            request = self._requests.pop(request_behind(record) or "")
            if not (request and request.is_settled):
                self._rules.count_denial(record.run_id or record.data.approval.asked_in_run)
        elif record.event == Event.TOOL_DENIED:  # by other middleware
            self._rules.count_denial(record.run_id)
        elif record.event == Event.TOOL_OBSERVED and self._is_in_period(record):
            self.tally.ungoverned += 1
        self._rules.read(record)

    def _read_handoff(self, record: Record) -> None:
        """A handoff comes to the gate only if the policy names it."""
        was_judged = self._judged_handoffs.pop(record.run_id or "")
        if not was_judged and self._names_handoff(record.data.tool or ""):
            facts = msgspec.structs.replace(record.data, decision=Verdict("allow", True, False, "no_policy"))
            self._read_call(msgspec.structs.replace(record, event=Event.TOOL_STARTED, data=facts))

    def _read_call(self, record: Record) -> None:
        approval, behind = record.data.approval, request_behind(record)
        request = self._requests.pop(behind) if behind else None
        if approval:
            self._rules.resume(record.run_id, approval.asked_in_run)

        if request and request.is_settled:
            self._rules.apply_unjudged(record, Fate.WAITS)  # the replay dealt with it when it was asked for
            after = request
        elif self._is_in_period(record):
            after = self._replay(record, request)
        else:
            self._rules.apply_unjudged(record, fate_of(record))
            after = RealRequest(record.time, terms_of(record), is_counted=False)

        if record.event == Event.APPROVAL_REQUESTED:
            self._requests.put(record.id, after)
        elif request and behind and record.event == Event.TOOL_DENIED:  # its request may stay open
            request.is_counted, request.is_settled = after.is_counted, after.is_settled
            self._requests.put(behind, request)

    def _replay(self, record: Record, request: RealRequest | None) -> RealRequest:
        """Returns what to keep of `record`, should it be a request."""
        tally, unsealed = self.tally, self._unsealed(record)
        tally.calls += not (request and request.is_counted)
        call = recorded_call(record, unsealed)
        try:
            answer = self._rules.answer(record, call)
            difference, fate, approvals = compare(record, unsealed, answer, request)
        except Undecided as cause:
            tally.undecided(str(cause), record)
            self._rules.apply_undecided(record, call)
            return RealRequest(record.time, (), is_counted=True, is_settled=True)

        over = tuple(share.id for share in answer.shares if share.over)
        tally.fired.update(over, [answer.decision.rule])
        tally.approvals += approvals
        if difference:
            tally.changed(difference, record)
        self._rules.apply(record, answer, fate)
        is_settled = difference is not None
        return RealRequest(record.time, terms_of(record), is_counted=True, is_settled=is_settled, over=over)
