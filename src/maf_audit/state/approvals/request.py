"""The row of one approval request: what it holds, how a record changes it, and what it refuses."""

import json
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from maf_audit.evidence.decision import Counters
from maf_audit.evidence.digest import Undigestible, canonical, digest
from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import (
    DECISION_REASON,
    FRAMEWORK,
    SHADOW_REASON,
    Approval,
    Changed,
    Correlation,
    Facts,
    Link,
    RequestKind,
)
from maf_audit.evidence.identity import Gap, fingerprint
from maf_audit.evidence.record import FORMAT, Record, Span
from maf_audit.evidence.stamps import now, timestamp
from maf_audit.state.approvals.ids import key_of
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.table import TRANSITIONS, State, next_state
from maf_audit.state.approvals.votes import Tally, Voter
from maf_audit.state.replay import DAMAGE

_CLOSED_AS = {
    State.SPENT: Refusal.REPLAYED,
    State.REJECTED: Refusal.REJECTED,
    State.REVOKED: Refusal.REVOKED,
    State.DENIED: Refusal.DENIED,
    State.EXPIRED: Refusal.EXPIRED,
    State.VOIDED: Refusal.POLICY_CHANGED,
    State.AMBIGUOUS: Refusal.AMBIGUOUS,
}

PLAIN_RESPONSE = Gap("plain_response")

STOPPED_WAITING = "stopped_waiting"
"""The reason of an `approval.revoked` that a worker writes for a call of its own."""

UNKNOWN_TENANT = "unknown"
"""Stands in when the resolver failed. It matches no tenant, not even itself."""

SEALED_CALL = "call"
"""In a request's `Facts.sealed`, the name of the `Shown` that is kept for an inbox."""

SEALED_CHANGE = "change"
"""In the `Facts.sealed` of `approval.changed`, the name of the old and new values."""

_OF_THE_REQUEST_ALONE = (SEALED_CALL, SEALED_CHANGE, DECISION_REASON, SHADOW_REASON)


class DamagedRow(AuditError):
    def __init__(self, key: str) -> None:
        super().__init__(f"The row of the request with the key {key} is damaged. Run `maf-audit verify`.")


class Shown(NamedTuple):
    """A call as a session holds it and an approver sees it. Anyone can copy or edit that."""

    tool: str | None
    call_id: str | None
    arguments: dict[str, Any]
    note: object = None
    """What we left on the call when we asked about it."""
    hosted: bool = False
    server: str | None = None
    text: str | None = None
    """The JSON that the model wrote, if we have it. Only the spelling of its numbers is used."""

    def as_asked(self) -> dict[str, Any]:
        """What validators and the policy start from. It is in the note if `arguments` are what they made."""
        try:
            return dict(json.loads(self.note["original"]))  # type: ignore[index]
        except (TypeError, LookupError, ValueError, RecursionError):
            return self.arguments

    def digests(self, salt: bytes) -> tuple[str, str | None]:
        """`Request.binding` and `Request.note`. Raises `Undigestible`."""
        names = [self.tool, self.call_id, self.hosted, self.server]
        binding = digest(salt, canonical("binding", names) + canonical("binding", self.arguments))
        return binding, None if self.note is None else digest(salt, canonical("note", self.note))


