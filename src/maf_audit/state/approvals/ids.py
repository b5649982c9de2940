"""The IDs of requests, and the keys of their rows."""

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Approval
from maf_audit.evidence.identity import fingerprint
from maf_audit.evidence.record import Record

OWN_HANDLE = "maf-audit-request-"
"""Starts the ID that we give a request whose own cannot be trusted. It is no occurrence ID."""

REPLACEMENT = ":replacement:"
"""In the ID of a request that takes the place of another, this follows the ID of their call."""


def request_handle(request_id: object) -> str:
    """The ID of the call that a request is about."""
    return str(request_id).partition(REPLACEMENT)[0]


def request_key(request_id: object) -> str:
    """The store's key for the request, answer or occurrence with this ID."""
    return fingerprint(request_handle(request_id))


def key_of(asked: Record) -> str | None:
    """The key of the row that this request has, if it has one."""
    approval, correlation = asked.data.approval or Approval(), asked.data.correlation
    if approval.key:
        return approval.key
    named = approval.request_id
    if asked.event == Event.TOOL_HELD and correlation:
        named = correlation.occurrence_id
    if named:
        return request_key(named)
    gap = asked.data.gaps.get("request_id")
    return gap.sha256 if gap else None
