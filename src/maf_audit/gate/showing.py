"""What a request shows of a call, and how the call is recovered when the request comes back.

The arguments that a request shows are also those with which the framework resumes the call. So they must
say what will run, and yet no validator or transform may be applied to them twice, and the tool must not
be sent a default that is its own to apply.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_json

from maf_audit.evidence.defaults import Default, Path, left_to_tool, without
from maf_audit.evidence.digest import same
from maf_audit.gate.call import Arguments, Parameters, ProposedCall


class Question(NamedTuple):
    arguments: dict[str, Any]
    """As JSON values."""
    unsent: tuple[int, ...] = ()
    """Which of their fields are defaults, by number. The log keeps this, since AG-UI drops a note."""
    original: str | None = None
    """The JSON from which to start again, if `arguments` would not give the judged call."""
    runs: dict[str, Any] | None = None
    """For the inbox, if `arguments` cannot say all that will run."""


def for_approver(tool: Parameters, judged: Arguments, enforced: Arguments) -> Question:
    """Raises ValueError if JSON cannot show the call."""
    shown = _fullest_valid_json(tool, enforced)
    runs = will_run(tool, enforced, shown)
    as_sent = tool.show(enforced.less(left_to_tool(enforced.defaults)))
    unsent = _numbers_of_fields(shown, beyond=as_sent) if enforced.defaults else ()
    if _runs_as(tool.validate(without(shown, fields_numbered(shown, unsent))), judged):
        return Question(shown, unsent, None, runs)

    original = json.loads(to_json(judged.given))
    if not _runs_as(tool.validate(original), judged):  # a factory has made another value
        original = _completed(original, tool.show(judged.less(left_to_tool(judged.defaults))))
        if not _runs_as(tool.validate(original), judged):
            raise ValueError
    return Question(shown, (), to_json(original).decode(), runs)


def will_run(tool: Parameters, arguments: Arguments, shown: dict[str, Any]) -> dict[str, Any] | None:
    """What will run, if that is not what is `shown`."""
    runs = tool.describe(arguments)
    return None if runs == shown else runs


def resumed(proposed: ProposedCall, tool: Parameters, unsent: Sequence[int]) -> ProposedCall:
    """The call as it was when its request was made. `unsent` is that of its `Question`."""
    shown = proposed.shown
    assert shown is not None
    if not (unsent or shown.note):
        return proposed
    defaults = fields_numbered(shown.arguments, unsent)
    if not proposed.rewritten:
        return proposed._replace(arguments=tool.validate(without(shown.as_asked(), defaults)))
    # Other middleware has the last word on the arguments, and they have been validated since.
    unexpanded = proposed.unexpanded and _left_to_tool_again(tool, proposed.unexpanded, defaults)
    return proposed._replace(
        arguments=_left_to_tool_again(tool, proposed.arguments, defaults), unexpanded=unexpanded
    )


def fields_numbered(shown: dict[str, Any], numbers: Sequence[int]) -> list[Default]:
    if not numbers:
        return []
    wanted = set(numbers)
    fields = enumerate(_fields(shown, None))
    return [Default(path, value) for number, (path, value, _) in fields if number in wanted]


def _numbers_of_fields(shown: dict[str, Any], beyond: dict[str, Any]) -> tuple[int, ...]:
    return tuple(number for number, (_, _, is_new) in enumerate(_fields(shown, beyond)) if is_new)


def _fields(value: Any, other: Any, path: Path = ()) -> Iterator[tuple[Path, Any, bool]]:
    """Each field in some JSON, whatever the order of its keys, and whether it is where `other` has none."""
    if isinstance(value, dict):
        is_paired = isinstance(other, dict)
        for key in sorted(value):
            yield (*path, key), value[key], is_paired and key not in other
            yield from _fields(value[key], other.get(key) if is_paired else None, (*path, key))
    elif isinstance(value, list):
        is_paired = isinstance(other, list) and len(other) == len(value)
        for place, item in enumerate(value):
            yield from _fields(item, other[place] if is_paired else None, (*path, place))


def _left_to_tool_again(tool: Parameters, arguments: Arguments, defaults: list[Default]) -> Arguments:
    unchanged = [each for each in defaults if each.is_in(arguments.final)]
    if arguments.are_invalid or not unchanged:
        return arguments
    passed = without(arguments.final, [*left_to_tool(arguments.defaults), *unchanged])
    return tool.with_defaults(arguments.given, passed)


def _fullest_valid_json(tool: Parameters, arguments: Arguments) -> dict[str, Any]:
    """The fullest JSON of `arguments` that the tool accepts."""
    unsent = left_to_tool(arguments.defaults)
    nulls = [each for each in unsent if each.value is None]
    for leave_out in ([], nulls, unsent):  # a default need not fit its type, as in `limit: int = None`
        shown = tool.show(arguments.less(leave_out))
        if arguments.are_invalid or not tool.validate(shown).are_invalid:
            return shown
    # A validator that parses cannot take its own output, so the request keeps the text that it parses.
    sent: dict[str, Any] = json.loads(to_json(arguments.given))
    for kept in (sent, _completed(sent, shown)):
        if same(tool.validate(kept).final, arguments.final):
            return kept
    raise ValueError


def _runs_as(one: Arguments, other: Arguments) -> bool:
    """Whether the tool could not tell the two apart."""
    unsent = [{each.path for each in left_to_tool(side.defaults)} for side in (one, other)]
    return unsent[0] == unsent[1] and same(one.final, other.final)


def _completed(sent: Any, shown: Any) -> Any:
    """The JSON that was `sent`, with the fields that only `shown` has."""
    if isinstance(sent, dict) and isinstance(shown, dict):
        return shown | {key: _completed(item, shown.get(key)) for key, item in sent.items()}
    if isinstance(sent, list) and isinstance(shown, list) and len(sent) == len(shown):
        return list(map(_completed, sent, shown))
    return sent
