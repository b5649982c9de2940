"""Whether the records can be true, and whether a database's other tables agree with them.

`Replay` holds that ends follow starts, and executions their approvals. `StoreChecks` covers what writers and
`prove` rely on and no key signs: the head, the stored tree and the table of approvals.
"""

from collections.abc import Callable, Iterator
from datetime import datetime, timedelta

import msgspec

from maf_audit.evidence.identity import fingerprint
from maf_audit.evidence.record import Approval, Correlation, Event, Record, decode
from maf_audit.log.id_index import IndexCheck
from maf_audit.log.schema import STORED_LEVEL
from maf_audit.log.scratch import SpillMap
from maf_audit.log.source import StoreSource
from maf_audit.review.check.verification import Verification, records_text
from maf_audit.state.approvals.table import TRANSITIONS, Request, State, next_state
from maf_audit.state.approvals.votes import Tally
from maf_audit.tlog.merkle import Frontier
from maf_audit.tlog.note import Verifier
from maf_audit.tlog.ranges import Ranges

_START_OF: dict[str, str] = {
    Event.RUN_FINISHED: Event.RUN_STARTED,
    Event.TOOL_COMPLETED: Event.TOOL_STARTED,
    Event.TOOL_FAILED: Event.TOOL_STARTED,
}
_NO_APPROVAL = Approval()
_STALL = timedelta(minutes=1)

_Call = tuple[str | None, str | None, Correlation | None, Approval | None]
_Action = tuple[str | None, str | None]


class Start(msgspec.Struct, array_like=True, gc=False):
    """A start that waits for its end."""

    id: str
    index: int
    event: str
    call: _Call
    needs: tuple[int, ...]
    """The indexes of the request and grant that it spent."""


class OpenRequest(msgspec.Struct, array_like=True, gc=False):
    """A request that can still be granted or spent."""

    id: str
    indexes: tuple[int, ...]
    """Its own, then its votes', then its grant's."""
    held: bool
    action: _Action
    expires: str | None
    tally: Tally
    tenant: str | None
    state: State = State.PENDING
    grant: str | None = None
    approver: str | None = None


