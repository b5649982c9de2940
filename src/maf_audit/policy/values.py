"""What a rule or an outside engine may be shown of a call.

A value is converted only if a condition would then judge what the tool gets. Any other is refused,
since a rounded number or a masked secret would slip past a rule.
"""

import datetime
import math
from collections.abc import Hashable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias

from pydantic_core import to_jsonable_python

from maf_audit.evidence.decision import RunInput, ToolCall
from maf_audit.evidence.walk import SECRETS, LeftToTool, Walker, opened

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


class Converter(Walker):
    """To plain values: those of JSON, and bytes, times and durations. Each conversion needs its own."""

    max_depth = MAX_DEPTH
    _values = 0

    def convert(self, value: Any, wanted: Wanted = None, depth: int = 0) -> Any:
        """Only the `wanted` fields of `value`, so that the rest can neither fail nor take time."""
        if type(value) is LeftToTool:
            raise Unjudgeable("it reads a default that only the tool knows")
        if wanted is None:
            return self.visit(value, depth)
        if type(value) is not dict:
            value = opened(value)
            if isinstance(value, SECRETS):
                return self.convert(value.get_secret_value(), wanted, depth)
            if not isinstance(value, Mapping):
                return self.visit(value, depth)
        return self.mapping(value, depth, wanted)

    def too_deep(self) -> Exception:
        return Unjudgeable(f"it reads over {MAX_VALUES:,} values or {MAX_DEPTH} levels")

    def text(self, value: str, depth: int = 0) -> Any:
        return str.__str__(value)

    def integer(self, value: int, depth: int) -> Any:
        if not -(2**63) <= value < 2**64:
            raise Unjudgeable("it reads an integer of over 64 bits")
        return int(value)

    def double(self, value: float, depth: int) -> Any:
        if not math.isfinite(value):
            raise Unjudgeable("it reads a number that is not finite")
        return float(value)

    def decimal(self, value: Decimal | Fraction, depth: int) -> Any:
        """A double that prints as the same number compares with any literal as that number would."""
        try:
            near = self.double(float(value), depth)
        except (ValueError, OverflowError):  # a signalling NaN, or a huge fraction
            raise Unjudgeable("it reads a number that is not finite") from None
        if abs(near) >= 2**53 or type(value)(repr(near)) != value:
            raise Unjudgeable("it reads a decimal that a double would round")
        return near

    def binary(self, value: bytes | bytearray, depth: int) -> Any:
        return self.beyond_json(bytes(value))

    def mapping(self, value: Mapping[Any, Any], depth: int, wanted: Wanted = None) -> Any:
        self._count(len(value if wanted is None else wanted))
        result = {}
        for key, item in value.items():
            if type(key) is str:
                name = key
            else:
                name = self._plain_key(key, depth + 1)
            if wanted is not None and name not in wanted:
                continue
            final = self.key(name)
            if final in result:
                raise Unjudgeable("it reads a map with two keys that look alike")
            if wanted is None:
                result[final] = self.visit(item, depth + 1)
            else:
                result[final] = self.convert(item, wanted[name], depth + 1)
        return result

    def sequence(self, value: Any, depth: int) -> Any:
        self._count(len(value))
        return [self.visit(item, depth + 1) for item in value]

    def unordered(self, value: Any, depth: int) -> Any:
        return sorted(self.sequence(value, depth), key=repr)  # so that every process decides alike

    def left_to_tool(self, value: LeftToTool, depth: int) -> Any:
        """Within a value that is read whole, it must neither fail the call nor look absent."""
        return value.TEXT

    def iterator(self, value: object, depth: int) -> Any:
        raise Unjudgeable("it reads an iterator")

    def other(self, value: Any, depth: int) -> Any:
        if isinstance(value, datetime.datetime | datetime.timedelta):
            return self.beyond_json(value)
        if isinstance(value, Fraction):
            return self.decimal(value, depth)
        return self.visit(_as_json(value), depth + 1)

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

    def _count(self, values: int) -> None:
        self._values += values
        if self._values >= MAX_VALUES:  # the outermost value is one more
            raise self.too_deep()

    def _plain_key(self, key: object, depth: int) -> Any:
        self._count(1)
        name = self.visit(key, depth)
        if not isinstance(name, Hashable):
            raise Unjudgeable("it reads a map with a key that is no plain value")
        return name


class JsonConverter(Converter):
    def key(self, name: object) -> str:
        return str(name)

    def beyond_json(self, value: bytes | datetime.datetime | datetime.timedelta) -> Any:
        return _as_json(value)


def _as_json(value: object) -> object:
    """Dates, UUIDs, paths, URLs and addresses become their text."""
    try:
        return to_jsonable_python(value)
    except ValueError:
        raise Unjudgeable("it reads a value of a type that CEL cannot hold") from None
