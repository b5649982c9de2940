"""What a tool declares of its parameters, as one JSON Schema, and which parts of that describe a value.

A model's own JSON Schema is for the language model: it leaves factories out, and whatever the author hid.
So a model's is written here from its core schema, with only the keywords that defaults and aliases need.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import pydantic
from pydantic_core import SchemaValidator, core_schema

Schema = Mapping[str, Any]

ALIAS = "x-maf-audit-alias"
"""The keyword for the name under which a field is sent, where the function gets it under another."""

_EMPTY_CONTAINERS = (list, dict, set, frozenset, tuple)
_INNER = ("json_schema", "lax_schema", "arguments_schema", "schema")
"""Where a core schema holds the one that it wraps."""


class Factory(NamedTuple):
    """A `default` that must be computed."""

    make: Callable[..., Any]
    takes_fields: bool = False
    may_vary: bool = True


class Described(NamedTuple):
    schema: Schema
    is_certain: bool
    """False if the value fits another member of a union as well."""


def schema_of(model: type[pydantic.BaseModel]) -> Schema:
    core: Any = model.__pydantic_core_schema__
    shared = core.get("definitions", [])
    definitions = {str(hash(each["ref"])): _from_core(each, shared) for each in shared}
    return {**_from_core(core, shared), "$defs": definitions}


def describing(value: object, schemas: list[Described], root: Schema) -> list[Described]:
    """`schemas`, all that they refer to, and the members of their unions that `value` fits."""
    found: dict[tuple[int, bool], Described] = {}
    for schema, is_certain in schemas:
        for part in _parts(schema, root):
            if (id(part), is_certain) in found:
                continue
            found[id(part), is_certain] = Described(part, is_certain)
            for members in (part.get("anyOf"), part.get("oneOf")):
                fitting = [each for each in _listed(members) if _fits(value, each, root)]
                # The list grows as it is read.
                schemas += [Described(each, is_certain and len(fitting) == 1) for each in fitting]
    return list(found.values())


def fields_in(schema: Schema) -> Mapping[str, Any]:
    fields = schema.get("properties")
    if not isinstance(fields, Mapping):
        return {}
    return fields


def inside(schemas: list[Described], step: object, *, of_mapping: bool) -> list[Described]:
    """The schemas of what a mapping has under the key `step`, or a sequence at that position."""
    found = []
    for schema, is_certain in schemas:
        if of_mapping:
            inner = fields_in(schema).get(step, schema.get("additionalProperties"))  # type: ignore[call-overload]
        else:
            first = _listed(schema.get("prefixItems", schema.get("items")))
            if isinstance(step, int) and step < len(first):
                inner = first[step]
            else:
                inner = schema.get("items")
        if isinstance(inner, Mapping):
            found.append(Described(inner, is_certain))
    return found


def keyword(schema: object, name: str, root: Schema) -> list[Any]:
    """Each value that `schema` gives a keyword, itself or through what it refers to."""
    return [part[name] for part in _parts(schema, root) if name in part]


def _parts(schema: object, root: Schema) -> Iterator[Schema]:
    """`schema`, and what applies with it through `$ref` and `allOf`. A server's schema may hold anything."""
    parts, seen = [schema], set()
    for part in parts:  # the list grows as it is read
        if isinstance(part, Mapping) and id(part) not in seen:
            seen.add(id(part))
            yield part
            parts += _listed(part.get("allOf"))
            if "$ref" in part:
                parts.append(_referred(part["$ref"], root))


def _referred(reference: object, root: Any) -> object:
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    try:
        for step in reference.split("/")[1:]:
            name = unquote(step).replace("~1", "/").replace("~0", "~")
            root = root[int(name) if isinstance(root, list) else name]
    except (LookupError, TypeError, ValueError):
        return None
    return root


def _fits(value: object, member: object, root: Schema) -> bool:
    """Whether a container could be of this member of a union, going by its kind, keys and tags."""
    kind = "object" if isinstance(value, Mapping) else "array"
    for part in _parts(member, root):
        kinds = part.get("type", kind)
        if kind != kinds and kind not in _listed(kinds):
            return False
        if not isinstance(value, Mapping):
            continue
        fields = fields_in(part)
        if any(isinstance(name, str) and name not in value for name in _listed(part.get("required"))):
            return False
        if part.get("additionalProperties") is False and value.keys() - fields.keys():
            return False
        for name in value.keys() & fields.keys():
            tags = [[tag] for tag in keyword(fields[name], "const", root)]
            if any(value[name] not in _listed(each) for each in tags + keyword(fields[name], "enum", root)):
                return False
    return True


