"""After a restore, any request that the log has open may have been spent in the records that it lost."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from maf_audit.evidence.record import RESTORED, Event
from maf_audit.log.schema import Table
from maf_audit.state.approvals import rows
from maf_audit.state.approvals.table import DamagedRow
from maf_audit.state.commit import Attempt, commit_blocking
from maf_audit.state.logs import ThreadLog

_BATCH = 200  # agents wait while a transaction holds the lock
_CLOSED = b"closed"


def close_requests(log: ThreadLog) -> None:
    """Revoke what each restore left open. Every worker that starts meanwhile helps, and so waits for it."""
    for restore_id in log.journal.restores:
        keys = log.journal.query(lambda store: [key for key, _, _ in store.open_rows(Table.APPROVALS)])
        for first in range(0, len(keys), _BATCH):
            commit_blocking(log, partial(_revoke, restore_id=restore_id, keys=keys[first : first + _BATCH]))
        commit_blocking(log, partial(_finish, restore_id=restore_id))


async def _revoke(attempt: Attempt, restore_id: str, keys: Sequence[str]) -> None:
    if await attempt.row(Table.RESTORES, restore_id) == _CLOSED:  # what is open now was asked since
        return
    await attempt.fetch(Table.APPROVALS, keys)
    for key in keys:
        with suppress(DamagedRow):  # nobody can use it, and `verify` names it
            request = await rows.stored(attempt, key)
            if request and request.is_open:
                rows.move(attempt, request, Event.APPROVAL_REVOKED, replace(request.facts(), reason=RESTORED))


async def _finish(attempt: Attempt, restore_id: str) -> None:
    if await attempt.row(Table.RESTORES, restore_id) != _CLOSED:
        attempt.put(Table.RESTORES, restore_id, "closed", _CLOSED)
