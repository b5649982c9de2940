"""Validated arguments as CEL values, or as JSON for an outside engine.

A value is converted only if a condition would then judge what the tool gets. Any other is refused,
since a rounded number or a masked secret would slip past a rule.
"""

import dataclasses
import datetime
import enum
import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias

import pydantic
from pydantic_core import to_jsonable_python

MAX_VALUES = 10_000
"""Conditions run on the event loop, so what one may look at is bounded."""
MAX_DEPTH = 32

Wanted: TypeAlias = "dict[str, Wanted] | None"
"""The fields that an expression reads, as a tree. None stands for the whole value."""


class Unjudgeable(Exception):
    """An expression has no answer for this call. The message holds none of the arguments."""


def to_cel(value: object, wanted: Wanted = None) -> Any:
    return _Converter().visit(value, wanted, 0)


def to_json(value: object) -> Any:
    return _JsonConverter().visit(value, None, 0)


class _Converter:
    __slots__ = ("_values",)

    def __init__(self) -> None:
        self._values = 0

    def visit(self, value: object, wanted: Wanted, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise Unjudgeable(f"it reads over {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if value is None or type(value) in (str, bool):
            return value
        if isinstance(value, enum.Enum):
            return self.visit(value.value, wanted, depth)
        if isinstance(value, int | float):
            return _number(value)
        if isinstance(value, Mapping):
            return self._mapping(value, wanted, depth + 1)
        if isinstance(value, list | tuple):
            return [self.visit(item, None, depth + 1) for item in value]
        if isinstance(value, set | frozenset):  # sorted, so that every process decides alike
            return sorted((self.visit(item, None, depth + 1) for item in value), key=repr)
        if isinstance(value, bytes | bytearray):
            return bytes(value)
        if isinstance(value, datetime.timedelta):
            return value
        if isinstance(value, datetime.datetime):
            if value.utcoffset() is None:
                raise Unjudgeable("it reads a time that has no time zone")
            return value.astimezone(datetime.UTC)
        return self.visit(_simpler(value), wanted, depth + 1)

    def _mapping(self, value: Mapping[Any, Any], wanted: Wanted, depth: int) -> dict[Any, Any]:
        result = {}
        for key, item in value.items():
            name = key if type(key) is str else self.visit(key, None, depth)
            if name in result:
                raise Unjudgeable("it reads a map with two keys that look alike")
            if wanted is None:
                result[name] = self.visit(item, None, depth)
            elif name in wanted:
                result[name] = self.visit(item, wanted[name], depth)
        return result


class _JsonConverter(_Converter):
    __slots__ = ()

    def visit(self, value: object, wanted: Wanted, depth: int) -> Any:
        if isinstance(value, bytes | bytearray | datetime.datetime | datetime.timedelta):
            value = _simpler(value)
        result = super().visit(value, wanted, depth)
        if isinstance(result, dict) and not all(type(key) is str for key in result):
            named = {str(key): item for key, item in result.items()}
            if len(named) < len(result):
                raise Unjudgeable("it reads a map with two keys that look alike")
            return named
        return result


def _number(value: int | float) -> int | float:
    if isinstance(value, float):
        if not math.isfinite(value):
            raise Unjudgeable("it reads a number that is not finite")
        return float(value)
    if not -(2**63) <= value < 2**64:
        raise Unjudgeable("it reads an integer of over 64 bits")
    return int(value)


def _simpler(value: object) -> object:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Decimal | Fraction):
        # A double that prints as the same number compares with any literal as that number would.
        near = _number(float(value))
        if abs(near) >= 2**53 or type(value)(repr(near)) != value:
            raise Unjudgeable("it reads a decimal that a double would round")
        return near
    if isinstance(value, pydantic.SecretStr | pydantic.SecretBytes | pydantic.Secret):
        return value.get_secret_value()
    if isinstance(value, pydantic.RootModel):
        return value.root
    if isinstance(value, pydantic.BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Iterator):  # reading it would use it up
        raise Unjudgeable("it reads an iterator")
    try:
        return to_jsonable_python(value)  # dates, UUIDs, paths, URLs and addresses become their text
    except ValueError:
        raise Unjudgeable("it reads a value of a type that CEL cannot hold") from None
