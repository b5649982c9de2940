"""A call that cannot pause its run waits where it is, until its request is answered or closed."""

import asyncio
from contextlib import suppress
from functools import partial

from maf_audit.evidence.errors import AuditError
from maf_audit.gate.call import Refused
from maf_audit.gate.run import Run
from maf_audit.state.approvals import rows
from maf_audit.state.approvals.ids import request_key
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.request import Request
from maf_audit.state.approvals.sealed import reason_of
from maf_audit.state.approvals.table import State
from maf_audit.state.commit import commit


async def for_grant(run: Run, request_id: str) -> Request | Refused:
    """The granted request, or why there will be none. The record that closed it is the call's last."""
    request = await rows.load(run, request_id)
    while request and request.state is State.PENDING:
        await run.services.watch.until_moved([request])
        request = await rows.load(run, request_id)
    if request is None:
        return Refused(Refusal.UNKNOWN)
    if request.state is State.REJECTED and request.answer:
        run.budget.count_rejection(request.asked.id, request.counters)
        return Refused(Refusal.REJECTED, await reason_of(run.keys, run, request.answer))
    closed = request.closed_because()
    if closed:
        return Refused(closed)
    return request


async def end(run: Run, request_id: str) -> None:
    """Close the request if it is still open, since nobody will act on an answer now."""
    await asyncio.shield(_withdraw(run, request_id))  # a task may be cancelled more than once


async def _withdraw(run: Run, request_id: str) -> None:
    with suppress(AuditError):  # it is the run's fault by now, and the request expires all the same
        await commit(run, partial(rows.withdraw, keys=[request_key(request_id)]))
