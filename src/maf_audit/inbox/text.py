"""Showing what a model wrote: markup stays text, and what is invisible shows."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator

from markupsafe import Markup, escape

# Python calls these printable, but they draw nothing: fillers, variation selectors and blank patterns.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U0001d159\U000e0100-\U000e01ef]"
)
_MAX_ACCENTS = 4
"""On one letter. A taller stack could cover the line above."""
_SIGNS = {"\n": "↵", "\t": "⇥", " ": "␣"}

_SPACES = "\u00a0\u2007\u2009\u202f\u3000"
"""They draw a gap, and ordinary writing has them, as in an amount."""
_NON_JOINER, _JOINER, _RIGHT_TO_LEFT_MARK = "\u200c", "\u200d", "\u200f"
_TEXT_STYLE, _EMOJI_STYLE, _KEYCAP = "\ufe0e", "\ufe0f", "\u20e3"
_VIRAMA = 9
"""The combining class of the sign that joins consonants in Indic scripts."""
_RIGHT_TO_LEFT = ("R", "AL")

_NEIGHBOURING_NUMBERS = re.compile(
    r"\d(?![.,:/\u066b\u066c\u00a0\u202f]\d)(?=\D)[^\w\n]*+[^\W\d]?[^\w\n]*+\d"
)
"""With one letter between them at most. A separator within a number keeps its parts in order."""
_LONG_WORD = re.compile(r"\S{24,}")
_PLACE_TO_BREAK = re.compile(r"(?<=[@/,(=-])|(?=\.\D)")


def visible(text: object) -> Markup:
    """`text` as HTML, isolated from the direction of its neighbours, with each hidden character marked."""
    text = str(text).replace("\r\n", "\n")
    if text.isascii() and text.isprintable() and text == text.strip():  # as nearly all are
        return Markup("<bdi>%s</bdi>") % _breakable(text)
    marked = set(_hidden(text)) | _signed(text)
    lines, start = [], 0
    for line in text.split("\n"):
        end = start + len(line) + 1
        html = _html(text[start:end], [at - start for at in range(start, end) if at in marked])
        lines.append(Markup('<bdi dir="%s">%s</bdi>') % (_direction(line), html))
        start = end
    return Markup("<br>").join(lines)


def spelt_out(text: str) -> str:
    """`text` with each hidden character as JSON would escape it, for where there can be no markup."""
    characters = list(text)
    for position in _hidden(text):
        characters[position] = json.dumps(text[position])[1:-1]
    return "".join(characters)


def warning(text: str) -> str | None:
    """Why a reader could be misled by `text`, if they could."""
    text = text.replace("\r\n", "\n")
    if next(_hidden(text), None) is not None:
        return "Holds invisible characters, shown here as codes."
    for line in text.split("\n"):
        turns = any(unicodedata.bidirectional(each) in (*_RIGHT_TO_LEFT, "AN") for each in set(line))
        if turns and _NEIGHBOURING_NUMBERS.search(line):
            return "Holds right-to-left text, which can change the order in which its numbers appear."
    return None


def _html(line: str, marked: list[int]) -> Markup:
    parts: list[str] = []
    start = 0
    for position in marked:
        parts += _breakable(line[start:position]), _mark(line[position])
        start = position + 1
    return Markup().join([*parts, _breakable(line[start:])])


def _breakable(text: str) -> Markup:
    """A long address or name may break at its punctuation, and so need not in mid-word."""
    parts: list[str] = []
    start = 0
    for word in _LONG_WORD.finditer(text):
        parts += escape(text[start : word.start()]), Markup("<wbr>").join(_PLACE_TO_BREAK.split(word[0]))
        start = word.end()
    return Markup().join([*parts, text[start:]])


def _mark(character: str) -> Markup:
    code = f"U+{ord(character):04X}"
    if character in _SIGNS:
        return Markup('<mark class="sign" title="%s">%s</mark>') % (code, _SIGNS[character])
    return Markup('<mark title="%s">%s</mark>') % (unicodedata.name(character, code), code)


def _direction(line: str) -> str:
    """That of most of its words, so that a Latin name at the start does not turn a Hebrew sentence round."""
    if line.isascii():
        return "ltr"
    kinds = Counter(unicodedata.bidirectional(word[0]) for word in re.findall(r"[^\W\d_]+", line))
    if kinds["R"] + kinds["AL"] >= max(kinds["L"], 1):
        return "rtl"
    return "ltr"


def _signed(text: str) -> set[int]:
    """Where it has a line break, a tab or an outer space. Each gets a sign, and none a warning."""
    first, end = len(text) - len(text.lstrip(" ")), len(text.rstrip(" "))
    return {*range(first), *range(end, len(text)), *(each.start() for each in re.finditer("[\n\t]", text))}


def _hidden(text: str) -> Iterator[int]:
    """Where it has a character that a reader could miss, and that its language does not need."""
    present = set(text) - _SIGNS.keys()
    blank = {each for each in present if not each.isprintable() or _BLANK.match(each)}
    accents = {each for each in present if unicodedata.category(each) in ("Mn", "Me")}
    stacked = 0
    for position, character in enumerate(text if blank or accents else ""):
        stacked = stacked + 1 if character in accents else 0
        if stacked > _MAX_ACCENTS or (character in blank and not _is_ordinary(text, position)):
            yield position


def _is_ordinary(text: str, position: int) -> bool:
    """Whether the blank character at `position` does there what it is meant for."""
    before, character = text[position - 1] if position else " ", text[position]
    after = text[position + 1 : position + 2] or " "
    if character in _SPACES:
        return all(each.isprintable() and each != " " for each in (before, after))
    if character in (_TEXT_STYLE, _EMOJI_STYLE):
        return _is_picture(before) or (after == _KEYCAP and before in "0123456789#*")
    if character == _RIGHT_TO_LEFT_MARK:
        return unicodedata.bidirectional(before) in _RIGHT_TO_LEFT
    if character == _JOINER and _is_picture(after):
        return _is_picture(before) or before == _EMOJI_STYLE
    if character in (_JOINER, _NON_JOINER):
        in_arabic_script = unicodedata.bidirectional(before) == unicodedata.bidirectional(after) == "AL"
        return (in_arabic_script and before.isalpha()) or unicodedata.combining(before) == _VIRAMA
    return False


def _is_picture(character: str) -> bool:
    is_symbol = unicodedata.category(character) in ("So", "Sk", "Sm") or character in "\u203c\u2049\u2139"
    return is_symbol and not character.isascii() and not _BLANK.match(character)
