"""What becomes of a call. This is a pure function, so the gate and a trial of a policy cannot disagree."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from msgspec.structs import replace

from maf_audit.evidence.decision import Decision, FixedReason
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.identity import person
from maf_audit.evidence.record import Record
from maf_audit.evidence.terms import asks_no_more
from maf_audit.gate.settings import Settings
from maf_audit.policy.judge import Ruling
from maf_audit.state.approvals.refusals import REFUSALS, Refusal
from maf_audit.state.approvals.request import UNKNOWN_TENANT, Request
from maf_audit.state.approvals.table import State
from maf_audit.state.charges import with_totals
from maf_audit.state.halts import NO_HALTS, Halts

MAX_ROUNDS = 3
"""How often one call may pause a run. Middleware could change its arguments for ever."""

_DEFAULTS = Settings()


class Candidate(NamedTuple):
    """What `decide` needs to know of a call."""

    tool: str | None
    caller: Facts
    """Its agent, user and tenant, or the gaps in their place."""
    tenant: str | None = None
    """The fingerprint of the tenant to which a request would belong."""
    identity: str | None = None
    """The digest of the action as an approver would see it."""
    answered: bool = False
    """The framework holds a yes to it, which proves nothing."""
    cannot_pause: str | None = None
    """Why its run could not be resumed after a request, if it could not."""
    may_repeat_request: bool = True
    """False if the host cannot be handed a request that it has answered once."""
    paused_already: bool = False
    """This run has paused on its request. Middleware may answer each pause, for ever."""
    mcp_names: tuple[str, ...] = ()
    can_be_shown: bool = True
    tool_asks: bool = False
    """The tool needs an approval, whatever the policy says."""


class Known(NamedTuple):
    """The state that bears on a call."""

    request: Request | None = None
    """The one that its answer refers to."""
    halts: Halts = NO_HALTS
    totals: Sequence[Decimal] | None = None
    """One for each of the ruling's charges. None is the guess that they all fit."""


class Start(NamedTuple):
    """Run it, and spend its request if it has one."""

    ruling: Ruling


class Ask(NamedTuple):
    """Make a request, in place of the one that it has."""

    ruling: Ruling
    waits: bool = False
    """The call waits in place for the answer, and the run does not pause."""


class Deny(NamedTuple):
    ruling: Ruling
    pauses: bool = False
    """Its request stays open, and the run pauses on it again."""


class Refuse(NamedTuple):
    """The answer that it came with does not let it run."""

    refusal: Refusal
    pauses: bool = False


Disposition = Start | Ask | Deny | Refuse


def decide(
    call: Candidate, ruling: Ruling, state: Known, now: datetime, settings: Settings = _DEFAULTS
) -> Disposition:
    request = state.request

    # 1. A request is used once, under the policy that made it.
    if request:
        refusal = refuses(request, ruling.bound_version, settings)
        if refusal:
            return Refuse(refusal)

    # 2. A limit makes the ruling stricter, and no approval lifts a deny.
    if state.totals is not None:
        ruling = with_totals(ruling, state.totals)
    if ruling.outcome == "deny":
        return Deny(ruling, pauses=_may_be_judged_again(call, ruling, request))

    # 3. Ask, unless the request was for this action, on all the terms that hold now.
    has_fitting_request = (
        request is not None
        and _covers(request, call, ruling, now)
        and not _waits_for_name(call, request, ruling, settings)
    )
    if not has_fitting_request:
        if ruling.outcome == "require_approval" or call.answered or call.tool_asks:
            denial = _denial_for_obstacle(call, ruling, request, settings)
            if denial:
                return Deny(denial._replace(enforced=True))
            return Ask(ruling, waits=bool(call.cannot_pause))
        if ruling.decision.outcome == "require_approval":  # only observed: say what would have come of it
            ruling = _denial_for_obstacle(call, ruling, request, settings) or ruling

    # 4. The request must have its yes. While it can still get one, the run waits.
    if request:
        refusal = _lacks_yes(request, ruling, settings)
        if refusal:
            return Refuse(refusal, pauses=_may_pause_again(call, request))

    # 5. A halt stops whatever would start, also in observe mode.
    halt = halt_on(call, state.halts)
    if halt:
        return Deny(halted(ruling, halt), pauses=bool(request and _may_pause_again(call, request)))

    return Start(ruling)


def refuses(request: Request, policy_version: str | None, settings: Settings) -> Refusal | None:
    """Why no call may use `request`."""
    closed = request.closed_because()
    if closed:
        return closed
    is_bound = settings.enforcing and settings.on_policy_change == "void" and request.kind != "hosted"
    if is_bound and request.policy_version != policy_version:
        return Refusal.POLICY_CHANGED
    return None


