"""A call that an approver has changed: making it, and telling whether what would run is what they saw."""

import json
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from typing import Any

from maf_audit.evidence.defaults import without
from maf_audit.evidence.digest import same
from maf_audit.gate.call import Arguments, Parameters, ProposedCall
from maf_audit.gate.showing import fields_numbered, for_approver


def applied(proposed: ProposedCall, tool: Parameters, values: dict[str, Any]) -> Arguments | None:
    """The call's arguments with `values` among them, validated once. None if they are not valid."""
    if proposed.unexpanded is not None:  # what it would run with is not what anyone saw
        return None
    try:
        question = for_approver(tool, proposed.arguments, proposed.arguments)
    except ValueError:
        return None
    sent = without(question.arguments, fields_numbered(question.arguments, question.unsent))
    changed = tool.validate((json.loads(question.original) if question.original else sent) | values)
    if changed.are_invalid:
        return None
    return changed


def as_approver_saw(tool: Parameters, arguments: Arguments, values: dict[str, Any]) -> dict[str, Any]:
    """What will run, spelt as in `values` where validation changed only that, as from 500 to 500.0."""
    runs = tool.describe(arguments)
    return runs | {name: value for name, value in values.items() if _means(value, runs.get(name))}


def note_for_model(tool: Parameters, arguments: Arguments, names: Iterable[str]) -> str:
    runs = tool.describe(arguments)
    values = json.dumps({name: runs.get(name) for name in names}, ensure_ascii=False)
    return f"An approver changed this call. In place of your values, it had: {values}"


def _means(typed: Any, validated: Any) -> bool:
    if isinstance(typed, dict) and isinstance(validated, dict):
        return typed.keys() == validated.keys() and all(_means(typed[key], validated[key]) for key in typed)
    if isinstance(typed, list) and isinstance(validated, list):
        return len(typed) == len(validated) and all(map(_means, typed, validated))
    if isinstance(typed, str) and isinstance(validated, str):  # "0042" is another account than "42"
        return typed == validated
    try:
        return same(typed, validated) or Decimal(str(typed)) == Decimal(str(validated))
    except InvalidOperation:
        return False
