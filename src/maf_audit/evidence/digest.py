"""Salted digests of actions: SHA-256 over RFC 8785 JSON.

Plain JSON is hashed as it is. A value that RFC 8785 cannot hold becomes
`{"$type": ..., "value": ...}`, so different values never share a digest. Values that are the same
JSON do: 1 and 1.0, a list and a tuple, an enum and its value.
"""

import asyncio
import dataclasses
import enum
import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import rfc8785
from pydantic_core import to_jsonable_python

MAX_DEPTH = 100
MAX_VALUES = 500_000
MAX_CHARACTERS = 16 * 2**20

T = TypeVar("T")

_FEW_VALUES = 2000
_FEW_CHARACTERS = 2**18
_TAG = "$type"
_PLAIN = frozenset({str, int, float, list, dict})


class Undigestible(ValueError):
    """Arguments that cannot be told apart from others. The message holds none of them."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def canonical(tool: str, arguments: object) -> bytes:
    """The bytes that stand for one action."""
    return _dumps({"tool": normalise(tool), "arguments": normalise(arguments)})


def digest(salt: bytes, action: bytes) -> str:
    return "sha256:" + hashlib.sha256(salt + action).hexdigest()


def normalise(value: object) -> Any:
    """`value` as JSON that RFC 8785 accepts, within the limits above."""
    return _Normaliser().visit(value, 0)


def detach(value: Any) -> Any:
    """Copy the containers in `value`, so that whoever holds the original cannot change the copy."""
    if isinstance(value, dict):
        return {key: detach(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(detach, value))
    return value


def same(one: object, other: object) -> bool:
    """Stricter than `==`, for which True is 1. Raises `Undigestible`."""
    return canonical("", one) == canonical("", other)


async def off_loop(value: object, work: Callable[..., T], *arguments: object) -> T:
    """`work(*arguments)`, on a thread if `value` is so large that walking it would stall the event loop."""
    return await asyncio.to_thread(work, *arguments) if _is_large(value) else work(*arguments)


def _is_large(value: object) -> bool:
    values = [value]
    for each in values:  # the list grows as it is read
        if isinstance(each, (dict, list, tuple, set)):
            if len(values) + len(each) > _FEW_VALUES:
                return True
            values += each.values() if isinstance(each, dict) else each
        elif isinstance(each, (str, bytes)) and len(each) > _FEW_CHARACTERS:
            return True
    return False


def _dumps(normal: Any) -> bytes:
    """`rfc8785.dumps`, which takes seconds over long text. Only key order and floats differ from msgspec."""
    return msgspec.json.encode(_arranged(normal))


def _arranged(value: Any) -> Any:
    if isinstance(value, dict):
        keys = sorted(value) if "".join(value).isascii() else sorted(value, key=_utf16)
        return {key: _arranged(value[key]) for key in keys}
    if isinstance(value, list):
        return list(map(_arranged, value))
    if not isinstance(value, float):
        return value
    text = repr(value)  # with no exponent it has RFC 8785's digits
    return msgspec.Raw(rfc8785.dumps(value) if "e" in text or not value else text.removesuffix(".0"))


def _utf16(key: str) -> bytes:
    return key.encode("utf-16-be")


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {_TAG: kind, "value": value}


def _is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


class _Normaliser:
    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def visit(self, value: object, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise Undigestible("arguments_too_deep", f"the arguments nest over {MAX_DEPTH} levels deep")
        if value is None or value is True or value is False:
            return value
        if type(value) not in _PLAIN and isinstance(value, enum.Enum):
            return self.visit(value.value, depth)
        if isinstance(value, str):
            self._spend(len(value))
            if _is_unicode(value):
                return str.__str__(value)
            return _tagged("text", value.encode("utf-8", "surrogatepass").hex())
        if isinstance(value, int):
            return int(value) if abs(value) < 2**53 else _tagged("int", self.visit(hex(value), depth))
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else _tagged("float", repr(value))
        # A container is counted before the walk, so that a huge one is refused at once.
        if isinstance(value, (list, tuple, deque)):
            self._count(len(value))
            return [self.visit(item, depth + 1) for item in value]
        if isinstance(value, (dict, Mapping)):
            self._count(len(value))
            return self._mapping(value, depth + 1)
        return self._object(value, depth + 1)

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise Undigestible("arguments_too_large", f"the arguments hold over {MAX_VALUES:,} values")

    def _spend(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MAX_CHARACTERS:
            raise Undigestible(
                "arguments_too_large", f"the arguments hold over {MAX_CHARACTERS:,} characters"
            )

    def _mapping(self, value: Mapping[Any, Any], depth: int) -> Any:
        if _TAG not in value and all(type(key) is str and _is_unicode(key) for key in value):
            self._spend(sum(map(len, value)))
            return {key: self.visit(item, depth) for key, item in value.items()}
        pairs = [[self.visit(key, depth), self.visit(item, depth)] for key, item in value.items()]
        return _tagged("map", sorted(pairs, key=lambda pair: _dumps(pair[0])))

    def _object(self, value: object, depth: int) -> Any:
        kind = type(value).__name__
        if isinstance(value, set | frozenset):
            self._count(len(value))
            return _tagged("set", sorted((self.visit(item, depth) for item in value), key=_dumps))
        if isinstance(value, bytes | bytearray):
            self._spend(len(value))
            return _tagged("bytes", value.hex())
        if isinstance(value, ZoneInfo) and value.key:
            return _tagged(kind, value.key)
        if isinstance(value, pydantic.SecretStr | pydantic.SecretBytes | pydantic.Secret):
            return self.visit(value.get_secret_value(), depth)
        if isinstance(value, pydantic.BaseModel):
            # Not dict(value): a model may have a field named `keys`, or iterate in its own way.
            fields = {name: item for name, item in vars(value).items() if name in type(value).model_fields}
            return _tagged(kind, self.visit(fields | (value.model_extra or {}), depth))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return _tagged(kind, self.visit(fields, depth))
        unsupported = Undigestible("arguments_unsupported", f"an argument of type {kind} has no stable value")
        if isinstance(value, Iterator):  # reading it would use it up
            raise unsupported
        try:
            plain = to_jsonable_python(value)
        except ValueError:
            raise unsupported from None
        return _tagged(kind, self.visit(plain, depth))
