"""What JSON loses of a recorded value, and how to get it back.

To a condition, `Decimal("5")` is not `5`, and a time is not its text. So a record lists the types that such
a value holds. It does not say where they are, since the keys inside a sealed value are sealed too.
"""

import datetime
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any

import msgspec
import pydantic

from maf_audit.evidence.walk import opened, step_for

OPAQUE = "opaque"
"""The policy saw something that the JSON does not give back."""
UNSENT = "unsent"
"""A default of None, which `has()` takes for an argument that was left out."""

_PLAIN = frozenset({"null", "bool", "int", "float", "text", "list", "map"})
_BY_STEP = {"text": "text", "integer": "int", "double": "float", "decimal": "decimal", "binary": "bytes"}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "text": str,
    "timestamp": lambda text: msgspec.convert(text, datetime.datetime),
    "duration": pydantic.TypeAdapter(datetime.timedelta).validate_python,
    "bytes": lambda text: msgspec.convert(text, bytes),
}


class Unsent:
    """Stands for a restored `UNSENT`."""


class Ambiguous:
    """Stands for a part that more than one of the value's types could have been."""


def types_in(value: object, path: tuple[Any, ...], unsent: Collection[tuple[Any, ...]]) -> str | None:
    """The types in a value that was fit to record, or None if its JSON says it all.

    `unsent` are the paths of the call's defaults, and `path` is the value's own.
    """
    if type(value) in (str, int, float, bool):
        return None
    found = set(_types(value, path, unsent))
    if found <= _PLAIN:
        return None
    return " ".join(sorted(found))


def restored(value: Any, types: Collection[str]) -> Any:
    """`value`, from `python_value`, as the policy saw it."""
    if OPAQUE in types:
        return Ambiguous
    if isinstance(value, dict):
        return {key: restored(item, types) for key, item in value.items()}
    if isinstance(value, list):
        items = [restored(item, types) for item in value]
        if "set" not in types:
            return items
        if "list" in types or Ambiguous in items:
            return Ambiguous
        return sorted(items, key=repr)
    if not types:
        if isinstance(value, Decimal) and _is_a_double(value):
            return float(value)
        return value
    readings = list(_readings(value, types))
    if len(readings) == 1:
        return readings[0]
    return Ambiguous


def _types(value: Any, path: tuple[Any, ...], unsent: Collection[tuple[Any, ...]]) -> Iterator[str]:
    value = opened(value)
    step = step_for(value.__class__)
    if value is None:
        yield UNSENT if path in unsent else "null"
    elif step == "constant":
        yield "bool"
    elif step in _BY_STEP:
        yield _BY_STEP[step]
    elif isinstance(value, Mapping):
        yield "map" if all(isinstance(key, str) for key in value) else OPAQUE
        for key, item in value.items():
            yield from _types(item, (*path, key), unsent)
    elif step in ("sequence", "unordered"):
        yield "list" if step == "sequence" else "set"
        for place, item in enumerate(value):
            types = set(_types(item, (*path, place), unsent))
            # A condition gets a set in the order in which its converted items print.
            yield from types if step == "sequence" or types <= {"text", "int"} else [OPAQUE]
    elif isinstance(value, datetime.datetime):
        yield "timestamp"
    elif isinstance(value, datetime.timedelta):
        yield "duration"
    else:  # dates, UUIDs, paths and URLs are text to a condition as well
        yield OPAQUE if isinstance(value, Fraction | complex) else "text"


def _readings(value: Any, types: Collection[str]) -> Iterator[Any]:
    """Each value of one of `types` that has this JSON, but for those that a condition cannot tell apart."""
    if value is None:
        yield from (reading for name, reading in (("null", None), (UNSENT, Unsent)) if name in types)
    elif isinstance(value, bool):
        yield value
    elif isinstance(value, int):
        yield from (kind(value) for name, kind in (("int", int), ("decimal", Decimal)) if name in types)
    elif isinstance(value, Decimal):
        may_be_float = "float" in types and _is_a_double(value)
        if "decimal" in types:
            yield value
        if may_be_float and ("decimal" not in types or abs(value) >= 2**53):
            yield float(value)
    else:
        for name, read in _FROM_TEXT.items():
            if name in types:
                with suppress(ValueError):
                    yield read(value)


def _is_a_double(value: Decimal) -> bool:
    return Decimal(repr(float(value))) == value
