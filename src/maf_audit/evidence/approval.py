"""The trusted record of a pending call, and the rules by which it may be answered and spent."""

from typing import Literal

import msgspec

from maf_audit.evidence.decision import Counters
from maf_audit.evidence.identity import Gap, fingerprint
from maf_audit.evidence.record import Approval, Facts, Link, Record, RequestKind, now

State = Literal["pending", "granted", "spent", "rejected", "revoked", "denied", "ambiguous"]
OPEN: tuple[State, ...] = ("pending", "granted")

PLAIN_RESPONSE = Gap("plain_response")

UNKNOWN_TENANT = "unknown"
"""Stands in when the resolver failed. It matches no tenant, not even itself."""

REFUSALS = {
    "unknown": "no request with this ID is on record. If it was made before maf-audit was enabled, "
    "send request.to_function_approval_response(True) and the agent will ask again",
    "ambiguous": "two calls used this ID. Send request.to_function_approval_response(True) "
    "and the agent will ask again",
    "stale": "a newer request has taken the place of the one that was answered",
    "replayed": "its approval has already been used",
    "rejected": "the request was rejected",
    "revoked": "the request was revoked",
    "denied": "the policy denied the call",
    "expired": "the request has expired",
    "altered": "the tool, arguments or call ID differ from those in the request",
    "wrong_tenant": "the request belongs to another tenant",
    "unknown_tenant": "the tenant could not be resolved",
    "policy_changed": "the policy has changed since the request was made",
    "conflict": "the request already has a different answer",
    "duplicate": "someone else had already given the same answer",
    "not_resumed": "the framework did not resume the call",
    "approver_required": "the approval names no approver. The application must answer with "
    "`await governance.approve(request, approver=...)`, or change Governance(plain_approvals=...)",
}

_CLOSED = {
    "spent": "replayed",
    "rejected": "rejected",
    "revoked": "revoked",
    "denied": "denied",
    "ambiguous": "ambiguous",
}

REPLACEMENT = ":replacement:"
"""MAF's mark in the ID of a request that takes the place of another for the same occurrence."""


def pending_key(request_id: object) -> str:
    """The store's key for the request, answer or occurrence with this ID."""
    return fingerprint(str(request_id).partition(REPLACEMENT)[0])


class Pending(msgspec.Struct, frozen=True, kw_only=True):
    """One call that waits for an answer. A session's copy of the request only refers to this."""

    key: str
    """Fingerprint of the ID under which MAF will hand the call back."""
    request_key: str
    """Fingerprint of the current request's ID. It differs from `key` once the call is asked again."""
    request: Record
    """The `approval.requested` or `tool.held` record."""
    binding: str
    """Digest of the tool, the arguments and the call ID, as they were shown."""
    note: str | None
    """Digest of the note that we left on a call that was asked again."""
    tenant: str | None
    """Fingerprint of the tenant."""
    policy_version: str | None
    counters: Counters
    round: int = 1
    state: State = "pending"
    answer: Record | None = None
    """The `approval.granted` or `approval.rejected` record."""

    @property
    def terms(self) -> Approval:
        assert self.request.data.approval is not None
        return self.request.data.approval

    @property
    def kind(self) -> RequestKind:
        assert self.terms.kind is not None
        return self.terms.kind

    @property
    def approver(self) -> str | None:
        return self.answer.data.approval.approver if self.answer and self.answer.data.approval else None

    @property
    def links(self) -> tuple[Link, ...]:
        return (self.request.link, self.answer.link) if self.answer else (self.request.link,)

    @property
    def expired(self) -> bool:
        return self.terms.expires is not None and self.terms.expires <= now()

    def moved(self, state: State, answer: Record | None = None) -> "Pending":
        return msgspec.structs.replace(self, state=state, answer=answer or self.answer)

    def closed_because(self) -> str | None:
        """The refusal that any use of this request meets now, if there is one."""
        return _CLOSED.get(self.state) or ("expired" if self.expired else None)

    def tenant_refusal(self, tenant: str | None) -> str | None:
        if UNKNOWN_TENANT in (tenant, self.tenant):
            return "unknown_tenant"
        return "wrong_tenant" if tenant != self.tenant else None

    def reference(self, approver: str | None = None) -> Approval:
        """How a later record names this request."""
        return Approval(
            request_id=self.terms.request_id,
            kind=self.kind,
            request_record=self.request.id,
            approver=approver,
            asked_in_run=self.request.run_id,
            asked_in_session=self.request.session_id,
        )

    def authority(self) -> Approval:
        """How an execution names this request, and the grant that lets it run."""
        grant_record = self.answer.id if self.answer else None
        return msgspec.structs.replace(self.reference(self.approver), grant_record=grant_record)

    def facts(self, *, approver: str | None = None, reason: str | None = None) -> Facts:
        """The data of a record about this request: the same call, without the request's decision."""
        return msgspec.structs.replace(
            self.request.data, decision=None, approval=self.reference(approver), reason=reason
        )

    def plain_answer(self) -> Facts:
        """The data of an answer that came with no name."""
        facts = self.facts()
        return msgspec.structs.replace(facts, gaps={**facts.gaps, "approver": PLAIN_RESPONSE})
