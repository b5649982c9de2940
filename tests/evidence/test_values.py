"""An argument is recorded exactly, or is a gap."""

import dataclasses
import datetime
import enum
import uuid
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from maf_audit.evidence.facts import python_value
from maf_audit.evidence.identity import Gap
from maf_audit.evidence.values import MAX_CLEAR_BYTES, double_or_text, value_at
from tests.evidence.strategies import seeded


class Currency(enum.Enum):
    EUR = "eur"


class Payee(BaseModel):
    name: str
    pin: SecretStr


@dataclasses.dataclass
class Order:
    payee: Payee


ORDER = Order(Payee(name="Zoë", pin="1234"))
LOOP = []
LOOP.append(LOOP)


def recorded(value, name="x"):
    return value_at({"x": value}, name, MAX_CLEAR_BYTES)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Decimal("12000.10"), "12000.10"),
        (Decimal("0.1000000000000000000001"), "0.1000000000000000000001"),
        (0.1, "0.1"),
        (2**64 + 1, "18446744073709551617"),
        (True, "true"),
        (None, "null"),
        ("12000", '"12000"'),
        ("a" * 1022, '"' + "a" * 1022 + '"'),
        (Currency.EUR, '"eur"'),
        (datetime.date(2026, 1, 31), '"2026-01-31"'),
        (uuid.UUID(int=1), '"00000000-0000-0000-0000-000000000001"'),
        (b"\xff", '"/w=="'),
        ({3, 1}, "[1,3]"),
        ({"lines": [{"net": Decimal("1.50")}], 7: ()}, '{"lines":[{"net":1.50}],"7":[]}'),
    ],
)
def test_a_value_is_written_as_json(value, text):
    assert recorded(value) == text.encode()


@pytest.mark.parametrize(
    ("reason", "values"),
    [
        ("secret", [SecretStr("a"), SecretBytes(b"a"), Secret[int](1), [SecretStr("a")], ORDER]),
        ("too_large", ["a" * 1023, "é" * 600, [0] * 10**6, 10**400, Decimal("1e999999"), LOOP]),
        ("not_finite", [float("nan"), Decimal("Infinity"), Decimal("sNaN")]),
        ("unsupported", [object(), iter([1]), "\ud800", {1: "a", "1": "b"}]),
    ],
)
def test_what_cannot_be_recorded_is_a_gap_with_no_digest(reason, values):
    assert [recorded(value) for value in values] == [Gap(reason)] * len(values)


def test_a_dotted_name_reaches_into_objects_and_never_into_a_secret():
    assert recorded(ORDER, "x.payee.name") == '"Zoë"'.encode()
    assert recorded(ORDER, "x.payee.name.upper") == recorded(None, "x.payee") == Gap("absent")
    assert recorded(Secret[dict]({"pin": 1}), "x.pin") == recorded(ORDER, "x.payee.pin") == Gap("secret")


@seeded
@given(
    st.integers()
    | st.floats(-1e300, 1e300).filter(lambda x: not 0 < abs(x) < 1e-300)
    | st.decimals(-(10**40), 10**40, places=20)
)
def test_a_number_comes_back_as_it_was(number):
    text = recorded(number)
    assert python_value(text) == Decimal(str(number)) == Decimal(str(double_or_text(text.decode())))
