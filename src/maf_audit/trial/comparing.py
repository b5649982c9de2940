"""What a new answer changes of what really happened. In observe mode, that is not what the policy said."""

from datetime import datetime
from typing import NamedTuple

import msgspec

from maf_audit.evidence.events import Event
from maf_audit.evidence.record import Record
from maf_audit.evidence.terms import Terms, asks_no_more
from maf_audit.gate.decide import Deny, Start
from maf_audit.log.sealed import Unsealed
from maf_audit.review.phrases import kind_of
from maf_audit.trial.other_rules import OtherDecision, was_transformed
from maf_audit.trial.possible import Fate
from maf_audit.trial.recorded_call import Undecided, recorded_call
from maf_audit.trial.tally import Difference

_ASKS = "require_approval"


class RealRequest(msgspec.Struct, array_like=True, gc=False):
    """One that the policy in force really made."""

    time: str
    terms: Terms
    is_counted: bool
    is_settled: bool = False
    """The replay did not wait for it, so its answer changes nothing."""
    over: tuple[str, ...] = ()
    """The limits that the replay's own request would have named."""


class Comparison(NamedTuple):
    difference: Difference | None
    fate: Fate
    approvals: int = 0
    """How many more are asked for."""


def compare(
    record: Record, unsealed: Unsealed | None, answer: OtherDecision, request: RealRequest | None
) -> Comparison:
    """`request` is the one that the call came back on. Raises `Undecided`."""
    was, new = fate_of(record), answer.disposition
    was_asked = record.event == Event.APPROVAL_REQUESTED

    # 1. It would be denied.
    if isinstance(new, Deny):
        fate = Fate.WAITS if new.ruling.halt_id else Fate.DENIED
        if record.event == Event.TOOL_DENIED:
            return Comparison(None, fate)
        return Comparison(_difference(record, answer), fate, -was_asked)

    # 2. The gate asked again of its own accord, as for arguments that were not the approved ones.
    verdict = record.data.decision
    is_gates_own = was_asked and verdict is not None and not (verdict.outcome == _ASKS and verdict.enforced)
    if is_gates_own and isinstance(new, Start) and _runs_alike(record, unsealed, answer):
        return Comparison(None, Fate.WAITS)

    # 3. It would run: freely, or on the yes that it had.
    if isinstance(new, Start) or (_is_answered(record) and _covers(record, request, answer)):
        if record.data.halt_id:  # an exported period may lack the halt's own record
            return Comparison(None, was)
        if was is Fate.RUNS and _runs_alike(record, unsealed, answer):
            return Comparison(None, Fate.RUNS)
        return Comparison(_difference(record, answer), Fate.RUNS, -was_asked)

    # 4. Someone would be asked. The log has the answer only if the question is the same.
    has_same_terms = set(terms_of(record)) == set(answer.decision.approvers)
    if was_asked and has_same_terms and _runs_alike(record, unsealed, answer):
        return Comparison(None, Fate.WAITS)
    return Comparison(_difference(record, answer), Fate.OPEN, int(not was_asked))


def _runs_alike(record: Record, unsealed: Unsealed | None, answer: OtherDecision) -> bool:
    """Whether the tool would get the arguments that it got."""
    changed = answer.decision.arguments
    if changed is None:
        return not was_transformed(record)
    ran = recorded_call(record, unsealed, as_run=True)
    for name in answer.sets:
        lacking = ran.on_record.lacks(("arguments", name))
        if lacking:
            raise Undecided(lacking)
    return dict(ran.arguments) == dict(changed)


def fate_of(record: Record) -> Fate:
    if record.event == Event.TOOL_STARTED:
        return Fate.RUNS
    if record.event == Event.TOOL_DENIED and not record.data.halt_id:
        return Fate.DENIED
    return Fate.WAITS


def terms_of(record: Record) -> Terms:
    if not record.data.approval:
        return ()
    return record.data.approval.approvers


def _is_answered(record: Record) -> bool:
    """Whether the call came with a yes."""
    approval = record.data.approval
    return approval is not None and approval.request_record is not None and approval.kind != "held"


def _covers(record: Record, request: RealRequest | None, answer: OtherDecision) -> bool:
    """Whether the yes that the call came with is all that the new rules ask."""
    approval, verdict, wanted = record.data.approval, record.data.decision, answer.decision
    assert approval and verdict
    if request is None and approval.kind in ("policy", "asked_again"):
        raise Undecided("the request that it was approved on is not here")
    was_plain = record.event == Event.TOOL_STARTED and not approval.approver
    if was_plain and not (verdict.outcome == _ASKS and verdict.enforced):
        return False  # by default, a policy's request takes an approver's name
    if approval.changed and not set(approval.changed.names) <= set(wanted.editable):
        return False
    if request is None:  # the tool's own
        return not wanted.approvers and not any(share.over for share in answer.shares)
    if wanted.expires and datetime.fromisoformat(request.time) + wanted.expires <= answer.to_run.now:
        return False
    is_named = not request.is_counted or all(each.id in request.over for each in answer.shares if each.over)
    return is_named and asks_no_more(wanted.approvers, request.terms)


def _difference(record: Record, answer: OtherDecision) -> Difference:
    verdict, new = record.data.decision, answer.decision
    assert verdict is not None
    was = kind_of(verdict)
    if record.event == Event.APPROVAL_REQUESTED:
        was = _ASKS
    elif not verdict.enforced and was != "allow":
        was = f"allow (would_{was})"
    would_be: str = "transform" if new.outcome == "allow" and new.arguments is not None else new.outcome
    if answer.disposition.ruling.source == "approval":
        would_be = "deny (nobody could be asked)"
    elif answer.disposition.ruling.source == "policy_error":
        would_be = "deny (policy error)"
    return Difference(verdict.rule, was, new.rule, would_be)
