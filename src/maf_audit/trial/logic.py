"""What is certain about conditions, whatever the call.

A comparison with a literal has few cases: at each literal, between them and beyond. So we try them all.
Any other part counts as free to be true or false, which can miss a finding and never makes one up.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from maf_audit.policy import syntax
from maf_audit.policy.syntax import Node

Case = Mapping[bytes, Any]
Truth = Callable[[Case], bool | None]
"""None is an error."""

NOT_LITERAL = object()
_MOST_CASES = 20_000
_ORDER = {"_<_": operator.lt, "_<=_": operator.le, "_>_": operator.gt, "_>=_": operator.ge}
_MIRRORED = {"_<_": "_>_", "_<=_": "_>=_", "_>_": "_<_", "_>=_": "_<=_"}
_RANGES = {"getHours": range(24), "getDayOfWeek": range(7), "getMonth": range(12), "getDate": range(1, 32)}
_OTHER = object()


class LiteralComparison(NamedTuple):
    subject: Node
    operator: str
    """One of `_ORDER`, `_==_` or `_!=_`. `in` is `_==_` with several literals."""
    literals: list[Any]


def literal_in(node: Node) -> Any:
    constant = node.constant
    if constant.HasField("null"):
        return None
    kinds = (kind for kind in ("truth", "whole", "unsigned", "fraction", "text") if constant.HasField(kind))
    return next((getattr(constant, kind) for kind in kinds), NOT_LITERAL)


def comparison_in(node: Node) -> LiteralComparison | None:
    """`node`, if it compares something with literals."""
    function, args = node.call.function, node.call.args
    if function == "@in" and args[1].HasField("list"):
        literals = list(map(literal_in, args[1].list.items))
        if NOT_LITERAL in literals:
            return None
        return LiteralComparison(args[0], "_==_", literals)
    if function not in (*_ORDER, "_==_", "_!=_"):
        return None
    left, right = map(literal_in, args)
    if right is not NOT_LITERAL:
        return LiteralComparison(args[0], function, [right])
    if left is NOT_LITERAL:
        return None
    return LiteralComparison(args[1], _MIRRORED.get(function, function), [left])


def is_number(value: object) -> bool:
    return type(value) in (int, float, Fraction)


class Conditions:
    """Some conditions on the same call."""

    def __init__(self, trees: Sequence[Node | None], tools: Sequence[str] | None = None) -> None:
        """None stands for a rule with no condition. `tools` are all that the call can be of, if known."""
        self._tools = tools
        self._subjects: dict[bytes, tuple[Node, list[Any]]] = {}
        self._truths = [self._truth(tree) if tree is not None else lambda _: True for tree in trees]

    def outcomes(self) -> set[tuple[bool | None, ...]] | None:
        """Each combination of results that they may have. None if there are too many cases to try."""
        values = [self._values(*subject) for subject in self._subjects.values()]
        count = 1
        for each in values:
            count *= len(each)
        if count > _MOST_CASES:
            return None
        cases = (dict(zip(self._subjects, each, strict=True)) for each in itertools.product(*values))
        return {tuple(truth(case) for truth in self._truths) for case in cases}

    def _truth(self, node: Node) -> Truth:
        function = node.call.function
        if function in ("_&&_", "_||_"):
            parts, settles = [self._truth(each) for each in node.call.args], function == "_||_"
            return lambda case: _joined([part(case) for part in parts], settles)
        if function == "!_":
            inner = self._truth(node.call.args[0])
            return lambda case: _negated(inner(case))
        comparison = comparison_in(node)
        if comparison and _can_be_tried(comparison):
            key = self._subject(comparison.subject, comparison.literals)
            return lambda case: _compared(case[key], comparison)
        key = self._subject(node, [])
        return lambda case: case[key] if isinstance(case[key], bool) else None

    def _subject(self, node: Node, literals: list[Any]) -> bytes:
        key = syntax.spelling(node)
        self._subjects.setdefault(key, (node, []))[1].extend(literals)
        return key

    def _values(self, subject: Node, literals: list[Any]) -> Sequence[Any]:
        literal = literal_in(subject)
        if literal is not NOT_LITERAL:
            return [literal]
        path = syntax.field_path(subject)
        if path == ("tool",) and self._tools:
            return self._tools
        if subject.call.function in _RANGES and syntax.field_path(subject.call.target) == ("now",):
            return _RANGES[subject.call.function]
        if not literals:
            return [True, False]
        numbers = list(_around(sorted({Fraction(each) for each in literals if is_number(each)})))
        is_count = path[:1] == ("counters",) and len(path) == (3 if path[1:2] == ("by_tool",) else 2)
        if is_count or subject.call.function == "size":
            whole = {int(number) + step for number in numbers for step in (0, 1)}
            return [0, *(number for number in whole if number > 0)]
        others = [each for each in literals if isinstance(each, str) or each is None]
        return [*numbers, *dict.fromkeys(others), True, False, _OTHER]


def _can_be_tried(comparison: LiteralComparison) -> bool:
    if comparison.operator in _ORDER and not is_number(comparison.literals[0]):
        return False
    # Past 2**53, the engine and Python may differ on whether an integer equals a double.
    return all(abs(each) < 2**53 for each in comparison.literals if is_number(each))


def _around(numbers: list[Fraction]) -> Iterator[Fraction]:
    if numbers:
        yield from (numbers[0] - 1, *numbers, numbers[-1] + 1)
        yield from ((one + other) / 2 for one, other in itertools.pairwise(numbers))


def _negated(value: bool | None) -> bool | None:
    if value is None:
        return None
    return not value


def _joined(parts: list[bool | None], settles: bool) -> bool | None:
    """As CEL's && and ||, which pass over an error if another part settles the answer."""
    if settles in parts:
        return settles
    if None in parts:
        return None
    return not settles


def _compared(value: Any, comparison: LiteralComparison) -> bool | None:
    if comparison.operator in _ORDER:
        return _ORDER[comparison.operator](value, comparison.literals[0]) if is_number(value) else None
    is_equal = any(value == each and is_number(value) == is_number(each) for each in comparison.literals)
    return is_equal == (comparison.operator == "_==_")
