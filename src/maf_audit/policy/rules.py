"""A policy written as ordered rules in YAML. The first rule that matches decides."""

import copy
import hashlib
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar, cast

import yaml

from maf_audit.evidence.decision import Decision, FixedReason, Outcome, RunInput, ToolCall
from maf_audit.evidence.errors import MafAuditError
from maf_audit.policy import approvers
from maf_audit.policy.limits import Limit, read_limits
from maf_audit.policy.parts import (
    DEFAULT,
    names_handoff,
    read_expression,
    read_id,
    read_reason,
    read_tools,
    tool_names,
)
from maf_audit.policy.recording import Recording, read_recording
from maf_audit.policy.remember import RememberEntry, nothing_seen, read_remember
from maf_audit.policy.results import ResultRule, read_result_rule
from maf_audit.policy.values import Converter, Unjudgeable
from maf_audit.policy.watching import Watched
from maf_audit.policy.yaml_reader import Document, read_text

if TYPE_CHECKING:
    from maf_audit.policy.conditions import Expression

Q = TypeVar("Q", ToolCall, RunInput)

called_by_function: ContextVar[list["Rules"] | None] = ContextVar(
    "maf_audit.called_by_function", default=None
)
"""While a policy function is asked: the `Rules` that it has called, of those that need `Governance`."""

_KEYS = ("id", "stage", "tools", "when", "decision", "set", "redact", "reason", *approvers.RULE_KEYS)
_DEFAULTS = {
    "allow": None,
    "deny": FixedReason("No rule allows this call"),
    "require_approval": FixedReason("No rule allows this call without approval"),
}
_DECISIONS = {
    "tool": (*_DEFAULTS, "transform"),
    "input": ("allow", "deny"),
    "result": ("allow", "deny", "transform"),
}


class RuleError(MafAuditError):
    """A rule could not be evaluated, so the call must be denied. Holds none of the arguments."""

    def __init__(self, rule: str, problem: str = "") -> None:
        super().__init__(f"rule {rule} could not be evaluated" + (f": {problem}" if problem else ""))
        self.rule = rule


@dataclass(frozen=True, slots=True)
class _Rule:
    id: str
    tools: re.Pattern[str] | None
    """None for a rule on the run's input."""
    when: "Expression | None"
    changes: Mapping[str, "Expression"]
    decision: Decision
    names: tuple[str, ...] = ()
    """Its tools, as they were written."""

    def covers(self, tool: str, mcp_names: tuple[str, ...] = ()) -> bool:
        # A server chooses its own names, so one of those can restrict a call and never allow it.
        names = (tool,) if self.decision.outcome == "allow" else (tool, *mcp_names)
        return self.tools is not None and any(map(self.tools.match, names))

    def decide(self, question: ToolCall | RunInput) -> Decision | None:
        try:
            if self.when and not self.when.holds(question):
                return None
            if not self.changes or isinstance(question, RunInput):
                return self.decision
            changed = {
                name: Converter().convert(value.evaluate(question)) for name, value in self.changes.items()
            }
            return replace(self.decision, arguments={**question.arguments, **changed})
        except Unjudgeable as error:
            problem = str(error)
        raise RuleError(self.id, problem)  # out here, so that no chained exception carries an argument


