"""What MAF, the model or the calling code gets for a call that has not run."""

import copy

from agent_framework import Content, MiddlewareFailure
from agent_framework.exceptions import ToolException

from maf_audit.evidence.errors import AuditError, MafAuditError
from maf_audit.gate.call import Paused
from maf_audit.maf import undocumented
from maf_audit.maf.arguments import show_on
from maf_audit.maf.position import Dispatch
from maf_audit.state.approvals.ids import request_handle
from maf_audit.state.approvals.refusals import REFUSALS, Refusal


class AuditFailure(AuditError, MiddlewareFailure):
    """An `AuditError` that MAF hands to the caller. It would tell any other exception to the model."""


class NotRun(MafAuditError, ToolException):
    """Raised in code whose call was denied. A returned text could be taken for the tool's result."""


def not_run(refusal: Refusal, reason: str | None = None) -> str:
    """What the model is told. `reason` is the approver's."""
    if reason:
        return f"Not run: the approver rejected the call, and gave this reason: {reason}"
    return f"Not run: {REFUSALS[refusal]}."


def mark_not_run(result: Content, why: str) -> None:
    """`exception` is how MAF and its hosts tell a failed call. It does not survive `to_dict` whole."""
    result.additional_properties = {**result.additional_properties, "maf_audit.not_run": why}
    result.exception = why


def pausing_request(dispatch: Dispatch, paused: Paused) -> Content:
    """The content that pauses a run."""
    asked = dispatch.content
    call = Content(
        "function_call",
        id=request_handle(paused.request_id),
        call_id=asked.call_id,
        name=asked.name,
        arguments=copy.copy(asked.arguments),
        additional_properties=asked.additional_properties,
    )
    show_on(call, dispatch.shown, paused.shown)
    properties = None
    if dispatch.answered:
        properties = dict(undocumented.ASKED_AGAIN)
    return Content.from_function_approval_request(paused.request_id, call, additional_properties=properties)
