"""What a call would take of its limits, and what their totals make of the policy's ruling."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from functools import partial

import msgspec

from maf_audit.evidence.decision import Decision, FixedReason, ToolCall
from maf_audit.evidence.facts import Source
from maf_audit.evidence.share import digits, exact
from maf_audit.evidence.stamps import now
from maf_audit.evidence.terms import joined
from maf_audit.log.change import Window
from maf_audit.log.store import Store
from maf_audit.log.totals import total_before_format_3
from maf_audit.policy.judge import Charge, Ruling
from maf_audit.policy.limits import Limit
from maf_audit.policy.values import Unjudgeable
from maf_audit.state.commit import Log
from maf_audit.state.limits import is_over, window_of

_STRICTNESS = ("allow", "require_approval", "deny")


def charged(
    ruling: Ruling, limits: Sequence[Limit], call: ToolCall, digest: Callable[[bytes], str]
) -> Ruling:
    """`ruling` with what `call` would take of each limit. It denies if a limit cannot tell that.

    `call` has the arguments that would run. `digest` makes a total's key from its name.
    """
    charges = []
    for limit in limits:
        if not limit.covers(call.tool, *call.mcp_names):
            continue
        try:
            charges.append(Charge(limit.share(call, digest, enforced=ruling.enforced), limit.decision))
        except Unjudgeable as error:
            reason = FixedReason(f"Limit {limit.id} cannot be checked: {error}")
            ruling = _stricter(ruling, Decision.deny(reason, rule=limit.id), "policy_error")
    return ruling._replace(charges=tuple(charges))


def with_totals(ruling: Ruling, totals: Sequence[Decimal]) -> Ruling:
    """`ruling`, unless the call is over a stricter limit. `totals` are what its windows hold without it."""
    charges = []
    for (share, when_over), total in zip(ruling.charges, totals, strict=True):
        over = is_over(share, total)
        charges.append(Charge(msgspec.structs.replace(share, over=over), when_over))
        if over:
            ruling = _stricter(ruling, when_over, "policy_limit")
    return ruling._replace(charges=tuple(charges))


def _stricter(ruling: Ruling, answer: Decision, source: Source) -> Ruling:
    given = ruling.decision
    if given.outcome == answer.outcome == "require_approval":  # the approver hears of every reason
        if given.reason:
            reason = f"{answer.reason}. {given.reason}"
        else:
            reason = str(answer.reason)
        is_fixed = not given.reason or isinstance(given.reason, FixedReason)
        both = replace(
            given,
            reason=FixedReason(reason) if is_fixed else reason,
            approvers=joined(given.approvers, answer.approvers),
            expires=min(filter(None, (given.expires, answer.expires)), default=None),
        )
        return ruling._replace(decision=both)
    if _STRICTNESS.index(answer.outcome) <= _STRICTNESS.index(given.outcome):
        return ruling
    arguments = None
    if answer.outcome != "deny":
        arguments = given.arguments
    return ruling._replace(decision=replace(answer, arguments=arguments, engine=given.engine), source=source)


async def with_former_totals(log: Log, ruling: Ruling, keep_keys: bool) -> Ruling:
    """A total goes on from format 2, though a default has changed its key. That sum can only fall.

    A former key that carries nothing is dropped, unless a request of that format may name it.
    """
    charges = list(ruling.charges)
    for place, (share, when_over) in enumerate(charges):
        if share.former_key is None:
            continue
        window = window_of(share, datetime.fromisoformat(now()))._replace(key=share.former_key)
        carried = await log.read(partial(_former_total, window))
        former_key = share.former_key if carried or keep_keys else None
        share = msgspec.structs.replace(share, former_key=former_key, carried=digits(exact(carried)))
        charges[place] = Charge(share, when_over)
    return ruling._replace(charges=tuple(charges))


def _former_total(window: Window, store: Store) -> Decimal:
    return total_before_format_3(store.database, window)
