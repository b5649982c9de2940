"""After a restore, any request that the log has open may have been spent in the records that it lost.

Each worker that finds a restore pending helps to revoke them, and so spends none before that is done.
"""

from itertools import islice

from msgspec.structs import replace

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import RESTORED
from maf_audit.log import restores
from maf_audit.log.journal import Journal
from maf_audit.log.schema import Table
from maf_audit.log.store import Store
from maf_audit.state.approvals import rows
from maf_audit.state.commit import Attempt, Log, commit, commit_blocking
from maf_audit.state.logs import ThreadLog

_BATCH = 200  # agents wait while a transaction holds the lock
_CLOSED = b"closed"


def close_requests_at_start(log: ThreadLog) -> None:
    """If the log is down, `close_requests` does it before the first use of a request."""
    journal = log.journal
    while journal.origin and journal.may_be_restored:
        journal.may_be_restored = commit_blocking(log, _revoke_some)


async def close_requests(log: Log, journal: Journal) -> None:
    while journal.may_be_restored:
        journal.may_be_restored = await commit(log, _revoke_some)


async def _revoke_some(attempt: Attempt) -> bool:
    """Returns whether there may be more."""
    pending, keys = await attempt.log.read(_what_is_open)
    # Once another worker has finished, what is open was asked since.
    pending = [each for each in pending if await attempt.row(Table.RESTORES, each) != _CLOSED]
    if not pending:
        return False
    await attempt.fetch(Table.APPROVALS, keys)
    for key in keys:
        request = await rows.stored(attempt, key)
        if request and request.is_open:
            rows.move(attempt, request, Event.APPROVAL_REVOKED, replace(request.facts(), reason=RESTORED))
    if len(keys) == _BATCH:
        return True
    for each in pending:
        attempt.put(Table.RESTORES, each, "closed", _CLOSED)
    return False


def _what_is_open(store: Store) -> tuple[list[str], list[str]]:
    """The pending restores, and the keys of some open requests. Nobody can use a damaged one."""
    pending = restores.pending(store)
    requests = rows.open_requests(store, damaged=lambda error: None) if pending else ()
    return pending, [request.key for request in islice(requests, _BATCH)]
