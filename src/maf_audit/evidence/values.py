"""An argument as a record holds it: JSON in which a number keeps its digits, or a gap that says why not."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec
from pydantic_core import to_jsonable_python

from maf_audit.evidence.identity import Gap
from maf_audit.evidence.walk import SECRETS, LeftToTool, Walker, opened

MAX_CLEAR_BYTES = 1024
MAX_SEALED_BYTES = 64 * 1024

_MAX_EXPONENT = 300  # past it, most readers of JSON give up on the whole record
_encode = msgspec.json.Encoder(decimal_format="number").encode


class _Unfit(Exception):
    """Its argument is the gap's reason."""


def value_at(arguments: object, name: str, limit: int) -> bytes | Gap:
    """The JSON of the argument with this dotted name. A `Gap` among `arguments` stands for its value.

    A gap has no digest of the value, against which a guess could be tested.
    """
    try:
        text = _encode(_ForRecord(limit).visit(argument_at(arguments, name)))
    except _Unfit as unfit:
        return Gap(unfit.args[0])
    except Exception:  # such as text that is no Unicode. No argument may keep a call from its record
        return Gap("unsupported")
    if len(text) <= limit:
        return text
    return Gap("too_large")


def argument_at(arguments: object, name: str) -> object:
    """The argument itself, for a name of which `value_at` gives a value."""
    value = arguments
    for part in name.split("."):
        fields = _unwrapped(value)
        if not (isinstance(fields, Mapping) and part in fields):
            raise _Unfit("absent")
        value = fields[part]
    return value


def is_secret(arguments: object, path: Sequence[str]) -> bool:
    """Whether the argument at `path` is a secret, or lies inside one."""
    try:
        value = _unwrapped(arguments)
        for part in path:
            if isinstance(value, Mapping):
                value = _unwrapped(value.get(part))
            else:
                value = None
    except _Unfit as unfit:
        return unfit.args == ("secret",)
    return False


def double_or_text(number: str) -> float | str:
    """A JSON number for a reader that has only doubles. What those would round stays text."""
    double = float(number)
    if Decimal(repr(double)) == Decimal(number):
        return double
    return number


def _unwrapped(value: object) -> object:
    """`opened`, for a value that a record may look into."""
    value = opened(value)
    if isinstance(value, Gap):
        raise _Unfit(value.reason)
    if isinstance(value, SECRETS):
        raise _Unfit("secret")
    if isinstance(value, LeftToTool):
        raise _Unfit("unsupported")
    return value


class _ForRecord(Walker):
    """Gives up as soon as a value is sure to be over the limit, so a huge one costs no more than a small."""

    max_depth = 32

    def __init__(self, limit: int) -> None:
        self._room = limit

    def too_deep(self) -> Exception:
        return _Unfit("too_large")

    def text(self, value: str, depth: int) -> Any:
        self._take(len(value))
        return str.__str__(value)

    def integer(self, value: int, depth: int) -> Any:
        if abs(value) >= 10 ** (_MAX_EXPONENT + 1):
            raise _Unfit("too_large")
        return int(value)

    def double(self, value: float, depth: int) -> Any:
        return self.decimal(Decimal(float.__repr__(value)), depth)

    def decimal(self, value: Decimal, depth: int) -> Any:
        if not value.is_finite():
            raise _Unfit("not_finite")
        if abs(value.adjusted()) > _MAX_EXPONENT:
            raise _Unfit("too_large")
        return Decimal(value)

    def binary(self, value: bytes | bytearray, depth: int) -> Any:
        self._take(len(value))
        return bytes(value)  # written as base64

    def mapping(self, value: Mapping[Any, Any], depth: int) -> Any:
        self._take(len(value))
        fields = {str(self.visit(k, depth + 1)): self.visit(v, depth + 1) for k, v in value.items()}
        if len(fields) < len(value):  # such as the keys 1 and "1"
            raise _Unfit("unsupported")
        return fields

    def sequence(self, value: Any, depth: int) -> Any:
        self._take(len(value))
        return [self.visit(item, depth + 1) for item in value]

    def unordered(self, value: Any, depth: int) -> Any:
        return sorted(self.sequence(value, depth), key=_encode)

    def secret(self, value: Any, depth: int) -> Any:
        raise _Unfit("secret")

    def iterator(self, value: object, depth: int) -> Any:
        raise _Unfit("unsupported")

    def other(self, value: Any, depth: int) -> Any:
        """Dates, UUIDs, paths and URLs become text."""
        return self.visit(to_jsonable_python(_unwrapped(value)), depth + 1)

    def _take(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise _Unfit("too_large")