class Replay:
    """Reads records in order, and remembers only what is open. What is closed can never be used again."""

    def __init__(self, fail: Callable[[str, int], None]) -> None:
        self.starts = SpillMap(Start)
        self.requests = SpillMap(OpenRequest)
        self._fail = fail
        self._rules: dict[str, Callable[[int, Record], object]] = {
            **{event: self._close for moves in TRANSITIONS.values() for event in moves},
            Event.RUN_STARTED: self._start,
            Event.TOOL_STARTED: self._start,
            **dict.fromkeys(_START_OF, self._end),
            Event.APPROVAL_REQUESTED: self._request,
            Event.TOOL_HELD: self._request,
            Event.APPROVAL_VOTED: self._vote,
            Event.APPROVAL_GRANTED: self._grant,
            Event.APPROVAL_FORWARDED: self._spend,
            Event.LOG_PRUNED: self._forget,
        }

    def read(self, index: int, record: Record) -> None:
        if rule := self._rules.get(record.event):
            rule(index, record)

    def open_indexes(self, at: str) -> Iterator[int]:
        """The records that one written after the time `at` could still depend on."""
        for request in self.requests.values():
            if request.expires is None or request.expires >= at:
                yield from request.indexes
        for start in self.starts.values():
            yield from (start.index, *start.needs)

    def _start(self, index: int, record: Record) -> None:
        needs: tuple[int, ...] = ()
        facts = record.data
        approval = facts.approval or _NO_APPROVAL
        if approval is not _NO_APPROVAL and (
            approval.request_record or approval.grant_record or approval.approver
        ):
            needs = self._spend(index, record)
        if (decision := facts.decision) and decision.enforced and decision.outcome != "allow":
            if decision.outcome == "deny":
                self._wrong(index, record, "starts what its own decision denies")
            elif not approval.grant_record:
                self._wrong(index, record, "needed an approval and names no grant")
        if self.starts.pop(record.id):
            self._wrong(index, record, "repeats the ID of an earlier start")
        self.starts.put(record.id, Start(record.id, index, record.event, _call(record), needs))

    def _end(self, index: int, record: Record) -> None:
        start = self.starts.pop(record.data.start_id or "")
        if start is None:
            self._wrong(index, record, "ends a start that is not on record, or that has already ended")
        elif start.event != _START_OF[record.event] or start.call != _call(record):
            self._wrong(
                index, record, f"differs from its start, record {start.index}, in run, call or approval"
            )

    def _request(self, index: int, record: Record) -> None:
        approval = record.data.approval or _NO_APPROVAL
        if approval.replaces:
            self.requests.pop(approval.replaces)
        if self.requests.pop(record.id):
            self._wrong(index, record, "repeats the ID of an earlier request")
        held = record.event == Event.TOOL_HELD
        action, tally = _action(record, held), Tally.of(record)
        request = OpenRequest(record.id, (index,), held, action, approval.expires, tally, _tenant(record))
        self.requests.put(record.id, request)

    def _vote(self, index: int, record: Record) -> None:
        request = self.requests.pop((record.data.approval or _NO_APPROVAL).request_record or "")
        if request is None:
            self._wrong(index, record, "is a vote on a request that is not on record, or is closed")
            return
        asked = f"record {request.indexes[0]}"
        if next_state(request.state, record, request.tally, held=request.held) is None:
            self._wrong(index, record, f"is a vote that does not count under the terms of {asked}")
        elif record.data.assertion and not request.tally.needs_passkey:  # its fellow votes would need none
            self._wrong(index, record, f"has a passkey's signature, which {asked} did not ask for")
        elif request.action != _action(record, request.held):
            self._wrong(index, record, f"is a vote for another action than {asked} asked for")
        elif request.tenant != _tenant(record):
            self._wrong(index, record, f"is a vote in another tenant than that of {asked}")
        else:
            request.indexes += (index,)
            request.tally = request.tally.after(record)
        self.requests.put(request.id, request)

    def _grant(self, index: int, record: Record) -> None:
        approval = record.data.approval or _NO_APPROVAL
        request = self.requests.pop(approval.request_record or "")
        if request is None:
            self._wrong(index, record, "grants a request that is not on record, or is closed")
            return
        state, voters = (
            next_state(request.state, record, request.tally, held=request.held),
            request.tally.voters,
        )
        if state is None and request.tally.missing:
            self._wrong(index, record, f"grants without the votes that record {request.indexes[0]} asked for")
        elif state is None:
            what = "what record {} only held back" if request.held else "again what record {} granted"
            self._wrong(index, record, "grants " + what.format(request.indexes[-1]))
        elif approval.voters != voters or (voters and approval.approver != voters[-1]):
            self._wrong(index, record, "names other approvers than those who voted")
        elif request.action != _action(record, request.held):
            self._wrong(index, record, f"grants another action than record {request.indexes[0]} asked for")
        else:
            request.indexes += (index,)
            request.state, request.grant, request.approver = state, record.id, approval.approver
        self.requests.put(request.id, request)

    def _spend(self, index: int, record: Record) -> tuple[int, ...]:
        approval = record.data.approval or _NO_APPROVAL
        request = self.requests.pop(approval.request_record or "")
        if request is None:
            self._wrong(index, record, "uses a request that is not on record, or is already spent or closed")
            return ()
        asked = f"record {request.indexes[0]}"
        if next_state(request.state, record, request.tally, held=request.held) is None:
            self._wrong(index, record, f"uses the request in {asked}, which nobody granted")
        elif (approval.grant_record, approval.approver, approval.voters) != (
            request.grant,
            request.approver,
            request.tally.voters,
        ):
            self._wrong(index, record, f"names another grant or approver than the request in {asked} got")
        elif request.action != _action(record, request.held):
            self._wrong(index, record, f"is another action than {asked} asked for")
        elif request.tenant != _tenant(record):
            self._wrong(index, record, f"uses the request in {asked}, which is another tenant's")
        elif request.expires and record.time > request.expires and _is_late(record.time, request.expires):
            self._wrong(index, record, f"uses the request in {asked} after it expired")
        return request.indexes

    def _close(self, index: int, record: Record) -> None:
        """Closing allows nothing, so its request may even have been pruned. Only a signature is checked."""
        approval = record.data.approval
        request = self.requests.pop(approval.request_record) if approval and approval.request_record else None
        named_no = record.event == Event.APPROVAL_REJECTED and approval and approval.approver
        if request and named_no and request.tally.needs_passkey and not record.data.assertion:
            self._wrong(
                index, record, f"lacks the passkey's signature that record {request.indexes[0]} asked for"
            )
        if request and next_state(request.state, record, request.tally, held=request.held) is request.state:
            self.requests.put(request.id, request)

    def _forget(self, index: int, record: Record) -> None:
        """Only what is over gets pruned. If it looks open, the record that closed it was dropped first."""
        listed = Ranges(record.data.pruning.ranges if record.data.pruning else ())
        self.starts.discard(lambda start: start.index in listed)
        self.requests.discard(lambda request: request.indexes[0] in listed)

    def _wrong(self, index: int, record: Record, what: str) -> None:
        self._fail(f"record {index} ({record.event}) {what}", index)


