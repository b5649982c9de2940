"""Reads a file of cases: calls and inputs, each with what a policy is expected to make of it."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from maf_audit.evidence.decision import Counters, RunInput, ToolCall, ToolResult
from maf_audit.policy.yaml_reader import Document, read_text

IDENTITY = ("call_id", "occurrence_id", "session_id", "run_id", "agent", "agent_id", "tenant", "user")
EXPECTED = ("allow", "deny", "require_approval", "transform")
ERROR = "error"
MAX_EARLIER = 10_000
NO_RESULT = object()
"""The result of an earlier call that gives none."""

_KIND = "file of cases"
_CALL = ("tool", "mcp_name", "arguments", "identity", "facts", "now")
_CASE = ("name", *_CALL, "result", "approvers", "input", "earlier", "denials", "expect", "rule", "set")
_CONSTANTS = {"true": True, "false": False, "null": None, "~": None}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# Text to JSON, but a number or a truth value to some YAML readers, and maybe to the writer.
_AMBIGUOUS = re.compile(r"(?i)yes|no|on|off|[-+\u2212]?\.?\d[\d.,_'\s]*|0x[0-9a-f]+")


class Case(NamedTuple):
    line: int
    name: str
    question: ToolCall | RunInput
    earlier: Sequence[ToolCall | RunInput]
    """Calls that have run and inputs that were let in, in the order of their times."""
    expect: str
    rule: str | None
    changes: Mapping[str, Any]
    """Values that a transform must give these arguments."""


def read_cases(path: Path) -> list[Case]:
    document = Document(read_text(path, _KIND), os.fspath(path), _KIND)
    listed = document.root
    if isinstance(listed, yaml.MappingNode) and listed.value:
        listed = document.mapping(listed, "a file of cases", ("cases",))["cases"]
    nodes = document.items(listed, "cases")
    if not nodes:
        document.refuse(document.root, "there are no cases")
    now = datetime.now(UTC)
    return [_read_case(document, node, now) for node in nodes]


def moment(text: str) -> datetime:
    """A time with no offset is in UTC. Raises ValueError."""
    try:
        found = datetime.fromisoformat(text.strip())
        return (found if found.tzinfo else found.replace(tzinfo=UTC)).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(f"takes a time such as 2026-03-02T09:30+01:00, not {text[:60]!r}") from None


def _read_case(document: Document, node: yaml.Node, now: datetime) -> Case:
    keys = document.mapping(node, "a case", _CASE)
    if "expect" not in keys:
        document.refuse(node, f"this case has no expect. Use one of: {', '.join(EXPECTED)}")
    expect = document.choice(keys["expect"], "expect", (*EXPECTED, ERROR))
    if ("tool" in keys) == ("input" in keys):
        document.refuse(node, "a case has either a tool or an input")
    if "arguments" in keys and "input" in keys:
        document.refuse(keys["arguments"], "arguments go only with a tool")
    if "mcp_name" in keys and "input" in keys:
        document.refuse(keys["mcp_name"], "mcp_name goes only with a tool")
    if "set" in keys and expect != "transform":
        document.refuse(keys["set"], "set goes only with expect: transform")

    around = _surroundings(document, keys, {"now": now})
    earlier = []
    if "earlier" in keys:
        earlier = _read_earlier(document, keys["earlier"], around)
    counters = Counters(denials=_count(document, keys["denials"], "denials") if "denials" in keys else 0)
    for each in earlier:
        if isinstance(each, ToolCall) and each.run_id == around.get("run_id", ""):
            counters = counters.with_call(each.tool)

    question: ToolCall | RunInput
    if "result" in keys or "approvers" in keys:
        if "result" not in keys or "set" in keys:
            document.refuse(node, "a case on a result has a tool and its result, and no set")
        question = _happened(document, keys, around | {"counters": counters})
        name = f"the result of {document.text(keys['tool'], 'tool')}"
    elif "tool" in keys:
        question = _call(document, keys, around | {"counters": counters})
        name = question.tool
    else:
        question = _input(document, keys, around | {"counters": counters})
        name = question.text
    return Case(
        node.start_mark.line + 1,
        document.text(keys["name"], "name") if "name" in keys else name[:60],
        question,
        earlier,
        expect,
        document.text(keys["rule"], "rule") if "rule" in keys else None,
        _values(document, keys["set"], "set") if "set" in keys else {},
    )


def _read_earlier(document: Document, node: yaml.Node, around: dict[str, Any]) -> list[ToolCall | RunInput]:
    calls: list[ToolCall | RunInput] = []
    for item in document.items(node, "earlier"):
        keys = document.mapping(item, "an earlier call", (*_CALL, "result", "approvers", "input", "times"))
        if "tool" not in keys and "input" not in keys:
            document.refuse(item, "this earlier call has no tool")
        call = _happened(document, keys, _surroundings(document, keys, around))
        if call.now > around["now"]:
            document.refuse(keys["now"], "this earlier call is later than its case")
        calls += [call] * (_count(document, keys["times"], "times") if "times" in keys else 1)
        if len(calls) > MAX_EARLIER:
            document.refuse(item, f"a case may have {MAX_EARLIER:,} earlier calls at most")
    return sorted(calls, key=lambda each: each.now)


def _happened(
    document: Document, keys: Mapping[str, yaml.Node], around: Mapping[str, Any]
) -> ToolCall | RunInput:
    if "input" in keys:
        for key in keys.keys() & {"tool", "mcp_name", "arguments", "result", "approvers"}:
            document.refuse(keys[key], f"an input has no {key}")
        return _input(document, keys, around)
    call = _call(document, keys, around)
    result = _value(document, keys["result"], "result") if "result" in keys else NO_RESULT
    names = document.items(keys["approvers"], "approvers") if "approvers" in keys else ()
    approvers = tuple(document.text(name, "an approver") for name in names)
    return ToolResult(
        tool=call.tool,
        mcp_names=call.mcp_names,
        arguments=call.arguments,
        result=result,
        approvers=approvers,
        **around,
    )


def _input(document: Document, keys: Mapping[str, yaml.Node], around: Mapping[str, Any]) -> RunInput:
    document.refuse_if_cut(keys["input"], "input")
    text = document.text(keys["input"], "input")
    of_run = {field: value for field, value in around.items() if field not in IDENTITY[:2]}
    return RunInput(text=text, user_message=text, **of_run)


def _call(document: Document, keys: Mapping[str, yaml.Node], around: Mapping[str, Any]) -> ToolCall:
    arguments = _values(document, keys["arguments"], "arguments") if "arguments" in keys else {}
    mcp_names = (document.text(keys["mcp_name"], "mcp_name"),) if "mcp_name" in keys else ()
    return ToolCall(
        tool=document.text(keys["tool"], "tool"), mcp_names=mcp_names, arguments=arguments, **around
    )


def _surroundings(document: Document, keys: Mapping[str, yaml.Node], usual: dict[str, Any]) -> dict[str, Any]:
    """The identity, facts and time among `keys`, over the `usual` ones."""
    found = dict(usual)
    if "identity" in keys:
        fields = document.mapping(keys["identity"], "identity", IDENTITY)
        found |= {field: document.text(value, field) for field, value in fields.items()}
        found |= {field: None for field, value in fields.items() if _is_null(value) and field != "run_id"}
    if "facts" in keys:
        found["facts"] = usual.get("facts", {}) | _values(document, keys["facts"], "facts")
    if "now" in keys:
        try:
            found["now"] = moment(document.text(keys["now"], "now"))
        except ValueError as error:
            document.refuse(keys["now"], f"now {error}")
    return found


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value.lower() in ("null", "~")


def _count(document: Document, node: yaml.Node, what: str) -> int:
    text = document.text(node, what)
    if not re.fullmatch("[0-9]{1,5}", text) or int(text) > MAX_EARLIER:
        document.refuse(node, f"{what} must be a whole number, up to {MAX_EARLIER}")
    return int(text)


def _values(document: Document, node: yaml.Node, what: str) -> dict[str, Any]:
    return {name: _value(document, value, name) for name, value in document.mapping(node, what).items()}


def _value(document: Document, node: yaml.Node, what: str) -> Any:
    """As JSON would have it, since that is what a model sends."""
    if isinstance(node, yaml.SequenceNode):
        return [_value(document, item, what) for item in node.value]
    if not isinstance(node, yaml.ScalarNode):
        return _values(document, node, what)
    if node.style:
        return node.value
    if not node.value:  # as in {amount: 1,000} and {amount:5}
        document.refuse(node, f"{what} has no value. Put a space after a colon, and no comma in a number")
    document.refuse_if_cut(node, what)
    text = document.text(node, what)
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if _NUMBER.fullmatch(text):
        return json.loads(text)
    if _AMBIGUOUS.fullmatch(text):
        document.refuse(
            node, f"{what}: put {text[:60]} in quotes if it is text. Else write as in 1234.5 or true"
        )
    return text
