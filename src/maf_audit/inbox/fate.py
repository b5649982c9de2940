"""What became of a request's call, and what would stop one that is still to run."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from maf_audit.evidence.events import Event
from maf_audit.evidence.record import Record
from maf_audit.gate.decide import refuses
from maf_audit.gate.services import Services
from maf_audit.log.source import Query, StoreSource
from maf_audit.log.store import Store
from maf_audit.review.calls import LoggedCall
from maf_audit.review.tell.story import TooLong, tell
from maf_audit.state import halts, policies
from maf_audit.state.approvals.listing import ApprovalRequest
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.request import Request
from maf_audit.state.approvals.table import State


class CallEnding(NamedTuple):
    outcome: str = "incomplete"
    """One of `review.calls.OUTCOMES`."""
    withdrawal: Record | None = None


class Obstacles(NamedTuple):
    halt: Record | None = None
    policy: Literal["changed", "may_have_changed"] | None = None


def fates(store: Store, requests: Sequence[ApprovalRequest]) -> dict[str, CallEnding]:
    """What the records say of each one that is settled, as `explain` would, by its ID."""
    settled = {each._row.asked.id: each.id for each in requests if each.state is not State.PENDING}
    found = dict.fromkeys(settled.values(), CallEnding())
    if not settled:
        return found
    source = StoreSource(store)
    try:
        calls = tell(source, Query(any_id=tuple(settled))).calls
    except TooLong:
        return found
    for call in () if source.problems else calls:
        for step in call.steps:
            if step.record.id in settled:
                found[settled[step.record.id]] = CallEnding(call.outcome, _withdrawal(call, step.record))
    return found


def _withdrawal(call: LoggedCall, asked: Record) -> Record | None:
    for step in call.steps:
        approval = step.record.data.approval
        if step.record.event == Event.APPROVAL_REVOKED and approval and approval.request_record == asked.id:
            return step.record
    return None


def obstacles(store: Store, services: Services, request: Request) -> Obstacles:
    """The inbox knows its own policy. Of other workers' it knows only the texts that they have loaded."""
    if not request.is_open:
        return Obstacles()
    halt, judge = halts.in_force(store).stopping(request.asked.data), services.judge
    if judge.has_policy and refuses(request, judge.version, services.settings) is Refusal.POLICY_CHANGED:
        return Obstacles(halt, "changed")
    if services.shadow:
        shadows = {text.version for text in services.shadow.texts}
    else:
        shadows = set()
    is_other = judge.has_policy and judge.version != request.policy_version
    if request.kind != "hosted" and (is_other or policies.loaded_after(store, request.asked) - shadows):
        return Obstacles(halt, "may_have_changed")
    return Obstacles(halt)
