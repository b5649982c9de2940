"""A named person's answer to a request: whether it counts, and its records."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from maf_audit.evidence.digest import off_loop, same
from maf_audit.evidence.errors import ApprovalError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Approval, Facts, Host
from maf_audit.evidence.identity import Gaps, checked_id
from maf_audit.log.change import SealedRow
from maf_audit.log.sealed import read_sealed
from maf_audit.log.signing import Contradiction, Keys
from maf_audit.state import passkeys
from maf_audit.state.approvals import changes, rows, sealed
from maf_audit.state.approvals.changes import Arguments, Versions
from maf_audit.state.approvals.ids import request_key
from maf_audit.state.approvals.refusals import REFUSALS, Refusal
from maf_audit.state.approvals.request import SEALED_CALL, Request, Shown
from maf_audit.state.approvals.table import State
from maf_audit.state.approvals.votes import Voter
from maf_audit.state.commit import Attempt, Log, commit
from maf_audit.state.logs import WorkerLog

if TYPE_CHECKING:
    from maf_audit.log.journal import Journal

_LAPSED = (Refusal.EXPIRED, Refusal.REVOKED, Refusal.DENIED, Refusal.POLICY_CHANGED)
"""A no to such a request changes nothing, but a session that waits for an answer needs it to go on."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    request_id: object
    approved: bool
    approver: str
    roles: Collection[str] = ()
    account: str | None = None
    issuer: str | None = None
    reason: str | None = None
    shown: Shown | None = None
    """The call that they saw. With none, the answer is to the call that is sealed with the request."""
    arguments: Arguments = field(default_factory=dict)
    """New values. The yes is to the call with these in it."""
    passkey: str | None = None
    """A browser's response, which should hold their signature of this answer."""
    host: Host | None = None
    tenant: str | None = None
    gaps: Gaps | None = None
    """With `host` and `tenant`, what the scope says in which the answer is given."""

    @property
    def voter(self) -> Voter:
        return Voter(self.approver, tuple(self.roles), self.account, self.issuer)


async def record_answer(log: WorkerLog, answer: Answer) -> None:
    """Raises `ApprovalError` if the answer does not count, once that too is on record."""
    log.journal.admit()
    refusal = await offer_answer(log, log.journal, answer)
    if refusal:
        raise ApprovalError(f"The answer was refused: {REFUSALS[refusal]}.", refusal.value)


async def offer_answer(log: Log, journal: "Journal", answer: Answer) -> Refusal | None:
    """Record the answer, or why it does not count."""
    return await commit(log, partial(_plan, keys=journal.keys, origin=journal.origin, answer=answer))


async def _plan(attempt: Attempt, keys: Keys, origin: str, answer: Answer) -> Refusal | None:
    request = await rows.read(attempt, request_key(answer.request_id))
    if request is None or request.is_held:
        attempt.note(Event.APPROVAL_REFUSED, _about_no_request(answer))
        return Refusal.UNKNOWN

    # 1. The answer must be about this very request, and the call that was shown with it.
    refusal = await _refuses_reference(keys, request, answer)

    # 2. A yes may change the arguments. With no change, `changed` stays the request as it is.
    changed = request
    step = None
    sealed_values: list[SealedRow] = []
    if answer.approved and not refusal:
        wanted = await _wanted(attempt, keys, request, answer)
        if isinstance(wanted, Versions):
            step = attempt.new_step()
            change, sealed_values = await off_loop(
                wanted.wanted, changes.change_record, keys, step, request, wanted, answer.voter
            )
            changed = request.after(change)
        else:
            refusal = wanted

    # 3. The request must be open to this person's answer.
    refusal = refusal or await _refusal(attempt, keys, changed, answer)
    # A repeated answer may pass for a success. A vote may not: it would seem to have counted.
    repeats = refusal is Refusal.DUPLICATE and not (answer.approved and request.terms.approvers)
    if repeats and request.approver == answer.approver:
        return None

    facts = changed.answered_by(answer.voter)
    if request.tally.needs_passkey and not refusal:
        facts, refusal = await _signed(attempt, origin, facts, answer)

    # 4. Record the answer, or its refusal.
    if refusal is None:
        if step:  # a change lands with its author's yes, or not at all
            attempt.add(changed.proposal, step, about=request.asked)
            attempt.effects += sealed_values
        _count(attempt, keys, changed, _in_scope(facts, answer), answer)
        return None
    facts = _in_scope(request.answered_by(answer.voter), answer)
    attempt.note(Event.APPROVAL_REFUSED, replace(facts, reason=refusal.value), request.links)
    is_harmless = repeats or (not answer.approved and refusal in _LAPSED)
    return None if is_harmless else refusal


def _in_scope(facts: Facts, answer: Answer) -> Facts:
    if not answer.host or facts.assertion:  # a signed vote keeps the request's tenant, which is its key's
        return facts
    if facts.host and answer.tenant is None:
        tenant = facts.host.tenant
    else:
        tenant = answer.host.tenant
    return replace(facts, host=replace(answer.host, tenant=tenant), gaps=facts.gaps | (answer.gaps or {}))


