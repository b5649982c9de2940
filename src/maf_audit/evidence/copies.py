"""Copies of arguments and facts, so that no policy can change what runs, or what another one judges."""

import copy
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

import pydantic

from maf_audit.evidence.walk import Walker, fields_of

_IMMUTABLE = frozenset({str, int, float, bool, type(None)})


def detach(value: Any) -> Any:
    """A copy that shares no container with `value`. Raises RecursionError for a list that holds itself."""
    if type(value) in _IMMUTABLE:
        return value
    if type(value) is dict and _IMMUTABLE.issuperset(map(type, value.values())):  # as most arguments are
        return {**value}
    return _Copier().visit(value)


class _Copier(Walker):
    """Unlike `copy.deepcopy`, it leaves alone what is no data, such as a connection."""

    max_depth = sys.maxsize

    def __init__(self) -> None:
        self._twins: dict[int, tuple[object, object]] = {}
        """Each model so far, with its copy. An order may name its customer, who lists that order."""

    def too_deep(self) -> Exception:
        return RecursionError()

    def mapping(self, value: Mapping[Any, Any], depth: int) -> Any:
        items = {key: self.visit(item) for key, item in value.items()}
        if isinstance(value, dict):
            return items
        return _of_its_own_type(value, otherwise=items)

    def sequence(self, value: Any, depth: int) -> Any:
        items = [self.visit(item) for item in value]
        if type(value) in (list, tuple):
            return type(value)(items)
        if type(value) is deque:
            return deque(items, value.maxlen)
        return _of_its_own_type(value, otherwise=items)

    def unordered(self, value: Any, depth: int) -> Any:
        return copy.copy(value)

    def binary(self, value: bytes | bytearray, depth: int) -> Any:
        return copy.copy(value)

    def secret(self, value: Any, depth: int) -> Any:
        held = value.get_secret_value()
        twin = self.visit(held)
        if twin is held:
            return value
        return type(value)(twin)

    def model(self, value: Any, depth: int) -> Any:
        if id(value) in self._twins:
            return self._twins[id(value)][1]
        twin = copy.copy(value)
        self._twins[id(value)] = value, twin
        extra = None
        if isinstance(twin, pydantic.BaseModel):
            extra = twin.model_extra
        # Not by assignment: the model may be frozen, or validate what it is given.
        for name, item in fields_of(value).items():
            if extra and name in extra:
                extra[name] = self.visit(item)
            elif name in getattr(twin, "__dict__", ()):
                vars(twin)[name] = self.visit(item)
            else:
                object.__setattr__(twin, name, self.visit(item))
        return twin

    def other(self, value: Any, depth: int) -> Any:
        return value

    member = iterator = other


def _of_its_own_type(container: object, otherwise: object) -> object:
    """Only a class knows how to copy itself, such as a named tuple or a map that ignores case."""
    try:
        return copy.deepcopy(container)
    except Exception:
        return otherwise
