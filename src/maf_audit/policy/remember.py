"""A policy's `remember:`. Each entry says what a call or an input adds. The log keeps what was added."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import yaml

from maf_audit.evidence.decision import RunInput, ToolResult
from maf_audit.evidence.errors import PolicyError
from maf_audit.evidence.identity import fingerprint
from maf_audit.evidence.values import is_secret
from maf_audit.policy.parts import read_expression, read_id, read_tools
from maf_audit.policy.values import Converter, Unjudgeable
from maf_audit.policy.yaml_reader import Document

if TYPE_CHECKING:
    from maf_audit.policy.conditions import Expression

KEYS = ("id", "stage", "tools", "when", "values")
MAX_ENTRIES = 100

Moment = Literal["input", "start", "result"]


@dataclass(frozen=True, slots=True)
class RememberEntry:
    id: str
    digest: str
    """Stands for its ID in the log's keys. While the ID stays, so does what was remembered."""
    tools: re.Pattern[str] | None
    """None for an entry on the run's input."""
    moment: Moment
    """When it is worked out. Only a flag that needs no result is set with the start."""
    spelling: object
    """Of its expressions, by which two entries are compared."""
    when: "Expression | None" = field(compare=False)
    values: "Expression | None" = field(compare=False)

    @property
    def is_flag(self) -> bool:
        return self.values is None

    @property
    def reads_result(self) -> bool:
        return _reads_result(self.when) or _reads_result(self.values)

    def covers(self, tool: str, mcp_names: Sequence[str] = ()) -> bool:
        """A server chooses its own names, so one of those can set a flag and never add a value."""
        names = (tool, *mcp_names) if self.is_flag else (tool,)
        return self.tools is not None and any(map(self.tools.match, names))


def _reads_result(expression: "Expression | None") -> bool:
    return expression is not None and any(read.path[0] == "result" for read in expression.reads)


class Found(NamedTuple):
    """What some entries make of one call or input."""

    additions: dict[str, list[Any]]
    """The values for each entry that applies, by its ID. A flag has none."""
    unmatched: list[str]
    """The flags whose `when` was false."""
    problem: str | None = None
    """Why an entry could not be worked out, if one could not. This quotes nothing of the call."""

    def only_flags(self) -> "Found":
        return self._replace(
            additions={name: values for name, values in self.additions.items() if not values}
        )


def find(entries: Iterable[RememberEntry], moment: Moment, question: ToolResult | RunInput) -> Found:
    """Work out those of `entries` that are due at this `moment` of `question`."""
    found = Found({}, [])
    for entry in entries:
        if entry.moment != moment:
            continue
        if isinstance(question, ToolResult) and not entry.covers(question.tool, question.mcp_names):
            continue
        try:
            if entry.when is None or entry.when.holds(question):
                if entry.values:
                    found.additions[entry.id] = _values(entry.values, question)
                else:
                    found.additions[entry.id] = []
            elif entry.is_flag:
                found.unmatched.append(entry.id)
        except Unjudgeable as error:
            found = found._replace(problem=f"{entry.id} could not be remembered, since {error}")
    return found


def after_failure(entries: Iterable[RememberEntry], call: ToolResult) -> Found:
    """A call that failed has no result, but its error may tell as much. So it sets its flags."""
    flags = (entry for entry in entries if entry.is_flag and entry.moment == "result")
    return Found({entry.id: [] for entry in flags if entry.covers(call.tool, call.mcp_names)}, [])


def _values(expression: "Expression", question: ToolResult | RunInput) -> list[Any]:
    roots: dict[str, object] = {"facts": question.facts}
    if isinstance(question, ToolResult):
        roots |= {"arguments": question.arguments, "result": question.result}
    if any(is_secret(roots, read.path) for read in expression.reads):
        raise Unjudgeable("it reads a secret, which is never recorded")
    value = _OnlyJson().convert(expression.evaluate(question))
    items = value if isinstance(value, list) else [value]
    # A null among the payees would let a call with no payee through.
    return [item for item in items if item is not None]


class _OnlyJson(Converter):
    """A value that came back from the log as another type would never again equal an argument."""

    def key(self, name: object) -> str:
        if not isinstance(name, str):
            raise Unjudgeable("it gives a map whose keys are not text")
        return name

    def beyond_json(self, value: object) -> Any:
        raise Unjudgeable("it gives bytes, a time or a duration. Convert that with string()")


def nothing_seen(entries: Iterable[RememberEntry]) -> dict[str, Any]:
    """`seen` at the start of a conversation."""
    return {entry.id: False if entry.is_flag else [] for entry in entries}


def entries_of(lists: Iterable[Iterable[RememberEntry]]) -> tuple[RememberEntry, ...]:
    """The entries of several policies. One that they share is kept once."""
    found: dict[str, RememberEntry] = {}
    for entries in lists:
        for entry in entries:
            if found.setdefault(entry.id, entry) != entry:
                raise PolicyError(f"two of the combined policies remember different things as {entry.id}")
    return tuple(found.values())


def read_remember(document: Document, node: yaml.Node) -> tuple[RememberEntry, ...]:
    entries: dict[str, RememberEntry] = {}
    for item in document.items(node, "remember"):
        if len(entries) == MAX_ENTRIES:
            document.refuse(item, f"remember may have {MAX_ENTRIES} entries at most")
        entry = _read_entry(document, item, document.mapping(item, "an entry of remember", KEYS))
        if entries.setdefault(entry.id, entry) is not entry:
            document.refuse(item, f"an earlier entry of remember has the id {entry.id}")
    return tuple(entries.values())


def _read_entry(document: Document, node: yaml.Node, keys: Mapping[str, yaml.Node]) -> RememberEntry:
    if "id" not in keys:
        document.refuse(node, "this entry has no id")
    stage = "tool"
    if "stage" in keys:
        stage = document.choice(keys["stage"], "stage", ("tool", "input"))
    if stage == "tool" and "tools" not in keys:
        document.refuse(node, 'this entry has no tools. Name them, or write tools: "*", or stage: input')
    if stage == "input" and "tools" in keys:
        document.refuse(keys["tools"], "an entry with stage: input has no tools")

    sees = "input" if stage == "input" else "result"
    when = None
    if "when" in keys:
        when = read_expression(document, keys["when"], "when", sees)
    values = None
    if "values" in keys:
        values = read_expression(document, keys["values"], "values", sees)
    moment: Moment = "start"
    if stage == "input":
        moment = "input"
    elif values or _reads_result(when):
        moment = "result"
    tools = None
    if stage == "tool":
        tools = read_tools(document, keys["tools"])
    spelling = (when and when.spelling, values and values.spelling)
    name = read_id(document, keys["id"])
    return RememberEntry(name, fingerprint(name)[:16], tools, moment, spelling, when, values)
