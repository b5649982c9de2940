"""A call: every record about one action, across runs, and what they add up to."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from maf_audit.evidence.record import Event, Record, Verdict, now
from maf_audit.review.phrases import ASKERS, Tone, approval_text, decision_text, reason_text
from maf_audit.review.sources import LoggedRecord

OUTCOMES: dict[str, tuple[str, Tone]] = {
    "ran": ("ran", "good"),
    "failed": ("ran and failed", "bad"),
    "unknown": ("outcome unknown", "warning"),
    "not_run": ("released, but did not run", "neutral"),
    "denied": ("denied", "bad"),
    "skipped": ("did not run", "neutral"),
    "pending": ("awaits approval", "warning"),
    "held": ("held back", "warning"),
    "approved": ("approved, no execution on record", "warning"),
    "expired": ("expired", "neutral"),
    "rejected": ("rejected", "bad"),
    "revoked": ("revoked", "bad"),
    "voided": ("voided by a new policy", "neutral"),
    "forwarded": ("sent to the provider", "neutral"),
    "observed": ("run by the provider", "neutral"),
    "refused": ("answer refused", "bad"),
    "incomplete": ("records incomplete", "warning"),
}
_STATES: dict[str, str] = {
    Event.TOOL_DENIED: "denied",
    Event.TOOL_SKIPPED: "skipped",
    Event.TOOL_OBSERVED: "observed",
    Event.TOOL_HELD: "held",
    Event.APPROVAL_REQUESTED: "pending",
    Event.APPROVAL_GRANTED: "approved",
    Event.APPROVAL_REJECTED: "rejected",
    Event.APPROVAL_REVOKED: "revoked",
    Event.APPROVAL_EXPIRED: "expired",
    Event.APPROVAL_VOIDED: "voided",
    Event.APPROVAL_FORWARDED: "forwarded",
}
_OPEN = ("pending", "held", "approved")
_ENDS = (Event.TOOL_COMPLETED, Event.TOOL_FAILED)
_PROPOSALS = ((Event.TOOL_STARTED,), (Event.TOOL_DENIED, Event.TOOL_HELD, Event.APPROVAL_REQUESTED))


@dataclass(frozen=True)
class Call:
    steps: list[LoggedRecord]

    @property
    def tool(self) -> str | None:
        return next((step.record.data.tool for step in self.steps if step.record.data.tool), None)

    @property
    def inside(self) -> str | None:
        """The start record of the call inside which this one was made, if there is one."""
        parent = self.steps[0].record.data.parent
        return parent.start_id if parent else None

    @property
    def user(self) -> str | None:
        """Who asked, as the host asserted. An answer's record may name another user."""
        host = self.steps[0].record.data.host
        return host.user if host else None

    @property
    def tenant(self) -> str | None:
        host = self.steps[0].record.data.host
        return host.tenant if host else None

    @property
    def origin_text(self) -> str | None:
        """Such as "asked by anna in session s1"."""
        session = self.steps[0].record.session_id
        parts = [*filter(None, (self.user and f"by {self.user}", session and f"in session {session}"))]
        return " ".join(["asked", *parts]) if parts else None

    @property
    def proposal(self) -> Record:
        """The record whose arguments count: the last release, else the last word on the call itself."""
        for events in _PROPOSALS:
            for step in reversed(self.steps):
                if step.record.event in events:
                    return step.record
        return self.steps[0].record

    @property
    def released_at(self) -> str | None:
        """When it was last let through to its tool or its provider."""
        releases = self._records(Event.TOOL_STARTED, Event.APPROVAL_FORWARDED)
        return releases[-1].time if releases else None

    @property
    def ran_at(self) -> str | None:
        """When the tool started, if it is known to have run. Of several tries, the last that did."""
        ran = {end.data.start_id for end in self.tries if end.data.ran == "yes"}
        return next((each.time for each in self._records(Event.TOOL_STARTED)[::-1] if each.id in ran), None)

    @cached_property
    def tries(self) -> list[Record]:
        """The last word on each release: its end, or its start if no end is on record."""
        last: dict[str, Record] = {}
        for record in self._records(Event.TOOL_STARTED, *_ENDS):
            last[record.data.start_id or record.id] = record
        return list(last.values())

    @cached_property
    def outcome(self) -> str:
        """One of `OUTCOMES`. If a tool ran, or may have, nothing that came later hides it."""
        if self.tries:
            ran = [end for end in self.tries if end.data.ran == "yes"]
            if any(end.data.ran not in ("yes", "no") for end in self.tries):
                return "unknown"
            if not ran:
                return "not_run"
            return "ran" if any(end.event == Event.TOOL_COMPLETED for end in ran) else "failed"
        if self._state is None:
            return "refused" if self.refusals else "incomplete"
        state = _STATES[self._state.event]
        requests = self._records(Event.APPROVAL_REQUESTED, Event.TOOL_HELD)
        expires = requests[-1].data.approval.expires if requests and requests[-1].data.approval else None
        return "expired" if state in _OPEN and expires and expires <= now() else state

    @property
    def tone(self) -> Tone:
        return OUTCOMES[self.outcome][1]

    @property
    def outcome_text(self) -> str:
        parts = [OUTCOMES[self.outcome][0]]
        if self._state and self.outcome == "observed" and not self._state.data.hosted:
            parts = ["let through, and not governed"]
        if len(self.tries) > 1:
            ran = sum(end.data.ran == "yes" for end in self.tries)
            parts.append(f"{len(self.tries)} tries, {ran} known to have run")
        if self._state and self._state.data.halt_id and self.outcome == "denied":
            parts = ["stopped by a halt"]
        if self._state and self.outcome == "skipped":
            parts.append(reason_text(self._state.data))
        return ": ".join(parts)

    @cached_property
    def decided(self) -> Record | None:
        """The record whose decision stood: that of the last release, else the last one made."""
        records = self._records(Event.TOOL_STARTED) or self.tries or [step.record for step in self.steps]
        return next((record for record in reversed(records) if record.data.decision), None)

    @property
    def decision(self) -> Verdict | None:
        return self.decided.data.decision if self.decided else None

    @property
    def decision_text(self) -> str | None:
        return decision_text(self.decision) if self.decision else None

    @property
    def asked(self) -> bool:
        return bool(self._records(Event.APPROVAL_REQUESTED))

    @property
    def asker_text(self) -> str | None:
        """Who wanted an approval, if it was not the policy."""
        kinds = (r.data.approval.kind for r in self._records(Event.APPROVAL_REQUESTED) if r.data.approval)
        return next(
            (ASKERS[kind] for kind in kinds if kind in ("always_require", "middleware", "hosted")), None
        )

    @property
    def approver(self) -> str | None:
        """Who allowed it. Whoever rejected it, or sent an answer that was refused, is no approver."""
        names = {record.data.approval.approver if record.data.approval else None for record in self._released}
        answer = self._answer
        if not names and answer and answer.event == Event.APPROVAL_GRANTED and answer.data.approval:
            return answer.data.approval.approver
        return names.pop() if len(names) == 1 else None

    @property
    def approvers(self) -> tuple[str, ...]:
        """Everyone whose yes made the grant. Votes that fell short of one allowed nothing."""
        answer = self._answer
        records = self._released or ([answer] if answer and answer.event == Event.APPROVAL_GRANTED else [])
        approvals = filter(None, (record.data.approval for record in records))
        names = (name for each in approvals for name in each.voters or (each.approver,) if name)
        return tuple(dict.fromkeys(names))

    @property
    def approval_text(self) -> str | None:
        """None if no approval was ever involved."""
        if not any(step.record.data.approval for step in self.steps):
            return None
        if self._released:
            texts = (
                approval_text(record.data.approval) if record.data.approval else "released with no approval"
                for record in self._released
            )
            return "; ".join(dict.fromkeys(texts))
        if not (answer := self._answer):
            only_held = self._records(Event.TOOL_HELD) and not self.asked
            return "no approval of its own" if only_held else "no grant on record"
        if answer.event == Event.APPROVAL_REVOKED:
            return f"revoked by {answer.data.actor}"
        if answer.data.approval and answer.data.approval.voters:
            return approval_text(answer.data.approval)
        verb = "approved" if answer.event == Event.APPROVAL_GRANTED else "rejected"
        approver = answer.data.approval.approver if answer.data.approval else None
        return f"{verb} by {approver}" if approver else f"{verb}, with no approver on record"

    @property
    def refusals(self) -> int:
        return len(self._records(Event.APPROVAL_REFUSED))

    @property
    def notes(self) -> list[str]:
        """What the records leave open."""
        notes = [
            f"The start {record.id} has no end on record. It may still be running, or its process died."
            for record in self.tries
            if record.event == Event.TOOL_STARTED
        ]
        if any(step.record.data.executed_identity for step in self.steps):
            notes.append("The arguments changed after the policy saw them.")
        held = {step.record.id for step in self.steps}
        named = dict.fromkeys(name for step in self.steps for name in references(step.record))
        return notes + [
            f"These records name the record {name}, which is not here: pruned, or missing."
            for name in named
            if name not in held
        ]

    @property
    def _released(self) -> list[Record]:
        return self.tries or self._records(Event.APPROVAL_FORWARDED)

    @cached_property
    def _state(self) -> Record | None:
        records = self._records(*_STATES)
        # A replay that MAF drops must not hide the answer that closed the call.
        closed = [record for record in records if _STATES[record.event] not in (*_OPEN, "skipped")]
        if closed and records[-1].event == Event.TOOL_SKIPPED:
            return closed[-1]
        return records[-1] if records else None

    @property
    def _answer(self) -> Record | None:
        """The answer to the newest request. A grant of an earlier one allows nothing now."""
        records = self._records(
            Event.APPROVAL_REQUESTED, Event.APPROVAL_GRANTED, Event.APPROVAL_REJECTED, Event.APPROVAL_REVOKED
        )
        return records[-1] if records and records[-1].event != Event.APPROVAL_REQUESTED else None

    def _records(self, *events: str) -> list[Record]:
        return [step.record for step in self.steps if step.record.event in events]


