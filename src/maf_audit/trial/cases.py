"""Trying a policy with no agent and no log, through the gate's own `decide`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from maf_audit.evidence.decision import Decision, RunInput, ToolCall, ToolResult
from maf_audit.evidence.digest import Undigestible, same
from maf_audit.evidence.facts import Facts, Host
from maf_audit.gate.decide import Candidate, Known, Refuse, decide
from maf_audit.policy.cases import ERROR, NO_RESULT, Case
from maf_audit.policy.judge import Ruling
from maf_audit.policy.limits import Limit
from maf_audit.policy.remember import Found, find
from maf_audit.policy.results import Redactor, ResultRule, Withheld, judge_result
from maf_audit.policy.rules import RuleError, Rules, has_rule_for
from maf_audit.policy.values import Unjudgeable
from maf_audit.state.charges import charged
from maf_audit.state.limits import Totals, amount_of, window_of
from maf_audit.state.memory import Kept, Seen, after_additions

if TYPE_CHECKING:
    from maf_audit.policy.acs import AcsPolicy


class CaseResult(NamedTuple):
    outcome: str
    """As a case would expect it."""
    decision: Decision
    reached: set[str | None]
    """The rule that matched, and the limits that the call is over."""


def answer(
    policy: "Rules | AcsPolicy", question: ToolCall | RunInput, earlier: Sequence[ToolCall | RunInput] = ()
) -> CaseResult:
    if isinstance(question, ToolResult):
        return _answer_on_result(policy.result_rules if isinstance(policy, Rules) else (), question)
    if isinstance(policy, Rules) and policy.remember:
        try:
            question = replace(question, seen=_seen(policy, question, earlier))
        except Unjudgeable as error:
            return _failed(Decision.deny(f"After an earlier call or input, {error}"))
    try:
        if isinstance(question, ToolCall):
            decision = policy(question)
        else:
            decision = policy.judge_input(question)
    except RuleError as error:
        return _failed(Decision.deny(str(error), rule=error.rule))
    reached = {decision.rule}
    if isinstance(question, ToolCall) and decision.outcome != "deny":
        calls = [each for each in earlier if isinstance(each, ToolCall)]
        ruling = _decided(policy.limits if isinstance(policy, Rules) else (), decision, question, calls)
        if ruling.source == "policy_error":
            return _failed(ruling.decision)
        decision = ruling.decision
        reached |= {share.id for share, _ in ruling.charges if share.over}
    transforms = decision.outcome == "allow" and decision.arguments is not None
    return CaseResult("transform" if transforms else decision.outcome, decision, reached)


def _answer_on_result(rules: Sequence[ResultRule], call: ToolResult) -> CaseResult:
    verdict = judge_result([rules], call)
    if isinstance(verdict, Withheld):
        denial = Decision.deny(verdict.reason, rule=verdict.rule)
        if verdict.is_error:
            return _failed(denial)
        return CaseResult("deny", denial, {verdict.rule})
    redactor = Redactor(verdict)
    parts = [call.result]
    for part in parts:  # the list grows as it is read. A case holds only JSON
        if isinstance(part, dict | list):
            parts += [*part, *part.values()] if isinstance(part, dict) else part
        elif not isinstance(part, bool | None):
            redactor(str(part))
    masked: list[str | None] = [rule.id for rule, count in redactor.counts.items() if count]
    if not masked:
        return CaseResult("allow", Decision.allow(), set())
    return CaseResult("transform", Decision.allow(rule=masked[0]), set(masked))


def _seen(policy: Rules, question: ToolCall | RunInput, earlier: Sequence[ToolCall | RunInput]) -> Seen:
    """What the conversation of `question` remembers of the `earlier` ones. Raises `Unjudgeable`."""
    kept: dict[str, Kept] = {}
    for each in earlier:
        if _conversation(each) != _conversation(question):
            continue
        for found in _found_in(policy, each):
            if found.problem:
                raise Unjudgeable(found.problem)
            kept = after_additions(kept, policy.remember, found.additions)
    return Seen(policy.remember, kept)


def _found_in(policy: Rules, earlier: ToolCall | RunInput) -> list[Found]:
    if isinstance(earlier, RunInput):
        return [find(policy.remember, "input", earlier)]
    assert isinstance(earlier, ToolResult)
    entries, at_start = policy.remember, find(policy.remember, "start", earlier)
    if earlier.result is NO_RESULT:  # as if it had returned nothing of note
        return [at_start, find([each for each in entries if not each.reads_result], "result", earlier)]
    found = find(entries, "result", earlier)
    is_withheld = isinstance(judge_result([policy.result_rules], earlier), Withheld)
    return [at_start, found.only_flags() if is_withheld else found]


def _conversation(question: ToolCall | RunInput) -> tuple[str | None, ...]:
    return question.tenant, question.user, question.session_id or question.run_id


def _decided(
    limits: Sequence[Limit], decision: Decision, call: ToolCall, earlier: Sequence[ToolCall]
) -> Ruling:
    """What the gate would make of `decision`, in a run that can pause and after the `earlier` calls."""
    totals = Totals()
    for each in earlier:
        before = charged(Ruling(Decision.allow(), "policy"), limits, each, bytes.hex)
        if before.source == "policy_error":
            reason = f"An earlier call could not have run. {before.decision.reason}"
            return before._replace(decision=replace(before.decision, reason=reason))
        for share, _ in before.charges:
            totals.add(amount_of(share, each.now))

    if decision.arguments is None:
        to_run = call
    else:
        to_run = replace(call, arguments=decision.arguments)
    ruling = charged(Ruling(decision, "policy"), limits, to_run, bytes.hex)
    state = Known(totals=[totals.total(window_of(share, call.now)) for share, _ in ruling.charges])
    caller = Facts(host=Host("host", call.tenant, call.user), gaps={})
    disposition = decide(Candidate(call.tool, caller), ruling, state, call.now)
    assert not isinstance(disposition, Refuse)  # it has no request
    return disposition.ruling


def miss(policy: "Rules | AcsPolicy", case: Case, given: CaseResult) -> str | None:
    """How the answer differs from what `case` expects."""
    decision, call = given.decision, case.question
    if given.outcome != case.expect or case.rule not in (None, decision.rule):
        if given.outcome == ERROR:
            got = f"an error: {decision.reason}"
        else:
            got = _by(given.outcome, decision.rule)
        if isinstance(call, ToolCall) and isinstance(policy, Rules) and not _is_named(policy, call):
            got += f". No rule names the tool {call.tool!r}"
        return f"expected {_by(case.expect, case.rule)}, got {got}"
    arguments = decision.arguments or {}
    for name, wanted in case.changes.items():
        if name not in arguments or not _equal(arguments[name], wanted):
            if name in arguments:
                got = _shown(arguments[name])
            else:
                got = "none"
            return f"expected {name} to be {_shown(wanted)}, got {got}"
    return None


def _is_named(rules: Rules, call: ToolCall) -> bool:
    return any(has_rule_for(rules, name) for name in (call.tool, *call.mcp_names))


def _failed(denial: Decision) -> CaseResult:
    return CaseResult(ERROR, denial, {denial.rule})


def _by(outcome: str, rule: str | None) -> str:
    if rule:
        return f"{outcome} by {rule}"
    return outcome


def _equal(one: object, other: object) -> bool:
    try:
        return same(one, other)
    except Undigestible:
        return False


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
