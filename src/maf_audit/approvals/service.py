"""Moving requests through their table, in the log. Each move is a compare-and-set, so one worker wins."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Protocol

from msgspec.structs import replace

from maf_audit.approvals.table import REFUSALS, Refusal, Request, Shown, State, request_key
from maf_audit.evidence.digest import off_loop
from maf_audit.evidence.errors import ApprovalError
from maf_audit.evidence.identity import Gaps, checked_id
from maf_audit.evidence.record import Approval, Event, Facts, Host, Record
from maf_audit.log.change import Change, Table
from maf_audit.log.signing import Keys
from maf_audit.telemetry.live import Step

_LAPSED = (Refusal.EXPIRED, Refusal.REVOKED, Refusal.DENIED, Refusal.POLICY_CHANGED)
"""A no to such a request changes nothing, but a session that waits for an answer needs it to go on."""


class Log(Protocol):
    async def read(self, table: Table, *keys: str) -> list[bytes | None]: ...

    async def write(self, change: Change) -> bool: ...


class Approvals:
    def __init__(self, log: Log, keys: Keys, new_step: Callable[[], Step]) -> None:
        self._log = log
        self._keys = keys
        self._new_step = new_step

    async def load(self, request_id: object) -> Request | None:
        """The request as it is now. An overdue one is closed first, so that no clock can reopen it."""
        return await self._load(request_key(request_id))

    async def reload(self, request: Request) -> Request | None:
        return await self._load(request.key)

    async def _load(self, key: str) -> Request | None:
        while True:
            [body] = await self._log.read(Table.APPROVALS, key)
            request = None if body is None else Request.decode(body)
            if not (request and request.is_open and request.is_overdue):
                return request
            await self.move(request, Event.APPROVAL_EXPIRED, request.facts())

    async def move(self, request: Request, event: Event, facts: Facts) -> bool:
        """Record `event`, and take `request` where that leads. False if another worker moved it first."""
        with self._new_step() as step:
            record = step.site.record(event, facts, request.links)
            if moved := await self.store(request.after(record), record):
                step.end(record, answers=request.asked)
        return moved

    async def store(self, request: Request, *records: Record) -> bool:
        return await self._log.write(Change(records, [request.row()]))

    async def refuses_copy(self, request: Request, shown: Shown) -> Refusal | None:
        return await off_loop(shown.arguments, request.refuses_copy, shown, self._keys.salt(request.salt_id))

    async def answer(
        self,
        request_id: object,
        shown: Shown,
        *,
        approved: bool,
        approver: str,
        roles: Collection[str] = (),
        host: Host | None,
        tenant: str | None,
        gaps: Gaps,
    ) -> None:
        """Record a named person's answer to the call that they were `shown`, or raise `ApprovalError`."""
        while True:
            request = await self.load(request_id)
            if request is None or request.is_held:
                gaps = dict(gaps)
                about = Approval(checked_id("request_id", request_id, gaps), approver=approver)
                refusal: Refusal | None = Refusal.UNKNOWN
                facts = Facts(approval=about, reason=Refusal.UNKNOWN.value, host=host, gaps=gaps)
                break
            refusal = (
                (request.refuses_tenant(tenant) if tenant else None)
                or request.refuses_id(request_id)
                or (Refusal.AMBIGUOUS if request.state is State.AMBIGUOUS else None)
                or await self.refuses_copy(request, shown)
                or refuses_answer(request, approver, roles, approved=approved)
            )
            if (
                refusal is Refusal.DUPLICATE
                and request.approver == approver
                and _is_harmless(request, approved)
            ):
                return
            facts = request.facts(approver=approver, reason=refusal)
            if named := request.tally.named(roles):
                facts = replace(facts, approval=replace(request.reference(approver), roles=named))
            if host:
                facts = replace(facts, host=host, gaps=facts.gaps | gaps)
            if refusal:
                break
            if await self._record_answer(request, facts, approved):
                return

        assert refusal is not None
        with self._new_step() as step:
            links = request.links if request and not request.is_held else ()
            record = step.site.record(Event.APPROVAL_REFUSED, facts, links)
            await self._log.write(Change([record]))
            step.end(record)
        if request and refusal is Refusal.DUPLICATE and _is_harmless(request, approved):
            return
        if approved or refusal not in _LAPSED:
            raise ApprovalError(f"The answer was refused: {REFUSALS[refusal]}.", refusal.value)

    async def _record_answer(self, request: Request, facts: Facts, approved: bool) -> bool:
        """Under terms a yes is a vote, and the vote that meets them is written together with the grant."""
        if not (approved and request.terms.approvers):
            return await self.move(
                request, Event.APPROVAL_GRANTED if approved else Event.APPROVAL_REJECTED, facts
            )
        with ExitStack() as stack:
            steps = [stack.enter_context(self._new_step())]
            records = [steps[0].site.record(Event.APPROVAL_VOTED, facts, request.links)]
            request = request.after(records[0])
            if not (tally := request.tally).missing:
                approval = replace(request.reference(tally.voters[-1]), voters=tally.voters)
                links = (*request.links, *(vote.link for vote in request.votes))
                steps.append(stack.enter_context(self._new_step()))
                records.append(
                    steps[1].site.record(Event.APPROVAL_GRANTED, replace(facts, approval=approval), links)
                )
                request = request.after(records[1])
            if stored := await self.store(request, *records):
                for step, record in zip(steps, records, strict=True):
                    step.end(record, answers=request.asked)
        return stored


def _is_harmless(request: Request, approved: bool) -> bool:
    """Whether a repeated answer may pass for a success. A vote must not: it would seem to have counted."""
    return not (approved and request.terms.approvers)


def refuses_answer(
    request: Request, approver: str, roles: Collection[str], *, approved: bool
) -> Refusal | None:
    """Why this person's answer would not count, by the request's state and terms."""
    if request.state is State.PENDING:
        return request.tally.refuses(approver, roles, approved=approved)
    closed = request.closed_because()
    if request.answer and closed in (None, Refusal.REPLAYED, Refusal.REJECTED):
        same = approved == (request.answer.event == Event.APPROVAL_GRANTED)
        return Refusal.DUPLICATE if same else Refusal.CONFLICT
    return closed
