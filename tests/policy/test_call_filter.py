"""The condition of `calls --where` answers as exact numbers and the whole call would, or not at all."""

import operator
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maf_audit.policy.call_filter import CallFilter
from maf_audit.policy.values import ABSENT, Unjudgeable


def answer(source, **arguments):
    known = {("arguments", *name.split("__")): value for name, value in arguments.items()}
    try:
        return CallFilter(source).matches({("tool",): "pay", ("identity", "user"): "anna"} | known)
    except Unjudgeable as error:
        return str(error)


@pytest.mark.parametrize(
    ("source", "amount", "expected"),
    [
        ("arguments.amount > 10000", Decimal("10000.01"), True),
        ("arguments.amount > 10000", Decimal("10000.00"), False),
        ("arguments.amount == 12000", Decimal("12000.00"), True),
        ("arguments.amount > 9007199254740992", 2**53 + 1, True),
        ("arguments.amount * 2 > 100", 51, True),
        ("double(arguments.amount) > 10000", "10000.50", True),
        ("arguments.amount.map(x, x + 1).filter(x, x > 2).exists_one(x, x == 3)", [1, 2], True),
        ("arguments.amount > 10000", Decimal("10000.000000000000000001"), "a double would round"),
        ("arguments.amount > 10000", 2**64, "over 64 bits"),
        ("arguments.amount + 0.2 > 0.3", Decimal("0.1"), "computes in doubles"),
        ("double(arguments.amount) > 10000", "10000.000000000000000001", "computes in doubles"),
        ("double(arguments.amount) > 1.0", 2**53 + 1, "computes in doubles"),
        ("arguments.amount > 10000", "12000", "mixes types"),
        ("arguments.amount", 5, "neither true nor false"),
    ],
)
def test_numbers_are_compared_exactly_or_not_at_all(source, amount, expected):
    result = answer(source, amount=amount)
    assert result is expected if isinstance(expected, bool) else expected in result


OPERATORS = {"<": operator.lt, "<=": operator.le, "==": operator.eq, ">": operator.gt, "!=": operator.ne}


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from(["10000", "0.1", "-99.99", "9007199254740993", "9007199254740991.0", "1e15"]),
    st.sampled_from(list(OPERATORS)),
    st.integers(-2, 2),
    st.integers(0, 20),
)
def test_an_answer_near_the_limit_is_that_of_exact_arithmetic(limit, sign, steps, places):
    amount = Decimal(limit) + Decimal(steps).scaleb(-places)
    result = answer(
        f"arguments.amount {sign} {limit}", amount=int(amount) if places == 0 == amount % 1 else amount
    )
    assert isinstance(result, str) or result == OPERATORS[sign](amount, Decimal(limit))


@pytest.mark.parametrize(
    "source",
    [
        "arguments.iban != 'x'",
        "!has(arguments.iban)",
        "arguments.?iban.orValue('') == ''",
        "'iban' in arguments",
        "size(arguments) == 2",
        "arguments != {}",
        "arguments.payee == {'name': 'Bo'}",
        "has(arguments.payee.city)",
        "identity.tenant == null",
        "arguments.amount > 1 && has(arguments.iban)",
    ],
)
def test_what_is_not_on_record_is_never_taken_for_absent(source):
    assert answer(source, amount=5, payee__name="Bo").endswith("is not on record")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("tool == 'refund' && arguments.iban == 'x'", False),
        ("tool == 'pay' || has(arguments.iban)", True),
        ("arguments.amount > 10 && arguments.iban == 'x'", False),
        ("has(arguments.note) && arguments.note == 'x'", False),
        ("has(arguments.amount) && arguments.payee.name == 'Bo' && identity.user == 'anna'", True),
        ("arguments.payee.name != '1.00000000000000000001'", True),
    ],
)
def test_what_is_on_record_may_settle_it(source, expected):
    assert answer(source, amount=5, payee__name="Bo", note=ABSENT) is expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("arguments.amount >= 10000.0000000000000001", "would round"),
        ("arguments.amount > 1e18", "would round"),
        ("counters.calls > 1", "counters is not on record"),
        ("amount > 1", "variable"),
    ],
)
def test_a_condition_that_could_not_be_answered_soundly_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        CallFilter(source)
