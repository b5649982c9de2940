"""Requests as an approver sees them."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from maf_audit.evidence.assertion import signing_key_text
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import DECISION_REASON, Host, RequestKind
from maf_audit.evidence.identity import fingerprint
from maf_audit.evidence.record import Record
from maf_audit.evidence.terms import Terms
from maf_audit.log import request_index
from maf_audit.log.request_index import NO_TENANT, Position, Selection, Stage
from maf_audit.log.schema import Table
from maf_audit.log.sealed import Opening
from maf_audit.log.signing import Keys
from maf_audit.log.store import Store
from maf_audit.state.approvals import changes, sealed
from maf_audit.state.approvals.answering import refuses_answer
from maf_audit.state.approvals.digits import Digits
from maf_audit.state.approvals.ids import request_key
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.request import SEALED_CALL, SEALED_CHANGE, DamagedRow, Request
from maf_audit.state.approvals.table import State
from maf_audit.state.approvals.votes import Voter, checked_roles, requester_of

logger = logging.getLogger("maf_audit")

_PAGE = 500
_CURSOR = re.compile(r"([0-9T:.-]{26}Z)_([0-9a-f]{64})")
_GROUPS: dict[str | None, tuple[Stage, ...]] = {
    None: tuple(Stage),
    "pending": (Stage.PENDING,),
    "answered": (Stage.ANSWERED,),
    "closed": (Stage.ANSWERED, Stage.DONE),
}


@dataclass(frozen=True, slots=True)
class Vote:
    approver: str
    approved: bool
    roles: tuple[str, ...]
    time: datetime
    reason: str | None = field(repr=False)
    """None if none was given, or it was erased."""
    account: str | None = None
    passkey: str | None = None
    """The name and fingerprint of the key that signed it."""
    _issuer: str | None = field(default=None, repr=False, compare=False)

    def _is_by(self, voter: Voter) -> bool:
        return voter.is_same_person(Voter(self.approver, self.roles, self.account, self._issuer))


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalRequest:
    """A request as it was when it was read. The model wrote `arguments`, so show them as text."""

    id: str
    state: State
    tool: str | None
    arguments: dict[str, Any] | None = field(repr=False)
    """All of them, checked against the request's digest, and with any approver's changes."""
    editable: tuple[str, ...]
    """The arguments that an approver may change."""
    changed_by: tuple[str, ...]
    changed_from: dict[str, Any] = field(repr=False)
    """The values that the request first had, of those arguments that were changed."""
    not_shown: str | None
    """Why `arguments` is None, in words."""
    session_id: str | None
    workflow_id: str | None
    user: str | None
    tenant: str | None
    agent: str | None
    kind: RequestKind
    rule: str | None
    reason: str | None
    approvers: Terms
    missing: Terms
    """The terms that are not met, each with the count that it still needs."""
    votes: tuple[Vote, ...]
    """Each named answer that counted, in order. A no is the last."""
    asked_at: datetime
    expires_at: datetime | None
    trace_id: str | None
    """None if no tracer saw the request."""
    cursor: str = field(repr=False)
    """Give this as `after=` for the next page."""
    _row: Request = field(repr=False, compare=False)
    _digits: Digits = field(repr=False, compare=False)

    def refuses(
        self, approver: str, roles: Collection[str] = (), *, account: str | None = None, approved: bool = True
    ) -> Refusal | None:
        """Why this person's answer by ID would not count, as `ApprovalError.reason` would have it."""
        return self._refuses(Voter(approver, checked_roles(roles), account), approved=approved)

    def _refuses(self, voter: Voter, *, approved: bool = True) -> Refusal | None:
        refusal = refuses_answer(self._row, voter, approved=approved)
        return refusal or (Refusal.NOT_SHOWN if approved and self.arguments is None else None)

    def is_for(self, roles: Collection[str]) -> bool:
        """Whether `requests(role=roles)` lists it."""
        held = (None, *checked_roles(roles))
        return not self.approvers or any(each.role in held for each in self.approvers)


class Page(NamedTuple):
    after: Position | None = None
    limit: int | None = None
    newest_first: bool = False


def selection(state: str | None, role: str | Collection[str] | None, **equal: str | None) -> Selection:
    """Raises TypeError or ValueError, with the cause."""
    if state not in _GROUPS and state not in tuple(State):
        known = ", ".join(dict.fromkeys([*filter(None, _GROUPS), *State]))
        raise ValueError(f"state must be None or one of: {known}")
    wrong = [name for name, value in equal.items() if not isinstance(value, str | None)]
    if wrong:
        raise TypeError(f"{wrong[0]} must be text")
    roles = None
    if role is not None:
        roles = checked_roles([role] if isinstance(role, str) else role)
    if not all(text.isprintable() for text in (*(roles or ()), equal.get("tool") or "")):
        raise ValueError("a role or a tool's name holds only printable characters")
    exact = None if state in _GROUPS else str(state)
    return Selection(_GROUPS.get(state, _GROUPS["closed"]), exact, roles, **equal, by_answer=False)


def tenant_filter(named: str | None, in_scope: str | None) -> str | None:
    """A `Selection.tenant`, from a name or else the scope's fingerprint. The empty name means no tenant."""
    if not isinstance(named, str | None):
        raise TypeError("tenant must be text")
    if named is None:
        return in_scope
    if named:
        return fingerprint(named)
    return NO_TENANT


def cursor_of(position: Position) -> str:
    return "_".join(position)


