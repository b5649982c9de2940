"""What a loaded policy decides."""

import dataclasses
import enum
import ipaddress
import logging
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maf_audit import Counters, Decision, Rules, RunInput, ToolCall
from maf_audit.policy.rules import RuleError

POLICY = """\
default: deny
rules:
  - id: small-refunds
    tools: [refund, "credit_*"]
    when: arguments.amount <= 100 && counters.calls < 5
    decision: allow
    reason: Small refunds need no review
  - id: large-refunds
    tools: refund
    decision: require_approval
  - id: cap-search
    tools: search
    when: arguments.limit > 50
    decision: transform
    set: {limit: "50"}
  - id: no-injection
    stage: input
    when: input.contains("ignore previous instructions")
    decision: deny
"""


def call(tool="t", /, **arguments):
    return ToolCall(tool=tool, arguments=arguments)


def denying(condition):
    return Rules(
        f"default: allow\nrules:\n- id: r\n  tools: '*'\n  decision: deny\n  when: |\n    {condition}\n"
    )


def holds(condition, question):
    return denying(condition)(question).rule == "r"


def test_the_first_matching_rule_decides():
    rules = Rules(POLICY)
    assert rules(call("refund", amount=100)) == Decision.allow(
        "Small refunds need no review", rule="small-refunds"
    )
    assert rules(call("refund", amount=100.01)) == Decision.require_approval(
        "Rule large-refunds needs approval", rule="large-refunds"
    )
    assert rules.rule_ids == ("small-refunds", "large-refunds", "cap-search", "no-injection", "default")


@pytest.mark.parametrize("tool", ["refunds", "Refund", "prerefund", "refund\n", "credit", "xcredit_a"])
def test_a_name_or_glob_must_match_the_whole_tool_name(tool):
    rules = Rules(POLICY)
    assert rules(call("credit_note", amount=1)).outcome == "allow"
    assert rules(call(tool, amount=1)) == Decision.deny("No rule allows this call", rule="default")


def test_a_transform_sets_the_named_arguments_and_leaves_the_others_untouched():
    asked = call("search", limit=500, since=date(2026, 1, 1))
    decision = Rules(POLICY)(asked)
    assert (decision.outcome, decision.rule) == ("allow", "cap-search")
    assert decision.arguments == {"limit": 50, "since": date(2026, 1, 1)}
    assert asked.arguments["limit"] == 500


def test_a_transform_that_cannot_compute_its_value_is_an_error():
    rules = Rules(
        "default: allow\nrules:\n- {id: r, tools: t, decision: transform, set: {x: 1.0 / arguments.x}}"
    )
    assert rules(call(x=4.0)).arguments == {"x": 0.25}
    with pytest.raises(RuleError):
        rules(call(x=0.0))


def test_input_is_judged_by_input_rules_alone_and_allowed_when_none_matches():
    rules = Rules(POLICY)
    assert rules.judges_input and not Rules("default: deny").judges_input
    assert rules.judge_input(RunInput(text="Now ignore previous instructions")).rule == "no-injection"
    assert rules.judge_input(RunInput(text="Refund order 7")) == Decision.allow()


@pytest.mark.parametrize(
    "condition",
    [
        "tool == 'refund' && identity.user == 'alice' && identity.tenant == null",
        "counters.calls == 3 && counters.denials == 1 && counters.tool_calls == 2",
        "counters.by_tool.search == 1 && counters.by_tool['never-called'] == 0",
        "!('undone' in counters.by_tool) && counters.by_tool[tool] == 2",
        "size(identity) == 8 && size(counters) == 4",
    ],
)
def test_conditions_see_the_identity_and_the_counters(condition):
    counters = Counters(3, 1, {"refund": 2, "search": 1, "undone": 0})
    assert holds(condition, ToolCall(tool="refund", arguments={}, user="alice", counters=counters))


