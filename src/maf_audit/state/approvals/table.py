"""The states of an approval request, and the events that move it. Workers and `verify` share this table."""

from enum import StrEnum

from maf_audit.evidence.events import Event
from maf_audit.evidence.record import Record
from maf_audit.state.approvals.votes import NO_TERMS, Tally


class State(StrEnum):
    PENDING = "pending"
    GRANTED = "granted"
    SPENT = "spent"
    REJECTED = "rejected"
    REVOKED = "revoked"
    DENIED = "denied"
    EXPIRED = "expired"
    VOIDED = "voided"
    AMBIGUOUS = "ambiguous"
    """A second call took the same ID, so nobody can tell which of the two an answer is for."""


_CLOSING: dict[str, State] = {
    Event.APPROVAL_REVOKED: State.REVOKED,
    Event.APPROVAL_EXPIRED: State.EXPIRED,
    Event.APPROVAL_VOIDED: State.VOIDED,
    Event.TOOL_DENIED: State.DENIED,
}
TRANSITIONS: dict[State, dict[str, State]] = {
    State.PENDING: {
        Event.APPROVAL_CHANGED: State.PENDING,
        Event.APPROVAL_VOTED: State.PENDING,
        Event.APPROVAL_GRANTED: State.GRANTED,
        Event.APPROVAL_REJECTED: State.REJECTED,
        **_CLOSING,
    },
    State.GRANTED: {Event.TOOL_STARTED: State.SPENT, Event.APPROVAL_FORWARDED: State.SPENT, **_CLOSING},
}
"""A state that has no row here is closed for good."""


def next_state(state: State, record: Record, tally: Tally = NO_TERMS, *, held: bool = False) -> State | None:
    """Where `record` takes a request, or None if it may not follow. A `held` call needs no grant."""
    if record.event == Event.APPROVAL_VOTED and not tally.by_the_rules_of(record).counts(record):
        return None
    if record.event == Event.APPROVAL_GRANTED and tally.by_the_rules_of(record).missing:
        return None
    decision = record.data.decision
    if record.event == Event.TOOL_DENIED and decision and decision.source in ("policy_error", "halt"):
        return state if state in TRANSITIONS else None  # neither has said no to the call
    if held and state is State.PENDING:
        state = State.GRANTED
    return TRANSITIONS.get(state, {}).get(record.event)
