"""An operator's withdrawal of open requests. It needs no key, so that it works in an emergency."""

from itertools import islice

from msgspec.structs import replace

from maf_audit.approvals.table import Request, request_key
from maf_audit.evidence.record import Event, untraced
from maf_audit.log.change import Table
from maf_audit.log.database import Location
from maf_audit.log.signing import open_existing
from maf_audit.log.transaction import Transaction, transaction

_BATCH = 500  # agents wait while a transaction holds the lock


def revoke(location: Location, request_id: str | None, actor: str) -> int:
    """Revoke one request, or with no ID all of them. Returns how many were open.

    Overdue ones are among them, since a worker whose clock is behind could still use those.
    """
    with open_existing(location) as store:
        with store.database.reading():
            every = (Request.decode(body).key for body in store.open_rows(Table.APPROVALS))
            keys = iter(list(every) if request_id is None else [request_key(request_id)])
        count = 0
        while batch := list(islice(keys, _BATCH)):
            with transaction(store) as txn:
                for key in batch:
                    if (body := txn.row(Table.APPROVALS, key)) and (request := Request.decode(body)).is_open:
                        _revoke(txn, request, actor)
                        count += 1
        return count


def _revoke(txn: Transaction, request: Request, actor: str) -> None:
    asked = request.asked
    record = untraced(
        Event.APPROVAL_REVOKED, replace(request.facts(), actor=actor), session_id=asked.session_id
    )
    span = replace(record.span, links=request.links)
    record = replace(record, span=span, service=asked.service, environment=asked.environment)
    txn.append(record)
    txn.set_row(request.after(record).row())
