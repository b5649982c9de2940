"""Showing what a model wrote: markup stays text, what is invisible shows, and every cut is counted."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

from markupsafe import Markup, escape

# Python calls these printable, but they draw nothing: fillers, variation selectors and blank patterns.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U0001d159\U000e0100-\U000e01ef]"
)
_MAX_ACCENTS = 4
"""On one letter. A taller stack could cover the line above."""
_LONG_NUMBER = re.compile(r"(-?\d{1,3})((?:\d{3})+)((?:\.\d+)?)")
_SIGNS = {"\n": "↵", "\t": "⇥", " ": "␣"}


def visible(text: object) -> Markup:
    """`text` as HTML, isolated from the direction of its neighbours, with each hidden character marked."""
    text = str(text)
    if text.isascii() and text.isprintable() and text == text.strip():
        return Markup("<bdi>%s</bdi>") % text
    parts = (_mark(character) if hidden else escape(character) for character, hidden in _classified(text))
    return Markup('<bdi dir="ltr">%s</bdi>') % Markup().join(parts)


def _classified(text: str) -> Iterator[tuple[str, bool]]:
    """Each character, and whether a reader could miss it."""
    first, end, accents = len(text) - len(text.lstrip(" ")), len(text.rstrip(" ")), 0
    for position, character in enumerate(text):
        accents = accents + 1 if unicodedata.category(character) in ("Mn", "Me") else 0
        blank = not character.isprintable() or bool(_BLANK.match(character))
        yield character, blank or accents > _MAX_ACCENTS or not first <= position < end


def _mark(character: str) -> Markup:
    code = f"U+{ord(character):04X}"
    mark = Markup('<mark title="%s">%s</mark>') % (
        unicodedata.name(character, code),
        _SIGNS.get(character, code),
    )
    return mark + Markup("<br>") if character == "\n" else mark


class Value(NamedTuple):
    """One leaf of a call's arguments."""

    path: tuple[str | int, ...]
    text: str
    kind: str
    """Its type, which tells the text 100 from the number."""
    cut: int
    """How many characters of its name and text are not shown."""

    @property
    def html(self) -> Markup:
        """A long number gets gaps between its thousands. They are no characters, so it copies as it is."""
        if self.kind == "number" and not self.cut and (parts := _LONG_NUMBER.fullmatch(self.text)):
            groups = (
                Markup('<span class="thousands">%s</span>') % each for each in re.findall("...", parts[2])
            )
            return Markup("<bdi>%s%s%s</bdi>") % (parts[1], Markup().join(groups), parts[3])
        return visible(self.text)

    @property
    def warning(self) -> str | None:
        text = " ".join(map(str, (*self.path, self.text)))
        if text.isascii() and text.isprintable():
            return None
        if any(hidden and each not in _SIGNS for each, hidden in _classified(text)):
            return "Holds invisible characters, shown here as codes."
        if any(unicodedata.bidirectional(each) in ("R", "AL", "AN") for each in text):
            return "Holds right-to-left text, which can change the order in which numbers appear."
        return None


class Excerpt(NamedTuple):
    values: list[Value]
    more: int
    """How many values are not shown at all."""

    @property
    def is_whole(self) -> bool:
        return not self.more and not any(value.cut for value in self.values)


def excerpt(arguments: Mapping[str, object], *, values: int, characters: int, each: int) -> Excerpt:
    """The first `values` leaves. One shows `each` characters at most, and all of them about `characters`."""
    leaves = (leaf for name, value in arguments.items() for leaf in _leaves((name,), value))
    shown = []
    for path, text, kind in islice(leaves, values):
        short = tuple(step[:each] if isinstance(step, str) else step for step in path)
        size = _size(short, text[:each])
        shown.append(Value(short, text[:each], kind, _size(path, text) - size))
        if (characters := characters - size) <= 0:
            break
    return Excerpt(shown, sum(1 for _ in leaves))


def _size(path: tuple[str | int, ...], text: str) -> int:
    return len(text) + sum(len(str(step)) for step in path)


def _leaves(path: tuple[str | int, ...], value: object) -> Iterator[tuple[tuple[str | int, ...], str, str]]:
    match value:
        case str():
            yield path, value, "text" if value else "empty text"
        case Decimal():
            yield path, str(value), "number"
        case dict() if value:
            for name, item in value.items():
                yield from _leaves((*path, name), item)
        case list() if value:
            for position, item in enumerate(value):
                yield from _leaves((*path, position), item)
        case _:
            kinds = {
                bool: "boolean",
                int: "number",
                float: "number",
                dict: "empty object",
                list: "empty list",
            }
            yield path, json.dumps(value), kinds.get(type(value), "no value")
