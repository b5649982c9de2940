"""The parts of a valid rules file that cannot work. Only what is certain is reported."""

import fnmatch
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import yaml

from maf_audit.evidence.facts import REST, OfferedTool
from maf_audit.policy import syntax
from maf_audit.policy.conditions import Expression
from maf_audit.policy.parts import is_glob, nearest
from maf_audit.policy.rules import Rules
from maf_audit.policy.syntax import Node, Path
from maf_audit.trial.known_tools import KnownTools
from maf_audit.trial.logic import Conditions, comparison_in, is_number
from maf_audit.trial.outline import PolicyPart, line_of, outline

_TEXT_METHODS = (
    "contains",
    "endsWith",
    "matches",
    "startsWith",
    "lowerAscii",
    "upperAscii",
    "split",
    "within",
)
_KINDS = {"integer": "number", "string": "text", "boolean": "truth value", "array": "list", "object": "map"}
"""A parameter's type in words. To CEL, 1 equals 1.0."""
_FIXED_KINDS = {"tool": "text", "input": "text", "user_message": "text", "now": "timestamp"}
_MOST_TOGETHER = 8


class RuleProblem(NamedTuple):
    line: int
    message: str


def findings(rules: Rules, known: KnownTools | None) -> list[RuleProblem]:
    parts, found = outline(rules), []
    for place, part in enumerate(parts):
        problems = [*_in_logic(part, parts[:place]), *_in_types(part, known)]
        if known:
            problems += _in_names(part, known)
        found += [RuleProblem(line_of(node), f"{part.title} {problem}") for node, problem in problems]
    return sorted(dict.fromkeys(found), key=lambda finding: finding.line)


# What the file alone shows.


def _in_logic(part: PolicyPart, before: Sequence[PolicyPart]) -> Iterator[tuple[yaml.Node, str]]:
    if part.condition is not None:
        results = _results(part)
        if True not in results:
            yield part.keys["when"], "has a condition that is always false"
            return
        if False not in results:
            yield part.keys["when"], "has a condition that is always true"
    if part.section != "rules":
        return
    # On results, a transform does not end the search.
    earlier = [
        each
        for each in before
        if each.stage == part.stage and (part.stage != "result" or each.text("decision") != "transform")
    ]
    hiders = [_hiders(part, pattern, earlier) for pattern in part.tools or [None]]
    if all(hiders):
        named = dict.fromkeys(
            f"{each.text('id')} (line {line_of(each.node)})" for some in hiders for each in some
        )
        yield part.node, f"is never reached: it is hidden by {' and '.join(named)}"


def _results(part: PolicyPart) -> set[bool | None]:
    expression = Expression(
        part.text("when"), "result" if part.section == "remember" and part.tools else part.stage
    )
    if expression.is_constant:
        return {expression.run({})}
    outcomes = Conditions([part.condition], _names_in(part, part.tools)).outcomes()
    if outcomes is None:
        return {True, False}
    return {each[0] for each in outcomes}


def _names_in(part: PolicyPart, patterns: Sequence[str]) -> Sequence[str] | None:
    """All that `tool` can be. A part that restricts also covers a tool by its name on an MCP server."""
    if part.text("decision") == "allow" and not any(map(is_glob, patterns)):
        return patterns
    return None


def _hiders(part: PolicyPart, pattern: str | None, earlier: Sequence[PolicyPart]) -> list[PolicyPart]:
    """Earlier rules that leave `part` no call of these tools."""
    covering = [each for each in earlier if pattern is None or each.covers_all(pattern)]
    tools = _names_in(part, [pattern]) if pattern else None

    def hide(some: Sequence[PolicyPart]) -> bool:
        if any(each.condition is None for each in some):
            return True
        outcomes = Conditions([part.condition, *(each.condition for each in some)], tools).outcomes()
        return outcomes is not None and not any(own and set(others) == {False} for own, *others in outcomes)

    for each in covering:
        if hide([each]):
            return [each]
    if 1 < len(covering) <= _MOST_TOGETHER and hide(covering):
        return covering
    return []


# What the tools show.


def _covered(part: PolicyPart, known: KnownTools | None) -> list[OfferedTool]:
    return [
        tool
        for tool in (known.versions if known else ())
        if any(map(part.covers, (tool.name, *tool.mcp_names)))
    ]


