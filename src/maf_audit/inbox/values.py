"""A call's arguments as a list of values, to show with every cut counted, and to search."""

import json
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import groupby, islice
from typing import Any, NamedTuple

from markupsafe import Markup, escape

from maf_audit.evidence.identity import person
from maf_audit.inbox.text import spelt_out, visible, warning
from maf_audit.state.approvals.browsing import Matcher
from maf_audit.state.approvals.request import Request
from maf_audit.state.approvals.votes import requester_of

Path = tuple[str | int, ...]

_LONG_NUMBER = re.compile(r"(-?\d{1,3})((?:\d{3})+)((?:\.\d+)?)")
_KINDS = {bool: "boolean", dict: "empty object", list: "empty list"}
_SHORTEST_PART_OF_ID = 8
"""A shorter text, such as the amount 900, is in many a random ID by chance."""


class Value(NamedTuple):
    """One leaf of a call's arguments."""

    path: Path
    text: str
    kind: str
    """Its type, which tells the text 100 from the number."""
    cut: int
    """How many characters of its name and text are not shown."""

    @property
    def html(self) -> Markup:
        """A long number gets gaps between its thousands. They are no characters, so it copies as it is."""
        if self.kind == "number" and not self.cut:
            parts = _LONG_NUMBER.fullmatch(self.text)
            if parts:
                groups = (
                    Markup('<span class="thousands">%s</span>') % each for each in re.findall("...", parts[2])
                )
                return Markup("<bdi>%s%s%s</bdi>") % (parts[1], Markup().join(groups), parts[3])
        return visible(self.text)

    @property
    def warning(self) -> str | None:
        return warning("\n".join(map(str, (*self.path, self.text))))

    def on_one_line(self) -> "Value":
        return self._replace(text=re.sub(r"\s*\n\s*", " ", self.text))


class Excerpt(NamedTuple):
    values: list[Value]
    more: int
    """How many values are not shown at all."""

    @property
    def is_whole(self) -> bool:
        return not self.more and not any(value.cut for value in self.values)

    @property
    def groups(self) -> list[tuple[Path, list[Value]]]:
        """Neighbours that are in the same object or list, each with its path."""
        return [(path, list(values)) for path, values in groupby(self.values, lambda value: value.path[:-1])]

    @property
    def title(self) -> Markup:
        """For a tab, which can hold no markup."""
        texts = (spelt_out(value.on_one_line().text) + "…" * bool(value.cut) for value in self.values)
        return escape(" · ".join(filter(None, texts)))


def excerpt(arguments: Mapping[str, object], *, values: int, characters: int, each: int) -> Excerpt:
    """The first `values` leaves. One shows `each` characters at most, and all of them about `characters`."""
    leaves = _all_leaves(arguments)
    shown = []
    for path, text, kind in islice(leaves, values):
        short = tuple(step[:each] if isinstance(step, str) else step for step in path)
        size = _size(short, text[:each])
        shown.append(Value(short, text[:each], kind, _size(path, text) - size))
        characters -= size
        if characters <= 0:
            break
    return Excerpt(shown, sum(1 for _ in leaves))


def matcher(typed: str) -> Matcher:
    """Finds `typed` within any one value, or in the request's ID, tool, session or requester."""
    wanted = _folded(typed)

    def matches(request: Request, arguments: Mapping[str, Any]) -> bool:
        asked = request.asked
        ids = [request.terms.request_id, request.id_to_answer, asked.session_id]
        texts = [asked.data.tool, requester_of(asked)]
        if len(wanted) >= _SHORTEST_PART_OF_ID:
            texts += ids
        elif wanted in [_folded(each) for each in ids if each]:
            return True
        texts += (text for _, text, _ in _all_leaves(arguments))
        return any(wanted in _folded(text) for text in texts if text)

    return matches


def _folded(text: str) -> str:
    """Without case, spaces or what is invisible, so that an IBAN is found however it is grouped."""
    if text.isascii():
        folded = text.lower()
    else:
        folded = "".join(filter(str.isprintable, person(text)))
    return "".join(folded.split())


def _size(path: Path, text: str) -> int:
    return len(text) + sum(len(str(step)) for step in path)


def _all_leaves(arguments: Mapping[str, object]) -> Iterator[tuple[Path, str, str]]:
    for name, value in arguments.items():
        yield from _leaves((name,), value)


def _leaves(path: Path, value: object) -> Iterator[tuple[Path, str, str]]:
    match value:
        case str():
            yield path, value, "text" if value else "empty text"
        case Decimal() | float() | int() if not isinstance(value, bool):
            yield path, str(value), "number"
        case dict() if value:
            for name, item in value.items():
                yield from _leaves((*path, name), item)
        case list() if value:
            for position, item in enumerate(value):
                yield from _leaves((*path, position), item)
        case _:
            yield path, json.dumps(value), _KINDS.get(type(value), "no value")
