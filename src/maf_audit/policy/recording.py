"""A policy's `record:`: which arguments of which tools enter the evidence."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import yaml

from maf_audit.evidence.facts import REST
from maf_audit.policy.yaml_reader import Document

MAX_NAMES = 32
"""For one call. Each may take two attributes of a span, of which the SDK keeps 128."""
_MAX_NAME = 128
_NAME = re.compile(r"[\w-]+(\.[\w-]+)*")
_KINDS = ("clear", "sealed")


class ToRecord(NamedTuple):
    """One item of `record:`."""

    tools: re.Pattern[str]
    clear: tuple[str, ...]
    sealed: tuple[str, ...]
    reason: str | None
    """`clear` or `sealed`, for a reason that code computed."""
    facts: tuple[str, ...] = ()


Recording = Sequence[ToRecord]


def read_recording(
    document: Document, node: yaml.Node, read_tools: Callable[[Document, yaml.Node], re.Pattern[str]]
) -> tuple[ToRecord, ...]:
    entries = []
    for item in document.items(node, "record"):
        keys = document.mapping(item, "an entry of record", ("tools", *_KINDS, "facts", "reason"))
        if "tools" not in keys:
            document.refuse(item, 'this entry has no tools. Name them, or write tools: "*"')
        clear, sealed, facts = (
            _read_names(document, keys[kind], kind) if kind in keys else () for kind in (*_KINDS, "facts")
        )
        reason = None
        if "reason" in keys:
            reason = document.choice(keys["reason"], "reason", _KINDS)
        if not (clear or sealed or facts or reason) or max(len(clear + sealed), len(facts)) > MAX_NAMES:
            document.refuse(item, f"an entry of record names 1 to {MAX_NAMES} arguments, in clear or sealed")
        for name in clear:
            secret = _disclosed_by(name, sealed)
            if secret:
                document.refuse(keys["clear"], f"{name} in clear would disclose {secret}, which is sealed")
        entries.append(ToRecord(read_tools(document, keys["tools"]), clear, sealed, reason, facts))
    return tuple(entries)


def names_for(recording: Recording, tool: str) -> dict[str, bool]:
    """Each name to record for `tool`, and whether it is sealed. Where entries differ, sealing wins."""
    entries = [entry for entry in recording if entry.tools.match(tool)]
    sealed = [name for entry in entries for name in entry.sealed]
    clear = {name: bool(_disclosed_by(name, sealed)) for entry in entries for name in entry.clear}
    return clear | dict.fromkeys(sealed, True)


def facts_for(recording: Recording, tool: str) -> dict[str, bool]:
    """The same for facts, which are always sealed."""
    return {
        name: True for entry in recording if entry.facts and entry.tools.match(tool) for name in entry.facts
    }


def is_plain_name(name: object) -> bool:
    """Whether `name` can stand for one value, with no dot to reach into it."""
    return type(name) is str and len(name) <= _MAX_NAME and "." not in name and bool(_NAME.fullmatch(name))


def seals_any(recording: Recording, tool: str, paths: Iterable[tuple[str, ...]]) -> bool:
    """Whether an expression that reads `paths` reads a sealed value, or a part or the whole of one."""
    names = {"arguments": names_for(recording, tool), "facts": facts_for(recording, tool)}
    return any(_is_sealed(path[1:], names.get(path[0], {})) for path in paths)


def _is_sealed(path: tuple[str, ...], names: Mapping[str, bool]) -> bool:
    is_clear = False
    for name, is_sealed in names.items():
        named = tuple(name.split("."))
        if is_sealed and path[: len(named)] == named[: len(path)]:
            return True
        is_clear = is_clear or path[: len(named)] == named
    return REST in names and not is_clear


def wants_clear_reason(recording: Recording, tool: str) -> bool:
    """Where entries differ, sealing wins. A run's input has the empty name, which only `*` matches."""
    return {entry.reason for entry in recording if entry.reason and entry.tools.match(tool)} == {"clear"}


def _read_names(document: Document, node: yaml.Node, kind: str) -> tuple[str, ...]:
    names = []
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        name = document.text(item, f"a name in {kind}")
        if name == REST and kind == "clear":
            document.refuse(item, '"*" is no argument\'s name. Only sealed takes it: name those in clear')
        if name != REST and (len(name) > _MAX_NAME or not _NAME.fullmatch(name)):
            document.refuse(
                item,
                f"{name[:60]!r} is no argument's name, such as amount or payee.iban. "
                "Write several as [one, two]",
            )
        variable = "facts." if kind == "facts" else "arguments."
        if name.startswith(variable):  # a tool may well have an argument of that name
            shorter = name.removeprefix(variable)
            document.warn(item, f"unlike a condition, {kind} takes {shorter}, and not {name}")
        names.append(name)
    return tuple(dict.fromkeys(names))


def _disclosed_by(name: str, sealed: Iterable[str]) -> str | None:
    """A sealed name that is `name`, or lies inside it."""
    return next((secret for secret in sealed if f"{secret}.".startswith(f"{name}.")), None)
