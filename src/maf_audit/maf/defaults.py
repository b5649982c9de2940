"""Filling in what a call leaves out. MAF passes on only what was sent, and the tool runs with the rest."""

import inspect
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import pydantic
from agent_framework import FunctionTool
from pydantic.fields import FieldInfo

from maf_audit.evidence.defaults import Default, Path, with_items
from maf_audit.evidence.digest import MAX_DEPTH, MAX_VALUES, Undigestible, canonical
from maf_audit.evidence.walk import LeftToTool
from maf_audit.maf import schemas
from maf_audit.maf.as_json import can_show
from maf_audit.maf.schemas import Described, Factory, Schema

_SCALARS = frozenset({str, int, float, bool, type(None)})
_SEQUENCES = (list, tuple, deque)
_UNKNOWN = LeftToTool()
_ANY = pydantic.TypeAdapter[Any](Any)

_known: "WeakKeyDictionary[FunctionTool, Declared]" = WeakKeyDictionary()


def declared_by(tool: FunctionTool) -> "Declared":
    try:
        return _known[tool]
    except KeyError:
        declared = _known[tool] = Declared(tool)
        return declared


class Declared:
    """A tool's defaults and aliases."""

    def __init__(self, tool: FunctionTool) -> None:
        shown = tool.parameters()  # this also completes a model that has forward references
        if tool.input_model:
            self.schema = schemas.schema_of(tool.input_model)
        else:
            self.schema = shown
        self.has_model = tool.input_model is not None

        # The function's own default is the one that runs, whatever a model or a schema says.
        top = schemas.describing({}, [Described(self.schema, True)], self.schema)
        names = {name for each in top for name in schemas.fields_in(each.schema)}
        in_signature = _defaults_in_signature(tool, names | schemas.fields_in(shown).keys())
        self.own = {name: value for name, value in in_signature.items() if not isinstance(value, FieldInfo)}
        self.must_be_sent = in_signature.keys() - self.own.keys()
        """Left out, `amount: int = Field(5)` would give the function the `Field` itself."""

        in_own = sum("default" in each for each in _schemas_of(self.own, top))
        self.declares_more = _count_defaults(self.schema) > in_own

    def filled(
        self, arguments: dict[str, Any], from_host: Collection[str] = ()
    ) -> tuple[dict[str, Any], tuple[Default, ...]]:
        """`arguments` with the defaults, and which those are. An MCP tool prefers what comes `from_host`."""
        if not (self.own or self.declares_more):
            return arguments, ()
        own = self.own_defaults(arguments)
        missing = {each.path[0]: each.value for each in own}
        if not self.declares_more:
            return arguments | missing, own
        filling = _Filling(self, () if self.has_model else from_host)
        filled = filling.visit(arguments, [Described(self.schema, True)], ())
        return filled | missing, (*filling.defaults, *own)

    def own_defaults(self, arguments: Mapping[str, Any]) -> tuple[Default, ...]:
        """Those of the function's signature that `arguments` leave to apply."""
        missing = [name for name in self.own if name not in arguments]
        return tuple([Default((name,), _judgeable(self.own[name])) for name in missing])

    def aliased(self, value: Any, described: list[Described] | None = None) -> Any:
        """Validated arguments under the names that the model knows."""
        if not (self.has_model and isinstance(value, (dict, *_SEQUENCES))):
            return value
        start = [Described(self.schema, True)] if described is None else described
        found = schemas.describing(value, start, self.schema)
        if not found:
            return value
        if not isinstance(value, dict):
            return [self.aliased(v, schemas.inside(found, n, of_mapping=False)) for n, v in enumerate(value)]
        renamed = {}
        for key, item in value.items():
            inner = schemas.inside(found, key, of_mapping=True)
            alias = inner[0].schema.get(schemas.ALIAS, key) if inner else key
            renamed[alias] = self.aliased(item, inner)
        return renamed


class _Found(NamedTuple):
    described: list[Described]
    with_defaults: list[tuple[str, Described, object]]
    """The name, schema and default of each field that has one."""