class Closed(msgspec.Struct, frozen=True):
    at: str
    keeps_call_until: str | None = None
    """None once the sealed call is erased, or if none is kept."""


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """The trusted row of a call that waits for an answer. A session's copy only refers to it."""

    key: str
    """Fingerprint of the ID under which the framework will hand the call back."""
    id_fingerprint: str = msgspec.field(name="request_key")
    """Of the current request's ID. It differs from `key` once the call is asked again."""
    asked: Record = msgspec.field(name="request")
    """The `approval.requested` or `tool.held` record."""
    binding: str
    """Digest of the tool, the arguments and the call ID, as they were shown."""
    note: str | None
    """Digest of `Shown.note`."""
    tenant: str | None
    """Fingerprint of the tenant."""
    policy_version: str | None
    counters: Counters
    round: int = 1
    """How often the call has paused a run."""
    state: State = State.PENDING
    answer: Record | None = None
    """The `approval.granted` or `approval.rejected` record."""
    votes: tuple[Record, ...] = ()
    """The `approval.voted` records."""
    session_still_waits: bool = msgspec.field(name="unheard", default=False)
    """It was closed outside any run, and no run has been sent an answer since."""
    dropped: bool | msgspec.UnsetType = msgspec.UNSET
    """It was voided because its session let it go. Other rows are stored without this field."""
    closed: Closed | msgspec.UnsetType = msgspec.UNSET
    """Not encoded while it is unset, so that a row of an older format encodes as it is stored."""
    change: Record | msgspec.UnsetType = msgspec.UNSET
    """The last `approval.changed` record. Other rows are stored without this field."""

    @staticmethod
    def decode(key: str, body: bytes) -> "Request":
        """Raises `DamagedRow`."""
        try:
            request = _decode(body)
        except DAMAGE:
            raise DamagedRow(key) from None
        if request.key != key or not (request.asked.data.approval and request.asked.data.approval.kind):
            raise DamagedRow(key)
        return request

    @staticmethod
    def opened_by(asked: Record) -> "Request":
        """The first row of a request whose record has a binding."""
        approval, key = asked.data.approval, key_of(asked)
        assert approval and approval.binding and key
        binding, unfit_id = approval.binding, asked.data.gaps.get("request_id")
        id_fingerprint = (unfit_id and unfit_id.sha256) or key
        if approval.request_id:
            id_fingerprint = fingerprint(approval.request_id)
        return Request(
            key=key,
            id_fingerprint=id_fingerprint,
            asked=asked,
            binding=binding.call,
            note=binding.note,
            tenant=binding.tenant,
            policy_version=binding.policy_version,
            counters=binding.counters or Counters(),
            round=binding.round,
        )

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    def pruned(self) -> "Request":
        """All that stays once its records are gone: that its ID is taken, and how it was closed."""
        facts = Facts(correlation=Correlation(FRAMEWORK), approval=Approval(kind=self.kind), gaps={})
        stand_in = Record(
            FORMAT, self.asked.id, "", Event.LOG_PRUNED, None, None, "", "", Span(""), None, None, facts
        )
        return Request(
            key=self.key,
            id_fingerprint="",
            asked=stand_in,
            binding="",
            note=None,
            tenant=None,
            policy_version=None,
            counters=Counters(),
            state=State.EXPIRED if self.is_open else self.state,  # an open one is pruned only when overdue
            dropped=self.dropped,
        )

    def after(self, record: Record) -> "Request":
        state = next_state(self.state, record, self.tally, held=self.is_held)
        assert state is not None, f"{record.event} cannot follow {self.state}"
        if record.event == Event.APPROVAL_CHANGED:
            return replace(self, change=record, votes=())
        if record.event == Event.APPROVAL_VOTED:
            return replace(self, votes=(*self.votes, record))
        if record.event == Event.TOOL_DENIED and state is State.GRANTED and not record.data.halt_id:
            return replace(self, round=self.round + 1)  # the policy failed, and the run pauses again
        if record.event == Event.APPROVAL_VOIDED and record.data.reason == Refusal.DROPPED:
            return replace(self, state=state, dropped=True, closed=self._closed_at(record.time))
        is_answer = record.event in (Event.APPROVAL_GRANTED, Event.APPROVAL_REJECTED)
        # A session knows of what its own run or its own plain response did.
        from_outside = record.run_id is None and "approver" not in record.data.gaps
        return replace(
            self,
            state=state,
            answer=record if is_answer else self.answer,
            session_still_waits=from_outside and state not in TRANSITIONS and not self.terms.waits,
            closed=msgspec.UNSET if state in TRANSITIONS else self._closed_at(record.time),
        )

    def _closed_at(self, time: str) -> Closed:
        if not (self.sealed_call and self.terms.keep_seconds):
            return Closed(time)
        until = datetime.fromisoformat(time) + timedelta(seconds=self.terms.keep_seconds)
        return Closed(time, timestamp(until))

    @property
    def terms(self) -> Approval:
        assert self.asked.data.approval is not None
        return self.asked.data.approval

    @property
    def proposal(self) -> Record:
        """The record of the call as it stands, to which a yes would be."""
        return self.change or self.asked

    @property
    def changed(self) -> Changed | None:
        if not self.proposal.data.approval:
            return None
        return self.proposal.data.approval.changed

    @property
    def id_to_answer(self) -> str | None:
        """Each change has an ID of its own. The session goes on holding the first."""
        if not self.proposal.data.approval:
            return None
        return self.proposal.data.approval.request_id

    @property
    def predates_defaults(self) -> bool:
        """Whether it is of format 1 or 2, whose digests and limits' keys lack a tool's defaults."""
        return self.asked.v == 1

    @property
    def tally(self) -> Tally:
        return Tally.of(self.asked, self.votes)

    @property
    def lacks_votes(self) -> bool:
        return self.state is State.PENDING and bool(self.terms.approvers)

    @property
    def kind(self) -> RequestKind:
        assert self.terms.kind is not None
        return self.terms.kind

    @property
    def is_held(self) -> bool:
        """Whether the call only waits for its batch. Nobody was asked about it."""
        return self.kind == "held"

    @property
    def is_open(self) -> bool:
        return self.state in TRANSITIONS

    @property
    def is_pruned(self) -> bool:
        """If so it is closed, which is the only refusal that can still be told."""
        return self.asked.event == Event.LOG_PRUNED

    @property
    def is_overdue(self) -> bool:
        return self.terms.expires is not None and self.terms.expires <= now()

    @property
    def sealed_call(self) -> str | None:
        """The commitment to the call that is kept for an inbox."""
        return (self.asked.data.sealed or {}).get(SEALED_CALL)

    @property
    def keeps_call_until(self) -> str | None:
        if not isinstance(self.closed, Closed):
            return None
        return self.closed.keeps_call_until

    @property
    def keeps_call(self) -> bool:
        return self.is_open or (self.keeps_call_until or "") > now()

    @property
    def is_due(self) -> bool:
        """Whether it is time to record its expiry, or to erase its call."""
        if self.is_open:
            return self.is_overdue
        return self.keeps_call_until is not None and not self.keeps_call

    @property
    def salt_id(self) -> str:
        return self.asked.data.salt_id or ""

    @property
    def approver(self) -> str | None:
        if self.answer and self.answer.data.approval:
            return self.answer.data.approval.approver
        return None

    @property
    def links(self) -> tuple[Link, ...]:
        if self.is_pruned:
            return ()
        return tuple(record.link for record in (self.asked, self.change, self.answer) if record)

    def was_asked_in(self, session_id: object) -> bool:
        asked, gap = self.asked.session_id, self.asked.data.gaps.get("session_id")
        digest = fingerprint(asked) if asked else gap and gap.sha256
        return isinstance(session_id, str) and fingerprint(session_id) == digest

    # Why a use of this request is refused.

    def closed_because(self) -> Refusal | None:
        if self.dropped is True:
            return Refusal.DROPPED
        return _CLOSED_AS.get(self.state)

    def refuses_tenant(self, tenant: str | None) -> Refusal | None:
        if self.is_pruned:
            return None
        if UNKNOWN_TENANT in (tenant, self.tenant):
            return Refusal.UNKNOWN_TENANT
        if tenant == self.tenant:
            return None
        return Refusal.WRONG_TENANT

    def refuses_id(self, request_id: object) -> Refusal | None:
        is_current = self.is_pruned or fingerprint(str(request_id)) == self.id_fingerprint
        if is_current:
            return None
        return Refusal.STALE

    def refuses_copy(self, shown: Shown, salt: bytes) -> Refusal | None:
        if self.is_pruned:
            return None
        try:
            binding, note = shown.digests(salt)
        except Undigestible:
            return Refusal.ALTERED
        if note != self.note:
            return Refusal.STALE
        if binding == self.binding:
            return None
        return Refusal.ALTERED

    # How later records speak of it.

    def reference(self, approver: str | None = None) -> Approval:
        return Approval(
            request_id=self.terms.request_id,
            kind=self.kind,
            request_record=self.asked.id,
            approver=approver,
            changed=self.changed,
            asked_in_run=self.asked.run_id,
            asked_in_session=self.asked.session_id,
        )

    def facts(self, *, approver: str | None = None, reason: Refusal | None = None) -> Facts:
        """The data of a record about this request: the same call, without the request's decision."""
        approval, why = self.reference(approver), reason and reason.value
        sealed = {
            name: each
            for name, each in (self.proposal.data.sealed or {}).items()
            if name not in _OF_THE_REQUEST_ALONE
        }
        undecided = replace(self.proposal.data, decision=None, shadow=None, recalled=())
        return replace(undecided, approval=approval, reason=why, sealed=sealed or None)

    def answered_by(self, voter: Voter) -> Facts:
        """The data of a named answer."""
        roles = self.tally.named(voter.roles)
        approval = replace(
            self.reference(voter.name), roles=roles, account=voter.account, issuer=voter.issuer
        )
        return replace(self.facts(), approval=approval)

    def plain_answer(self) -> Facts:
        """The data of an answer that came with no name."""
        facts = self.facts()
        return replace(facts, gaps={**facts.gaps, "approver": PLAIN_RESPONSE})

    def authorising(self, facts: Facts) -> Facts:
        """An execution's `facts`, naming this request and the grant that lets it run."""
        grant = self.answer and self.answer.id
        approval = replace(self.reference(self.approver), grant_record=grant, voters=self.tally.voters)
        unnamed = {}
        if self.answer and not self.approver:
            unnamed = {"approver": PLAIN_RESPONSE}
        return replace(facts, approval=approval, gaps=facts.gaps | unnamed)


_decode = msgspec.json.Decoder(Request).decode
