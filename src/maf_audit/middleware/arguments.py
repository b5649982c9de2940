"""Arguments before and after MAF's validation. The policy must judge what the tool will get."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from agent_framework import Content, FunctionTool
from pydantic import BaseModel

from maf_audit.evidence.digest import canonical


class Arguments(NamedTuple):
    given: dict[str, Any]
    """As a request shows them."""
    final: dict[str, Any]
    """As the tool gets them. Arguments that are invalid stay as given: MAF will refuse them."""

    @classmethod
    def of(cls, tool: FunctionTool | None, given: Mapping[str, Any]) -> "Arguments":
        given = dict(given)
        if tool is not None and tool.input_model is not None:
            with suppress(Exception):
                return cls(given, tool.input_model.model_validate(given).model_dump(exclude_unset=True))
        return cls(given, given)


def parsed(call: Content) -> dict[str, Any]:
    try:
        return dict(call.parse_arguments() or {})
    except (ValueError, TypeError, RecursionError):
        return {"raw": call.arguments}


def as_dict(arguments: object) -> dict[str, Any]:
    """Whatever other middleware left in `context.arguments`."""
    if isinstance(arguments, BaseModel):
        return arguments.model_dump(exclude_unset=True, warnings=False)
    if isinstance(arguments, Mapping):
        return dict(arguments)
    return {} if arguments is None else {"raw": arguments}


def same(one: object, other: object) -> bool:
    """Stricter than `==`, for which True is 1."""
    return canonical("", one) == canonical("", other)