def position_of(cursor: str | None) -> Position | None:
    match = None
    if isinstance(cursor, str):
        match = _CURSOR.fullmatch(cursor)
    if cursor is not None and match is None:
        raise ValueError("after must be the cursor of a request")
    if not match:
        return None
    return match[1], match[2]


def page(after: str | None, limit: int | None, newest_first: bool) -> Page:
    if limit is not None and (type(limit) is not int or limit < 1):
        raise ValueError("limit must be a whole number above zero")
    return Page(position_of(after), limit, newest_first)


def find(store: Store, keys: Keys, wanted: Selection, page: Page) -> list[ApprovalRequest]:
    after, limit, newest_first = page
    found: list[ApprovalRequest] = []
    while size := _PAGE if limit is None else min(_PAGE, limit - len(found)):
        places = request_index.page(store.database, wanted, after, size, newest_first=newest_first)
        rows = rows_of(store, [key for _, key in places])
        found += shown(store, keys, [row for row in rows if is_of(row, wanted.tenant)])
        if len(places) < size:
            break
        after = places[-1]
    return found


def find_one(store: Store, keys: Keys, request_id: str, tenant: str | None) -> ApprovalRequest | None:
    """The newest request about the call that `request_id` was about."""
    rows = [row for row in rows_of(store, [request_key(request_id)]) if row.terms.request_id]
    return next(shown(store, keys, [row for row in rows if is_of(row, tenant)]), None)


def rows_of(store: Store, keys: Sequence[str]) -> list[Request]:
    bodies = store.bodies(Table.APPROVALS, keys)
    rows = []
    for key in filter(bodies.__contains__, keys):
        try:
            rows.append(Request.decode(key, bodies[key]))
        except DamagedRow as error:  # one must not hide the others
            logger.error("%s It is left out.", error)
    return rows


def is_of(row: Request, tenant: str | None) -> bool:
    return tenant is None or not row.refuses_tenant(tenant or None)


def shown(store: Store, keys: Keys, rows: Sequence[Request]) -> Iterator[ApprovalRequest]:
    calls = sealed.opened(keys, store, [row.asked for row in rows if row.keeps_call], SEALED_CALL)
    reasons = sealed.opened(keys, store, [each for row in rows for each in _answers(row)], sealed.REASON)
    computed = sealed.opened(keys, store, [row.asked for row in rows], DECISION_REASON)
    edits = sealed.opened(keys, store, [row.change for row in rows if row.change], SEALED_CHANGE)
    for row in rows:
        if row.is_open and row.is_overdue:  # its record will follow
            row = replace(row, state=State.EXPIRED)
        record, facts, terms = row.asked, row.asked.data, row.terms
        call = sealed.call_in(keys, row, calls.get(record.id))
        edit = edits.get(row.proposal.id)
        if call and row.change:
            if edit:
                call = call._replace(arguments=call.arguments | changes.values_in(edit, "to"))
            else:
                call = None
        host = facts.host or Host("host")
        reason = facts.decision.reason if facts.decision else None
        opening = computed.get(record.id)
        if opening:
            reason = opening.value
        yield ApprovalRequest(
            id=row.id_to_answer or "",
            state=row.state,
            tool=facts.tool,
            arguments=call.arguments if call else None,
            editable=terms.editable,
            changed_by=row.changed.by if row.changed else (),
            changed_from=changes.values_in(edit, "from") if edit else {},
            not_shown=None if call else _why_not_shown(row, record.id in calls),
            session_id=record.session_id,
            workflow_id=host.workflow_id,
            user=requester_of(record),
            tenant=host.tenant,
            agent=facts.agent.name if facts.agent else None,
            kind=row.kind,
            rule=facts.decision.rule if facts.decision else None,
            reason=reason,
            approvers=terms.approvers,
            missing=row.tally.missing,
            votes=tuple(_vote(each, reasons.get(each.id)) for each in _answers(row)),
            asked_at=datetime.fromisoformat(record.time),
            expires_at=datetime.fromisoformat(terms.expires) if terms.expires else None,
            trace_id=record.trace_id if record.span.traced else None,
            cursor=cursor_of((record.time, row.key)),
            _row=row,
            _digits=sealed.digits_of(calls.get(record.id)),
        )


def _answers(row: Request) -> list[Record]:
    """A grant that votes made is no answer of its own."""
    if (
        row.answer is None
        or row.approver is None
        or (row.votes and row.answer.event == Event.APPROVAL_GRANTED)
    ):
        return list(row.votes)
    return [*row.votes, row.answer]


def _vote(record: Record, reason: Opening | None) -> Vote:
    approval = record.data.approval
    assert approval is not None and approval.approver is not None
    approved, time = record.event != Event.APPROVAL_REJECTED, datetime.fromisoformat(record.time)
    key = None
    if record.data.assertion:
        key = signing_key_text(record.data.assertion)
    said = reason.value if reason else None
    return Vote(
        approval.approver, approved, approval.roles, time, said, approval.account, key, approval.issuer
    )


def _why_not_shown(row: Request, is_stored: bool) -> str:
    if SEALED_CALL in row.asked.data.gaps:
        return "JSON cannot show the arguments exactly"
    if row.sealed_call is None:
        return "the worker that asked does not have inbox=True"
    if not row.keeps_call:
        kept = "until"
        if row.terms.keep_seconds:
            kept = "for a time after"
        return f"the arguments are kept only {kept} the request closes"
    if is_stored:
        return "the stored arguments are not those of the request"
    return "the arguments were erased"
