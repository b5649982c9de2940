"""Moving requests through their table, in the log. Each move is a compare-and-set, so one worker wins."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import ExitStack
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from maf_audit.evidence.digest import off_loop
from maf_audit.evidence.errors import ApprovalError
from maf_audit.evidence.identity import Gaps, checked_id
from maf_audit.evidence.record import Approval, Assertion, Event, Facts, Host, Link, Record
from maf_audit.log.change import Change, Table
from maf_audit.log.sealed import read_sealed
from maf_audit.log.signing import Contradiction, Keys
from maf_audit.state.approvals import sealed
from maf_audit.state.approvals.table import REFUSALS, SEALED_CALL, Refusal, Request, Shown, State, request_key
from maf_audit.telemetry.live import Step

_LAPSED = (Refusal.EXPIRED, Refusal.REVOKED, Refusal.DENIED, Refusal.POLICY_CHANGED)
"""A no to such a request changes nothing, but a session that waits for an answer needs it to go on."""


class Log(Protocol):
    async def read(self, table: Table, *keys: str) -> list[bytes | None]: ...

    async def write(self, change: Change) -> bool: ...


Sign = Callable[[Facts], Awaitable[Assertion | None]]
"""Gives the voter's assertion for the vote with these facts, if it is valid."""


class _Answer(NamedTuple):
    approved: bool
    approver: str
    roles: Collection[str]
    reason: str | None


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

    async def reason_of(self, answer: Record) -> str | None:
        """The reason that came with `answer`, unless it was erased or tampered with."""
        try:
            opening = (await read_sealed(self._keys, self._log, answer, sealed.REASON)).get(sealed.REASON)
        except Contradiction:
            return None
        return str(opening.value) if opening else None

    async def answer(
        self,
        request_id: object,
        shown: Shown | None,
        *,
        approved: bool,
        approver: str,
        roles: Collection[str] = (),
        reason: str | None = None,
        sign: Sign | None = None,
        host: Host | None,
        tenant: str | None,
        gaps: Gaps,
    ) -> None:
        """Record a named person's answer to the call that they were `shown`, or raise `ApprovalError`.

        With no `shown`, the answer is to the call that is sealed with the request.
        """
        answer = _Answer(approved, approver, roles, reason)
        while (request := await self.load(request_id)) and not request.is_held:
            refusal = (
                (request.refuses_tenant(tenant) if tenant else None)
                or request.refuses_id(request_id)
                or (Refusal.AMBIGUOUS if request.state is State.AMBIGUOUS else None)
                or (await self.refuses_copy(request, shown) if shown else None)
                or refuses_answer(request, approver, roles, approved=approved)
                or (await self._refuses_sealed(request) if approved and not shown else None)
            )
            if refusal is Refusal.NOT_SHOWN and await self.reload(request) != request:
                continue  # it closed meanwhile, which erases the call
            # A repeated answer may pass for a success. A vote may not: it would seem to have counted.
            repeats = refusal is Refusal.DUPLICATE and not (approved and request.terms.approvers)
            if repeats and request.approver == approver:
                return
            facts = request.facts(approver=approver, reason=refusal)
            if named := request.tally.named(roles):
                facts = replace(facts, approval=replace(request.reference(approver), roles=named))
            if request.tally.needs_passkey and not refusal:
                facts = replace(facts, assertion=await sign(facts) if sign else None)
                if not facts.assertion:
                    refusal = Refusal.PASSKEY_INVALID if sign else Refusal.PASSKEY_REQUIRED
                    facts = replace(facts, reason=refusal.value)
            if host and not facts.assertion:  # a signed vote keeps the request's tenant, which is its key's
                kept = facts.host.tenant if facts.host and tenant is None else host.tenant
                facts = replace(facts, host=replace(host, tenant=kept), gaps=facts.gaps | gaps)
            if refusal:
                await self._record_refusal(facts, request.links)
                if repeats or (not approved and refusal in _LAPSED):
                    return
                raise _refused(refusal)
            if await self._record_answer(request, facts, answer):
                return

        gaps = dict(gaps)
        about = Approval(checked_id("request_id", request_id, gaps), approver=approver)
        await self._record_refusal(
            Facts(approval=about, reason=Refusal.UNKNOWN.value, host=host, gaps=gaps), ()
        )
        raise _refused(Refusal.UNKNOWN)

    async def _refuses_sealed(self, request: Request) -> Refusal | None:
        try:
            opening = (await read_sealed(self._keys, self._log, request.asked, SEALED_CALL)).get(SEALED_CALL)
        except Contradiction:
            return Refusal.NOT_SHOWN
        call = await off_loop(opening and opening.text, sealed.call_in, self._keys, request, opening)
        return None if call else Refusal.NOT_SHOWN

    async def _record_refusal(self, facts: Facts, links: tuple[Link, ...]) -> None:
        with self._new_step() as step:
            record = step.site.record(Event.APPROVAL_REFUSED, facts, links)
            await self._log.write(Change([record]))
            step.end(record)

    async def _record_answer(self, request: Request, facts: Facts, answer: _Answer) -> bool:
        """Under terms a yes is a vote, and the vote that meets them is written together with the grant."""
        yes = Event.APPROVAL_VOTED if request.terms.approvers else Event.APPROVAL_GRANTED
        event = yes if answer.approved else Event.APPROVAL_REJECTED
        with ExitStack() as stack:
            steps = [stack.enter_context(self._new_step())]
            record = steps[0].site.record(event, facts, request.links)
            record, reasons = sealed.with_reason(self._keys, record, request, answer.reason)
            records, request = [record], request.after(record)
            if event is Event.APPROVAL_VOTED and not (tally := request.tally).missing:
                approval = replace(request.reference(answer.approver), voters=tally.voters)
                facts = replace(facts, approval=approval, assertion=None)
                links = (*request.links, *(vote.link for vote in request.votes))
                steps.append(stack.enter_context(self._new_step()))
                records.append(steps[1].site.record(Event.APPROVAL_GRANTED, facts, links))
                request = request.after(records[1])
            if stored := await self._log.write(Change(records, [request.row()], sealed=reasons)):
                for step, record in zip(steps, records, strict=True):
                    step.end(record, answers=request.asked)
        return stored


def refuses_answer(
    request: Request, approver: str, roles: Collection[str], *, approved: bool
) -> Refusal | None:
    """Why this person's answer would not count, by the request's state and terms."""
    if request.state is State.PENDING:
        return request.tally.refuses(approver, roles, approved=approved)
    closed = request.closed_because()
    if request.answer and closed in (None, Refusal.REPLAYED, Refusal.REJECTED):
        same = approved == (request.answer.event == Event.APPROVAL_GRANTED)
        if same and request.tally.refuses(approver, roles, approved=approved) is Refusal.ALREADY_VOTED:
            return Refusal.ALREADY_VOTED  # a second click, and not someone else's answer
        return request.tally.refuses(approver, roles, approved=False) or (
            Refusal.DUPLICATE if same else Refusal.CONFLICT
        )
    return closed


def _refused(refusal: Refusal) -> ApprovalError:
    return ApprovalError(f"The answer was refused: {REFUSALS[refusal]}.", refusal.value)
