import enum
import hashlib
import re
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maf_audit.evidence.identity import (
    Gap,
    checked_call_id,
    checked_id,
    checked_name,
    fingerprint,
    id_gap,
    require_name,
)
from tests.evidence.strategies import any_text, json_values, seeded

printable = st.text(st.characters(min_codepoint=0x20, max_codepoint=0x7E), max_size=300)


@seeded
@given(printable | st.tuples(printable, any_text, printable).map("".join) | json_values)
def test_a_value_is_kept_verbatim_or_named_as_a_gap(value):
    gaps = {}
    kept = checked_id("call_id", value, gaps)
    if isinstance(value, str) and re.fullmatch(r"[ -~]{1,256}", value):
        assert (kept, gaps) == (value, {})
    else:
        assert kept is None
        assert list(gaps) == ["call_id"]


def test_of_all_characters_exactly_the_printable_ascii_ones_are_valid():
    valid = [point for point in range(0x11000) if id_gap(chr(point)) is None]
    assert valid == list(range(0x20, 0x7F))


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("x" * 257, "too_long"),
        ("x" * 65_536, "too_long"),
        ("x" * 65_537, "oversized"),
        ("call_1\n", "not_printable_ascii"),
        ("call\x00", "not_printable_ascii"),
        ("é" * 300, "not_printable_ascii"),
        (7, "not_text"),
        (uuid.UUID(int=1), "not_text"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_gap_gives_the_reason_and_the_digest_of_the_original(value, reason):
    assert id_gap(value) == Gap(reason, hashlib.sha256(str(value).encode()).hexdigest())


def test_a_gap_has_no_digest_where_there_is_nothing_to_find():
    assert [id_gap(None), id_gap(""), id_gap(10**5000)] == [Gap("absent"), Gap("empty"), Gap("not_text")]


def test_text_that_only_looks_alike_has_different_fingerprints():
    alike = ["\u00e9", "e\u0301", "\U0001f600", "\ud83d\ude00", "\ud83d", "\ufffd", "?"]
    assert len(set(map(fingerprint, alike))) == len(alike)


def test_an_enum_counts_as_its_text():
    Tenant = enum.Enum("Tenant", {"ACME": "acme"}, type=str)
    kept = checked_id("tenant", Tenant.ACME, {})
    assert (type(kept), kept) == (str, "acme")


def test_the_frameworks_stand_in_for_a_call_id_is_a_gap():
    gaps = {}
    assert checked_call_id("occurrence-1", "occurrence-1", gaps) is None
    assert gaps == {"call_id": Gap("substituted")}
    assert checked_call_id("call_0", "occurrence-1", {}) == "call_0"


@pytest.mark.parametrize("name", ["Zoë Müller", "山田", "alice@example.com"])
def test_a_name_may_be_in_any_script(name):
    assert checked_name("agent", name, {}) == require_name("approver", name) == name


@pytest.mark.parametrize("name", ["", "  ", None, "a\nb", "\x1b[2J", "a\u202eb", "\ud800", "x" * 257])
def test_an_act_is_not_attributed_to_a_blank_or_unprintable_name(name):
    with pytest.raises(ValueError, match="approver must name someone"):
        require_name("approver", name)
