"""Reading and moving the rows of requests, within an `Attempt`. Each move has its record."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.record import Record
from maf_audit.log.change import Change, Erase, PutRow, RowIs
from maf_audit.log.schema import Table
from maf_audit.log.store import Store
from maf_audit.state.approvals.ids import request_key
from maf_audit.state.approvals.request import STOPPED_WAITING, Closed, DamagedRow, Request
from maf_audit.state.commit import Attempt, Log, commit


async def stored(attempt: Attempt, key: str) -> Request | None:
    body = await attempt.row(Table.APPROVALS, key)
    if body is None:
        return None
    return Request.decode(key, body)


async def read(attempt: Attempt, key: str) -> Request | None:
    """The request as it is now. An overdue one is closed first, so that no clock can reopen it."""
    request = await stored(attempt, key)
    if request and request.is_open and request.is_overdue:
        return move(attempt, request, Event.APPROVAL_EXPIRED, request.facts())
    return request


async def read_again(attempt: Attempt, request: Request) -> Request | None:
    """`request` as it is now, or None if another has taken its place."""
    attempt.guess(Table.APPROVALS, request.key, request.encode())
    current = await read(attempt, request.key)
    if current and current.asked.id == request.asked.id:
        return current
    return None


async def load(log: Log, request_id: object) -> Request | None:
    """`read` by a request's ID, for whoever writes nothing on the strength of it."""
    return await commit(log, partial(read, key=request_key(request_id)))


async def expire(attempt: Attempt, keys: Sequence[str]) -> int:
    """Close those of these requests that are overdue, and return how many that is.

    Of those that closed long enough ago, erase the call.
    """
    await attempt.fetch(Table.APPROVALS, keys)
    for key in keys:
        with suppress(DamagedRow):  # nobody can use it, and `verify` names it
            request = await read(attempt, key)
            if request and request.is_due and isinstance(request.closed, Closed):
                put(attempt, replace(request, closed=Closed(request.closed.at)), request)
    return len(attempt.records)


async def withdraw(attempt: Attempt, keys: Sequence[str]) -> None:
    """Close those of these requests that are open for a call that waited in place."""
    await attempt.fetch(Table.APPROVALS, keys)
    for key in keys:
        request = await read(attempt, key)
        if request and request.is_open and request.terms.waits:
            move(attempt, request, Event.APPROVAL_REVOKED, replace(request.facts(), reason=STOPPED_WAITING))


def move(attempt: Attempt, request: Request, event: Event, facts: Facts) -> Request:
    """Record `event`, and take `request` where that leads."""
    return follow(attempt, request, attempt.note(event, facts, request.links, about=request.asked))


def follow(attempt: Attempt, request: Request, record: Record) -> Request:
    """Take `request` where `record` leads. The caller adds the record."""
    moved = request.after(record)
    put(attempt, moved, request)
    return moved


def put(attempt: Attempt, request: Request, before: Request | None) -> None:
    """The call that is sealed for an inbox goes when its request is replaced, or keeps it no longer."""
    attempt.put(Table.APPROVALS, request.key, request.state.value, request.encode())
    sealed_call = before.sealed_call if before else None
    if sealed_call and not (request.keeps_call and request.sealed_call == sealed_call):
        attempt.effects.append(Erase(sealed_call))


def session_told(request: Request) -> Change:
    """Notes that the session has been sent an answer. If another copy of it was first, this does nothing."""
    told = replace(request, session_still_waits=False)
    row = PutRow(Table.APPROVALS, told.key, told.state.value, told.encode())
    return Change((), [row], [RowIs(Table.APPROVALS, request.key, request.encode())])


def open_requests(store: Store, damaged: Callable[[DamagedRow], object]) -> Iterator[Request]:
    """Those that are pending or granted. One damaged row must not hide the others."""
    for key, _, body in store.open_rows(Table.APPROVALS):
        try:
            yield Request.decode(key, body)
        except DamagedRow as error:
            damaged(error)
