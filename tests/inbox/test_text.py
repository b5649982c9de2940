"""How the inbox shows what a model wrote."""

import html
import re
import sys
import unicodedata
from decimal import Decimal

import pytest

from maf_audit.inbox.text import visible, warning
from maf_audit.inbox.values import excerpt

ROOMY = {"values": 100, "characters": 10_000, "each": 1000}


def read(text):
    """What a reader sees, with each mark in brackets."""
    marked = re.sub(r"<mark [^>]*>(.*?)</mark>", r"[\1]", str(visible(text)))
    return html.unescape(re.sub(r"</?(bdi[^>]*|br)>", "", marked))


@pytest.mark.parametrize("text", ["<b>&\"'", "<b>é&\"'"])
def test_markup_stays_text(text):
    assert "<b>" not in visible(text) and "\"'" not in visible(text)
    assert read(text) == text


@pytest.mark.parametrize(
    ("text", "seen"),
    [
        ("pay \u202e001\u202c", "pay [U+202E]001[U+202C]"),
        ("DE89\u200b3704", "DE89[U+200B]3704"),
        ("a\u3164\ufe0f\u2800\U000e0041", "a[U+3164][U+FE0F][U+2800][U+E0041]"),
        ("1\u00a0000\x00\ud800", "1\u00a0000[U+0000][U+D800]"),
        (" a b  ", "[␣]a b[␣][␣]"),
        ("a\r\nb\tc", "a[↵]b[⇥]c"),
        ("e" + "\u0301" * 6, "e" + "\u0301" * 4 + "[U+0301][U+0301]"),
        ("Zoë Nguyễn, 東京, שלום", "Zoë Nguyễn, 東京, שלום"),
    ],
    ids=range(8),
)
def test_what_a_reader_could_miss_is_marked(text, seen):
    assert read(text) == seen


def test_no_control_format_or_separator_character_gets_through():
    kinds = ("Cc", "Cf", "Zl", "Zp", "Zs")
    every = [each for each in map(chr, range(sys.maxunicode)) if unicodedata.category(each) in kinds]
    assert set(visible("a" + "".join(every) + "z")) & set(every) == {" "}


def test_each_leaf_has_its_path_and_its_type():
    shown = excerpt({"a": 100, "b": "100", "c": {"d": [True, None], "e": []}, "f": ""}, **ROOMY)
    assert [value[:3] for value in shown.values] == [
        (("a",), "100", "number"),
        (("b",), "100", "text"),
        (("c", "d", 0), "true", "boolean"),
        (("c", "d", 1), "null", "no value"),
        (("c", "e"), "[]", "empty list"),
        (("f",), "", "empty text"),
    ]
    assert shown.is_whole


@pytest.mark.parametrize(
    ("value", "seen"), [(-1234567.1255, "-1 234 567.1255"), (999, "999"), (1e21, "1e+21"), ("12345", "12345")]
)
def test_only_a_numbers_thousands_are_set_apart(value, seen):
    [shown] = excerpt({"a": value}, **ROOMY).values
    assert re.sub("<[^>]*>", "", str(shown.html).replace('<span class="thousands">', " ")) == seen


def test_every_cut_is_counted():
    arguments = {"long": "x" * 1500, "n" * 1200: 1, "list": list(range(200))}
    shown = excerpt(arguments, **ROOMY)
    assert ([value.cut for value in shown.values[:3]], shown.more) == ([500, 200, 0], 102)
    assert excerpt(arguments, **ROOMY | {"characters": 1000}).more == 201
    assert not excerpt({"long": "x" * 1001}, **ROOMY).is_whole


def test_hidden_and_right_to_left_text_come_with_a_warning():
    values = excerpt({"a": "Zoë\nRoth", "b\u200b": 1, "c": "10 \u05d0 20"}, **ROOMY).values
    assert [value.warning and value.warning.split()[1] for value in values] == [
        None,
        "invisible",
        "right-to-left",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "1\u00a0250,00\u202f€",
        "Line one\r\nLine two",
        "Thanks \u2764\ufe0f \U0001f469\U0001f3fd\u200d\U0001f4bb 1\ufe0f\u20e3",
        "می\u200cخواهم ۲۵۰٬۰۰۰ ریال را تا ۱۴۰۳/۰۵/۱۲ بپردازم",
        "क्\u200dष",
        "שלמו 1,250.50 לחשבון 12345",
    ],
    ids=range(6),
)
def test_ordinary_writing_gets_neither_codes_nor_a_warning(text):
    assert "U+" not in read(text) and warning(text) is None


@pytest.mark.parametrize(
    "text",
    [
        "pay\u200cee",
        "1\u200d0",
        "a\ufe0f",
        "\u2764\ufe0f\ufe0f",
        "acme\u00a0",
        "a\rb",
        "1\u200f2",
        "שלום 10 20",
    ],
    ids=range(8),
)
def test_the_same_characters_get_a_warning_where_they_can_mislead(text):
    assert warning(text)


@pytest.mark.parametrize(("value", "text"), [(Decimal("9999.90"), "9999.90"), (0.5, "0.5"), (12, "12")])
def test_a_number_keeps_its_digits_and_gets_no_more(value, text):
    assert excerpt({"a": value}, **ROOMY).values[0].text == text
