"""Rows of calls as JSON Lines, and as CSV that a spreadsheet opens without changing a value."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec

from maf_audit.evidence.facts import python_value
from maf_audit.evidence.words import clock
from maf_audit.export.formats import without_formulas
from maf_audit.review.listing.call_rows import CallRow

_SPREADSHEET_DIGITS = 15
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# What a spreadsheet would turn into a number, a date, a time, a truth value or an error.
_NOT_TAKEN_AS_TEXT = re.compile(
    rf"(?=.*\d)(?:(?<=\d)(?:e(?=[-+\d])| ?[ap]m?$)|[\W\d]|(?:{_MONTHS})[a-z]*+)++"
    r"|\s*(?:true|false)\s*|['#].*",
    re.IGNORECASE | re.DOTALL,
)
_encode = msgspec.json.Encoder(decimal_format="number").encode


def json_lines(rows: Iterable[CallRow]) -> Iterator[bytes]:
    """Numbers have the digits that were recorded."""
    for row in rows:
        values, before, missing = msgspec.structs.astuple(row.arguments)
        added = {"arguments": _nested(values), "before_transform": _nested(before), "missing": missing}
        yield msgspec.json.encode(msgspec.structs.asdict(row) | added) + b"\n"


def csv_lines(rows: Iterable[CallRow], names: Sequence[str]) -> Iterator[bytes]:
    """Each argument in `names` has a column, so that it can be summed."""
    fields = CallRow.__struct_fields__
    place = fields.index("arguments")
    header = (*fields[:place], *(f"arguments.{name}" for name in names), *fields[place + 1 :])
    # Without the mark, Excel reads the file in the machine's own code page.
    yield codecs.BOM_UTF8 + _csv_line(map(_cell, (*header, "before_transform", "missing")))
    for row in rows:
        values, before, missing = msgspec.structs.astuple(row.arguments)
        others = msgspec.structs.astuple(row)
        cells = (
            *others[2:place],
            *(python_value(values[name]) if name in values else None for name in names),
            *("; ".join(each) if isinstance(each, tuple) else each for each in others[place + 1 :]),
            "; ".join(f"{name}={text.decode()}" for name, text in before.items()),
            "; ".join(f"{name}: {reason}" for name, reason in missing.items()),
        )
        yield _csv_line((clock(row.asked), clock(row.ran or ""), *map(_cell, cells)))


def _nested(values: dict[str, bytes]) -> dict[str, Any]:
    """As `--where` sees them. A name inside an object that is recorded whole adds nothing."""
    tree: dict[str, Any] = {}
    for name, text in values.items():
        if not any(name.startswith(f"{other}.") for other in values):
            *parents, last = name.split(".")
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[last] = msgspec.Raw(text)
    return tree


def _cell(value: object) -> str:
    """An apostrophe keeps as text what a spreadsheet would run, convert or round."""
    if isinstance(value, str):
        return _text_cell(value)
    if value is None or isinstance(value, bool):
        if value is None:
            return ""
        return str(value).lower()
    if isinstance(value, int | Decimal):
        text = f"{Decimal(value):f}"
        digits = text.replace(".", "").strip("-0")
        if len(digits) <= _SPREADSHEET_DIGITS:
            return text
        return f"'{text}"
    return without_formulas(_encode(value).decode())


@lru_cache(256)  # tools, rules and people recur
def _text_cell(value: str) -> str:
    guarded = without_formulas(value)
    starts_as_before = guarded[:1] == value[:1]
    if starts_as_before and _NOT_TAKEN_AS_TEXT.fullmatch(value):
        return f"'{guarded}"
    return guarded


def _csv_line(cells: Iterable[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(cells)
    return line.getvalue().encode()
