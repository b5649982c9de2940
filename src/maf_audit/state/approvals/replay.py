"""Replaying requests by their table: each execution spends the one grant of its own request."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

import msgspec

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Approval, Changed
from maf_audit.evidence.identity import fingerprint
from maf_audit.evidence.record import Record
from maf_audit.evidence.terms import asks_no_more
from maf_audit.log.scratch import SpillMap
from maf_audit.log.source import StoreSource
from maf_audit.state.approvals.ids import key_of
from maf_audit.state.approvals.rebuilding import RebuiltTable
from maf_audit.state.approvals.table import TRANSITIONS, State, next_state
from maf_audit.state.approvals.votes import Tally, Voter
from maf_audit.state.replay import Fail, Replay, Rule, TableMismatch
from maf_audit.tlog.ranges import Ranges

_NO_APPROVAL = Approval()
_UNCHANGED = Changed((), ())
_STALL = timedelta(minutes=1)

_Action = tuple[str | None, str | None]


class OpenRequest(msgspec.Struct, array_like=True, gc=False):
    """A request that can still be granted or spent."""

    id: str
    indexes: tuple[int, ...]
    """Its own, then its changes' and votes', then its grant's."""
    key: str | None
    held: bool
    action: _Action
    expires: str | None
    tally: Tally
    tenant: str | None
    state: State = State.PENDING
    grant: str | None = None
    approver: str | None = None
    editable: tuple[str, ...] = ()
    """With those arguments that were changed before it was made."""
    changed: Changed | None = None

    def is_about(self, record: Record) -> bool:
        """Whether `record` is about the call as it stands, and says the same of its changes."""
        changed = (record.data.approval or _NO_APPROVAL).changed
        return (self.action, self.changed) == (_action(record, self.held), changed)

    @property
    def awaits_yes_of(self) -> str | None:
        """A change is written with its author's yes, which a passkey may sign."""
        is_fresh = self.changed and self.changed.number and not self.tally.votes
        if self.changed and is_fresh:
            return self.changed.by[-1]
        return None


