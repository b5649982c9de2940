import json
import uuid
from datetime import UTC, datetime

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maf_audit.evidence.facts import Correlation, Facts
from maf_audit.evidence.identity import Gap
from maf_audit.evidence.record import MAX_RECORD_BYTES, decode, encode, lookup
from maf_audit.evidence.site import untraced
from maf_audit.evidence.stamps import nanoseconds, new_id, timestamp
from tests.evidence.strategies import seeded


def values_of(kind):
    """Values of a type as msgspec describes it, so that a new field is covered without a word here."""
    match kind:
        case msgspec.inspect.StructType() | msgspec.inspect.DataclassType():
            return st.builds(kind.cls, **{field.name: values_of(field.type) for field in kind.fields})
        case msgspec.inspect.UnionType():
            return st.one_of(*map(values_of, kind.types))
        case msgspec.inspect.LiteralType():
            return st.sampled_from(kind.values)
        case msgspec.inspect.DictType():
            return st.dictionaries(values_of(kind.key_type), values_of(kind.value_type), max_size=2)
        case msgspec.inspect.VarTupleType():
            return st.lists(values_of(kind.item_type), max_size=2).map(tuple)
        case msgspec.inspect.TupleType():
            return st.tuples(*map(values_of, kind.item_types))
    return {
        msgspec.inspect.StrType: st.text(max_size=4),
        msgspec.inspect.RawType: st.sampled_from([b"0.10", b"[1,null]"]).map(msgspec.Raw),
        msgspec.inspect.IntType: st.integers(),
        msgspec.inspect.BoolType: st.booleans(),
        msgspec.inspect.NoneType: st.none(),
    }[type(kind)]


@seeded
@given(values_of(msgspec.inspect.type_info(Facts)))
def test_a_record_is_one_line_that_reads_back_as_it_was(facts):
    record = untraced("tool.started", facts)
    body = encode(record)
    assert b"\n" not in body
    assert b"\r" not in body
    assert decode(body) == record


@pytest.mark.parametrize("data", [{}, {"tool": 3}, {"tool": "pay", "decision": {"outcome": "allow"}}])
def test_an_applications_data_is_never_read_as_our_facts(data):
    gaps = {"session_id": Gap("too_long", "ab")}
    record = untraced("order.shipped", Facts(gaps=gaps))
    assert decode(encode(record, data | {"gaps": gaps})) == record


@pytest.mark.parametrize("body", [b"", b"[]", b"{}", b"\xff", b'{"v": 1, "event": "tool.started"}'])
def test_bytes_that_are_no_record_are_a_value_error(body):
    with pytest.raises(ValueError, match=r"."):
        decode(body)


def test_one_of_our_events_with_malformed_data_is_no_record():
    fields = json.loads(encode(untraced("tool.started", Facts(gaps={}))))
    with pytest.raises(ValueError, match="tool"):
        decode(json.dumps(fields | {"data": {"tool": 3, "gaps": {}}}).encode())


def test_a_record_past_the_limit_is_refused():
    record = untraced("order.shipped", Facts(gaps={}))
    room = MAX_RECORD_BYTES - len(encode(record, {"x": ""}))
    assert len(encode(record, {"x": "x" * room})) == MAX_RECORD_BYTES
    with pytest.raises(ValueError, match="the limit is 1,048,576"):
        encode(record, {"x": "x" * (room + 1)})


def test_a_left_out_id_is_looked_up_by_its_digest():
    facts = Facts(correlation=Correlation("f", occurrence_id="o"), gaps={"call_id": Gap("too_long", "ab")})
    columns = lookup(untraced("tool.started", facts))
    assert (columns.call_id, columns.occurrence_id, columns.session_id) == ("sha256:ab", "o", None)


def test_ids_are_distinct_version_7_uuids():
    ids = {new_id() for _ in range(1000)}
    assert len(ids) == 1000
    assert all(str(uuid.UUID(text)) == text and uuid.UUID(text).version == 7 for text in ids)


moments = st.datetimes(datetime(1970, 1, 2), timezones=st.just(UTC))  # noqa: DTZ001


@seeded
@given(moments, moments)
def test_timestamps_sort_as_text_and_keep_every_microsecond(one, other):
    assert (timestamp(one) < timestamp(other)) == (one < other)
    gap = one - other
    microseconds = (gap.days * 86_400 + gap.seconds) * 10**6 + gap.microseconds
    assert nanoseconds(timestamp(one)) - nanoseconds(timestamp(other)) == microseconds * 1000
