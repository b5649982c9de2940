"""Closing open requests from outside a worker. It needs no key, so that it works in an emergency."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from maf_audit.evidence.events import Event
from maf_audit.evidence.stamps import now
from maf_audit.log import request_index
from maf_audit.log.database import Location
from maf_audit.log.schema import Table
from maf_audit.log.signing import open_existing
from maf_audit.log.store import read_store
from maf_audit.state.approvals import rows
from maf_audit.state.approvals.ids import request_key
from maf_audit.state.approvals.request import DamagedRow
from maf_audit.state.commit import Attempt, commit_blocking
from maf_audit.state.logs import CommandLog

_BATCH = 500  # agents wait while a transaction holds the lock


class Revoked(NamedTuple):
    closed: int
    damaged: list[DamagedRow]


def revoke(location: Location, request_id: str | None, actor: str) -> Revoked:
    """Revoke one request, or with no ID all of them.

    Overdue ones are among them, since a worker whose clock is behind could still use those.
    """
    closed, damaged = 0, []
    with open_existing(location) as store:
        log = CommandLog(store)
        if request_id is None:
            with store.database.reading():
                keys = [key for key, _, _ in store.open_rows(Table.APPROVALS)]
        else:
            keys = [request_key(request_id)]
        for first in range(0, len(keys), _BATCH):
            batch = commit_blocking(log, partial(_revoke, keys=keys[first : first + _BATCH], actor=actor))
            closed += batch.closed
            damaged += batch.damaged
    return Revoked(closed, damaged)


async def _revoke(attempt: Attempt, keys: Sequence[str], actor: str) -> Revoked:
    damaged = []
    await attempt.fetch(Table.APPROVALS, keys)
    for key in keys:
        try:
            request = await rows.stored(attempt, key)
        except DamagedRow as error:
            damaged.append(error)
            continue
        if request and request.is_open:
            rows.move(attempt, request, Event.APPROVAL_REVOKED, replace(request.facts(), actor=actor))
    return Revoked(len(attempt.records), damaged)


def expire_overdue(location: Location) -> None:
    """Record the expiries that are due, and erase old calls, as a worker would. With none, it only reads."""
    tried: list[str] = []
    while True:
        with read_store(location) as store:
            has_index = store.has(Table.REQUEST_INDEX)
            soonest = request_index.next_due(store.database, _BATCH) if has_index else ()
            keys = [key for due, key in soonest if due <= now()]
        if not keys or keys == tried:  # damaged rows stay due
            return
        with open_existing(location) as store:
            commit_blocking(CommandLog(store), partial(rows.expire, keys=keys))
        tried = keys