class ApprovalsReplay(Replay):
    """What is closed can never be used again, so the rules need only what is open."""

    def __init__(self, fail: Fail, *, rebuilds: bool) -> None:
        super().__init__(fail, rebuilds=rebuilds)
        self.requests = SpillMap(OpenRequest)
        self._running = SpillMap(tuple[int, ...])
        """By the ID of each approved start that has no end, the indexes of its request and grant."""
        self._table = RebuiltTable() if rebuilds else None
        self._restored_at = -1

    def rules(self) -> Mapping[str, Rule]:
        return {
            **{event: self._close for moves in TRANSITIONS.values() for event in moves},
            Event.APPROVAL_REQUESTED: self._request,
            Event.TOOL_HELD: self._request,
            Event.APPROVAL_CHANGED: self._change,
            Event.APPROVAL_VOTED: self._vote,
            Event.APPROVAL_GRANTED: self._grant,
            Event.APPROVAL_FORWARDED: self._spend,
            Event.TOOL_STARTED: self._start,
            Event.TOOL_COMPLETED: self._end,
            Event.TOOL_FAILED: self._end,
            Event.LOG_RESTORED: self._restore,
        }

    def forget(self, pruned: Ranges) -> None:
        self.requests.discard(lambda request: request.indexes[0] in pruned)
        self._running.discard(lambda indexes: indexes[0] in pruned)
        if self._table:
            self._table.forget(pruned)

    def open_indexes(self, at: str) -> Iterator[int]:
        for request in self.requests.values():
            if request.expires is None or request.expires >= at:
                yield from request.indexes
        for indexes in self._running.values():
            yield from indexes

    def continues(self, record: Record) -> Iterator[int]:
        approval = record.data.approval or _NO_APPROVAL
        for named in filter(None, (approval.request_record, approval.replaces)):
            request = self.requests.get(named)
            if request:
                yield request.indexes[0]

    def differences(self, source: StoreSource, *, pruned: bool) -> Iterator[TableMismatch]:
        assert self._table
        return self._table.differences(source, pruned=pruned)

    def _start(self, index: int, record: Record) -> None:
        approval = record.data.approval
        if not (approval and (approval.request_record or approval.grant_record or approval.approver)):
            return
        indexes = self._spend(index, record)
        if indexes:
            self._running.put(record.id, indexes)

    def _end(self, index: int, record: Record) -> None:
        if record.data.approval:
            self._running.pop(record.data.start_id or "")

    def _restore(self, index: int, record: Record) -> None:
        self._restored_at = index

    def _moved(self, request: OpenRequest, index: int, record: Record, state: State) -> None:
        if self._table and request.key:
            self._table.move(request.key, request.id, index, record, state)

    def _request(self, index: int, record: Record) -> None:
        approval = record.data.approval or _NO_APPROVAL
        earlier = None
        if approval.replaces:
            earlier = self.requests.pop(approval.replaces)
        if earlier and earlier.changed and not asks_no_more(earlier.tally.terms, approval.approvers):
            self.wrong(index, record, f"asks less for a changed call than record {earlier.indexes[0]} did")
        if self.requests.pop(record.id):
            self.wrong(index, record, "repeats the ID of an earlier request")
        held = record.event == Event.TOOL_HELD
        action, tally = _action(record, held), Tally.of(record)
        key, tenant = key_of(record), _tenant(record)
        request = OpenRequest(record.id, (index,), key, held, action, approval.expires, tally, tenant)
        request.changed = approval.changed
        request.editable = approval.editable + (approval.changed.names if approval.changed else ())
        self.requests.put(record.id, request)
        if self._table and key:
            self._table.open(key, index, record)

    def _change(self, index: int, record: Record) -> None:
        approval = record.data.approval or _NO_APPROVAL
        request = self.requests.pop(approval.request_record or "")
        if request is None:
            self.wrong(index, record, "changes a request that is not on record, or is closed")
            return
        asked, author = f"record {request.indexes[0]}", Voter.of(record)
        changed, before = approval.changed or _UNCHANGED, request.changed or _UNCHANGED
        if next_state(request.state, record, held=request.held) is None:
            self.wrong(index, record, f"changes the request in {asked}, which no longer waits for an answer")
        elif not request.editable or set(changed.names) - set(request.editable):
            self.wrong(index, record, f"changes an argument that {asked} does not list as editable")
        elif not author.name or request.tally.refuses(author, approved=False):
            self.wrong(index, record, f"is a change by someone who may not answer {asked}")
        elif (changed.by, changed.number) != ((*before.by, author.name), before.number + 1):
            self.wrong(index, record, "misstates who changed the call, or how often")
        elif (record.data.tool, _tenant(record)) != (request.action[0], request.tenant):
            self.wrong(index, record, f"is for another tool or tenant than {asked}")
        else:
            request.indexes += (index,)
            request.action, request.changed = _action(record, request.held), changed
            request.tally = msgspec.structs.replace(request.tally, votes=())
            self._moved(request, index, record, State.PENDING)
        self.requests.put(request.id, request)

    def _vote(self, index: int, record: Record) -> None:
        request = self.requests.pop((record.data.approval or _NO_APPROVAL).request_record or "")
        if request is None:
            self.wrong(index, record, "is a vote on a request that is not on record, or is closed")
            return
        asked = f"record {request.indexes[0]}"
        if next_state(request.state, record, request.tally, held=request.held) is None:
            self.wrong(index, record, f"is a vote that does not count under the terms of {asked}")
        elif record.data.assertion and not request.tally.needs_passkey:  # its fellow votes would need none
            self.wrong(index, record, f"has a passkey's signature, which {asked} did not ask for")
        elif not request.is_about(record):
            self.wrong(index, record, f"is a vote for another action than {asked} asked for")
        elif request.tenant != _tenant(record):
            self.wrong(index, record, f"is a vote in another tenant than that of {asked}")
        elif request.awaits_yes_of not in (None, Voter.of(record).name):
            self.wrong(index, record, "follows a change that lacks the yes of whoever made it")
        else:
            request.indexes += (index,)
            request.tally = request.tally.after(record)
            self._moved(request, index, record, State.PENDING)
        self.requests.put(request.id, request)

    def _grant(self, index: int, record: Record) -> None:
        approval = record.data.approval or _NO_APPROVAL
        request = self.requests.pop(approval.request_record or "")
        if request is None:
            self.wrong(index, record, "grants a request that is not on record, or is closed")
            return
        state = next_state(request.state, record, request.tally, held=request.held)
        voters = request.tally.voters
        if state is None and request.tally.by_the_rules_of(record).missing:
            self.wrong(index, record, f"grants without the votes that record {request.indexes[0]} asked for")
        elif state is None:
            what = "again what record {} granted"
            if request.held:
                what = "what record {} only held back"
            self.wrong(index, record, "grants " + what.format(request.indexes[-1]))
        elif approval.voters != voters or (voters and approval.approver != voters[-1]):
            self.wrong(index, record, "names other approvers than those who voted")
        elif not request.is_about(record):
            self.wrong(index, record, f"grants another action than record {request.indexes[0]} asked for")
        elif request.awaits_yes_of not in (None, approval.approver):
            self.wrong(index, record, "follows a change that lacks the yes of whoever made it")
        else:
            request.indexes += (index,)
            request.state, request.grant, request.approver = state, record.id, approval.approver
            self._moved(request, index, record, state)
        self.requests.put(request.id, request)

    def _spend(self, index: int, record: Record) -> tuple[int, ...]:
        approval = record.data.approval or _NO_APPROVAL
        request = self.requests.pop(approval.request_record or "")
        if request is None:
            self.wrong(index, record, "uses a request that is not on record, or is already spent or closed")
            return ()
        self._moved(request, index, record, State.SPENT)
        asked = f"record {request.indexes[0]}"
        if next_state(request.state, record, request.tally, held=request.held) is None:
            self.wrong(index, record, f"uses the request in {asked}, which nobody granted")
        elif (approval.grant_record, approval.approver, approval.voters) != (
            request.grant,
            request.approver,
            request.tally.voters,
        ):
            self.wrong(index, record, f"names another grant or approver than the request in {asked} got")
        elif not request.is_about(record):
            self.wrong(index, record, f"is another action than {asked} asked for")
        elif request.tenant != _tenant(record):
            self.wrong(index, record, f"uses the request in {asked}, which is another tenant's")
        elif request.expires and record.time > request.expires and _is_late(record.time, request.expires):
            self.wrong(index, record, f"uses the request in {asked} after it expired")
        elif request.indexes[0] < self._restored_at:
            self.wrong(index, record, f"uses the request in {asked}, from before the log was restored")
        return request.indexes

    def _close(self, index: int, record: Record) -> None:
        """Closing allows nothing, so its request may even have been pruned. Only a signature is checked."""
        approval = record.data.approval
        request = None
        if approval and approval.request_record:
            request = self.requests.pop(approval.request_record)
        named_no = record.event == Event.APPROVAL_REJECTED and approval and approval.approver
        if request and named_no and request.tally.needs_passkey and not record.data.assertion:
            self.wrong(
                index, record, f"lacks the passkey's signature that record {request.indexes[0]} asked for"
            )
        if request is None:
            return
        state = next_state(request.state, record, request.tally, held=request.held)
        if state:
            self._moved(request, index, record, state)
        if state is request.state:
            self.requests.put(request.id, request)


def _is_late(time: str, expires: str) -> bool:
    """A worker reads its clock for the check, and again for the record. It may have stalled in between."""
    try:
        return datetime.fromisoformat(time) - datetime.fromisoformat(expires) > _STALL
    except (ValueError, TypeError):
        return True


def _action(record: Record, held: bool) -> _Action:
    """What an approval is for. Identities are salted for each occurrence, so they name the call too.

    Nobody saw a held call, so the policy may yet transform it. Only its salt says that it is the same call.
    """
    facts = record.data
    if held:
        return facts.tool, facts.salt_id
    return facts.tool, facts.correlation.enforced_identity if facts.correlation else None


def _tenant(record: Record) -> str | None:
    """Its digest, which is there even if the name was not fit for a record."""
    host, gap = record.data.host, record.data.gaps.get("host.tenant")
    if host and host.tenant:
        return fingerprint(host.tenant)
    return gap.sha256 if gap else None
