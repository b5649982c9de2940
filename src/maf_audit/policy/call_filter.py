"""`calls --where`: a CEL condition on a call of which only some values are on record.

It answers as it would have with the whole call and exact numbers, or it does not answer.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from maf_audit.policy.conditions import Expression
from maf_audit.policy.engine import code_in, pass_through
from maf_audit.policy.syntax import FieldRead, Node, Path
from maf_audit.policy.values import ABSENT, Unjudgeable
from maf_audit.policy.variables import ForEngine

_VARIABLES = ("arguments", "tool", "identity")
_DOUBLE = re.compile(r"(?<![\w.])(?:\d*\.\d+|\d+(?=[eE]))(?:[eE][+-]?\d+)?")
_ARITHMETIC = ("_+_", "_-_", "_*_", "_/_", "sqrt")
# Reading a variable that has no value is how an expression fails on purpose.
_NO_DOUBLE = "type(x) == double ? would_round : x"
_FITS_A_DOUBLE = "type(x) == double || string(x).matches('^[-+]?[0-9.]{1,15}$') ? x : would_round"


class CallFilter(Expression):
    def __init__(self, source: str) -> None:
        """Bad source raises ValueError."""
        super().__init__(source, "tool")
        other = next((read.path[0] for read in self.reads if read.path[0] not in _VARIABLES), None)
        if other:
            raise ValueError(f"{other} is not on record. It can read {', '.join(_VARIABLES)}")
        for literal in _DOUBLE.findall(code_in(source)):
            double = float(literal)
            if abs(double) >= 2**53 or Decimal(repr(double)) != Decimal(literal):
                raise ValueError(f"CEL would round {literal[:40]}. Write a whole number, or up to 15 digits")
        self.variables = {read.path[0] for read in self.reads}
        # Most calls have the same names on record.
        self.path_of = lru_cache(self._path_of)
        self._lacks = lru_cache(self._find_lacks)

    def matches(self, known: Mapping[Path, Any]) -> bool:
        """`known` has values by their path, such as `("arguments", "amount")`. Raises `Unjudgeable`."""
        values, unfit = {}, None
        for path, value in known.items():
            try:
                if value is ABSENT:
                    values[path] = value
                else:
                    values[path] = ForEngine().convert(value)
            except Unjudgeable as error:
                unfit = str(error)
        lacking, withheld = self._lacks(tuple(values))
        variables: dict[str, Any] = {path[0]: {} for path in values if path[0] not in withheld}
        for path, value in values.items():
            if value is not ABSENT and path[0] not in withheld:
                _put(variables, path, value)
        # What is missing is an error to CEL, which && and || pass over only if the rest settles the answer.
        try:
            result = self.run(variables)
        except Unjudgeable as error:
            raise Unjudgeable(unfit or lacking or str(error)) from None
        if not isinstance(result, bool):
            raise Unjudgeable("it gives neither true nor false")
        return result

    def _path_of(self, argument: str) -> Path | None:
        """The path of an argument with this dotted name, unless the condition has no use for it."""
        path = ("arguments", *argument.split("."))
        if not any(_overlap(path, read.path) for read in self.reads):
            return None
        return path

    def _find_lacks(self, usable: tuple[Path, ...]) -> tuple[str | None, set[str]]:
        """The first read that `usable` cannot serve, in words, and the variables that CEL must not see."""
        unserved = [read for read in self.reads if not any(read.path[: len(p)] == p for p in usable)]
        lacking = None
        if unserved:
            lacking = f"{'.'.join(unserved[0].path)} is not on record"
        return lacking, {read.path[0] for read in unserved if _would_guess(read, usable)}

    def _rewrite(self, calls: list[Node]) -> None:
        """0.1 + 0.2 is not 0.3 in doubles, so nothing that was computed in them may reach the answer."""
        for node in calls:
            if node.call.function in _ARITHMETIC:
                pass_through(node, _NO_DOUBLE)
            elif node.call.function == "double" and node.call.args:
                pass_through(node.call.args[0], _FITS_A_DOUBLE)
            else:
                super()._rewrite([node])


def _would_guess(read: FieldRead, usable: tuple[Path, ...]) -> bool:
    """Whether CEL would take what is not on record for absent, or a part of a map for the whole."""
    is_partly_there = len(read.path) == 1 or any(_overlap(path, read.path) for path in usable)
    return read.use == "has" or bool(read.optional) or is_partly_there


def _overlap(one: Path, other: Path) -> bool:
    return one[: len(other)] == other[: len(one)]


def _put(tree: dict[str, Any], path: Path, value: Any) -> None:
    with suppress(TypeError, AttributeError):  # what lies above it is on record whole, and is no map
        for name in path[:-1]:
            tree = tree.setdefault(name, {})
        tree[path[-1]] = value