def _is_late(time: str, expires: str) -> bool:
    """A worker reads its clock for the check, and again for the record. It may have stalled in between."""
    try:
        return datetime.fromisoformat(time) - datetime.fromisoformat(expires) > _STALL
    except (ValueError, TypeError):
        return True


def _call(record: Record) -> _Call:
    """What an end repeats of its start."""
    facts = record.data
    return record.run_id, facts.tool, facts.correlation, facts.approval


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
    return fingerprint(host.tenant) if host and host.tenant else gap.sha256 if gap else None


class _Row(msgspec.Struct):
    key: str
    state: State = State.PENDING


_decode_row = msgspec.json.Decoder(_Row).decode


class StoreChecks:
    """Compares what a database derives from its records with what the verifier derived from them."""

    def __init__(self, source: StoreSource, result: Verification) -> None:
        self._source = source
        self._result = result
        self._levels: dict[int, Iterator[tuple[int, bytes]]] = {}
        self._agrees = True
        self.ids = IndexCheck(source.store)

    def check_subtrees(self, index: int, completed: list[bytes]) -> None:
        """Compare the subtrees that the record at `index` completes. The lowest one places a change best."""
        for level, node in enumerate(completed[STORED_LEVEL - 1 :], STORED_LEVEL):
            if level not in self._levels:
                self._levels[level] = self._source.subtrees(level)
            if self._agrees and next(self._levels[level], None) != (index >> level, node):
                self._agrees, first = False, index + 1 - (1 << level)
                self._result.fail(
                    "store", f"the stored tree differs from {records_text(first, index + 1)}", first
                )

    def check_head(self, tree: Frontier, key: Verifier) -> None:
        head = self._source.store.head()
        if head.tree.size != tree.size:
            message = f"the database's head counts {head.tree.size:,} records, and there are {tree.size:,}"
            self._result.fail("store", message, min(head.tree.size, tree.size))
        elif self._agrees and head.tree.hashes != tree.hashes:
            self._result.fail("store", "the database's head is not that of its records")
        if head.key != key:
            self._result.fail("store", f"the database's key is {head.key}, where {key} is expected")

    def check_index(self) -> None:
        if (index := self.ids.first_hidden()) is not None:
            self._result.fail("store", f"the index of IDs would hide record {index} from a lookup", index)

    def check_approvals(self, replay: Replay) -> None:
        """An approval that the table holds open could be spent, so the log must hold it open too.

        Every row is read, since workers go by a row's body and `approvals revoke` by its columns.
        """
        for key, state, body in self._source.approvals():
            try:
                row = _decode_row(body)
                pending = Request.decode(body) if row.state in TRANSITIONS else None
            except (ValueError, TypeError, RecursionError):
                self._fail(f"has a damaged row, {key}")
                continue
            if (row.key, row.state) != (key, state):
                self._fail(f"has a row, {key}, that disagrees with its columns")
            # An expired one can do no harm, and its records may have been pruned.
            if pending and not (pending.asked.data.approval and pending.is_overdue):
                self._check_open(pending, replay.requests.pop(pending.asked.id))

    def _check_open(self, pending: Request, request: OpenRequest | None) -> None:
        name = f"the request {pending.asked.id}"
        if request is None:
            self._fail(f"holds {name} open, which the log has closed or never had, or holds it twice")
            return
        asked, *answers = map(self._record, request.indexes)
        if pending.asked != asked:
            self._fail(f"has other terms for {name} than the log has", request.indexes[0])
        elif (pending.state, [*pending.votes, *filter(None, [pending.answer])]) != (request.state, answers):
            self._fail(f"has another answer to {name} than the log has", request.indexes[-1])

    def _record(self, index: int) -> Record:
        return decode(self._source.body(index))

    def _fail(self, what: str, index: int | None = None) -> None:
        self._result.fail("store", f"the table of approvals {what}", index)
