"""Rules for a call of which only a part is on record. They answer as for the whole call, or not at all."""

from collections.abc import Collection, Iterable
from typing import Any, cast

from maf_audit.evidence.decision import Decision, RunInput, ToolCall
from maf_audit.evidence.facts import LIMIT
from maf_audit.evidence.share import SEALED, Share
from maf_audit.log.sealed import Unsealed
from maf_audit.policy import syntax
from maf_audit.policy.asking import BadAnswer, Policy
from maf_audit.policy.conditions import Expression
from maf_audit.policy.engine import parse
from maf_audit.policy.judge import Ruling
from maf_audit.policy.limits import Limit
from maf_audit.policy.parts import names_handoff
from maf_audit.policy.rules import RuleError, Rules, with_expressions
from maf_audit.policy.syntax import Node, Path
from maf_audit.policy.values import Unjudgeable
from maf_audit.trial.recorded_call import RecordedCall, Undecided


def for_recorded_calls(rules: Rules) -> Rules:
    """`rules`, which take a `RecordedCall` and raise `Undecided` where they need what it lacks."""
    return with_expressions(rules, lambda each: cast(Expression, Partial(each)))


def ruling_on(policy: Policy, call: RecordedCall) -> Ruling:
    try:
        return Ruling(cast(Decision, policy(call)), "policy")
    except RuleError as error:
        return Ruling(Decision.deny(str(error), rule=error.rule), "policy_error")
    except BadAnswer as error:
        return Ruling(Decision.deny(str(error)), "policy_error")


def limits_on(call: RecordedCall, limits: Iterable[Limit]) -> list[Limit]:
    if call._is_handoff:
        return [limit for limit in limits if names_handoff(limit.tools, call.tool)]
    return [limit for limit in limits if limit.covers(call.tool, *call.mcp_names)]


def amount_on_record(share: Share, unsealed: Unsealed | None) -> str | None:
    if share.amount != SEALED:
        return share.amount
    opening = None
    if unsealed:
        opening = unsealed.get(LIMIT + share.id)
    if not opening:
        return None
    return opening.text.decode()


def lacking_for(limit: Limit, call: RecordedCall) -> str | None:
    """Why the call's share of `limit` cannot be worked out, if it cannot."""
    reads = (read for each in (limit.sum, *limit.per) if each for read in each.reads)
    return next(filter(None, (call.on_record.lacks(read.path) for read in reads)), None)


class Partial:
    """Stands in for an `Expression`."""

    def __init__(self, expression: Expression) -> None:
        self._expression = expression
        self.reads = expression.reads
        self._paths = tuple(dict.fromkeys(read.path for read in expression.reads))
        self._without: dict[tuple[Path, ...], Expression] = {}

    def evaluate(self, call: ToolCall | RunInput) -> Any:
        assert isinstance(call, RecordedCall)
        lacking = {path: cause for path in self._paths if (cause := call.on_record.lacks(path))}
        if not lacking:
            return self._expression.evaluate(call)
        paths = tuple(lacking)
        if paths not in self._without:
            self._without[paths] = _Without(self._expression, paths)
        try:
            return self._without[paths].evaluate(call)
        except Unjudgeable:
            raise Undecided(lacking[paths[0]]) from None

    holds = Expression.holds


class _Without(Expression):
    """Each read of what is missing is an error, which && and || pass over only if the rest settles it."""

    def __init__(self, expression: Expression, paths: Collection[Path]) -> None:
        self._paths = paths
        super().__init__(expression.source, expression.stage)
        self._optional = []  # a second try without nulls is for errors that the real call had

    def _parsed(self) -> Node:
        parsed = super()._parsed()
        for node, read in list(syntax.reading_nodes(parsed.expr)):
            if read.path in self._paths:
                node.CopyFrom(parse("1 / 0"))
        return parsed
