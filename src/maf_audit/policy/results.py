"""Rules with `stage: result`: which of them apply to what a tool returned, and how they mask its text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from maf_audit.evidence.decision import ToolResult
from maf_audit.policy import approvers
from maf_audit.policy.parts import read_expression, read_reason, read_tools
from maf_audit.policy.values import Unjudgeable
from maf_audit.policy.yaml_reader import Document

if TYPE_CHECKING:
    from maf_audit.policy.conditions import Expression

MASK = "[redacted]"


@dataclass(frozen=True, slots=True, eq=False)
class ResultRule:
    id: str
    tools: re.Pattern[str]
    when: "Expression | None"
    decision: str
    reason: str
    patterns: tuple[Any, ...]
    """RE2's, which take linear time whatever a result holds."""

    def covers(self, tool: str, mcp_names: Sequence[str]) -> bool:
        """A server chooses its own names, so one of those can never let a result pass."""
        names = (tool,) if self.decision == "allow" else (tool, *mcp_names)
        return any(map(self.tools.match, names))


class Withheld(NamedTuple):
    rule: str | None
    reason: str
    is_error: bool = False
    """Its condition failed."""


def judge_result(lists: Iterable[Sequence[ResultRule]], call: ToolResult) -> Withheld | list[ResultRule]:
    """Why the result is withheld, or else the rules that mask it.

    In each list, the first allow or deny that matches decides. Each transform before it applies.
    """
    masking = []
    for rules in lists:
        for rule in rules:
            if not rule.covers(call.tool, call.mcp_names):
                continue
            try:
                matches = rule.when is None or rule.when.holds(call)
            except Unjudgeable as error:
                return Withheld(
                    rule.id, f"Rule {rule.id} could not be evaluated, since {error}", is_error=True
                )
            if not matches:
                continue
            if rule.decision == "deny":
                return Withheld(rule.id, rule.reason)
            if rule.decision == "allow":
                break
            masking.append(rule)
    return masking


class Redactor:
    """Masks the texts of one result, and counts the matches."""

    def __init__(self, rules: Sequence[ResultRule]) -> None:
        self.counts = dict.fromkeys(rules, 0)

    def __call__(self, text: str) -> str:
        """Every pattern sees the same text, so that no mask can break up another pattern's match."""
        spans = []
        for rule in self.counts:
            for pattern in rule.patterns:
                found = [
                    match.span()
                    for match in pattern.finditer(text)
                    if _has_unmasked_text(text, *match.span())
                ]
                self.counts[rule] += len(found)
                spans += found
        if not spans:
            return text
        parts: list[str] = []
        done = 0
        for start, end in sorted(spans):
            if start >= done:
                parts += text[done:start], MASK
            done = max(done, end)
        return "".join((*parts, text[done:]))


def _has_unmasked_text(text: str, start: int, end: int) -> bool:
    """Whether a match has any text that is not part of a mask. A result may pass through here twice."""
    return start < end and text.find(MASK, max(0, end - len(MASK)), start + len(MASK)) == -1


def read_result_rule(
    document: Document, keys: Mapping[str, yaml.Node], rule_id: str, decision: str
) -> ResultRule:
    for key in ("set", *approvers.KEYS):
        if key in keys:
            document.refuse(keys[key], f"a rule with stage: result has no {key}")
    if decision == "transform" and "redact" not in keys:
        document.refuse(keys["decision"], "a transform of a result needs redact, with the patterns to mask")
    if decision != "transform" and "redact" in keys:
        document.refuse(keys["redact"], "redact goes only with decision: transform")
    return ResultRule(
        rule_id,
        read_tools(document, keys["tools"]),
        read_expression(document, keys["when"], "when", "result") if "when" in keys else None,
        decision,
        read_reason(document, keys["reason"]) if "reason" in keys else f"Denied by rule {rule_id}",
        _read_patterns(document, keys["redact"]) if "redact" in keys else (),
    )


def _read_patterns(document: Document, node: yaml.Node) -> tuple[Any, ...]:
    import re2  # only a policy that masks needs it

    options = re2.Options()
    options.log_errors = False
    patterns = []
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        document.text(item, "a pattern")
        document.refuse_if_cut(item, "a pattern")
        source: str = item.value.strip("\n")  # its spaces count
        if not source.isprintable():  # in double quotes, YAML makes a backspace of \b
            document.refuse(item, "a pattern holds an invisible character. Put it in single quotes")
        try:
            patterns.append(re2.compile(source, options))
        except re2.error:
            document.refuse(item, f"{source[:60]!r} is not a valid regular expression in RE2")
    if not patterns:
        document.refuse(node, "redact is empty")
    return tuple(patterns)