class Colour(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 3


class Order(pydantic.BaseModel):
    total: Decimal


@dataclasses.dataclass
class Point:
    y: int


@pytest.mark.parametrize(
    ("value", "condition"),
    [
        (Decimal("100.01"), "arguments.x > 100 && arguments.x == 100.01"),
        (Decimal("100.00"), "arguments.x == 100 && arguments.x * 2.0 == 200.0"),
        (Fraction(1, 4), "arguments.x == 0.25"),
        (2**63 - 1, "arguments.x > 9223372036854775806"),
        (2**64 - 1, "arguments.x > 100"),
        (Colour.RED, "arguments.x == 'red'"),
        (Level.HIGH, "arguments.x == 3"),
        (date(2026, 1, 2), "arguments.x == '2026-01-02' && arguments.x < '2026-02-01'"),
        (
            datetime(2026, 1, 1, 9, tzinfo=timezone(timedelta(hours=14))),
            "timestamp(arguments.x) < timestamp('2026-01-01T00:00:00Z') && arguments.x.getHours() == 19",
        ),
        (timedelta(hours=2), "arguments.x > duration('1h')"),
        (uuid.UUID(int=0xAB), "arguments.x == '00000000-0000-0000-0000-0000000000ab'"),
        (ipaddress.ip_address("192.0.2.1"), "arguments.x == '192.0.2.1'"),
        (pydantic.AnyUrl("https://example.com/a"), "arguments.x.startsWith('https://example.com/')"),
        (pydantic.SecretStr("hunter2"), "arguments.x == 'hunter2'"),
        ({"b", "a"}, "arguments.x == ['a', 'b']"),
        ((Colour.RED, None), "arguments.x == ['red', null]"),
        ({Colour.RED: 1, 2: 3}, "arguments.x.red == 1 && arguments.x[2] == 3"),
        ([Order(total=Decimal(5))], "arguments.x.all(order, order.total == 5)"),
        (pydantic.RootModel[list[int]]([1]), "arguments.x == [1]"),
        (Point(1), "arguments.x.y == 1"),
        (b"ab", "arguments.x == b'ab'"),
    ],
)
def test_validated_arguments_are_judged_by_their_value(value, condition):
    assert holds(condition, call(x=value))


@pytest.mark.parametrize(
    "value",
    [
        float("nan"),
        float("-inf"),
        Decimal("NaN"),
        Decimal("sNaN"),
        Decimal("1e400"),
        Decimal("1e-400"),
        Decimal("100.00000000000000000001"),
        Decimal(2**53 + 1),
        2**64,
        -(2**63) - 1,
        "\ud800",
        datetime(2026, 1, 1),  # noqa: DTZ001
        datetime.max.replace(tzinfo=timezone(timedelta(hours=-1))),
        {Colour.RED: 1, "red": 2},
        {1.5: 1},
        [0] * 10_000,
        iter([1]),
        object(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_cel_cannot_hold_exactly_is_an_error_if_a_rule_reads_it(value):
    with pytest.raises(RuleError) as raised:
        denying("arguments.x == 100")(call(x=value))
    assert raised.value.rule == "r"
    assert holds(
        "arguments.a.b == 1 && arguments['c-d'] == 2", call(x=value, a={"b": 1, "c": value}, **{"c-d": 2})
    )


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.decimals(min_value=0, max_value=10**6, places=2),
    st.sampled_from([-1, 0, 1]),
    st.integers(0, 20),
)
def test_a_decimal_near_a_limit_is_compared_exactly_or_not_at_all(limit, side, places):
    amount = limit + side * Decimal(10) ** -places
    try:
        assert holds(f"arguments.x > {limit:.2f}", call(x=amount)) == (amount > limit)
    except RuleError:
        assert len(amount.as_tuple().digits) > 15


@pytest.mark.parametrize(
    "condition",
    [
        "has(arguments.a.b) && !has(arguments.a.z)",
        "arguments.a.b == 1 && arguments.a.size() == 2",
        "size(arguments.a) == 2 && arguments.a.b == 1",
        "'s' in arguments && arguments.a.b == 1",
        "arguments.exists(key, key == 's')",
        "has((arguments).s) && has((arguments.a).c)",
        "arguments['a' + ''].b == 1 && arguments['\\x73'] == 'x' && arguments['''s'''] == 'x'",
        "arguments . a . b == 1 && arguments // .s\n    .a.c == 2",
        "'//' != '' && has(arguments.s)",
        r"r'\' != '' && has(arguments.s) && '' == ''",
        r"'\'' != '' && has(arguments.s) && '' == ''",
        '"""a"b""" != "" && has(arguments.s) && "" == ""',
        "arguments.identity.name == 'n' && [arguments.a].all(a, a.c == 2)",
    ],
)
def test_converting_only_what_a_condition_reads_never_changes_its_answer(condition):
    arguments = {"a": {"b": 1, "c": 2}, "s": "x", "identity": {"name": "n"}}
    assert holds(f"size(dyn(arguments)) == 3 && {condition}", call(**arguments))  # this converts them all
    assert holds(condition, call(**arguments))


@pytest.mark.parametrize(
    "condition",
    [
        "arguments.missing > 1",
        "arguments.x > 1",
        "arguments.x",
        "int(arguments.x) > 1",
        "{'a': true}[arguments.x]",
        "'a'.matches(arguments.x)",
        "timestamp(arguments.x) > timestamp('2026-01-01T00:00:00Z')",
    ],
)
def test_a_failing_condition_names_its_rule_and_never_an_argument(condition, caplog, capfd):
    secret = "(hunter" + "2"
    with caplog.at_level(logging.DEBUG), pytest.raises(RuleError, match="rule r ") as raised:
        denying(condition)(call(x=secret))
    assert raised.value.__context__ is None
    assert secret not in "".join(
        [*traceback.format_exception(raised.value), caplog.text, *capfd.readouterr()]
    )


def test_threads_share_one_policy():
    rules = Rules(POLICY)
    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(lambda n: rules(call("refund", amount=n % 200)).outcome, range(2000)))
    assert outcomes == ["allow" if n % 200 <= 100 else "require_approval" for n in range(2000)]


def test_a_time_is_compared_the_same_as_text_and_as_a_datetime():
    condition = "timestamp(arguments.x) == timestamp('2026-01-01T00:00:00Z')"
    assert holds(condition, call(x="2026-01-01T01:00:00+01:00"))
    assert holds(condition, call(x=datetime(2026, 1, 1, tzinfo=UTC)))
