"""A named person's answer to a request. It needs the store alone, so any process can give it."""

from agent_framework import Content
from msgspec.structs import replace

from maf_audit.evidence.approval import REFUSALS, Pending, pending_key
from maf_audit.evidence.errors import ApprovalError
from maf_audit.evidence.identity import checked_id, fingerprint, require_name
from maf_audit.evidence.record import Approval, Facts, Record
from maf_audit.log.transaction import Transaction
from maf_audit.middleware import binding, host
from maf_audit.middleware.services import Services
from maf_audit.telemetry.live import Step, contained

_LAPSED = ("expired", "revoked", "denied")
"""A no to such a request changes nothing, but a session that waits for an answer needs it to go on."""


async def answer(services: Services, request: Content, approver: str, *, approved: bool) -> Content:
    if (
        not isinstance(request, Content)
        or request.type != "function_approval_request"
        or not request.function_call
    ):
        raise TypeError("request must be an approval request, as found in result.user_input_requests")
    approver, call, place = require_name("approver", approver), request.function_call, host.scoped()
    step = Step(services.telemetry, None)

    def refusal(pending: Pending) -> str | None:
        given = pending.answer and pending.answer.event == "approval.granted"
        closed = pending.closed_because()
        if pending.answer and closed in (None, "replayed", "rejected"):
            closed = "duplicate" if given == approved else "conflict"
        return (
            (place.tenant and pending.tenant_refusal(place.tenant))
            or ("stale" if fingerprint(str(request.id)) != pending.request_key else None)
            or (
                "ambiguous"
                if closed == "ambiguous"
                else binding.mismatch(services.journal.keys, pending, call)
            )
            or closed
        )

    def work(txn: Transaction) -> tuple[Record | None, Pending | None]:
        pending = txn.pending(pending_key(request.id))
        if pending is None or pending.kind == "held":
            gaps = dict(place.gaps)
            about = Approval(checked_id("request_id", request.id, gaps), approver=approver)
            facts = Facts(approval=about, reason="unknown", host=place.host, gaps=gaps)
            return txn.append(step.record("approval.refused", facts)), None
        reason = refusal(pending)
        if reason == "duplicate" and pending.approver == approver:
            return None, pending
        facts = pending.facts(approver=approver, reason=reason)
        if place.host:
            facts = replace(facts, host=place.host, gaps=facts.gaps | place.gaps)
        if reason:
            return txn.append(step.record("approval.refused", facts, pending.links)), pending
        record = step.record("approval.granted" if approved else "approval.rejected", facts, pending.links)
        txn.put(pending.moved("granted" if approved else "rejected", record))
        return txn.append(record), pending

    services.journal.admit()
    record, pending = await services.journal.commit(work)
    if record:
        step.end(record)
        reason = record.data.reason
        if reason and reason != "duplicate" and (approved or reason not in _LAPSED):
            raise ApprovalError(f"The answer was refused: {REFUSALS[reason]}.", reason)
        if pending and not reason:
            with contained:
                services.telemetry.metrics.answered(pending.request, record)
    return request.to_function_approval_response(approved)
