"""Which of a call's arguments nobody sent, and the arguments without them."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from maf_audit.evidence.digest import Undigestible, same
from maf_audit.evidence.walk import LeftToTool

Path = tuple[Any, ...]
"""Keys and positions, from an argument's name down."""


class Default(NamedTuple):
    path: Path
    value: Any
    is_made: bool = False
    """True if the tool must be sent this very value, as from a factory. Otherwise it applies its own."""

    def is_in(self, arguments: Any) -> bool:
        """Whether `arguments` have this value in its place."""
        try:
            for step in self.path:
                arguments = arguments[step]
            if isinstance(self.value, LeftToTool) and arguments == LeftToTool.TEXT:
                return True
            return same(arguments, self.value)
        except (LookupError, TypeError, Undigestible):
            return False


def left_to_tool(defaults: Iterable[Default]) -> list[Default]:
    """Those that the tool is not sent. To one that updates a row, a field left out is not a field reset."""
    return [each for each in defaults if not each.is_made]


def without(arguments: dict[str, Any], defaults: Collection[Default]) -> dict[str, Any]:
    """`arguments` less `defaults`, which they must hold. Only what changes is copied."""
    if not defaults:
        return arguments
    rest: dict[str, Any] = _without(arguments, [each.path for each in defaults])
    return rest


def with_items(sequence: Any, items: list[Any]) -> Any:
    """A list, tuple or deque like `sequence`."""
    if isinstance(sequence, deque):
        return deque(items, sequence.maxlen)
    if isinstance(sequence, tuple):
        return tuple.__new__(type(sequence), items)
    return items


def _without(value: Any, paths: list[Path]) -> Any:
    if not paths:
        return value
    below: defaultdict[object, list[Path]] = defaultdict(list)
    for path in paths:
        below[path[0]].append(path[1:])
    if isinstance(value, Mapping):
        return {key: _without(item, below[key]) for key, item in value.items() if () not in below[key]}
    return with_items(value, [_without(item, below[place]) for place, item in enumerate(value)])