class _Filling:
    """One pass over a call's arguments, beside their schemas."""

    def __init__(self, declared: Declared, from_host: Collection[str]) -> None:
        self._declared, self._root, self._from_host = declared, declared.schema, from_host
        self.defaults: list[Default] = []
        self._within: list[Schema] = []
        """The fields whose defaults are being filled in. A default's own fields may have defaults."""
        self._count = 0
        self._found: dict[tuple[tuple[int, bool], ...], _Found] = {}
        """By the schemas that led there, so that the rows of a list share the work."""

    def visit(self, value: Any, described: list[Described], path: Path) -> Any:
        # What is deeper has no digest, so the gate denies the call.
        if not described or not isinstance(value, (dict, *_SEQUENCES)) or len(path) > MAX_DEPTH:
            return value
        found, with_defaults = self._describing(value, described)
        if not isinstance(value, dict):
            items = [self._item(item, found, (*path, n), of_mapping=False) for n, item in enumerate(value)]
            return with_items(value, items)
        fields = {key: self._item(item, found, (*path, key), of_mapping=True) for key, item in value.items()}
        for name, field, default in with_defaults:
            if name not in fields and (path or name not in self._declared.own):
                self._fill(fields, (*path, name), field, default)
        return fields

    def _describing(self, value: object, described: list[Described]) -> _Found:
        key = tuple([(id(schema), is_certain) for schema, is_certain in described])
        known = self._found.get(key)
        if known:
            return known
        found = _Found(schemas.describing(value, described, self._root), [])
        for schema, is_certain in sorted(found.described, key=lambda each: not each.is_certain):
            for name, field in schemas.fields_in(schema).items():
                declared = schemas.keyword(field, "default", self._root)
                if declared:
                    found.with_defaults.append((name, Described(field, is_certain), declared[0]))
        # Which member of a union applies depends on the value.
        if not any("anyOf" in schema or "oneOf" in schema for schema, _ in found.described):
            self._found[key] = found
        return found

    def _item(self, item: Any, around: list[Described], path: Path, *, of_mapping: bool) -> Any:
        if type(item) in _SCALARS:
            return item
        return self.visit(item, schemas.inside(around, path[-1], of_mapping=of_mapping), path)

    def _fill(self, fields: dict[str, Any], path: Path, field: Described, default: object) -> None:
        if self._within and any(each is field.schema for each in self._within):
            return
        self._count += 1
        if self._count > MAX_VALUES:
            raise Undigestible("arguments_too_large", f"the arguments lack over {MAX_VALUES:,} defaults")

        name, is_argument = path[-1], len(path) == 1
        value: object
        if not field.is_certain or (is_argument and name in self._from_host):
            value = _UNKNOWN
        elif type(default) in _SCALARS:
            value = default
        elif isinstance(default, Factory):
            value = _made(default, fields)
        else:
            self._within.append(field.schema)
            value = self.visit(_judgeable(default), [field], path)
            self._within.pop()
        fields[name] = value

        may_vary = isinstance(default, Factory) and default.may_vary
        is_sent = may_vary or (is_argument and name in self._declared.must_be_sent)
        if not self._within:  # or it comes and goes with the default around it
            self.defaults.append(Default(path, value, is_sent and value is not _UNKNOWN))


def _made(factory: Factory, fields: dict[str, Any]) -> Any:
    """If a request for approval could not hold the value, the tool makes its own."""
    try:
        value = _judgeable(factory.make(dict(fields)) if factory.takes_fields else factory.make())
    except Exception:
        return _UNKNOWN
    if can_show(value):
        return value
    return _UNKNOWN


def _judgeable(default: object) -> Any:
    """`default` in the form that the same value would have if it were sent."""
    if type(default) in _SCALARS:
        return default
    try:
        value = _ANY.dump_python(default, warnings=False)
        canonical("", value)
    except Exception:
        return _UNKNOWN
    return value


def _defaults_in_signature(tool: FunctionTool, names: Collection[str]) -> dict[str, Any]:
    """A parameter that is not among `names` is no argument of the tool, and may be a credential."""
    if isinstance(tool.func, FunctionTool):
        function = tool.func.func
    else:
        function = tool.func
    try:
        parameters = inspect.signature(function).parameters.values()  # type: ignore[arg-type]
    except (TypeError, ValueError):  # no function, or a builtin with no signature
        return {}
    return {
        each.name: each.default
        for each in parameters
        if each.name in names and each.default is not each.empty
    }


def _schemas_of(names: Collection[str], described: list[Described]) -> list[Schema]:
    fields = (schemas.fields_in(each.schema) for each in described)
    return [each[name] for each in fields for name in names if isinstance(each.get(name), Mapping)]


def _count_defaults(schema: object) -> int:
    if isinstance(schema, list):
        return sum(map(_count_defaults, schema))
    if not isinstance(schema, Mapping):
        return 0
    # A field that is named `default` counts too, which costs only a walk that finds nothing.
    return ("default" in schema) + _count_defaults(
        [value for key, value in schema.items() if key != "default"]
    )
