"""Reads the parts that rules and limits have in common: an ID, a reason, tools and CEL."""

import difflib
import fnmatch
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import yaml

from maf_audit.evidence.decision import RunInput
from maf_audit.evidence.identity import MAX_ID, is_name, is_tool_pattern
from maf_audit.policy.values import Unjudgeable
from maf_audit.policy.yaml_reader import Document, unknown

if TYPE_CHECKING:
    from maf_audit.policy.conditions import Expression
    from maf_audit.policy.syntax import FieldRead

DEFAULT = "default"
"""The rule that is named when no other matches a call."""


def read_id(document: Document, node: yaml.Node) -> str:
    name = document.text(node, "id")
    if not is_name(name) or name == DEFAULT:
        document.refuse(node, f"an id is up to {MAX_ID} printable characters, and not {DEFAULT}")
    return name


def read_reason(document: Document, node: yaml.Node) -> str:
    document.refuse_if_cut(node, "reason")
    return " ".join(document.text(node, "reason").split())


def read_tools(document: Document, node: yaml.Node) -> re.Pattern[str]:
    patterns = []
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        name = document.text(item, "a tool's name")
        if not is_tool_pattern(name):
            document.refuse(item, f"{name[:60]!r} is no tool name or glob. Write several as [one, two]")
        patterns.append(fnmatch.translate(name))
    if not patterns:
        document.refuse(node, "tools is empty")
    return re.compile("|".join(patterns))


def tool_names(node: yaml.Node) -> tuple[str, ...]:
    """The names and globs of a node that `read_tools` has accepted."""
    return tuple(
        item.value.strip() for item in (node.value if isinstance(node, yaml.SequenceNode) else [node])
    )


def is_glob(name: str) -> bool:
    return any(char in name for char in "*?[")


def nearest(name: str, known: Iterable[str], cutoff: float = 0) -> str | None:
    """The one of `known` that is most like `name`, whatever their case and separators."""

    def bare(text: str) -> str:
        return re.sub(r"[-_. ]", "", text.casefold())

    by_bare = {bare(each): each for each in sorted(known)}
    close = difflib.get_close_matches(bare(name), by_bare, 1, cutoff)
    if not close:
        return None
    return by_bare[close[0]]


def read_expression(
    document: Document, node: yaml.Node, what: str, stage: str, seen: Collection[str] | None = None
) -> "Expression":
    """`seen` has the IDs in the policy's `remember:`, for an expression that may read them."""
    from maf_audit.policy.conditions import Amount, Expression  # only a condition needs the engine

    source = document.text(node, what)
    document.refuse_if_cut(node, what)
    for char in source:  # pasted into a quoted text, it would keep a deny from ever matching
        if not char.isprintable() and char not in "\n\t":
            if char <= "\uffff":
                escape = f"\\u{ord(char):04x}"
            else:
                escape = f"\\U{ord(char):08x}"
            document.refuse(node, f"{what} holds an invisible character. Retype it, or write {escape}")
    if not unicodedata.is_normalized("NFC", source):  # valid, but it looks like text that it won't match
        document.warn(node, f"{what} has an accent apart from its letter, unlike most text. Save it as NFC")
    if re.fullmatch(r"\d{4}-\d\d-\d\d", source):
        document.refuse(node, f"{what}: CEL reads {source} as a subtraction. Write \"'{source}'\"")
    try:
        expression = (Amount if what == "sum" else Expression)(source, stage)
        for read in expression.reads:
            if read.path[0] == "seen":
                _check_seen(read, seen)
        if expression.is_constant:
            (expression.holds if what == "when" else expression.evaluate)(RunInput(text=""))
    except (ValueError, Unjudgeable) as error:
        document.refuse(node, f"{what}: {error}")
    assert isinstance(node, yaml.ScalarNode)
    if expression.has_comment and node.style != "|" and node.end_mark.line > node.start_mark.line:
        document.refuse(node, f"{what}: YAML joins these lines, so // would hide the rest. Put them under |")
    return expression


def _check_seen(read: "FieldRead", seen: Collection[str] | None) -> None:
    if seen is None:
        raise ValueError("only a rule can read seen")
    if not seen:
        raise ValueError(f"{'.'.join(read.path)[:60]} needs an entry under remember:, and this file has none")
    if len(read.path) == 1:
        return
    name = read.path[1]
    if name not in seen:
        raise ValueError(unknown("entry of remember", name, seen))
    if len(read.path) > 2:
        raise ValueError(f"seen.{name} has no field {read.path[2]!r}")
    if read.use == "has":
        raise ValueError(f"has(seen.{name}) is always true. Write seen.{name}, or its size() > 0")


def names_handoff(tools: re.Pattern[str] | None, tool: str) -> bool:
    """Whether `tools` has this handoff in mind. `"*"` would match it whatever it was called."""
    return bool(tools and tools.match(tool) and not tools.match(tool.replace("handoff", "\0", 1)))
