"""The one walk over arguments and facts.

A digest, a rule, a record, an approver and a policy's own copy each need a value in another form. They
must agree on what it holds, so this module alone says what kind a value is, and what lies inside it.
"""

import dataclasses
import enum
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

import pydantic

SECRETS = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)

# The first that fits names the step. An enum may be text as well, and to Python a truth value is an integer.
_STEPS: tuple[tuple[type | tuple[type, ...], str], ...] = (
    ((type(None), bool), "constant"),
    (enum.Enum, "member"),
    (str, "text"),
    (int, "integer"),
    (float, "double"),
    (Decimal, "decimal"),
    ((bytes, bytearray), "binary"),
    ((list, tuple, deque), "sequence"),
    (Mapping, "mapping"),
    ((set, frozenset), "unordered"),
    (SECRETS, "secret"),
)


class LeftToTool:
    """Stands for a default that has no value to judge, such as a connection. It is there, and unknown."""

    TEXT = "<the tool's default>"

    def __repr__(self) -> str:
        return self.TEXT


@lru_cache(maxsize=1024)
def step_for(kind: type) -> str:
    """The name of the `Walker`'s method for values of this type."""
    for kinds, step in _STEPS:
        if issubclass(kind, kinds):
            return step
    if issubclass(kind, pydantic.BaseModel) or dataclasses.is_dataclass(kind):
        return "model"
    if issubclass(kind, Iterator):
        return "iterator"
    if kind is LeftToTool:
        return "left_to_tool"
    return "other"


def fields_of(value: Any) -> dict[str, Any]:
    """The fields of a pydantic model or a dataclass."""
    if not isinstance(value, pydantic.BaseModel):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # Not dict(value): a model may have a field named `keys`, or iterate in its own way.
    declared = type(value).model_fields
    fields = {name: item for name, item in vars(value).items() if name in declared}
    return fields | (value.model_extra or {})


def opened(value: Any) -> Any:
    """A model as the mapping of its fields, and a wrapper as what it holds. A secret stays closed."""
    step = step_for(value.__class__)
    if step == "member":
        return opened(value.value)
    if isinstance(value, pydantic.RootModel):
        return opened(value.root)
    if step == "model":
        return fields_of(value)
    return value


class Walker(ABC):
    """Makes one form of a value, with a step for each kind. A kind with no step of its own is `other`."""

    max_depth: int

    def visit(self, value: Any, depth: int = 0) -> Any:
        if depth > self.max_depth:
            raise self.too_deep()
        return getattr(self, step_for(value.__class__))(value, depth)

    @abstractmethod
    def too_deep(self) -> Exception: ...

    @abstractmethod
    def mapping(self, value: Mapping[Any, Any], depth: int) -> Any: ...

    @abstractmethod
    def sequence(self, value: Any, depth: int) -> Any: ...

    @abstractmethod
    def iterator(self, value: object, depth: int) -> Any:
        """To read it would use it up."""

    @abstractmethod
    def other(self, value: Any, depth: int) -> Any: ...

    def constant(self, value: bool | None, depth: int) -> Any:
        return value

    def member(self, value: enum.Enum, depth: int) -> Any:
        return self.visit(value.value, depth)

    def text(self, value: str, depth: int) -> Any:
        return self.other(value, depth)

    def integer(self, value: int, depth: int) -> Any:
        return self.other(value, depth)

    def double(self, value: float, depth: int) -> Any:
        return self.other(value, depth)

    def decimal(self, value: Decimal, depth: int) -> Any:
        return self.other(value, depth)

    def binary(self, value: bytes | bytearray, depth: int) -> Any:
        return self.other(value, depth)

    def unordered(self, value: Any, depth: int) -> Any:
        return self.sequence(value, depth)

    def secret(self, value: Any, depth: int) -> Any:
        return self.visit(value.get_secret_value(), depth + 1)

    def model(self, value: Any, depth: int) -> Any:
        return self.visit(opened(value), depth)

    def left_to_tool(self, value: LeftToTool, depth: int) -> Any:
        return self.other(value, depth)