def _in_names(part: PolicyPart, known: KnownTools) -> Iterator[tuple[yaml.Node, str]]:
    names = known.names
    if known.has_all:
        every = names | {name for tool in known.versions for name in tool.mcp_names}
        for node in part.items("tools"):
            pattern = node.value.strip()
            if not any(fnmatch.fnmatchcase(name, pattern) for name in every):
                yield (
                    node,
                    f"names the tool {pattern}, which no agent in the log has{_advice(pattern, names)}",
                )

    tools = _covered(part, known)
    for node, path in _reads(part):
        if path[:2] == ("counters", "by_tool") and len(path) == 3 and known.has_all and path[2] not in names:
            yield node, f"counts the tool {path[2]}, which no agent in the log has{_advice(path[2], names)}"
        if path[0] == "arguments" and (known.has_all or not any(map(is_glob, part.tools))):
            yield from ((node, problem) for problem in _unknown_argument(path[1:], tools))


def _reads(part: PolicyPart) -> Iterator[tuple[yaml.Node, Path]]:
    for node, tree in part.expressions():
        yield from ((node, read.path) for read in syntax.reads(tree))
    for node in (*part.items("clear"), *part.items("sealed")):
        if node.value.strip() != REST:
            yield node, ("arguments", *node.value.strip().split("."))
    if "set" in part.keys:
        yield from ((key, ("arguments", key.value.strip())) for key, _ in part.keys["set"].value)


def _unknown_argument(path: Path, tools: Sequence[OfferedTool]) -> Iterator[str]:
    if not tools or any(tool.parameters is None for tool in tools):
        return
    parameters = [tool.parameters or {} for tool in tools]
    for depth, name in enumerate(path):
        prefix = "".join(f"{step}." for step in path[:depth])
        fields = [_fields(each, prefix) for each in parameters]
        if any(REST in each for each in fields) or (depth and not all(fields)):
            return  # it takes fields of any name, or does not say which
        if not any(name in each for each in fields):
            owners = sorted({tool.name for tool in tools})
            whose = "none of its tools has"
            if len(owners) == 1:
                whose = f"{owners[0]} does not have"
            yield f"names the argument {prefix}{name}, which {whose}{_advice(name, set().union(*fields))}"
            return
        parameters = [each for each in parameters if prefix + name in each]


def _fields(parameters: dict[str, str], prefix: str) -> set[str]:
    inner = (name.removeprefix(prefix) for name in parameters if name.startswith(prefix))
    return {name for name in inner if "." not in name}


def _advice(name: str, known: set[str]) -> str:
    meant = nearest(name, known)
    if meant:
        return f". The nearest is {meant}"
    return ""


def _in_types(part: PolicyPart, known: KnownTools | None) -> Iterator[tuple[yaml.Node, str]]:
    tools = []
    if known and (known.has_all or not any(map(is_glob, part.tools))):
        tools = _covered(part, known)
    for node, tree in part.expressions():
        reads = {read.path for read in syntax.reads(tree)}  # and not a macro's own variables
        for call in syntax.calls(tree):
            problem = _wrong_types(call, tools, reads)
            if problem:
                yield node, problem


def _wrong_types(call: Node, tools: Sequence[OfferedTool], reads: set[Path]) -> str | None:
    comparison = comparison_in(call)
    if comparison:
        subject = comparison.subject
    else:
        subject = call.call.target
    path = syntax.field_path(subject)
    kinds = _kinds_of(path, tools) if path in reads else None
    if not kinds:
        return None
    name, what = ".".join(path), " or ".join(sorted(kinds))
    if comparison is None:
        is_wrong = call.call.function in _TEXT_METHODS and "text" not in kinds
        if not is_wrong:
            return None
        return f"calls {call.call.function} on {name}, whose type is {what}"
    for literal in comparison.literals:
        if literal is not None and _kind_of(literal) not in kinds:
            shown = json.dumps(literal, ensure_ascii=False)[:60]
            return f"compares {name}, whose type is {what}, with the {_kind_of(literal)} {shown}"
    return None


def _kinds_of(path: Path, tools: Sequence[OfferedTool]) -> set[str] | None:
    """The types that a value can have, but for null. None if we cannot tell."""
    if len(path) == 1 and path[0] in _FIXED_KINDS:
        return {_FIXED_KINDS[path[0]]}
    if path[0] == "identity" and len(path) == 2:
        return {"text"}
    if path[0] == "counters" and path[1:] not in ((), ("by_tool",)):
        return {"number"}
    if path[0] != "arguments" or any(tool.parameters is None or REST in tool.parameters for tool in tools):
        return None
    declared = (tool.parameters.get(".".join(path[1:]), "null") for tool in tools if tool.parameters)
    types = {name for each in declared for name in each.split("|")} - {"null"}
    if "any" in types:
        return None
    return {_KINDS.get(name, name) for name in types}


def _kind_of(literal: Any) -> str:
    if is_number(literal):
        return "number"
    if isinstance(literal, str):
        return "text"
    return "truth value"
