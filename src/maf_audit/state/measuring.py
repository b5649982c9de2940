"""From a call to its shares of the policy's limits, and from those to a ruling. Nothing here does I/O."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from maf_audit.evidence.decision import Decision, ToolCall
from maf_audit.evidence.record import Source
from maf_audit.evidence.share import Share
from maf_audit.evidence.terms import joined
from maf_audit.policy.judge import Ruling
from maf_audit.policy.limits import Limit
from maf_audit.policy.values import Unjudgeable

_STRICTNESS = ("allow", "require_approval", "deny")


class Measured(NamedTuple):
    shares: tuple[Share, ...] = ()
    denial: Decision | None = None
    """Set if a limit could not tell this call's amount or key."""


NO_LIMITS = Measured()


def measure(
    limits: Sequence[Limit], call: ToolCall, digest: Callable[[bytes], str], *, enforced: bool = True
) -> Measured:
    """`call` has the arguments that would run. `digest` makes a total's key from its name."""
    shares, denial = [], None
    for limit in limits:
        try:
            if limit.covers(call.tool):
                shares.append(limit.share(call, digest, enforced=enforced))
        except Unjudgeable as error:
            denial = denial or Decision.deny(f"Limit {limit.id} cannot be checked: {error}", rule=limit.id)
    return Measured(tuple(shares), denial)


def ruled(ruling: Ruling, limits: Sequence[Limit], measured: Measured) -> Ruling:
    """The policy's `ruling`, unless a limit is stricter. An approver hears of every reason to be asked."""
    over = {share.id for share in measured.shares if share.over}
    answers = [limit.decision for limit in limits if limit.id in over]
    for answer in [measured.denial] if measured.denial else answers:
        given = ruling.decision
        if given.outcome == answer.outcome == "require_approval":
            both = replace(
                given,
                reason=f"{answer.reason}. {given.reason}" if given.reason else answer.reason,
                approvers=joined(given.approvers, answer.approvers),
                expires=min(filter(None, (given.expires, answer.expires)), default=None),
            )
            ruling = ruling._replace(decision=both)
        elif _STRICTNESS.index(answer.outcome) > _STRICTNESS.index(given.outcome):
            arguments = None if answer.outcome == "deny" else given.arguments
            decision = replace(answer, arguments=arguments, engine=given.engine)
            source: Source = "policy_error" if measured.denial else "policy_limit"
            ruling = ruling._replace(decision=decision, source=source, quotes_payload=False)
    return ruling
