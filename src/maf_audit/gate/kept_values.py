"""The arguments and facts of one call, as its records hold them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import msgspec

from maf_audit.evidence.facts import ASKED, FACT, RECORDED, REST, Values
from maf_audit.evidence.identity import Gap, Gaps
from maf_audit.evidence.value_types import OPAQUE, types_in
from maf_audit.evidence.values import MAX_CLEAR_BYTES, MAX_SEALED_BYTES, argument_at, value_at
from maf_audit.gate.call import Arguments, Call
from maf_audit.policy.recording import MAX_NAMES, is_plain_name

Names = Mapping[str, bool]
"""Each name to record, and whether it is sealed."""


class _Value(NamedTuple):
    text: bytes | Gap
    types: str | None = None


class KeptValues:
    def __init__(self, gaps: Gaps, seal: Callable[[bytes], str]) -> None:
        """What is left out joins `gaps`. `seal` gives a value's commitment."""
        self._gaps, self._seal = gaps, seal
        self._clear: dict[str, Values] = {RECORDED: {}, ASKED: {}}
        self._sealed: dict[str, str] = {}
        self._types: dict[str, str] = {}
        self._complete: list[str] = []

    def none_of(self, names: Names, gap: Gap) -> None:
        self._gaps.update(dict.fromkeys((RECORDED + name for name in names), gap))

    def arguments(self, names: Names, final: Arguments, asked: Arguments, call: Call) -> None:
        """`asked` is `final` if no transform changed it."""
        after = final.to_record()
        before = after if asked is final else asked.to_record()
        if REST in names:
            names = _spelt_out(names, [*before, *after], _declared(call))
            if len(names) <= MAX_NAMES and before.keys() == asked.final.keys():
                self._complete.append("arguments")
        for place, (name, is_sealed) in enumerate(names.items()):
            if place >= MAX_NAMES:
                self._gaps[RECORDED + name] = Gap("too_many")
                continue
            value = _argument(after, name, names, final)
            self._keep(RECORDED, name, value, is_sealed)
            if asked is not final and (earlier := _argument(before, name, names, asked)) != value:
                self._keep(ASKED, name, earlier, is_sealed)

    def facts(self, names: Names, facts: Mapping[str, Any]) -> None:
        if REST in names:
            names = _spelt_out(names, facts, facts)
            self._complete.append("facts")
        for name in names:
            self._keep(FACT, name, _value(facts, name, names), is_sealed=True)

    def fields(self) -> dict[str, Any]:
        return {
            "recorded": self._clear[RECORDED] or None,
            "asked": self._clear[ASKED] or None,
            "sealed": self._sealed or None,
            "types": self._types or None,
            "complete": tuple(self._complete),
        }

    def _keep(self, prefix: str, name: str, value: _Value, is_sealed: bool) -> None:
        if value.types:
            self._types[prefix + name] = value.types
        if isinstance(value.text, Gap):
            self._gaps[prefix + name] = value.text
        elif is_sealed:
            self._sealed[prefix + name] = self._seal(value.text)
        else:
            self._clear[prefix][name] = msgspec.Raw(value.text)


def _spelt_out(names: Names, given: Collection[Any], declared: Collection[str]) -> Names:
    """`names` with each of the `given` ones for `*`. A name that the model made up is a payload itself."""
    spelt = {name: is_sealed for name, is_sealed in names.items() if name != REST}
    for name in given:
        if name in declared and is_plain_name(name) and len(spelt) < MAX_NAMES - 1:
            spelt.setdefault(name, True)
    has_rest = not all(is_plain_name(name) and name in spelt for name in given)
    if has_rest:
        return spelt | {REST: True}
    return spelt


def _declared(call: Call) -> Collection[str]:
    try:
        if not call.schema:
            return ()
        return set(call.schema().get("properties", ()))
    except Exception:  # a type that has no schema
        return ()


def _argument(values: Mapping[str, Any], name: str, names: Names, arguments: Arguments) -> _Value:
    unsent = [each.path for each in arguments.defaults if each.value is None]
    value = _value(values, name, names, unsent)
    # The policy sees invalid arguments as they were sent, and the record has each as its type makes it.
    if arguments.each_alone and value != _value(arguments.final, name, names, unsent):
        return value._replace(types=OPAQUE)
    return value


def _value(
    values: Mapping[str, Any], name: str, names: Names, unsent: Collection[tuple[Any, ...]] = ()
) -> _Value:
    path = tuple(name.split("."))
    if name == REST:
        rest = {key: value for key, value in values.items() if not (is_plain_name(key) and key in names)}
        values, path = {REST: rest}, ()
    text = value_at(values, name, MAX_SEALED_BYTES if names[name] else MAX_CLEAR_BYTES)
    if isinstance(text, Gap):
        return _Value(text)
    return _Value(text, types_in(argument_at(values, name), path, unsent))