def _listed(value: object) -> list[Any]:
    if not isinstance(value, list):
        return []
    return value


def _from_core(node: Any, shared: list[Any], config: Schema | None = None) -> Schema:
    """Describes a value as `model_dump` leaves it.

    `shared` are the core schemas that others refer to. `config` is that of the model around `node`.
    """

    def convert(inner: Any) -> Schema:
        if not inner:
            return {}
        return _from_core(inner, shared, node.get("config", config))

    if "schema_ref" in node:
        return {"$ref": f"#/$defs/{hash(node['schema_ref'])}"}
    if node["type"] == "named-tuple":
        return {"type": "array", "prefixItems": [convert(each["schema"]) for each in node["fields"]]}
    if "fields" in node and "schema" not in node:
        return _object(node, convert, node.get("config", config) or {})
    if "choices" in node:
        if isinstance(node["choices"], dict):
            choices = node["choices"].values()
        else:
            choices = node["choices"]
        members = [each[0] if isinstance(each, tuple) else each for each in choices]  # it may have a label
        distinct = {each.get("schema_ref", id(each)): each for each in members}  # or several tags
        return {"anyOf": [convert(each) for each in distinct.values()]}
    if "steps" in node:
        return {"allOf": [convert(each) for each in node["steps"]]}
    if "keys_schema" in node or "values_schema" in node or node["type"] == "dict":
        return {"type": "object", "additionalProperties": convert(node.get("values_schema"))}
    if node["type"] == "tuple":
        items = [convert(each) for each in node["items_schema"]]
        repeated = {}
        if "variadic_item_index" in node:
            repeated = items[node["variadic_item_index"]]
        return {"type": "array", "prefixItems": items, "items": repeated}
    if "items_schema" in node:
        return {"type": "array", "items": convert(node["items_schema"])}
    if node["type"] == "arguments":  # a named tuple's
        return {
            "type": "array",
            "prefixItems": [convert(each["schema"]) for each in node["arguments_schema"]],
        }
    if node["type"] == "literal":
        return {"type": "scalar", "enum": list(node["expected"])}
    if node["type"] == "default":
        return {**convert(node["schema"]), **_default(node, shared, config or {})}
    for name in _INNER:
        if name in node:
            return convert(node[name])
    if node["type"] in ("any", "function-plain", "is-instance"):
        return {}
    return {"type": "scalar"}


def _object(node: Any, convert: Callable[[Any], Schema], config: Schema) -> Schema:
    fields = node["fields"]
    if isinstance(fields, list):  # a dataclass's
        fields = {each["name"]: each for each in fields}
    properties, required = {}, []
    for name, field in fields.items():
        if field.get("serialization_exclude"):  # the function never gets it
            continue
        key = field.get("serialization_alias", name) if config.get("serialize_by_alias") else name
        properties[key] = {**convert(field["schema"]), ALIAS: _alias(field.get("validation_alias"), name)}
        if "default" not in properties[key] and field.get("required", True):
            required.append(key)
    is_open = "allow" in (node.get("extra_behavior"), config.get("extra_fields_behavior"))
    others = convert(node.get("extras_schema")) if is_open or node.get("computed_fields") else False
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": others}


def _alias(alias: Any, name: str) -> str:
    """`alias` is a name, a path into the input, or a choice of such paths."""
    if isinstance(alias, str):
        return alias
    return next((each[0] for each in alias or () if isinstance(each, list) and len(each) == 1), name)


def _default(node: Any, shared: list[Any], config: Any) -> Schema:
    make = node.get("default_factory")
    if make in _EMPTY_CONTAINERS:
        return {"default": make()}
    if node.get("validate_default", config.get("validate_default")) and (make or "default" in node):
        validator = SchemaValidator(core_schema.definitions_schema(node, shared), config)
        return {"default": Factory(partial(_validated_default, validator), may_vary=make is not None)}
    if make:
        return {"default": Factory(make, node.get("default_factory_takes_data", False))}
    if "default" not in node:
        return {}
    return {"default": node["default"]}


def _validated_default(validator: SchemaValidator) -> Any:
    found = validator.get_default_value()
    assert found is not None
    return found.value