def is_of_a_call(record: Record) -> bool:
    return record.event.startswith(("tool.", "approval."))


def references(record: Record) -> Iterator[str]:
    """The IDs of the earlier records that this one names."""
    names = [record.data.start_id]
    if approval := record.data.approval:
        names += approval.request_record, approval.grant_record, approval.replaces
    return filter(None, names)


def group_calls(steps: Iterable[LoggedRecord]) -> list[Call]:
    """Join records that name each other, or that share an occurrence within one run.

    Nothing else joins them: providers reuse call IDs, and a client can repeat an occurrence ID.
    """
    leaders: dict[Hashable, Hashable] = {}

    def leader(key: Hashable) -> Hashable:
        while (above := leaders.setdefault(key, key)) != key:
            leaders[key] = leaders[above]
            key = above
        return key

    ours = sorted((step for step in steps if is_of_a_call(step.record)), key=lambda step: step.position)
    for step in ours:
        record = step.record
        keys: list[Hashable] = [*references(record)]
        if record.run_id and step.columns.occurrence_id and "occurrence_id" not in record.data.gaps:
            keys.append((record.run_id, step.columns.occurrence_id))
        for key in keys:
            leaders[leader(record.id)] = leader(key)
    groups: dict[Hashable, list[LoggedRecord]] = {}
    for step in ours:
        groups.setdefault(leader(step.record.id), []).append(step)
    return [Call(group) for group in groups.values()]
