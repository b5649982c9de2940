"""Putting a file's cases to a policy."""

import json
from typing import TYPE_CHECKING, NamedTuple

from maf_audit.evidence.decision import Decision, ToolCall
from maf_audit.evidence.digest import Undigestible, same
from maf_audit.policy.cases import ERROR, Case
from maf_audit.policy.rules import RuleError, Rules

if TYPE_CHECKING:
    from maf_audit.policy.acs import AcsPolicy


class Result(NamedTuple):
    reached: set[str | None]
    """What decided."""
    miss: str | None
    """How the answer differs from what the case expects."""


def try_case(policy: "Rules | AcsPolicy", case: Case) -> Result:
    question = case.question
    try:
        decision = policy(question) if isinstance(question, ToolCall) else policy.judge_input(question)
        outcome: str = decision.outcome if decision.arguments is None else "transform"
    except RuleError as error:
        decision, outcome = Decision.deny(str(error), rule=error.rule), ERROR
    return Result({decision.rule}, _miss(case, outcome, decision))


def _miss(case: Case, outcome: str, decision: Decision) -> str | None:
    if outcome != case.expect or case.rule not in (None, decision.rule):
        got = f"an error: {decision.reason}" if outcome == ERROR else _by(outcome, decision.rule)
        return f"expected {_by(case.expect, case.rule)}, got {got}"
    arguments = decision.arguments or {}
    for name, wanted in case.changes.items():
        if name not in arguments or not _equal(arguments[name], wanted):
            got = _shown(arguments[name]) if name in arguments else "none"
            return f"expected {name} to be {_shown(wanted)}, got {got}"
    return None


def _by(outcome: str, rule: str | None) -> str:
    return f"{outcome} by {rule}" if rule else outcome


def _equal(one: object, other: object) -> bool:
    try:
        return same(one, other)
    except Undigestible:
        return False


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
