"""The templates, and the words that they use: for an approver, where `review.phrases` is for an auditor."""

from datetime import UTC, datetime
from urllib.parse import quote

import jinja2

from maf_audit.evidence.assertion import key_fingerprint
from maf_audit.evidence.events import Tone
from maf_audit.evidence.facts import python_values
from maf_audit.evidence.words import ASKERS, count_text, plain
from maf_audit.inbox.text import visible
from maf_audit.inbox.values import excerpt
from maf_audit.review.phrases import recalled_text, terms_text
from maf_audit.state.approvals.digits import with_digits
from maf_audit.state.approvals.listing import ApprovalRequest
from maf_audit.state.approvals.refusals import REFUSALS, Refusal
from maf_audit.state.approvals.sealed import MAX_REASON
from maf_audit.state.approvals.table import State

STATES: dict[State, tuple[str, Tone]] = {
    State.PENDING: ("Waiting", "warning"),
    State.GRANTED: ("Approved, not yet run", "good"),
    State.SPENT: ("Approved", "good"),
    State.REJECTED: ("Rejected", "bad"),
    State.REVOKED: ("Withdrawn", "neutral"),
    State.DENIED: ("Denied by the policy", "bad"),
    State.EXPIRED: ("Expired", "neutral"),
    State.VOIDED: ("Voided", "neutral"),
    State.AMBIGUOUS: ("Cannot be answered", "neutral"),
}

_RAN: dict[str, tuple[str, str, Tone]] = {
    "ran": ("The call ran", "The agent used this approval, and it cannot be used again.", "good"),
    "failed": (
        "The call ran, and failed",
        "The tool raised an error. It may have done part of its work.",
        "bad",
    ),
    "unknown": (
        "Whether the call ran is not known",
        "It may still be running, or its worker died.",
        "warning",
    ),
    "forwarded": (
        "Sent to the provider",
        "The model's provider runs this tool, out of our sight.",
        "neutral",
    ),
    "observed": ("The provider ran the call", "It cannot be approved again.", "good"),
    "approved": (
        "The call has not run yet",
        "It will when the application resumes the agent, if the policy and its limits still allow it.",
        "warning",
    ),
    "incomplete": ("Whether the call ran is not known", "Its records are pruned or damaged.", "warning"),
}

_ENDS: dict[str, tuple[str, Tone]] = {
    "ran": ("Ran", "good"),
    "failed": ("Ran, and failed", "bad"),
    "not_run": ("Approved, did not run", "neutral"),
    "forwarded": ("Sent to the provider", "neutral"),
    "observed": ("Run by the provider", "good"),
}

_REFUSALS = {
    Refusal.ROLE_REQUIRED: "You lack the role that this request needs.",
    Refusal.OWN_REQUEST: "You made this request, so someone else must answer it.",
    Refusal.ALREADY_VOTED: "You have approved it, and a yes counts once.",
    Refusal.NOT_NEEDED: "Enough people with your role have approved it. It waits for another role.",
    Refusal.NOT_SHOWN: "Its arguments cannot be shown, so it cannot be approved here.",
    Refusal.STALE: "The agent has asked again, or the call was changed. Read the new request.",
    Refusal.CHANGED: "An approver has changed the call since you opened this page. Read it again.",
    Refusal.PASSKEY_WITHDRAWN: "That passkey has been withdrawn. Use another, or add one.",
    Refusal.PASSKEY_REQUIRED: "This request needs your passkey, which takes JavaScript.",
    Refusal.PASSKEY_INVALID: "Your passkey's signature is not valid for this answer.",
}
_NOT_FOR_ME = {
    Refusal.OWN_REQUEST: "Your own request",
    Refusal.ALREADY_VOTED: "You approved",
    Refusal.NOT_NEEDED: "Waits for another role",
}
_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def refusal_text(refusal: Refusal) -> str:
    general = REFUSALS[refusal].partition(". ")[0]  # the rest is advice to a programmer
    return _REFUSALS.get(refusal) or f"{general[0].upper()}{general[1:]}."


def outcome_text(outcome: str) -> tuple[str, str, Tone]:
    """Whether the call ran, from one of `review.calls.OUTCOMES`."""
    return _RAN.get(outcome) or ("The call did not run", "This request can no longer run it.", "neutral")


def status_text(request: ApprovalRequest, outcome: str | None) -> tuple[str, Tone]:
    """Its state, and for an approval that was used, what came of that."""
    if request.state is State.SPENT:
        return _ENDS.get(outcome or "", ("Approved, outcome unknown", "warning"))
    return STATES[request.state]


def needs_passkey(request: ApprovalRequest) -> bool:
    return request._row.tally.needs_passkey


def _progress(request: ApprovalRequest) -> tuple[int, int]:
    """How many people have approved it, and of how many."""
    given = sum(vote.approved for vote in request.votes)
    return given, max(1, given + request._row.tally.still_needed)


def _known_arguments(request: ApprovalRequest) -> dict[str, object]:
    """All of them while they are kept, and after that those that the policy records in clear."""
    if request.arguments is None:
        return python_values(request._row.proposal.data.recorded)
    return dict(with_digits(request.arguments, request._digits))


def _recalled(request: ApprovalRequest) -> list[str]:
    """What the decision to ask has read of the conversation."""
    texts = (recalled_text(each, with_ids=False) for each in request._row.asked.data.recalled)
    return [f"The policy {text.removeprefix('it ')}." for text in texts]


def from_now(moment: datetime) -> str:
    """How far `moment` is from now, in two units at most, such as "3 h 59 min"."""
    left = int(abs((moment - datetime.now(UTC)).total_seconds()))
    parts: list[str] = []
    for unit, seconds in _UNITS:
        count, left = divmod(left, seconds)
        if count or parts:
            parts.append(f"{count} {unit}" if count else "")
    return " ".join(parts[:2]).strip() or "under a minute"


def _clock(moment: datetime | str) -> str:
    """The page's script rewrites it in the reader's zone."""
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment)
    return f"{moment.day} {moment:%b %Y, %H:%M} UTC"


def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("maf_audit.inbox", "page"),
        autoescape=True,
        # Where `visible` cannot be used, as in a title, hidden characters are still spelt out.
        finalize=lambda value: value if hasattr(value, "__html__") else plain(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "visible": visible,
        "needs_passkey": needs_passkey,
        "known_arguments": _known_arguments,
        "with_digits": with_digits,
        "recalled": _recalled,
        "progress": _progress,
        "clock": _clock,
        "from_now": from_now,
        "count": count_text,
        "excerpt": excerpt,
        "terms": terms_text,
        "refusal": refusal_text,
        "outcome": outcome_text,
        "status": status_text,
        "number": "{:,}".format,
        "moment": datetime.fromisoformat,
        "key_fingerprint": key_fingerprint,
        "quote": lambda text: quote(text, safe=""),
    }
    environment.globals |= {
        "STATES": STATES,
        "ASKERS": ASKERS,
        "NOT_FOR_ME": _NOT_FOR_ME,
        "MAX_REASON": MAX_REASON,
    }
    return environment
