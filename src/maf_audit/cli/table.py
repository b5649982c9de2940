"""Rows in columns that fit the terminal. No cell is cut off, so an ID can always be copied."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.cells import cell_len, chop_cells

from maf_audit.cli.app import painter, plain

MEASURED_ROWS = 500
_WIDEST_COLUMN = 41
_LEAST_FOR_TEXT = 36
_GAP, _INDENT = "  ", "    "


class TextRow(NamedTuple):
    cells: Sequence[str | None]
    """One for each heading. The last is running text, which may wrap."""
    tones: Mapping[int, str]
    """By column."""


class TextTable:
    """The `first` rows set the widths, so that the rest can stream.

    Until the rest fit the terminal, the `spare` columns are left out, and then the `movable` ones go to a
    line under their row. In a pipe a row is one line, however long, unless COLUMNS is set.
    """

    def __init__(
        self,
        headings: Sequence[str],
        first: Iterable[TextRow],
        *,
        spare: Sequence[str] = (),
        movable: Sequence[str],
    ) -> None:
        self._headings = headings
        self._paint = painter()
        fits = sys.stdout.isatty() or "COLUMNS" in os.environ
        if fits:
            self._limit = max(20, shutil.get_terminal_size().columns)
        else:
            self._limit = sys.maxsize
        columns = zip(headings, *(_texts(row) for row in first), strict=True)
        self._widths = [min(max(map(cell_len, column)), _WIDEST_COLUMN) for column in columns]
        self._kept = list(range(len(headings) - 1))
        for column in map(headings.index, (*spare, *movable)):
            if sum(self._widths[kept] + len(_GAP) for kept in self._kept) + _LEAST_FOR_TEXT > self._limit:
                self._kept.remove(column)
        self._moved = sorted(set(map(headings.index, movable)) - set(self._kept))

    def heading(self) -> Iterator[str]:
        return self._lines(self._headings, dict.fromkeys(range(len(self._headings)), "bold"))

    def lines(self, row: TextRow) -> Iterator[str]:
        texts = _texts(row)
        yield from self._lines(texts, row.tones)
        below = [
            f"{self._headings[column].lower()} {texts[column]}" for column in self._moved if row.cells[column]
        ]
        for line in _wrap(below, self._limit - len(_INDENT), _GAP):
            yield _INDENT + self._paint(line, "dim")

    def _lines(self, texts: Sequence[str], tones: Mapping[int, str]) -> Iterator[str]:
        line, used = "", 0
        for column in self._kept:
            text = texts[column]
            if used and used + cell_len(text) > self._limit:
                yield line.rstrip()
                line, used = _INDENT, len(_INDENT)
            padding = " " * (self._widths[column] - cell_len(text)) + _GAP
            line += (self._paint(text, tones[column]) if column in tones else text) + padding
            used += cell_len(text) + len(padding)
        text, last = texts[-1], len(texts) - 1
        if text and self._limit - used < min(cell_len(text), _LEAST_FOR_TEXT // 2):
            yield line.rstrip()
            line, used = _INDENT, len(_INDENT)
        room = self._limit - used
        for part in [text] if not text or cell_len(text) <= room else _wrap(text.split(" "), room, " "):
            yield (line + (self._paint(part, tones[last]) if last in tones else part)).rstrip()
            line = " " * used


def _texts(row: TextRow) -> list[str]:
    return [*(plain(cell or "-") for cell in row.cells[:-1]), plain(row.cells[-1] or "")]


def _wrap(words: Iterable[str], width: int, space: str) -> Iterator[str]:
    """`textwrap` counts characters, where a terminal counts cells, and would part a label from its value."""
    line = ""
    for word in (part for whole in words for part in chop_cells(whole, width)):
        if line and cell_len(line + space + word) > width:
            yield line
            line = ""
        line += space + word if line else word
    if line:
        yield line
