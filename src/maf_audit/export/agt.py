"""Mirroring a log into an `AuditLog` of the Agent Governance Toolkit (AGT)."""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from maf_audit.evidence.errors import needs_extra
from maf_audit.evidence.events import EVENTS, Event, Exported
from maf_audit.evidence.record import Record
from maf_audit.evidence.values import double_or_text
from maf_audit.export.spans import DecodedEntry, decoded
from maf_audit.log.database import Location
from maf_audit.log.follow import Follower
from maf_audit.log.signing import Contradiction
from maf_audit.tlog.merkle import leaf_hash

with needs_extra("agt"):
    from agentmesh.governance import AuditEntry, AuditLog, AuditSink, SignedAuditEntry

_AGT_NAMES: dict[str, tuple[str, str]] = {
    Event.RUN_STARTED: ("agent_invocation", "start"),
    Event.RUN_FINISHED: ("agent_invocation", "complete"),
    Event.RUN_DENIED: ("policy_violation", "deny"),
    Event.TOOL_STARTED: ("tool_invocation", "start"),
    Event.TOOL_COMPLETED: ("tool_invocation", "complete"),
    Event.TOOL_FAILED: ("tool_invocation", "complete"),
    Event.TOOL_DENIED: ("tool_blocked", "deny"),
}
"""The event type and action that AGT's own adapter writes, so that its users' queries go on working."""
_RUN_OUTCOMES: dict[str, Exported] = {"completed": "success", "paused": "pending"}


class AgtMirror:
    """Copies each record once, in order. It only reads the log, so the agent never waits for it.

    Args:
        target: AGT's log. Give it a `SessionSink`, if it has a sink.
        log: A path or a `postgresql://` URL, with the same default as `Governance`.
        resume_from: The entries that are there already, such as `FileAuditSink.read_entries()`.
    """

    def __init__(
        self,
        target: AuditLog,
        log: Location = None,
        *,
        resume_from: Iterable[AuditEntry | SignedAuditEntry] = (),
    ) -> None:
        self._target, self._log = target, log
        # The copy is its own cursor: a file beside it could run ahead of it, or fall behind.
        marks = (entry.data.get("maf_audit") for entry in resume_from)
        self._last = {mark["log"]: (mark["index"], mark["hash"]) for mark in marks if mark}

    def sync(self) -> int:
        """Copy the records that are new, and return how many. This blocks. Call it from one thread."""
        follower = Follower(self._log)
        origin = follower.cursor.origin
        if origin in self._last:
            index, leaf = self._last[origin]
            follower.move(follower.cursor.past(index, bytes.fromhex(leaf)))
        copied = 0
        for page in follower.pages():
            entries = list(map(decoded, page))
            _require_sound(follower.name, entries)
            for entry in entries:
                if entry.record:  # a pruned one has nothing left to copy
                    _write(self._target, entry, origin)
                    copied += 1
                self._last[origin] = entry.position, entry.hash.hex()
        return copied


def _require_sound(log_name: str, entries: list[DecodedEntry]) -> None:
    """AGT signs what it is given, so damage that passed here would look sound there."""
    for position, body, leaf, record in entries:
        if body is not None and (record is None or leaf_hash(body) != leaf):
            raise Contradiction(
                f"Record {position} of {log_name} is damaged. "
                "`maf-audit verify` names each missing or edited record."
            )


class SessionSink:
    """An AGT sink that fills in each entry's `session_id`, which AGT's `AuditLog.log` cannot set."""

    def __init__(self, sink: AuditSink) -> None:
        self._sink = sink

    def write(self, entry: AuditEntry) -> None:
        self._sink.write(_with_session(entry))

    def write_batch(self, entries: list[AuditEntry]) -> None:
        self._sink.write_batch(list(map(_with_session, entries)))

    def verify_integrity(self) -> tuple[bool, str | None]:
        return self._sink.verify_integrity()

    def close(self) -> None:
        self._sink.close()


def _with_session(entry: AuditEntry) -> AuditEntry:
    mark = entry.data.get("maf_audit")
    if mark:
        entry.session_id = mark["session_id"]
    return entry


def _write(target: AuditLog, logged: DecodedEntry, origin: str) -> None:
    assert logged.record and logged.body
    record, facts = logged.record, logged.record.data
    envelope: dict[str, Any] = json.loads(logged.body, parse_float=double_or_text)
    data = envelope.pop("data")
    if record.is_ours:
        event_type, action = _AGT_NAMES.get(record.event) or record.event.split(".", 1)
    else:  # kept apart, so that an application's record cannot pass for a decision
        event_type, action, data = "application", record.event, {"application": data}
    # AGT's hash covers `data` but not the session, the trace or the approver, so all of them are in it.
    data["maf_audit"] = {**envelope, "log": origin, "index": logged.position, "hash": logged.hash.hex()}
    decision, moment = facts.decision, datetime.fromisoformat(record.time)
    approved = record.event in (Event.APPROVAL_GRANTED, Event.APPROVAL_FORWARDED) or action in (
        "start",
        "complete",
    )
    entry = target.log(
        event_type,
        (facts.agent and (facts.agent.name or facts.agent.id)) or "unknown",
        action,
        resource=facts.tool,
        data=data,
        outcome=_outcome(record),
        policy_decision=decision.outcome if decision and decision.enforced else None,
        trace_id=record.trace_id if record.span.traced or not record.is_ours else None,
        approver_did=facts.approval.approver if facts.approval and approved else None,
        policy_version=decision.policy_version if decision else None,
        issued_at=None if facts.start_id else moment,
        completed_at=moment if facts.start_id else None,
    )
    _with_session(entry)


def _outcome(record: Record) -> Exported:
    facts = record.data
    if facts.ran == "unknown":
        return "unknown"
    if facts.ran == "no":
        return "failure"
    if not record.is_ours:
        return "success"
    event = EVENTS.get(record.event)
    if event is None:  # a later release wrote it
        return "unknown"
    if event is Event.RUN_FINISHED and facts.status in _RUN_OUTCOMES:
        return _RUN_OUTCOMES[facts.status]
    return event.exported