class Rules:
    """A policy from a YAML file. It never changes once loaded, so threads may share it."""

    def __init__(self, text: str, name: str = "<policy>") -> None:
        document = Document(text, name)
        top = document.mapping(
            document.root, "a policy", ("default", "record", "remember", "limits", "rules")
        )
        if "default" not in top:
            document.refuse(document.root, "default is missing. Add default: deny, or default: allow")
        default = document.choice(top["default"], "default", _DEFAULTS)
        self.remember: tuple[RememberEntry, ...] = ()
        """`Governance` keeps these, since only the log knows what a conversation has seen."""
        if "remember" in top:
            self.remember = read_remember(document, top["remember"])
        seen = [entry.id for entry in self.remember]
        rules: dict[str, _Rule | ResultRule] = {}
        for node in document.items(top["rules"], "rules") if "rules" in top else ():
            rule = _read_rule(document, node, seen)
            if rules.setdefault(rule.id, rule) is not rule:
                document.refuse(node, f"an earlier rule has the id {rule.id}")

        self.limits: tuple[Limit, ...] = ()
        """`Governance` enforces these, since only the log knows their totals."""
        if "limits" in top:
            self.limits = read_limits(document, top["limits"], rules)
        self.text = text
        self.version = "sha256:" + hashlib.sha256(text.encode()).hexdigest()
        self.rule_ids = (*rules, DEFAULT)
        """Every rule that a decision can name."""
        if "record" in top:
            self._recording = read_recording(document, top["record"], read_tools)
        else:
            self._recording = ()
        self._default = Decision(cast(Outcome, default), _DEFAULTS[default], DEFAULT)
        self.result_rules = tuple(rule for rule in rules.values() if isinstance(rule, ResultRule))
        others = [rule for rule in rules.values() if isinstance(rule, _Rule)]
        self._tool_rules = [(rule.tools.match, rule) for rule in others if rule.tools]
        self._input_rules = [rule for rule in others if not rule.tools]
        self.judges_input = bool(self._input_rules)
        self._needs_governance = bool(self.limits or self.remember or self.result_rules)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read and check a file. Any fault raises `PolicyError`, with the file and line."""
        return cls(read_text(Path(path)), os.fspath(path))

    @classmethod
    def watch(cls, path: str | os.PathLike[str], *, interval: float = 1) -> Watched[Self]:
        """Like `load`, and read the file again every `interval` seconds. A bad change has no effect."""
        return Watched(path, cls, interval)

    def __call__(self, call: ToolCall) -> Decision:
        if self._needs_governance:
            called = called_by_function.get()
            if called is not None:
                called.append(self)
        call = self._with_seen(call) if self.remember else call
        if call._is_handoff:
            return self._judge_handoff(call)
        for covers, rule in self._tool_rules:
            is_covered = rule.covers(call.tool, call.mcp_names) if call.mcp_names else covers(call.tool)
            if is_covered and (decision := rule.decide(call)):
                return decision
        return self._default

    def judge_input(self, run: RunInput) -> Decision:
        if self.remember:
            run = self._with_seen(run)
        for rule in self._input_rules:
            decision = rule.decide(run)
            if decision:
                return decision
        return Decision.allow()

    def _judge_handoff(self, call: ToolCall) -> Decision:
        for _, rule in self._tool_rules:
            if names_handoff(rule.tools, call.tool) and (decision := rule.decide(call)):
                return decision
        return Decision.allow()

    def _with_seen(self, question: Q) -> Q:
        """In a question that was made by hand, an entry that is left out is as at the start."""
        if not isinstance(question.seen, dict):
            return question
        return replace(question, seen=nothing_seen(self.remember) | question.seen)

    def __repr__(self) -> str:
        return f"<Rules {self.version}>"


def recording_of(rules: Rules) -> Recording:
    return rules._recording


def tool_rules(rules: Rules) -> list[_Rule]:
    """Those that judge a call before it runs, in order."""
    return [rule for _, rule in rules._tool_rules]


def with_expressions(rules: Rules, change: "Callable[[Expression], Expression]") -> Rules:
    """A copy whose rules on calls evaluate other expressions."""
    changed = copy.copy(rules)
    changed._tool_rules = []
    for covers, rule in rules._tool_rules:
        values = {name: change(value) for name, value in rule.changes.items()}
        changed._tool_rules.append(
            (covers, replace(rule, when=rule.when and change(rule.when), changes=values))
        )
    return changed


def default_of(rules: Rules) -> Decision:
    return rules._default


def variables_of(rules: Rules) -> set[str]:
    """The variables that its rules on calls read."""
    expressions = [each for rule in tool_rules(rules) for each in (rule.when, *rule.changes.values()) if each]
    return {read.path[0] for each in expressions for read in each.reads}


def has_rule_for(rules: Rules, tool: str) -> bool:
    return any(covers(tool) for covers, _ in rules._tool_rules)


def _read_rule(document: Document, node: yaml.Node, seen: Collection[str]) -> _Rule | ResultRule:
    keys = document.mapping(node, "a rule", _KEYS)
    stage = "tool"
    if "stage" in keys:
        stage = document.choice(keys["stage"], "stage", _DECISIONS)
    for key in ("id", "decision"):
        if key not in keys:
            document.refuse(node, f"this rule has no {key}")
    rule_id = read_id(document, keys["id"])
    decision = document.choice(keys["decision"], "decision", _DECISIONS[stage])
    if stage != "input" and "tools" not in keys:
        document.refuse(node, 'this rule has no tools. Name them, or write tools: "*", or stage: input')
    if stage == "input" and "tools" in keys:
        document.refuse(keys["tools"], "a rule with stage: input has no tools")
    if stage == "result":
        return read_result_rule(document, keys, rule_id, decision)
    if "redact" in keys:
        document.refuse(keys["redact"], "redact goes only with stage: result")
    if "set" in keys and decision != "transform":
        document.refuse(keys["set"], "set goes only with decision: transform")
    changes = {}
    if "set" in keys:
        changes = document.mapping(keys["set"], "set")
    if decision == "transform" and not changes:
        document.refuse(keys["decision"], "a transform needs set, with the arguments to change")

    reason = {"deny": f"Denied by rule {rule_id}", "require_approval": f"Rule {rule_id} needs approval"}.get(
        decision
    )
    if "reason" in keys:
        reason = read_reason(document, keys["reason"])
    return _Rule(
        rule_id,
        read_tools(document, keys["tools"]) if stage == "tool" else None,
        read_expression(document, keys["when"], "when", stage, seen) if "when" in keys else None,
        {
            name: read_expression(document, value, f"set.{name}", stage, seen)
            for name, value in changes.items()
        },
        approvers.with_terms(
            Decision(
                "allow" if changes else cast(Outcome, decision), reason and FixedReason(reason), rule_id
            ),
            document,
            keys,
        ),
        tool_names(keys["tools"]) if "tools" in keys else (),
    )
