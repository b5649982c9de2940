"""Salted digests of actions: SHA-256 over RFC 8785 JSON.

Plain JSON is hashed as it is. A value that RFC 8785 cannot hold becomes
`{"$type": ..., "value": ...}`, so different values never share a digest. Values that are the same
JSON do: 1 and 1.0, a list and a tuple, an enum and its value.
"""

import asyncio
import hashlib
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

import msgspec
import rfc8785
from pydantic_core import to_jsonable_python

from maf_audit.evidence.walk import LeftToTool, Walker, fields_of, step_for

MAX_DEPTH = 100
MAX_VALUES = 500_000
MAX_CHARACTERS = 16 * 2**20

T = TypeVar("T")

_FEW_VALUES = 2000
_FEW_CHARACTERS = 2**18
_TAG = "$type"
_NUMBERS_AND_CONSTANTS = frozenset({int, float, bool, type(None)})
_encode = msgspec.json.encode


class Undigestible(ValueError):
    """Arguments that cannot be told apart from others. The message holds none of them."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def canonical(tool: str, arguments: object) -> bytes:
    """The bytes that stand for one action. Raises `Undigestible`."""
    if tool.isascii() and type(tool) is str:
        name = tool
    else:
        name = _Canonical().visit(tool)
    return _encode({"arguments": _Canonical().visit(arguments), "tool": name})


def digest(salt: bytes, action: bytes) -> str:
    return "sha256:" + hashlib.sha256(salt + action).hexdigest()


def same(one: object, other: object) -> bool:
    """Stricter than `==`, for which True is 1. Raises `Undigestible`."""
    return canonical("", one) == canonical("", other)


async def off_loop(value: object, work: Callable[..., T], *arguments: object) -> T:
    """`work(*arguments)`, on a thread if `value` is so large that walking it would stall the event loop."""
    if _is_large(value):
        return await asyncio.to_thread(work, *arguments)
    return work(*arguments)


def _is_large(value: object) -> bool:
    values: list[Any] = [value]
    for each in values:  # the list grows as it is read
        if type(each) in _NUMBERS_AND_CONSTANTS or (type(each) is str and len(each) <= _FEW_CHARACTERS):
            continue
        step = step_for(each.__class__)
        if step in ("text", "binary") and len(each) > _FEW_CHARACTERS:
            return True
        if step in ("mapping", "sequence", "unordered"):
            if len(values) + len(each) > _FEW_VALUES:
                return True
            values += each.values() if step == "mapping" else each
    return False


class _Canonical(Walker):
    """Orders keys and spells floats, after which msgspec writes the RFC 8785 form.

    `rfc8785.dumps` would take seconds over long text.
    """

    max_depth = MAX_DEPTH
    _values = 0
    _characters = 0

    def too_deep(self) -> Exception:
        return Undigestible("arguments_too_deep", f"the arguments nest over {MAX_DEPTH} levels deep")

    def text(self, value: str, depth: int) -> Any:
        self._spend(characters=len(value))
        if value.isascii() or _is_unicode(value):
            return str.__str__(value)
        return _tagged("text", value.encode("utf-8", "surrogatepass").hex())

    def integer(self, value: int, depth: int) -> Any:
        if -(2**53) < value < 2**53:
            return int(value)
        return _tagged("int", self.text(hex(value), depth))

    def double(self, value: float, depth: int) -> Any:
        if not math.isfinite(value):
            return _tagged("float", repr(value))
        text = float.__repr__(value)
        if "e" in text or not value:
            return msgspec.Raw(rfc8785.dumps(float(value)))
        return msgspec.Raw(text.removesuffix(".0"))

    def binary(self, value: bytes | bytearray, depth: int) -> Any:
        self._spend(characters=len(value))
        return _tagged("bytes", value.hex())

    # A container is counted before the walk, so that a huge one is refused at once.

    def sequence(self, value: Any, depth: int) -> Any:
        self._spend(values=len(value))
        return [self.visit(item, depth + 1) for item in value]

    def unordered(self, value: Any, depth: int) -> Any:
        return _tagged("set", sorted(self.sequence(value, depth), key=_encode))

    def mapping(self, value: Mapping[Any, Any], depth: int) -> Any:
        self._spend(values=len(value))
        if _TAG not in value and set(map(type, value)) <= {str}:
            names = "".join(value)
            is_ascii = names.isascii()
            if is_ascii or _is_unicode(names):
                self._spend(characters=len(names))
                keys = sorted(value, key=None if is_ascii else _utf16)
                return {key: self.visit(value[key], depth + 1) for key in keys}
        pairs = [[self.visit(key, depth + 1), self.visit(item, depth + 1)] for key, item in value.items()]
        return _tagged("map", sorted(pairs, key=lambda pair: _encode(pair[0])))

    def model(self, value: Any, depth: int) -> Any:
        return _tagged(type(value).__name__, self.visit(fields_of(value), depth + 1))

    def left_to_tool(self, value: LeftToTool, depth: int) -> Any:
        return _tagged("default", None)

    def iterator(self, value: object, depth: int) -> Any:
        raise _unsupported(value)

    def other(self, value: Any, depth: int) -> Any:
        kind = type(value).__name__
        if isinstance(value, ZoneInfo) and value.key:
            return _tagged(kind, value.key)
        try:
            plain = to_jsonable_python(value)
        except ValueError:
            raise _unsupported(value) from None
        return _tagged(kind, self.visit(plain, depth + 1))

    def _spend(self, values: int = 0, characters: int = 0) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES:
            raise Undigestible("arguments_too_large", f"the arguments hold over {MAX_VALUES:,} values")
        if self._characters > MAX_CHARACTERS:
            raise Undigestible(
                "arguments_too_large", f"the arguments hold over {MAX_CHARACTERS:,} characters"
            )


def _unsupported(value: object) -> Undigestible:
    kind = type(value).__name__
    return Undigestible("arguments_unsupported", f"an argument of type {kind} has no stable value")


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {_TAG: kind, "value": value}


def _utf16(key: str) -> bytes:
    return key.encode("utf-16-be")


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
