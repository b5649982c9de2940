"""What `notify` says when a request opens or is settled. It names each field, so no argument can slip in."""

import html
from collections.abc import Callable
from enum import StrEnum
from typing import Any
from urllib.parse import quote

import msgspec

from maf_audit.evidence.events import Event
from maf_audit.evidence.record import Record
from maf_audit.evidence.terms import Terms
from maf_audit.evidence.words import clock, plain
from maf_audit.review.phrases import terms_text
from maf_audit.state.approvals.table import State, next_state
from maf_audit.state.approvals.votes import requester_of

_TITLES: dict[str, str] = {
    Event.APPROVAL_REQUESTED: "Approval needed",
    Event.APPROVAL_CHANGED: "Changed by an approver",
    Event.APPROVAL_GRANTED: "Approved",
    Event.APPROVAL_REJECTED: "Rejected",
    Event.APPROVAL_EXPIRED: "Expired",
    Event.APPROVAL_REVOKED: "Revoked",
    Event.APPROVAL_VOIDED: "Voided",
    Event.TOOL_DENIED: "Denied when it was resumed",
}
_LONGEST_LINE = 500  # escaped, it is still within the 3,000 characters of a Slack section
_OPEN = "Open in the inbox"


class MessageFormat(StrEnum):
    JSON = "json"
    SLACK = "slack"
    TEAMS = "teams"


class Notice(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The `data` of a message. docs/reference/approvals.md describes it."""

    request_id: str | None = None
    url: str | None = None
    record: str
    tool: str | None = None
    agent: str | None = None
    session_id: str | None = None
    tenant: str | None = None
    user: str | None = None
    rule: str | None = None
    needs: Terms = ()
    expires: str | None = None
    by: tuple[str, ...] = ()


def message(record: Record, form: MessageFormat, inbox: str | None) -> bytes | None:
    """The body to post for `record`, or None if it neither opens nor settles a request."""
    notice = _notice(record, inbox)
    if notice is None:
        return None
    return msgspec.json.encode(_FORMATS[form](record, notice))


def _notice(record: Record, inbox: str | None) -> Notice | None:
    facts, approval = record.data, record.data.approval
    if (
        record.event not in _TITLES or approval is None or approval.kind == "held"
    ):  # nobody is asked about those
        return None
    if record.event == Event.TOOL_DENIED and next_state(State.GRANTED, record) is not State.DENIED:
        return None
    request_id, opens = approval.request_id, record.event == Event.APPROVAL_REQUESTED
    answered = record.event in (Event.APPROVAL_CHANGED, Event.APPROVAL_GRANTED, Event.APPROVAL_REJECTED)
    if answered:
        by = approval.voters or (approval.approver,)
    else:
        by = (facts.actor,)
    return Notice(
        request_id=request_id,
        url=f"{inbox.rstrip('/')}/requests/{quote(request_id, safe='')}" if inbox and request_id else None,
        record=record.id,
        tool=facts.tool,
        agent=facts.agent.name if facts.agent else None,
        session_id=record.session_id,
        tenant=facts.host.tenant if facts.host else None,
        user=requester_of(record) if opens else None,  # an answer's record may name another user
        rule=facts.decision.rule if facts.decision else None,
        needs=approval.approvers,
        expires=approval.expires,
        by=tuple(filter(None, by)),
    )


def _lines(record: Record, notice: Notice) -> list[str]:
    """A title, and then the facts."""
    labelled = {
        _TITLES[record.event]: notice.tool or "a tool with no name on record",
        "By": ", ".join(notice.by),
        "Asked by": notice.user,
        "Agent": notice.agent,
        "Tenant": notice.tenant,
        "Rule": notice.rule,
        "Needs": terms_text(notice.needs),
        "Expires": notice.expires and f"{clock(notice.expires)} UTC",
        "Request": notice.request_id,
    }
    lines = (plain(f"{label}: {value}") for label, value in labelled.items() if value)
    return [line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "…" for line in lines]


def _json(record: Record, notice: Notice) -> dict[str, Any]:
    return {"type": record.event, "timestamp": record.time, "data": notice}


def _slack(record: Record, notice: Notice) -> dict[str, Any]:
    """Plain text has no formatting, and with &, < and > escaped it has no links or mentions."""
    title, *facts = (html.escape(line, quote=False) for line in _lines(record, notice))
    blocks: list[dict[str, Any]] = [
        {"type": "section", "text": {"type": "plain_text", "text": title, "emoji": False}}
    ]
    if facts:
        elements = [{"type": "plain_text", "text": fact, "emoji": False} for fact in facts]
        blocks.append({"type": "context", "elements": elements})
    if notice.url:
        link = f"<{html.escape(notice.url, quote=False).replace('|', '%7C')}|{_OPEN}>"
        blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": link, "verbatim": True}})
    return {"text": title, "mrkdwn": False, "unfurl_links": False, "blocks": blocks}


def _teams(record: Record, notice: Notice) -> dict[str, Any]:
    """An Adaptive Card. A TextRun, unlike a TextBlock, is not Markdown; but {{ begins a function."""
    runs = [{"type": "TextRun", "text": line.replace("{{", "{ { ")} for line in _lines(record, notice)]
    runs[0] |= {"weight": "Bolder", "size": "Medium"}
    card = {
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [{"type": "RichTextBlock", "spacing": "Small", "inlines": [run]} for run in runs],
        "actions": [{"type": "Action.OpenUrl", "title": _OPEN, "url": notice.url}] if notice.url else [],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}


_FORMATS: dict[MessageFormat, Callable[[Record, Notice], dict[str, Any]]] = {
    MessageFormat.JSON: _json,
    MessageFormat.SLACK: _slack,
    MessageFormat.TEAMS: _teams,
}
