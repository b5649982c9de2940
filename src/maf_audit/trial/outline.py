"""A valid rules file as it was written, with the line of each part."""

import fnmatch
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import yaml

from maf_audit.policy.engine import parse
from maf_audit.policy.parts import is_glob, tool_names
from maf_audit.policy.rules import Rules
from maf_audit.policy.syntax import Node
from maf_audit.policy.yaml_reader import Document

_NOUNS = {"rules": "rule", "limits": "limit", "remember": "remember's entry", "record": "record's entry"}


@dataclass(frozen=True)
class PolicyPart:
    """A rule, a limit, or an entry of `remember:` or `record:`."""

    section: str
    node: yaml.Node
    keys: dict[str, yaml.Node]

    def text(self, key: str) -> str:
        if key not in self.keys:
            return ""
        return str(self.keys[key].value).strip()

    @property
    def title(self) -> str:
        return f"{_NOUNS[self.section]} {self.text('id')}".strip()

    @property
    def stage(self) -> str:
        return self.text("stage") or "tool"

    @cached_property
    def tools(self) -> tuple[str, ...]:
        if "tools" not in self.keys:
            return ()
        return tool_names(self.keys["tools"])

    @cached_property
    def condition(self) -> Node | None:
        if "when" not in self.keys:
            return None
        return parse(self.text("when"))

    def covers(self, tool: str) -> bool:
        return any(fnmatch.fnmatchcase(tool, each) for each in self.tools)

    def covers_all(self, pattern: str) -> bool:
        """Whether it is sure to cover every tool that `pattern` does."""
        # A handoff is judged only by the rules that name it, and `"*"` does not.
        own = [each for each in self.tools if "handoff" in each or "handoff" not in pattern]
        if not is_glob(pattern):
            return any(fnmatch.fnmatchcase(pattern, each) for each in own)
        starts = (each[:-1] for each in own if each.endswith("*") and not is_glob(each[:-1]))
        return pattern in own or any(map(pattern.startswith, starts))

    def items(self, key: str) -> list[yaml.Node]:
        """The texts under `key`, which may hold one, a list or a map."""
        node = self.keys.get(key)
        if isinstance(node, yaml.MappingNode):
            return [value for _, value in node.value]
        if isinstance(node, yaml.SequenceNode):
            return list(node.value)
        return [node] if node else []

    def expressions(self) -> Iterator[tuple[yaml.Node, Node]]:
        for key in ("when", "set", "sum", "per", "values"):
            yield from ((node, parse(node.value.strip())) for node in self.items(key))


def outline(rules: Rules) -> list[PolicyPart]:
    document = Document(rules.text, "<policy>")
    top = document.mapping(document.root, "a policy")
    return [
        PolicyPart(section, node, document.mapping(node, section))
        for section in _NOUNS
        if section in top
        for node in document.items(top[section], section)
    ]


def line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
