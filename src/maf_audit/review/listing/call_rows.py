"""One row for each call, from records in the order of the log, in constant memory.

Records join only by naming each other. So a call that middleware tried twice has two rows, each with its
own arguments, and a sum over the rows is a sum over what ran.
"""

from collections.abc import Iterator

import msgspec

from maf_audit.evidence.record import ASKED, RECORDED, Event, Record, Values, decode, lookup
from maf_audit.log.scratch import SpillMap
from maf_audit.log.sealed import Unsealed
from maf_audit.review.calls import Call
from maf_audit.review.phrases import kind_of
from maf_audit.review.sources import LoggedRecord
from maf_audit.state.approvals.table import State, next_state

IN_MEMORY = 1000
"""Open calls, and rows. More wait in a temporary file."""

_OPENING = (Event.TOOL_STARTED, Event.APPROVAL_REQUESTED, Event.TOOL_HELD)
_ANSWERING = (Event.APPROVAL_VOTED, Event.APPROVAL_GRANTED)
_WITHOUT_EFFECT = (Event.APPROVAL_REFUSED, Event.APPROVAL_DEFERRED)

_Stored = list[tuple[int, bytes]]


class CallJoiner:
    def __init__(self) -> None:
        self._open = SpillMap(_Stored, IN_MEMORY)
        """By the ID of the start or request that the call's next record will name."""
        self._latest: LoggedRecord | None = None
        """Most calls end before the next begins, and then their start need not be decoded again."""

    def add(self, position: int, record: Record, body: bytes) -> Call | None:
        """Take a record of a call. Returns a call of which no more can come."""
        if record.event in _WITHOUT_EFFECT:
            return None
        step, approval = LoggedRecord(position, record, lookup(record), body), record.data.approval
        named = record.data.start_id or (approval and (approval.replaces or approval.request_record))
        earlier = (named and self._open.pop(named)) or []
        if record.event in _OPENING:
            key = record.id
        elif named and (record.event in _ANSWERING or (earlier and _leaves_open(record))):
            key = named
        else:
            return Call([*map(self._decoded, earlier), step])
        displaced = self._open.pop(key)  # only in a log that repeats an ID
        self._open.put(key, [*earlier, (position, body)])
        self._latest = step
        return Call([*map(self._decoded, displaced)]) if displaced else None

    def unfinished(self) -> Iterator[Call]:
        return (Call([*map(self._decoded, stored)]) for stored in self._open.values())

    def _decoded(self, stored: tuple[int, bytes]) -> LoggedRecord:
        position, body = stored
        if self._latest and self._latest.body is body:
            return self._latest
        record = decode(body)
        return LoggedRecord(position, record, lookup(record), body)


def _leaves_open(record: Record) -> bool:
    return next_state(State.GRANTED, record) is State.GRANTED


def _texts(values: Values | None) -> dict[str, bytes]:
    return {name: bytes(text) for name, text in values.items()} if values else {}


class Arguments(msgspec.Struct, frozen=True, array_like=True):
    """What one record says of a call's arguments. Each is by its dotted name, and values are JSON."""

    values: dict[str, bytes]
    before_transform: dict[str, bytes]
    missing: dict[str, str]
    """Why a value that the policy names is not among `values`: a gap's reason, `sealed` or `erased`."""

    @staticmethod
    def of(record: Record, unsealed: Unsealed | None = None) -> "Arguments":
        facts = record.data
        values, before, missing = _texts(facts.recorded), _texts(facts.asked), {}
        for name, gap in facts.gaps.items():
            if name.startswith(RECORDED):
                missing[name.removeprefix(RECORDED)] = gap.reason
        for name in facts.sealed or ():
            opening = unsealed.get(name) if unsealed else None
            if name.startswith(RECORDED) and opening:
                values[name.removeprefix(RECORDED)] = opening.text
            elif name.startswith(RECORDED):
                missing[name.removeprefix(RECORDED)] = "sealed" if unsealed is None else "erased"
            elif name.startswith(ASKED) and opening:
                before[name.removeprefix(ASKED)] = opening.text
        return Arguments(values, before, missing)

    def texts(self) -> list[str]:
        """In words, such as `amount=20 (asked 50)` and `iban (sealed)`."""
        before = {name: f" (asked {text.decode()})" for name, text in self.before_transform.items()}
        return [
            *(f"{name}={text.decode()}{before.get(name, '')}" for name, text in self.values.items()),
            *(f"{name} ({reason}){before.get(name, '')}" for name, reason in self.missing.items()),
        ]


class CallRow(msgspec.Struct, frozen=True, array_like=True):
    """docs/calls.md describes the columns."""

    asked: str
    ran: str | None
    session: str | None
    user: str | None
    tenant: str | None
    tool: str | None
    arguments: Arguments
    decision: str | None
    rule: str | None
    policy_version: str | None
    approvers: tuple[str, ...]
    outcome: str
    attempt: int
    occurrence_id: str | None
    record: str
    index: int

    @staticmethod
    def of(call: Call, arguments: Arguments) -> "CallRow":
        first, decision = call.steps[0], call.decision
        kind = kind_of(decision) if decision else None
        return CallRow(
            asked=first.record.time,
            ran=call.ran_at,
            session=first.columns.session_id,
            user=call.user,
            tenant=call.tenant,
            tool=call.tool,
            arguments=arguments,
            decision=f"would_{kind}" if decision and not decision.enforced and kind != "allow" else kind,
            rule=decision.rule if decision else None,
            policy_version=decision.policy_version if decision else None,
            approvers=call.approvers,
            outcome=call.outcome,
            attempt=call.proposal.data.attempt,
            occurrence_id=first.columns.occurrence_id,
            record=first.record.id,
            index=first.position,
        )
