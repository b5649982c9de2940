"""An operator's withdrawal of open requests. It needs no key, so that it works in an emergency."""

from itertools import islice

from msgspec.structs import replace

from maf_audit.evidence.approval import OPEN, Pending, pending_key
from maf_audit.evidence.record import untraced
from maf_audit.log.database import Location
from maf_audit.log.signing import open_existing
from maf_audit.log.transaction import Transaction, transaction

_BATCH = 500  # agents wait while a transaction holds the lock


def revoke(location: Location, request_id: str | None, actor: str) -> int:
    """Revoke one request, or with no ID all of them. Returns how many were open."""
    with open_existing(location) as store:
        with store.database.reading():
            every = (pending.key for pending in store.open_requests() if not pending.expired)
            keys = iter(list(every) if request_id is None else [pending_key(request_id)])
        count = 0
        while batch := list(islice(keys, _BATCH)):
            with transaction(store) as txn:
                for pending in filter(None, map(txn.pending, batch)):
                    if pending.state in OPEN:
                        _revoke(txn, pending, actor)
                        count += 1
        return count


def _revoke(txn: Transaction, pending: Pending, actor: str) -> None:
    request = pending.request
    record = untraced(
        "approval.revoked", replace(pending.facts(), actor=actor), session_id=request.session_id
    )
    span = replace(record.span, links=pending.links)
    txn.append(replace(record, span=span, service=request.service, environment=request.environment))
    txn.put(pending.moved("revoked"))
