"""An argument as a record holds it: JSON in which a number keeps its digits, or a gap that says why not."""

import dataclasses
import enum
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import pydantic
from pydantic_core import to_jsonable_python

from maf_audit.evidence.identity import Gap

MAX_CLEAR_BYTES = 1024
MAX_SEALED_BYTES = 64 * 1024

SECRETS = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)

_MAX_DEPTH = 32
_MAX_EXPONENT = 300  # past it, most readers of JSON give up on the whole record
_encode = msgspec.json.Encoder(decimal_format="number").encode


class _Unfit(Exception):
    """Its argument is the gap's reason."""


def value_at(arguments: object, name: str, limit: int) -> bytes | Gap:
    """The JSON of the argument with this dotted name. A `Gap` among `arguments` stands for its value.

    A gap has no digest of the value, against which a guess could be tested.
    """
    try:
        value = arguments
        for part in name.split("."):
            fields = _unwrapped(value)
            if not (isinstance(fields, Mapping) and part in fields):
                return Gap("absent")
            value = fields[part]
        text = _encode(_Walk(limit).plain(value, 0))
    except _Unfit as unfit:
        return Gap(unfit.args[0])
    except Exception:  # such as text that is no Unicode. No argument may keep a call from its record
        return Gap("unsupported")
    return text if len(text) <= limit else Gap("too_large")


def is_secret(arguments: object, path: Sequence[str]) -> bool:
    """Whether the argument at `path` is a secret, or lies inside one."""
    try:
        value = _unwrapped(arguments)
        for part in path:
            value = _unwrapped(value.get(part)) if isinstance(value, Mapping) else None
    except _Unfit as unfit:
        return unfit.args == ("secret",)
    return False


def double_or_text(number: str) -> float | str:
    """A JSON number for a reader that has only doubles. What those would round stays text."""
    double = float(number)
    return double if Decimal(repr(double)) == Decimal(number) else number


def _unwrapped(value: object) -> object:
    """An object as the mapping of its fields, and a wrapper as what it holds."""
    if isinstance(value, Gap):
        raise _Unfit(value.reason)
    if isinstance(value, SECRETS):
        raise _Unfit("secret")
    if isinstance(value, enum.Enum):
        return _unwrapped(value.value)
    if isinstance(value, pydantic.RootModel):
        return _unwrapped(value.root)
    if isinstance(value, pydantic.BaseModel):
        return {name: getattr(value, name) for name in type(value).model_fields} | (value.model_extra or {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value


class _Walk:
    """Gives up as soon as a value is sure to be over the limit, so a huge one costs no more than a small."""

    def __init__(self, limit: int) -> None:
        self._room = limit

    def plain(self, value: object, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise _Unfit("too_large")
        value = _unwrapped(value)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            self._take(len(value))
            return str.__str__(value)
        if isinstance(value, int | float | Decimal):
            return _number(value)
        if isinstance(value, Mapping):
            self._take(len(value))
            fields = {str(self.plain(k, depth + 1)): self.plain(v, depth + 1) for k, v in value.items()}
            if len(fields) < len(value):  # such as the keys 1 and "1"
                raise _Unfit("unsupported")
            return fields
        if isinstance(value, list | tuple | deque | set | frozenset):
            self._take(len(value))
            items = [self.plain(item, depth + 1) for item in value]
            return sorted(items, key=_encode) if isinstance(value, set | frozenset) else items
        if isinstance(value, Iterator):  # reading it would use it up
            raise _Unfit("unsupported")
        if isinstance(value, bytes | bytearray):
            self._take(len(value))
            return bytes(value)  # written as base64
        return self.plain(to_jsonable_python(value), depth + 1)  # dates, UUIDs, paths and URLs become text

    def _take(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise _Unfit("too_large")


def _number(value: int | float | Decimal) -> int | Decimal:
    if isinstance(value, int):
        if abs(value) >= 10 ** (_MAX_EXPONENT + 1):
            raise _Unfit("too_large")
        return int(value)
    number = Decimal(float.__repr__(value) if isinstance(value, float) else value)
    if not number.is_finite():
        raise _Unfit("not_finite")
    if abs(number.adjusted()) > _MAX_EXPONENT:
        raise _Unfit("too_large")
    return number
