"""The table of approvals as the records make it, and how a store's own table differs from that."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from maf_audit.evidence.events import Event
from maf_audit.evidence.record import Record, decode
from maf_audit.log import request_index
from maf_audit.log.schema import Table
from maf_audit.log.scratch import SpillMap
from maf_audit.log.source import StoreSource
from maf_audit.state.approvals.ids import OWN_HANDLE
from maf_audit.state.approvals.request import DamagedRow, Request
from maf_audit.state.approvals.table import State
from maf_audit.state.replay import TableMismatch
from maf_audit.tlog.ranges import Ranges


class _Expected(msgspec.Struct, array_like=True, gc=False):
    """A row, by the records that make it. They are read again only if it is open."""

    request_record: str
    indexes: tuple[int, ...]
    version: int
    is_certain: bool
    """A record with `v` 1 does not say whether its request got a row. Only a move proves that."""
    copies: tuple[int, ...]
    """A hash of each record that the row holds a copy of, so that a closed row costs no reads."""
    state: State = State.PENDING


class RebuiltTable:
    def __init__(self) -> None:
        self._rows = SpillMap(_Expected)

    def open(self, key: str, index: int, asked: Record) -> None:
        approval = asked.data.approval
        if approval and approval.reuses_id:
            taken = self._rows.pop(key)
            if taken:
                self._rows.put(key, replace(taken, state=State.AMBIGUOUS))
        elif _may_have_a_row(asked):
            self._rows.pop(key)
            self._rows.put(key, _Expected(asked.id, (index,), asked.v, asked.v > 1, (_hash(asked),)))

    def move(self, key: str, request_record: str, index: int, record: Record, state: State) -> None:
        row = self._rows.pop(key)
        if row is None:
            return
        if row.request_record == request_record and row.state is not State.AMBIGUOUS:
            row = replace(row, indexes=(*row.indexes, index), state=state, is_certain=True)
            if record.event == Event.APPROVAL_CHANGED:  # earlier changes and votes go
                row.copies = (row.copies[0], _hash(record))
            elif record.event in _ANSWERS:
                row.copies += (_hash(record),)
        self._rows.put(key, row)

    def forget(self, pruned: Ranges) -> None:
        self._rows.discard(lambda row: row.indexes[0] in pruned)

    def differences(self, source: StoreSource, *, pruned: bool) -> Iterator[TableMismatch]:
        """Every row is read, since workers go by a row's body and `approvals revoke` by its columns."""
        for key, state, body in source.store.state_rows(Table.APPROVALS):
            expected = self._rows.pop(key)
            try:
                row = Request.decode(key, body)
            except DamagedRow:
                yield _difference(f"has a damaged row, {key}")
                continue
            if row.state != state:
                yield _difference(f"has a row, {key}, that disagrees with its columns")
            if expected:
                yield from _compare(source, row, expected, pruned=pruned)
            elif row.is_open and not (pruned and row.is_overdue):
                yield _difference(f"holds the request {row.asked.id} open, which the log never had")
            elif not pruned:
                yield _difference(f"has the request {row.asked.id}, which the log never had")
        for missing in self._rows.values():
            if missing.is_certain:
                yield _difference(f"lacks the request {missing.request_record}", missing.indexes[0])
                break
        if source.store.has(Table.REQUEST_INDEX):
            misplaced = request_index.first_difference(source.store.database, source.store.head().format)
            if misplaced:
                yield TableMismatch(
                    f"the index of requests would hide or mistake the one with the key {misplaced}"
                )


def _compare(
    source: StoreSource, row: Request, expected: _Expected, *, pruned: bool
) -> Iterator[TableMismatch]:
    name, first, last = f"the request {row.asked.id}", expected.indexes[0], expected.indexes[-1]
    if row.state is State.AMBIGUOUS and expected.version == 1:  # no record said so
        return
    if row.is_open and (row.asked.id != expected.request_record or expected.state not in _OPEN):
        yield _difference(f"holds {name} open, which the log has closed or never had", last)
    elif row.asked.id != expected.request_record:
        yield _difference(f"has {name} in the place of {expected.request_record}", first)
    elif row.is_open:
        records = [decode(source.body(index)) for index in expected.indexes]
        yield from _compare_open(row, records, first, last, pruned=pruned)
    elif row.state is not expected.state:
        yield _difference(f"has {name} as {row.state}, where the log has it as {expected.state}", last)
    elif expected.version > 1 and not _tells_the_same(row, expected):
        yield _difference(f"tells otherwise of {name} or its answers than the log does", last)


def _tells_the_same(closed: Request, expected: _Expected) -> bool:
    """Lists and the inbox read from a closed row who asked, in which tenant, and who answered."""
    copies = filter(None, (closed.asked, closed.change or None, *closed.votes, closed.answer))
    binding = closed.terms.binding
    return tuple(map(_hash, copies)) == expected.copies and bool(binding and binding.tenant == closed.tenant)


def _hash(record: Record) -> int:
    return hash(_encode(record))


def _compare_open(
    row: Request, records: list[Record], first: int, last: int, *, pruned: bool
) -> Iterator[TableMismatch]:
    asked, *later = records
    name = f"the request {row.asked.id}"
    if asked.v == 1:  # its record lacks the binding
        rebuilt = replace(row, asked=asked, state=State.PENDING, answer=None, votes=())
    else:
        rebuilt = Request.opened_by(asked)
    for record in later:
        rebuilt = rebuilt.after(record)
    # Each failure of the policy adds a round, and pruning keeps no record of those.
    if asked.v == 1 or (pruned and row.round > rebuilt.round):
        rebuilt = replace(rebuilt, round=row.round)
    if row.counters.at_least(rebuilt.counters) == row.counters.at_least(row.counters):
        rebuilt = replace(rebuilt, counters=row.counters)  # the call's siblings may have raised them since

    if (row.state, row.votes, row.answer) != (rebuilt.state, rebuilt.votes, rebuilt.answer):
        yield _difference(f"has another answer to {name} than the log has", last)
    elif row != rebuilt:
        yield _difference(f"has other terms for {name} than the log has", first)


_OPEN = (State.PENDING, State.GRANTED)
_ANSWERS = (Event.APPROVAL_VOTED, Event.APPROVAL_GRANTED, Event.APPROVAL_REJECTED)
_encode = msgspec.json.Encoder(order="deterministic").encode


def _may_have_a_row(asked: Record) -> bool:
    approval, gaps = asked.data.approval, asked.data.gaps
    if approval is None or asked.v > 1:
        return bool(approval and approval.binding)
    if "request_id" in gaps and gaps["request_id"].reason == "reused":
        return False
    return "occurrence_id" not in gaps or (approval.request_id or "").startswith(OWN_HANDLE)


def _difference(what: str, index: int | None = None) -> TableMismatch:
    return TableMismatch(f"the table of approvals {what}", index)
