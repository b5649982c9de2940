"""Whether the records tell a story that can be true: ends follow starts, and executions their approvals."""

from collections.abc import Callable, Iterator

import msgspec

from maf_audit.evidence.record import Approval, Correlation, Record
from maf_audit.log.spill import SpillMap
from maf_audit.review.ranges import Ranges

_START_OF = {"run.finished": "run.started", "tool.completed": "tool.started", "tool.failed": "tool.started"}
_NO_APPROVAL = Approval()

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


class Request(msgspec.Struct, array_like=True, gc=False):
    """A request that can still be granted or spent."""

    id: str
    indexes: tuple[int, ...]
    """Its own, then its grant's."""
    held: bool
    action: _Action
    expires: str | None
    grant: str | None = None
    approver: str | None = None


class Meaning:
    """Reads records in order, and remembers only what is open. What is closed can never be used again."""

    def __init__(self, fail: Callable[[str, int], None]) -> None:
        self.starts = SpillMap(Start)
        self.requests = SpillMap(Request)
        self._fail = fail
        self._rules = {
            "run.started": self._start,
            "tool.started": self._start,
            **dict.fromkeys(_START_OF, self._end),
            "approval.requested": self._request,
            "tool.held": self._request,
            "approval.granted": self._grant,
            "approval.forwarded": self._spend,
            "tool.denied": self._close,
            "approval.rejected": self._close,
            "approval.revoked": self._close,
            "log.pruned": self._forget,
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
        held = record.event == "tool.held"
        request = Request(record.id, (index,), held, _action(record, held), approval.expires)
        self.requests.put(record.id, request)

    def _grant(self, index: int, record: Record) -> None:
        approval = record.data.approval or _NO_APPROVAL
        request = self.requests.pop(approval.request_record or "")
        if request is None:
            self._wrong(index, record, "grants a request that is not on record, or is closed")
            return
        if request.grant:
            self._wrong(index, record, f"grants again what record {request.indexes[1]} granted")
        elif request.action != _action(record, request.held):
            self._wrong(index, record, f"grants another action than record {request.indexes[0]} asked for")
        else:
            request.indexes += (index,)
            request.grant, request.approver = record.id, approval.approver
        self.requests.put(request.id, request)

    def _spend(self, index: int, record: Record) -> tuple[int, ...]:
        approval = record.data.approval or _NO_APPROVAL
        request = self.requests.pop(approval.request_record or "")
        if request is None:
            self._wrong(index, record, "uses a request that is not on record, or is already spent or closed")
            return ()
        asked = f"record {request.indexes[0]}"
        if not (request.grant or request.held):
            self._wrong(index, record, f"uses the request in {asked}, which nobody granted")
        elif (approval.grant_record, approval.approver) != (request.grant, request.approver):
            self._wrong(index, record, f"names another grant or approver than the request in {asked} got")
        elif request.action != _action(record, request.held):
            self._wrong(index, record, f"is another action than {asked} asked for")
        return request.indexes

    def _close(self, index: int, record: Record) -> None:
        if (approval := record.data.approval) and approval.request_record:
            self.requests.pop(approval.request_record)

    def _forget(self, index: int, record: Record) -> None:
        """Only what is over gets pruned. If it looks open, the record that closed it was dropped first."""
        listed = Ranges(record.data.pruning.ranges if record.data.pruning else ())
        self.starts.discard(lambda start: start.index in listed)
        self.requests.discard(lambda request: request.indexes[0] in listed)

    def _wrong(self, index: int, record: Record, what: str) -> None:
        self._fail(f"record {index} ({record.event}) {what}", index)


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
