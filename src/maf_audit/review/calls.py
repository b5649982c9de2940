"""A call: every record about one action, across runs, and what they add up to."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from maf_audit.evidence.events import Event, Tone
from maf_audit.evidence.facts import Approval, Verdict
from maf_audit.evidence.record import Record
from maf_audit.evidence.stamps import now
from maf_audit.evidence.words import ASKERS, reason_text, revocation_text
from maf_audit.review.phrases import approval_text, decision_text
from maf_audit.review.sources import LoggedRecord
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.table import TRANSITIONS, State, next_state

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
    "ambiguous": ("cannot be answered: two calls used its ID", "neutral"),
    "forwarded": ("sent to the provider", "neutral"),
    "observed": ("run by the provider", "neutral"),
    "refused": ("answer refused", "bad"),
    "incomplete": ("records incomplete", "warning"),
}
REQUESTS = (Event.APPROVAL_REQUESTED, Event.TOOL_HELD)
_ENDS = (Event.TOOL_COMPLETED, Event.TOOL_FAILED)
_NO_APPROVAL = Approval()


@dataclass(frozen=True)
class LoggedCall:
    steps: list[LoggedRecord]

    @property
    def tool(self) -> str | None:
        return next((step.record.data.tool for step in self.steps if step.record.data.tool), None)

    @property
    def inside(self) -> str | None:
        """The start record of the call inside which this one was made, if there is one."""
        return self.steps[0].parent_start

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
    def agent(self) -> str | None:
        """Its name, else its ID."""
        agent = self.steps[0].record.data.agent
        if not agent:
            return None
        return agent.name or agent.id

    @property
    def origin_text(self) -> str | None:
        """Such as "asked by anna in session s1"."""
        words = []
        if self.user:
            words.append(f"by {self.user}")
        session = self.steps[0].record.session_id
        if session:
            words.append(f"in session {session}")
        if not words:
            return None
        return " ".join(["asked", *words])

    @property
    def proposal(self) -> Record:
        """The record whose arguments count: the last release, else the last word on the call itself."""
        for step in reversed(self.steps):
            if step.record.event == Event.TOOL_STARTED:
                return step.record
        for record in reversed(self._effective_records):
            if record.event in (Event.TOOL_DENIED, Event.APPROVAL_CHANGED, *REQUESTS):
                return record
        return self.steps[0].record

    @property
    def released_at(self) -> str | None:
        """When it was last let through to its tool or its provider."""
        releases = self._records(Event.TOOL_STARTED, Event.APPROVAL_FORWARDED)
        if not releases:
            return None
        return releases[-1].time

    @property
    def ran_at(self) -> str | None:
        """When the tool started, if it is known to have run. Of several tries, the last that did."""
        ran = {end.data.start_id for end in self.tries if end.data.ran == "yes"}
        for start in reversed(self._records(Event.TOOL_STARTED)):
            if start.id in ran:
                return start.time
        return None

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
            return _outcome_of_tries(self.tries)
        if self._records(Event.TOOL_OBSERVED):
            return "observed"
        if self._records(Event.APPROVAL_FORWARDED):
            return "forwarded"
        if self._request_state is State.PENDING:
            if self._request and self._request.event == Event.TOOL_HELD:
                return "held"
            return "pending"
        if self._request_state is State.GRANTED:
            return "approved"
        if self._request_state and not self._was_denied_while_waiting:
            return self._request_state.value
        if self._stop:
            if self._stop.event == Event.TOOL_DENIED:
                return "denied"
            return "skipped"
        if self.refusals:
            return "refused"
        return "incomplete"

    @property
    def tone(self) -> Tone:
        return OUTCOMES[self.outcome][1]

    @property
    def outcome_text(self) -> str:
        """The outcome in words, and after a colon any detail."""
        text, stop = OUTCOMES[self.outcome][0], self._stop
        if len(self.tries) > 1:
            ran = sum(end.data.ran == "yes" for end in self.tries)
            return f"{text}: {len(self.tries)} tries, {ran} known to have run"
        if self.outcome == "observed" and not self._records(Event.TOOL_OBSERVED)[-1].data.hosted:
            return "let through, and not governed"
        if stop and self.outcome == "denied" and stop.data.halt_id:
            return "stopped by a halt"
        if any(each.data.reason == Refusal.DROPPED for each in self._records(Event.APPROVAL_VOIDED)):
            return "voided: the conversation went on"
        if stop and self.outcome == "skipped":
            return f"{text}: {reason_text(stop.data)}"
        if stop and self.outcome in ("pending", "held", "approved"):
            return f"{text}: a try was {_stop_text(stop)}"
        return text

    @cached_property
    def decided(self) -> Record | None:
        """The record whose decision stood: that of the last release, else the last one made."""
        records = self._records(Event.TOOL_STARTED) or self.tries or self._effective_records
        return next((record for record in reversed(records) if record.data.decision), None)

    @property
    def decision(self) -> Verdict | None:
        if not self.decided:
            return None
        return self.decided.data.decision

    @property
    def decision_text(self) -> str | None:
        if not self.decision:
            return None
        return decision_text(self.decision)

    @property
    def asked(self) -> bool:
        return bool(self._records(Event.APPROVAL_REQUESTED))

    @property
    def asker_text(self) -> str | None:
        """Who wanted an approval, if it was not the policy."""
        for request in self._records(Event.APPROVAL_REQUESTED):
            kind = _approval(request).kind
            if kind in ("always_require", "middleware", "hosted"):
                return ASKERS[kind]
        return None

    @property
    def approver(self) -> str | None:
        """Who allowed it. Whoever rejected it, or sent an answer that was refused, is no approver."""
        names = {approval.approver for approval in self._grants}
        if len(names) != 1:
            return None
        return names.pop()

    @property
    def approvers(self) -> tuple[str, ...]:
        """Everyone whose yes made the grant. Votes that fell short of one allowed nothing."""
        names: list[str | None] = []
        for approval in self._grants:
            names += approval.voters or [approval.approver]
        return tuple(dict.fromkeys(filter(None, names)))

    @property
    def approval_text(self) -> str | None:
        """None if no approval was ever involved."""
        if not any(step.record.data.approval for step in self.steps):
            return None
        if self._released:
            return "; ".join(dict.fromkeys(map(_release_text, self._released)))
        if self._answer:
            return _answer_text(self._answer)
        if self._records(Event.TOOL_HELD) and not self.asked:
            return "no approval of its own"
        return "no grant on record"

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

    @property
    def _grants(self) -> list[Approval]:
        """The approval that each release names. With no release, the grant that waits for one."""
        if self._released:
            return [_approval(record) for record in self._released]
        if self._answer and self._answer.event == Event.APPROVAL_GRANTED:
            return [_approval(self._answer)]
        return []

    @property
    def _request(self) -> Record | None:
        """The newest request, which has taken the place of any before it."""
        requests = self._records(*REQUESTS)
        if not requests:
            return None
        return requests[-1]

    @cached_property
    def _request_state(self) -> State | None:
        """Where the records have taken the newest request, by the table that workers follow."""
        request = self._request
        if request and _approval(request).reuses_id:
            return State.AMBIGUOUS
        state = State.PENDING if request else None
        is_held = request is not None and request.event == Event.TOOL_HELD
        for step in self.steps:
            named = _approval(step.record).request_record
            if named is None or (request and named != request.id):
                continue
            # Where the request is pruned or missing, an answer still shows what became of it.
            after = next_state(state or State.PENDING, step.record, held=is_held)
            if after not in (None, State.PENDING):
                state = after
            if after is State.VOIDED and step.record.data.reason == Refusal.AMBIGUOUS:
                state = State.AMBIGUOUS
        if request and state in TRANSITIONS and _is_overdue(request):
            return State.EXPIRED  # its record will follow
        return state

    @property
    def _stop(self) -> Record | None:
        """The last denial, else the last record of its being passed over."""
        stops = self._records(Event.TOOL_DENIED) or self._records(Event.TOOL_SKIPPED)
        return stops[-1] if stops else None

    @property
    def _effective_records(self) -> list[Record]:
        """All its records, but the denials that its request outlived, such as a halt's."""
        records = [step.record for step in self.steps]
        if self._request_state in (None, State.DENIED) or self._was_denied_while_waiting:
            return records
        return [record for record in records if record.event != Event.TOOL_DENIED]

    @property
    def _was_denied_while_waiting(self) -> bool:
        """A call that waits in place gets no second try, so any denial of it stands."""
        request = self._request
        return bool(request and _approval(request).waits and self._records(Event.TOOL_DENIED))

    @property
    def _answer(self) -> Record | None:
        """The answer to the newest request. A grant of an earlier one allows nothing now."""
        records = self._records(
            Event.APPROVAL_REQUESTED, Event.APPROVAL_GRANTED, Event.APPROVAL_REJECTED, Event.APPROVAL_REVOKED
        )
        if records and records[-1].event != Event.APPROVAL_REQUESTED:
            return records[-1]
        return None

    def _records(self, *events: str) -> list[Record]:
        return [step.record for step in self.steps if step.record.event in events]


