"""The responses with which a paused session or workflow goes on, made from what the log says."""

import time

from agent_framework import AgentSession, Content

from maf_audit.evidence.errors import ApprovalError
from maf_audit.maf import undocumented
from maf_audit.state.approvals import rows
from maf_audit.state.approvals.refusals import REFUSALS, Refusal
from maf_audit.state.approvals.request import Request
from maf_audit.state.approvals.table import State
from maf_audit.state.commit import Log
from maf_audit.state.watch import Watch


def _requests_in(paused: object) -> dict[str, Content]:
    """The approval requests that it waits for, by the ID under which it takes each response."""
    if isinstance(paused, AgentSession):
        return undocumented.pending_requests(paused)
    from agent_framework import WorkflowCheckpoint  # MAF loads its workflows on first use

    if not isinstance(paused, WorkflowCheckpoint):
        raise TypeError(f"answers takes an AgentSession or a WorkflowCheckpoint, not {type(paused).__name__}")
    return {
        key: event.data
        for key, event in paused.pending_request_info_events.items()
        if isinstance(event.data, Content) and event.data.type == "function_approval_request"
    }


async def responses(
    log: Log, watch: Watch, paused: object, tenant: str | None, wait: float
) -> dict[str, Content] | None:
    """None if `paused` has no request, or one still waits after `wait` seconds."""
    if isinstance(wait, bool) or not isinstance(wait, int | float) or not wait >= 0:
        raise ValueError(
            "wait must be a number of seconds. With math.inf, it waits until the requests expire"
        )
    requests = _requests_in(paused)
    if not requests:
        return None
    deadline = time.monotonic() + wait
    while True:
        found = {key: await _row_of(log, each, tenant) for key, each in requests.items()}
        verdicts = {key: _verdict(found[key], each) for key, each in requests.items()}
        unanswered = [found[key] for key, verdict in verdicts.items() if verdict is None]
        if not unanswered:
            return {
                key: requests[key].to_function_approval_response(bool(yes)) for key, yes in verdicts.items()
            }
        left = deadline - time.monotonic()
        if left <= 0:
            return None
        await watch.until_moved(unanswered, left)


async def _row_of(log: Log, asked: Content, tenant: str | None) -> Request:
    request = await rows.load(log, asked.id)
    refusal: Refusal | None = None
    if request is None:
        refusal = Refusal.UNKNOWN
    elif tenant:
        refusal = request.refuses_tenant(tenant)
    if refusal:
        raise ApprovalError(f"There is no answer to give: {REFUSALS[refusal]}.", refusal.value)
    assert request is not None
    return request


def _verdict(request: Request, asked: Content) -> bool | None:
    """Never a yes that could pass for a plain approval of a request that nobody has answered."""
    if request.refuses_id(asked.id):  # a newer copy of the session has the request that counts
        if request.is_open:
            return None
        return False
    if request.state is State.PENDING:
        return None
    # The gate tells the model that a spent approval was used, and asks an ambiguous call again.
    return request.state in (State.GRANTED, State.SPENT, State.AMBIGUOUS)
