"""Our own events. Each is declared once, with all that a reader or an export needs to know of it."""

from collections.abc import Callable
from enum import StrEnum
from typing import Literal, Self

from maf_audit.evidence import words
from maf_audit.evidence.facts import Facts

Exported = Literal["success", "failure", "denied", "pending", "unknown"]
"""An event's outcome in an export. What a record says of its tool or its run goes before it."""
Tone = Literal["good", "bad", "warning", "neutral"]
"""How a terminal or a page colours it."""
Says = str | Callable[[Facts], str]
"""What happened, as a fixed text or from the record's data."""


class Event(StrEnum):
    """A name, an outcome, a tone and words. With one of them missing, this module does not import."""

    exported: Exported
    tone: Tone
    _says: Says

    def __new__(cls, name: str, exported: Exported, tone: Tone, says: Says) -> Self:
        event = str.__new__(cls, name)
        event._value_ = name
        event.exported = exported
        event.tone = tone
        event._says = says
        return event

    def describe(self, facts: Facts) -> str:
        if isinstance(self._says, str):
            return self._says
        return self._says(facts)

    RUN_STARTED = "run.started", "success", "neutral", words.run_started
    RUN_FINISHED = "run.finished", "failure", "neutral", words.run_finished
    RUN_DENIED = "run.denied", "denied", "bad", words.only_its_decision
    RUN_OBSERVED = "run.observed", "unknown", "warning", words.OUT_OF_REACH
    RUN_HANDED_OFF = "run.handed_off", "success", "neutral", words.handed_off

    TOOL_STARTED = "tool.started", "success", "neutral", words.only_its_decision
    TOOL_COMPLETED = "tool.completed", "success", "good", words.tool_ended
    TOOL_FAILED = "tool.failed", "failure", "bad", words.tool_ended
    TOOL_DENIED = "tool.denied", "denied", "bad", words.only_its_decision
    TOOL_SKIPPED = "tool.skipped", "failure", "neutral", words.tool_skipped
    TOOL_OBSERVED = "tool.observed", "unknown", "neutral", words.tool_observed
    TOOL_HELD = "tool.held", "pending", "neutral", "held back until its batch is answered"

    APPROVAL_REQUESTED = "approval.requested", "pending", "warning", words.requested
    APPROVAL_CHANGED = "approval.changed", "pending", "neutral", words.changed
    APPROVAL_VOTED = "approval.voted", "pending", "neutral", words.voted
    APPROVAL_GRANTED = "approval.granted", "success", "good", words.granted
    APPROVAL_REJECTED = "approval.rejected", "denied", "bad", words.rejected
    APPROVAL_REFUSED = "approval.refused", "denied", "bad", words.refused
    APPROVAL_DEFERRED = "approval.deferred", "pending", "neutral", words.deferred
    APPROVAL_REVOKED = "approval.revoked", "denied", "bad", words.revocation_text
    APPROVAL_FORWARDED = "approval.forwarded", "success", "neutral", "sent to the provider"
    APPROVAL_EXPIRED = "approval.expired", "denied", "neutral", "the request expired, and is closed"
    APPROVAL_VOIDED = "approval.voided", "denied", "neutral", words.voided

    POLICY_LOADED = "policy.loaded", "success", "neutral", words.policy_loaded
    POLICY_REFUSED = "policy.refused", "failure", "bad", words.policy_refused
    POLICY_REMEMBERED = "policy.remembered", "success", "neutral", words.only_its_additions

    LOG_OVERFLOWED = "log.overflowed", "failure", "bad", words.overflowed
    LOG_DROPPED = "log.dropped", "failure", "bad", words.dropped
    LOG_FORGOTTEN = "log.forgotten", "success", "neutral", words.forgotten
    LOG_MIGRATED = "log.migrated", "success", "neutral", words.migrated
    LOG_RESTORED = "log.restored", "failure", "neutral", words.restored
    LOG_HALTED = "log.halted", "success", "warning", words.halted
    LOG_LIFTED = "log.lifted", "success", "neutral", words.lifted
    LOG_PRUNED = "log.pruned", "success", "neutral", words.pruned

    KEY_ROTATED = "key.rotated", "success", "neutral", words.rotated
    KEY_ENROLLED = "key.enrolled", "success", "neutral", words.enrolled
    KEY_WITHDRAWN = "key.withdrawn", "success", "neutral", words.withdrawn


EVENTS: dict[str, Event] = {event.value: event for event in Event}
"""A log may also hold an application's events, and those of a later release."""
OUR_PREFIXES = ("run.", "tool.", "approval.", "policy.", "log.", "key.")
"""An application's own events may not start with these, so it cannot forge a decision."""
STARTS = frozenset({Event.RUN_STARTED, Event.TOOL_STARTED})
TERMINALS = frozenset({Event.RUN_FINISHED, Event.TOOL_COMPLETED, Event.TOOL_FAILED})
