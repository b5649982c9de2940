"""What a rule or an outside engine may be shown of a call.

A value is converted only if a condition would then judge what the tool gets. Any other is refused,
since a rounded number or a masked secret would slip past a rule.
"""

import dataclasses
import datetime
import enum
import math
from collections.abc import Hashable, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias

import pydantic
from pydantic_core import to_jsonable_python

from maf_audit.evidence.decision import RunInput, ToolCall

MAX_VALUES = 10_000
"""Conditions run on the event loop, so what one may look at is bounded."""
MAX_DEPTH = 32

ABSENT = object()
"""Stands for an argument that the call is known not to have had."""

Wanted: TypeAlias = "dict[str, Wanted] | None"
"""The fields that an expression reads, as a tree. None stands for the whole value."""


class Unjudgeable(Exception):
    """An expression has no answer for this call. The message holds none of the arguments."""


def dropped_names(question: ToolCall | RunInput) -> list[str]:
    """The fields that were given and lost. A policy would take them for "nobody" or "nothing"."""
    return [field for field in ("user", "tenant", "agent", "facts") if field in question.dropped]


class Converter:
    """To plain values: those of JSON, and bytes, times and durations. Each conversion needs its own."""

    __slots__ = ("_values",)

    def __init__(self) -> None:
        self._values = 0

    def convert(self, value: object, wanted: Wanted = None, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise Unjudgeable(f"it reads over {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if type(value) is str:
            return self.text(value)
        if value is None or type(value) is bool:
            return value
        if isinstance(value, enum.Enum):
            return self.convert(value.value, wanted, depth)
        if isinstance(value, int | float):
            return _number(value)
        if isinstance(value, Mapping):
            return self._mapping(value, wanted, depth + 1)
        if isinstance(value, list | tuple):
            return [self.convert(item, None, depth + 1) for item in value]
        if isinstance(value, set | frozenset):  # sorted, so that every process decides alike
            return sorted((self.convert(item, None, depth + 1) for item in value), key=repr)
        if isinstance(value, bytes | bytearray):
            return self.beyond_json(bytes(value))
        if isinstance(value, datetime.datetime | datetime.timedelta):
            return self.beyond_json(value)
        return self.convert(_simpler(value), wanted, depth + 1)

    def text(self, value: str) -> Any:
        return value

    def key(self, name: object) -> Any:
        return name

    def beyond_json(self, value: bytes | datetime.datetime | datetime.timedelta) -> Any:
        if not isinstance(value, datetime.datetime):
            return value
        if value.utcoffset() is None:
            raise Unjudgeable("it reads a time that has no time zone")
        try:
            return value.astimezone(datetime.UTC)
        except OverflowError:
            raise Unjudgeable("it reads a time outside the years 1 to 9999") from None

    def _mapping(self, value: Mapping[Any, Any], wanted: Wanted, depth: int) -> dict[Any, Any]:
        result = {}
        for key, item in value.items():
            name = key if type(key) is str else self._plain_key(key, depth)
            if wanted is None or name in wanted:
                if (final := self.key(name)) in result:
                    raise Unjudgeable("it reads a map with two keys that look alike")
                result[final] = self.convert(item, wanted and wanted[name], depth)
        return result

    def _plain_key(self, key: object, depth: int) -> Any:
        name = self.convert(key, None, depth)
        if not isinstance(name, Hashable):
            raise Unjudgeable("it reads a map with a key that is no plain value")
        return name


class JsonConverter(Converter):
    __slots__ = ()

    def key(self, name: object) -> str:
        return str(name)

    def beyond_json(self, value: bytes | datetime.datetime | datetime.timedelta) -> Any:
        return _simpler(value)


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
        try:
            near = _number(float(value))
        except (ValueError, OverflowError):  # a signalling NaN, or a huge fraction
            raise Unjudgeable("it reads a number that is not finite") from None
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