def is_of_a_call(record: Record) -> bool:
    return record.event.startswith(("tool.", "approval."))


def references(record: Record) -> Iterator[str]:
    """The IDs of the earlier records that this one names."""
    names = [record.data.start_id]
    approval = _approval(record)
    names += approval.request_record, approval.grant_record, approval.replaces
    return filter(None, names)


def closes_request(record: Record) -> bool:
    """Whether `record` closes the open request that it names."""
    states = (next_state(state, record) for state in TRANSITIONS)
    return any(state is not None and state not in TRANSITIONS for state in states)


def _approval(record: Record) -> Approval:
    return record.data.approval or _NO_APPROVAL


def _is_overdue(request: Record) -> bool:
    expires = _approval(request).expires
    return expires is not None and expires <= now()


def _outcome_of_tries(tries: list[Record]) -> str:
    outcome = "not_run"
    for end in tries:
        if end.data.ran not in ("yes", "no"):
            return "unknown"
        if end.data.ran == "yes" and outcome != "ran":
            if end.event == Event.TOOL_COMPLETED:
                outcome = "ran"
            else:
                outcome = "failed"
    return outcome


def _stop_text(stop: Record) -> str:
    if stop.data.halt_id:
        return "stopped by a halt"
    if stop.data.decision:
        return decision_text(stop.data.decision)
    return f"passed over ({reason_text(stop.data)})"


def _release_text(release: Record) -> str:
    if release.data.approval is None:
        return "released with no approval"
    return approval_text(release.data.approval)


def _answer_text(answer: Record) -> str:
    approval = _approval(answer)
    if answer.event == Event.APPROVAL_REVOKED:
        return revocation_text(answer.data)
    if approval.voters:
        return approval_text(approval)
    verb = "rejected"
    if answer.event == Event.APPROVAL_GRANTED:
        verb = "approved"
    if approval.approver:
        return f"{verb} by {approval.approver}"
    return f"{verb}, with no approver on record"