def halt_on(call: Candidate, halts: Halts) -> Record | None:
    if not halts.records:
        return None
    return halts.stopping(replace(call.caller, tool=call.tool, mcp_names=call.mcp_names))


def halted(ruling: Ruling, halt: Record) -> Ruling:
    """The operator's own reason is not for the model, nor for whoever talks to it."""
    denial = Decision.deny(FixedReason(f"An operator has halted this tool (halt {halt.id})"))
    return ruling._replace(decision=denial, source="halt", enforced=True, halt_id=halt.id)


def _covers(request: Request, call: Candidate, ruling: Ruling, now: datetime) -> bool:
    if not _has_terms_of(request, ruling, now) or not _approval_covers_limits(request, ruling):
        return False
    if request.is_held:  # nobody saw it, so no change to it needs anybody's consent
        return ruling.outcome != "require_approval"
    if request.change and request.policy_version != ruling.bound_version:
        return False  # this policy never said that the call may be changed
    asked = request.proposal.data.correlation
    return asked is not None and asked.enforced_identity == call.identity


def _has_terms_of(request: Request, ruling: Ruling, now: datetime) -> bool:
    """Whether `request` asks all that the policy asks now. One that the framework made has no terms."""
    if not ruling.enforced:
        return True
    wanted = ruling.decision
    if wanted.expires and datetime.fromisoformat(request.asked.time) + wanted.expires <= now:
        return False
    return asks_no_more(wanted.approvers, request.terms.approvers)


def _approval_covers_limits(request: Request, ruling: Ruling) -> bool:
    """Whether `request` named each limit that the call is over. A yes to another question passes none."""
    named = {share.key for share in request.asked.data.limits if share.over}
    passed = [share for share, _ in ruling.charges if share.over and share.enforced]
    return all(share.key in named or share.former_key in named for share in passed)


def _denial_for_obstacle(
    call: Candidate, ruling: Ruling, request: Request | None, settings: Settings
) -> Ruling | None:
    obstacle = _obstacle(call, ruling, request, settings)
    if obstacle is None:
        return None
    return ruling.overruled("approval", f"The call needs an approval, but {obstacle}")


def _obstacle(call: Candidate, ruling: Ruling, request: Request | None, settings: Settings) -> str | None:
    """Why no request for the call could be answered."""
    if call.cannot_pause and not settings.approval_wait:
        return f"{call.cannot_pause}. With Governance(inbox=True, approval_wait=...) it would wait in place"
    if not call.can_be_shown:
        return "JSON cannot show its arguments exactly"
    if call.tenant == UNKNOWN_TENANT:
        return REFUSALS[Refusal.UNKNOWN_TENANT]
    has_terms = ruling.enforced or not call.answered
    bars_requester = has_terms and any(term.not_requester for term in ruling.decision.approvers)
    host = call.caller.host
    if bars_requester and not (host and host.user and person(host.user)):
        return "it must come from someone other than the requester, and the run names no user"
    if request is None or request.round < MAX_ROUNDS:
        return None
    if ruling.enforced and request.policy_version != ruling.bound_version:
        return f"it has been asked {MAX_ROUNDS} times, and the policy has changed since"
    return "its arguments change each time it is approved"


def _lacks_yes(request: Request, ruling: Ruling, settings: Settings) -> Refusal | None:
    if request.lacks_votes:
        return Refusal.VOTES_MISSING
    if request.is_held or request.approver is not None:
        return None
    # All there is to go on is a plain response.
    policy_asks = ruling.outcome == "require_approval"
    if settings.accepts_plain(request.kind) and (not policy_asks or settings.accepts_plain("policy")):
        return None
    return Refusal.APPROVER_REQUIRED


def _waits_for_name(call: Candidate, request: Request, ruling: Ruling, settings: Settings) -> bool:
    """A plain yes is not enough, and the call can wait in place for a named one."""
    can_wait = call.cannot_pause and settings.approval_wait and not request.terms.waits
    return bool(can_wait) and _lacks_yes(request, ruling, settings) is Refusal.APPROVER_REQUIRED


def _may_pause_again(call: Candidate, request: Request) -> bool:
    return _can_repeat(call, request) and not call.paused_already


def _may_be_judged_again(call: Candidate, ruling: Ruling, request: Request | None) -> bool:
    """A policy that failed has not said no, so its grant stays good for a few more tries."""
    if request is None or ruling.source != "policy_error":
        return False
    return request.state is State.GRANTED and request.round < MAX_ROUNDS and _can_repeat(call, request)


def _can_repeat(call: Candidate, request: Request) -> bool:
    return bool(request.terms.request_id) and call.may_repeat_request and not call.cannot_pause
