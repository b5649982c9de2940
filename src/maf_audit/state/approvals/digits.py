"""The zeros that end a number as the model wrote it. JSON's 9999.90 is Python's 9999.9."""

import json
import re
from decimal import Decimal
from typing import Any

Digits = dict[str, Any]
"""Shaped like the arguments, with only the text of such numbers. A list's places are its keys."""

_ENDS_IN_ZERO = re.compile(r"-?[0-9]+\.[0-9]+0")


def digits_in(text: str | None, arguments: dict[str, Any]) -> Digits:
    """From the JSON `text` that the model sent, for those numbers that `arguments` still have."""
    try:
        return _shared(json.loads(text or "{}", parse_float=str), arguments) or {}
    except (ValueError, RecursionError):
        return {}


def with_digits(value: Any, digits: Any) -> Any:
    """`value` to show, with a `Decimal` for each such number."""
    if not digits:
        return value
    if isinstance(digits, str):
        if _spells(digits, value):
            return Decimal(digits)
        return value
    if isinstance(value, dict):
        return {name: with_digits(item, digits.get(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [with_digits(item, digits.get(str(place))) for place, item in enumerate(value)]
    return value


def _shared(written: Any, value: Any) -> Any:
    if isinstance(written, str):
        if not _spells(written, value):
            return None
        return written
    items = _items(value)
    found = {name: _shared(item, items.get(name)) for name, item in _items(written).items()}
    return {name: digits for name, digits in found.items() if digits}


def _items(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {str(place): item for place, item in enumerate(value)}
    if not isinstance(value, dict):
        return {}
    return value


def _spells(text: str, value: object) -> bool:
    if not (isinstance(value, float) and _ENDS_IN_ZERO.fullmatch(text)):
        return False
    return Decimal(text) == Decimal(str(value))