async def _refuses_reference(keys: Keys, request: Request, answer: Answer) -> Refusal | None:
    """Why `answer` is not about `request`."""
    return (
        (request.refuses_tenant(answer.tenant) if answer.tenant else None)
        or (None if answer.request_id == request.id_to_answer else request.refuses_id(answer.request_id))
        or (Refusal.AMBIGUOUS if request.state is State.AMBIGUOUS else None)
        or (await refuses_copy(keys, request, answer.shown) if answer.shown else None)
    )


async def _refusal(attempt: Attempt, keys: Keys, request: Request, answer: Answer) -> Refusal | None:
    refusal = refuses_answer(request, answer.voter, approved=answer.approved)
    if refusal or answer.shown or not answer.approved:
        return refusal
    # A yes by ID counts only if the call could be shown.
    if await _sealed_call(attempt, keys, request):
        return None
    return Refusal.NOT_SHOWN


async def _wanted(
    attempt: Attempt, keys: Keys, request: Request, answer: Answer
) -> Versions | Refusal | None:
    """The change that a yes asks for. None if it is a yes to the call as it stands."""
    if not (answer.arguments or request.change):
        return None
    call = await _sealed_call(attempt, keys, request) or answer.shown
    in_force = await changes.in_force(keys, attempt.log, request)
    if call is None or in_force is None:
        return request.closed_because() or Refusal.NOT_SHOWN

    # By the ID of its first version, they have seen none of the changes.
    is_up_to_date = not request.change or answer.request_id == request.id_to_answer
    current = call.arguments | in_force
    wanted = (current if is_up_to_date else call.arguments) | answer.arguments
    if await off_loop(wanted, same, wanted, current):
        return None
    if not is_up_to_date:
        return Refusal.CHANGED
    if request.state is not State.PENDING:
        return request.closed_because() or Refusal.CONFLICT
    if Versions(current, wanted).differences.keys() - request.terms.editable:
        return Refusal.NOT_EDITABLE
    return Versions(call.arguments, wanted)


async def refuses_copy(keys: Keys, request: Request, shown: Shown) -> Refusal | None:
    return await off_loop(shown.arguments, request.refuses_copy, shown, keys.salt(request.salt_id))


async def _sealed_call(attempt: Attempt, keys: Keys, request: Request) -> Shown | None:
    try:
        opening = (await read_sealed(keys, attempt.log, request.asked, SEALED_CALL)).get(SEALED_CALL)
    except Contradiction:
        return None
    return await off_loop(opening and opening.text, sealed.call_in, keys, request, opening)


async def _signed(attempt: Attempt, origin: str, vote: Facts, answer: Answer) -> tuple[Facts, Refusal | None]:
    if answer.passkey is None:
        return vote, Refusal.PASSKEY_REQUIRED
    assertion = await passkeys.assertion_in(attempt, origin, answer.passkey, vote, approved=answer.approved)
    if isinstance(assertion, str):
        return vote, Refusal(assertion)
    return replace(vote, assertion=assertion), None


def _count(attempt: Attempt, keys: Keys, request: Request, facts: Facts, answer: Answer) -> None:
    """If a rule names approvers, a yes is a vote. The last that is needed is written with the grant."""
    if request.terms.approvers:
        yes = Event.APPROVAL_VOTED
    else:
        yes = Event.APPROVAL_GRANTED
    event = yes if answer.approved else Event.APPROVAL_REJECTED
    step = attempt.new_step()
    record = step.site.record(event, facts, request.links)
    record, reasons = sealed.with_reason(keys, record, request, answer.reason)
    attempt.add(record, step, about=request.asked)
    attempt.effects += reasons
    answered = request.after(record)

    if event is Event.APPROVAL_VOTED and not answered.tally.missing:
        approval = replace(answered.reference(answer.approver), voters=answered.tally.voters)
        links = (*answered.links, *(vote.link for vote in answered.votes))
        facts = replace(facts, approval=approval, assertion=None)
        answered = answered.after(attempt.note(Event.APPROVAL_GRANTED, facts, links, about=request.asked))
    rows.put(attempt, answered, request)


def _about_no_request(answer: Answer) -> Facts:
    gaps = dict(answer.gaps or {})
    request_id = checked_id("request_id", answer.request_id, gaps)
    approval = Approval(request_id, approver=answer.approver, account=answer.account, issuer=answer.issuer)
    return Facts(approval=approval, reason=Refusal.UNKNOWN.value, host=answer.host, gaps=gaps)


def refuses_answer(request: Request, voter: Voter, *, approved: bool) -> Refusal | None:
    """Why this person's answer would not count, by the request's state and terms."""
    if request.state is State.PENDING:
        return request.tally.refuses(voter, approved=approved)
    closed = request.closed_because()
    if request.answer and closed in (None, Refusal.REPLAYED, Refusal.REJECTED):
        agrees = approved == (request.answer.event == Event.APPROVAL_GRANTED)
        if agrees and request.tally.refuses(voter, approved=approved) is Refusal.ALREADY_VOTED:
            return Refusal.ALREADY_VOTED  # a second click, and not someone else's answer
        return request.tally.refuses(voter, approved=False) or (
            Refusal.DUPLICATE if agrees else Refusal.CONFLICT
        )
    return closed
