"""Validated arguments as the JSON that a request for approval holds."""

import math
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any, cast

import pydantic
from pydantic_core import to_jsonable_python

from maf_audit.evidence.digest import MAX_DEPTH
from maf_audit.evidence.walk import SECRETS, LeftToTool, Walker

SECRET = "<a secret>"

_JSON_SCALARS = (str, int, float, bool, type(None))
_NOT_SENT = object()

_adapter = lru_cache(maxsize=128)(pydantic.TypeAdapter)


def as_json(value: object, sent: object = _NOT_SENT) -> Any:
    """What was `sent` is kept, as the same object, where it only spells `value` differently.

    Raises ValueError if JSON would hide or change a value.
    """
    return _WalkerWithSent(sent).visit(value)


def with_placeholders(value: object, sent: object) -> Any:
    """The same, with a placeholder where `as_json` would give up."""
    return _WithPlaceholders(sent).visit(value)


def can_show(value: object) -> bool:
    try:
        as_json(value)
    except ValueError:
        return False
    return True


class _WalkerWithSent(Walker):
    """Walks a value beside what was sent for it."""

    max_depth = MAX_DEPTH

    def __init__(self, sent: Any) -> None:
        self._sent = sent

    def too_deep(self) -> Exception:
        return ValueError("it nests too deeply")

    def mapping(self, value: Mapping[Any, Any], depth: int) -> Any:
        sent = self._sent if type(self._sent) is dict else {}
        fields = {}
        for key, item in value.items():
            if type(key) is str:
                name = key
            else:
                name = next(iter(to_jsonable_python({key: None})))
            fields[name] = type(self)(sent.get(name, _NOT_SENT)).visit(item, depth + 1)
        is_as_sent = fields.keys() == sent.keys() and all(fields[name] is sent[name] for name in sent)
        return sent if is_as_sent else fields

    def sequence(self, value: Any, depth: int) -> Any:
        is_paired = type(self._sent) is list and len(self._sent) == len(value)
        if is_paired:
            sent = self._sent
        else:
            sent = [_NOT_SENT] * len(value)
        items = [type(self)(old).visit(item, depth + 1) for item, old in zip(value, sent, strict=True)]
        if all(item is old for item, old in zip(items, sent, strict=True)):
            return sent
        return items

    def double(self, value: float, depth: int) -> Any:
        if self._sent is _NOT_SENT and not math.isfinite(value):
            raise ValueError("JSON has no such number")
        return self.other(value, depth)

    def secret(self, value: Any, depth: int) -> Any:
        if not self._spells(value):
            raise ValueError("JSON would mask a secret")
        return self._sent

    def iterator(self, value: object, depth: int) -> Any:
        raise ValueError("it is an iterator")

    def other(self, value: Any, depth: int) -> Any:
        if self._spells(value):
            return self._sent
        return to_jsonable_python(value)

    member = other

    def _spells(self, value: object) -> bool:
        sent = self._sent
        if type(sent) not in _JSON_SCALARS:
            return False
        if type(sent) is type(value):
            return bool(sent == value)
        try:
            return bool(_adapter(cast(Hashable, type(value))).validate_python(sent) == value)
        except Exception:
            return False


class _WithPlaceholders(_WalkerWithSent):
    def visit(self, value: Any, depth: int = 0) -> Any:
        try:
            return super().visit(value, depth)
        except ValueError:
            if isinstance(value, SECRETS):
                return SECRET
            return LeftToTool.TEXT
