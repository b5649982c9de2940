"""Closing open requests from outside a worker. It needs no key, so that it works in an emergency."""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from maf_audit.evidence.record import Event, now, untraced
from maf_audit.log import request_index
from maf_audit.log.change import Table
from maf_audit.log.database import Location
from maf_audit.log.signing import open_existing
from maf_audit.log.store import Store, read_store
from maf_audit.log.transaction import Transaction, transaction
from maf_audit.state.approvals.table import Request, request_key

_BATCH = 500  # agents wait while a transaction holds the lock


def revoke(location: Location, request_id: str | None, actor: str) -> int:
    """Revoke one request, or with no ID all of them. Returns how many were open.

    Overdue ones are among them, since a worker whose clock is behind could still use those.
    """
    with open_existing(location) as store:
        with store.database.reading():
            every = (Request.decode(body).key for body in store.open_rows(Table.APPROVALS))
            keys = iter(list(every) if request_id is None else [request_key(request_id)])
        return _close_all(store, keys, Event.APPROVAL_REVOKED, actor)


def expire_overdue(location: Location) -> None:
    """Record the expiries that are due, as a worker would. With none due, it only reads."""
    closed = _BATCH
    while closed == _BATCH:
        with read_store(location) as store:
            soonest = request_index.next_due(store.database, _BATCH) if store.head().format > 1 else ()
            keys = [key for due, key in soonest if due <= now()]
        if not keys:
            return
        with open_existing(location) as store:
            closed = _close_all(store, iter(keys), Event.APPROVAL_EXPIRED)


def _close_all(store: Store, keys: Iterator[str], event: Event, actor: str | None = None) -> int:
    count = 0
    while batch := list(islice(keys, _BATCH)):
        with transaction(store) as txn:
            for body in filter(None, (txn.row(Table.APPROVALS, key) for key in batch)):
                request = Request.decode(body)
                if request.is_open and (request.is_overdue or event is not Event.APPROVAL_EXPIRED):
                    _close(txn, request, event, actor)
                    count += 1
    return count


def _close(txn: Transaction, request: Request, event: Event, actor: str | None) -> None:
    asked = request.asked
    record = untraced(event, replace(request.facts(), actor=actor), session_id=asked.session_id)
    span = replace(record.span, links=request.links)
    record = replace(record, span=span, service=asked.service, environment=asked.environment)
    txn.append(record)
    txn.set_row(request.after(record).row())
