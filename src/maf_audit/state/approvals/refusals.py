"""Why an answer had no effect: the codes, and what the application or the model is told."""

from enum import StrEnum


class Refusal(StrEnum):
    UNKNOWN = "unknown"
    AMBIGUOUS = "ambiguous"
    STALE = "stale"
    REPLAYED = "replayed"
    REJECTED = "rejected"
    REVOKED = "revoked"
    DENIED = "denied"
    EXPIRED = "expired"
    ALTERED = "altered"
    WRONG_TENANT = "wrong_tenant"
    UNKNOWN_TENANT = "unknown_tenant"
    POLICY_CHANGED = "policy_changed"
    DROPPED = "dropped"
    CONFLICT = "conflict"
    DUPLICATE = "duplicate"
    HALTED = "halted"
    NOT_RESUMED = "not_resumed"
    WAITS_IN_PLACE = "waits_in_place"
    APPROVER_REQUIRED = "approver_required"
    VOTES_MISSING = "votes_missing"
    ROLE_REQUIRED = "role_required"
    OWN_REQUEST = "own_request"
    ALREADY_VOTED = "already_voted"
    NOT_NEEDED = "not_needed"
    NOT_SHOWN = "not_shown"
    NOT_EDITABLE = "not_editable"
    CHANGED = "changed"
    PASSKEY_REQUIRED = "passkey_required"
    PASSKEY_INVALID = "passkey_invalid"
    PASSKEY_WITHDRAWN = "passkey_withdrawn"


REFUSALS = {
    Refusal.UNKNOWN: "no request with this ID is on record. If it was made before maf-audit was enabled, "
    "send request.to_function_approval_response(True) and the agent will ask again",
    Refusal.AMBIGUOUS: "two calls used this ID. Send request.to_function_approval_response(True) "
    "and the agent will ask again",
    Refusal.STALE: "a newer request has taken the place of the one that was answered",
    Refusal.REPLAYED: "its approval has already been used",
    Refusal.REJECTED: "the request was rejected",
    Refusal.REVOKED: "the request was revoked",
    Refusal.DENIED: "the policy denied the call",
    Refusal.EXPIRED: "the request has expired",
    Refusal.ALTERED: "the tool, arguments or call ID differ from those in the request",
    Refusal.WRONG_TENANT: "the request belongs to another tenant",
    Refusal.UNKNOWN_TENANT: "the tenant could not be resolved",
    Refusal.POLICY_CHANGED: "the policy has changed since the request was made",
    Refusal.DROPPED: "the conversation went on without an answer that counts, and no longer waits for one",
    Refusal.CONFLICT: "the request already has a different answer",
    Refusal.DUPLICATE: "someone else had already given the same answer",
    Refusal.HALTED: "an operator has halted the tool",
    Refusal.NOT_RESUMED: "the framework did not resume the call",
    Refusal.WAITS_IN_PLACE: "its call waits in place for the answer, and no session can resume it",
    Refusal.APPROVER_REQUIRED: "the approval names no approver. The application must answer with "
    "`await governance.approve(request, approver=...)`, or change Governance(plain_approvals=...)",
    Refusal.VOTES_MISSING: "the request needs more people's approval, which no response can stand in for",
    Refusal.ROLE_REQUIRED: "the approver lacks the role that the request needs",
    Refusal.OWN_REQUEST: "whoever made the request may not answer it",
    Refusal.ALREADY_VOTED: "this person has already approved the request",
    Refusal.NOT_SHOWN: "its arguments cannot be shown, so it cannot be approved by ID. "
    "The worker that asks needs Governance(inbox=True)",
    Refusal.NOT_EDITABLE: "it changes an argument that the request does not list as editable",
    Refusal.CHANGED: "an approver has changed the call since. Read the request again, and answer its new ID",
    Refusal.PASSKEY_REQUIRED: "the request takes only answers that a passkey signs, on the inbox page",
    Refusal.PASSKEY_INVALID: "no enrolled passkey of this person signed this answer",
    Refusal.PASSKEY_WITHDRAWN: "the passkey that signed this answer has been withdrawn",
    Refusal.NOT_NEEDED: "enough people with this role have approved, and the request waits for others",
}
