"""A call's arguments: as the model sent them, as the tool validates them, and as an approver sees them."""

import json
from collections import deque
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, cast

import pydantic
from agent_framework import Content, FunctionTool
from pydantic_core import to_jsonable_python

from maf_audit.evidence.identity import Gap
from maf_audit.gate.call import Arguments
from maf_audit.maf import undocumented
from maf_audit.state.approvals.table import Shown

NOTE = "maf_audit"
"""The key of `Shown.note` among the additional properties of a call."""

_JSON_SCALARS = (str, int, float, bool, type(None))
_ABSENT = object()


class ToolParameters:
    """The gate's `Parameters`. A tool that the agent does not have takes anything."""

    def __init__(self, tool: FunctionTool | None) -> None:
        self._tool = tool

    def validate(self, given: dict[str, Any]) -> Arguments:
        try:
            return Arguments(given, undocumented.validate(self._tool, given) if self._tool else given)
        except Exception as error:
            return self.invalid(given, error)

    def invalid(self, given: dict[str, Any], error: Exception) -> Arguments:
        model = self._tool and self._tool.input_model
        return Arguments(given, given, error, partial(_each_alone, model, given) if model else None)

    def show(self, arguments: Arguments) -> dict[str, Any]:
        final = arguments.final
        if self._tool and self._tool.input_model:
            with suppress(Exception):  # under the names that the model knows
                validated = self._tool.input_model.model_validate(arguments.given)
                final = validated.model_dump(exclude_unset=True, by_alias=True)
        shown: dict[str, Any] = _as_json(final, arguments.given)
        return shown


def shown_by(call: Content) -> Shown:
    try:
        arguments = dict(call.parse_arguments() or {})
    except (ValueError, TypeError, RecursionError):
        arguments = {"raw": call.arguments}
    note = call.additional_properties.get(NOTE)
    return Shown(call.name, call.call_id, arguments, note, bool(call.hosted), call.server_name)


def show_on(call: Content, was: Shown, shown: Shown) -> None:
    """Change `call`, which `was` shown one way, so that it is `shown` another."""
    if shown.arguments is not was.arguments:
        as_text = not isinstance(call.arguments, Mapping)
        call.arguments = json.dumps(shown.arguments, ensure_ascii=False) if as_text else dict(shown.arguments)
    others = {key: value for key, value in call.additional_properties.items() if key != NOTE}
    call.additional_properties = others if shown.note is None else others | {NOTE: shown.note}


def as_dict(arguments: object) -> dict[str, Any]:
    """Whatever other middleware or a caller passed for arguments."""
    if isinstance(arguments, pydantic.BaseModel):
        return arguments.model_dump(exclude_unset=True, warnings=False)
    if isinstance(arguments, Mapping):
        return dict(arguments)
    return {} if arguments is None else {"raw": arguments}


def _each_alone(model: type[pydantic.BaseModel], given: dict[str, Any]) -> dict[str, Any]:
    """Each argument as its own type makes it, or a gap. Only that type says whether it is a secret."""
    found = {}
    for name, field in model.model_fields.items():
        if (key := field.alias if field.alias in given else name) in given:
            try:
                adapter = pydantic.TypeAdapter(field.rebuild_annotation())
                found[name] = adapter.validate_python(given[key])
            except Exception:
                found[name] = Gap("invalid")
    return found


def _as_json(value: Any, sent: Any) -> Any:
    """`value` as JSON. What was `sent` is kept, as the same object, if it only spells it differently."""
    if isinstance(value, Mapping):
        parts = sent if type(sent) is dict else {}
        fields = {_key(key): _as_json(item, parts.get(_key(key), _ABSENT)) for key, item in value.items()}
        kept = (
            parts is sent and fields.keys() == sent.keys() and all(fields[key] is sent[key] for key in sent)
        )
        return sent if kept else fields
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        paired = type(sent) is list and len(sent) == len(value)
        items = list(map(_as_json, value, sent if paired else [_ABSENT] * len(value)))
        return sent if paired and all(item is old for item, old in zip(items, sent, strict=True)) else items
    if type(sent) in _JSON_SCALARS and _spells(sent, value):
        return sent
    if isinstance(value, pydantic.SecretStr | pydantic.SecretBytes | pydantic.Secret):
        raise ValueError("JSON would mask a secret")
    return to_jsonable_python(value)


def _key(key: object) -> str:
    return key if type(key) is str else next(iter(to_jsonable_python({key: None})))


def _spells(sent: object, value: object) -> bool:
    if type(sent) is type(value):
        return sent == value
    try:
        return bool(_adapter(cast(Hashable, type(value))).validate_python(sent) == value)
    except Exception:
        return False


_adapter = lru_cache(maxsize=128)(pydantic.TypeAdapter)
