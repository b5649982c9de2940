"""A tool as the log describes it: its name, its MCP server, and its parameters' names and types."""

from collections.abc import Iterator, Sequence
from itertools import islice

from agent_framework import FunctionTool

from maf_audit.evidence.facts import OfferedTool
from maf_audit.evidence.identity import is_name
from maf_audit.maf import undocumented
from maf_audit.maf.schemas import Schema, keyword

_MAX_PARAMETERS = 200
_MAX_DEPTH = 3
_JSON_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
_FORMATS = {"date-time": "timestamp", "duration": "duration", "binary": "bytes"}
"""Text that pydantic parses, so that a condition gets something else."""


def described(tools: Sequence[object], agent: str | None) -> list[OfferedTool]:
    return [
        OfferedTool(str.__str__(tool.name), agent, _server(tool), _parameters(tool), _mcp_names(tool))
        for tool in tools
        if isinstance(tool, FunctionTool) and is_name(tool.name)
    ]


def _server(tool: FunctionTool) -> str | None:
    name = undocumented.mcp_server_of(tool)
    if not is_name(name):
        return None
    return str(name)


def _mcp_names(tool: FunctionTool) -> tuple[str, ...]:
    return tuple(filter(is_name, undocumented.mcp_names(tool)))


def _parameters(tool: FunctionTool) -> dict[str, str] | None:
    """None if they cannot all be told."""
    try:
        # A rule sees a field under its own name, and not under the alias that the model sends.
        if tool.input_model:
            root = tool.input_model.model_json_schema(by_alias=False)
        else:
            root = tool.parameters()
        found = dict(islice(_fields(root, root, (), bool(tool.input_model)), _MAX_PARAMETERS + 1))
    except Exception:  # a type that has no schema, or a server's schema that is none
        return None
    if len(found) <= _MAX_PARAMETERS:
        return found
    return None


def _fields(schema: Schema, root: Schema, path: tuple[str, ...], parsed: bool) -> Iterator[tuple[str, str]]:
    """Each field by its dotted name. `*` stands for others, where an object takes fields of any name."""
    members = [schema, *_members(schema, root)]
    fields = [
        field for each in members for some in keyword(each, "properties", root) for field in some.items()
    ]
    is_open = any(extra for each in members for extra in keyword(each, "additionalProperties", root))
    usable = {name: inner for name, inner in fields if is_name(name) and "." not in name}
    if (is_open and (fields or not path)) or len(usable) < len(dict(fields)):
        yield ".".join((*path, "*")), "any"
    for name, inner in usable.items():
        yield ".".join((*path, name)), _type(inner, root, parsed)
        if len(path) + 1 < _MAX_DEPTH:
            yield from _fields(inner, root, (*path, name), parsed)


def _members(schema: Schema, root: Schema) -> list[Schema]:
    """The members of a union, or else the schema itself."""
    unions = [*keyword(schema, "anyOf", root), *keyword(schema, "oneOf", root)]
    return [member for union in unions for member in union] or [schema]


def _type(schema: Schema, root: Schema, parsed: bool) -> str:
    """Such as `integer|null`."""
    names: set[str] = set()
    for member in _members(schema, root):
        formats = [_FORMATS[each] for each in keyword(member, "format", root) if parsed and each in _FORMATS]
        stated = keyword(member, "type", root)
        types = [name for each in stated for name in (each if isinstance(each, list) else [each])]
        if not types or not all(name in _JSON_TYPES for name in types):
            return "any"
        names.update(formats or types)
    return "|".join(sorted(names))
