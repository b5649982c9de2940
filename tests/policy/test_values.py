"""What a policy is shown of a value, and what it cannot do to one."""

from collections import deque
from decimal import Decimal

import pytest
from agent_framework import tool
from pydantic import BaseModel, SecretStr

from maf_audit import Decision, Rules, ToolCall, combine
from maf_audit.policy.values import JsonConverter, Unjudgeable
from maf_audit.testing import call


class Account(BaseModel):
    keys: list[str]


def denies(condition, **question):
    rules = Rules(f"default: allow\nrules: [{{id: no, tools: t, when: '{condition}', decision: deny}}]")
    return rules(ToolCall(tool="t", **{"arguments": {}} | question)).outcome == "deny"


def test_a_model_may_have_a_field_named_keys():
    facts = {"account": Account(keys=["ab"]), "accounts": [Account(keys=["ab"])]}
    assert denies('"ab" in facts.account.keys && facts.accounts[0].keys == ["ab"]', facts=facts)
    assert JsonConverter().convert(facts)["account"] == {"keys": ["ab"]}


def test_a_secret_in_a_deque_is_judged_unmasked():
    assert denies('arguments.pins[0] == "1234"', arguments={"pins": deque([SecretStr("1234")])})


def pop(question):
    question.arguments["queue"].pop()
    return Decision.allow()


def whole(question):
    return Decision.allow() if len(question.arguments["queue"]) == 3 else Decision.deny("It was changed")


@pytest.mark.parametrize(
    "policies", [{"shadow": pop, "policy": whole}, {"policy": pop}, {"policy": combine(pop, whole)}]
)
async def test_a_policy_that_pops_from_a_deque_does_not_change_what_runs(open_bank, policies):
    bank = open_bank(**policies)

    @tool
    def drain(queue: deque[int]) -> None:
        bank.effects.append(queue)

    bank.tools.append(drain)
    await bank.run(call("drain", queue=[1, 2, 3]))
    assert bank.effects == [deque([1, 2, 3])]


def amount(summed, **arguments):
    rules = Rules(f"default: allow\nlimits: [{{id: cap, tools: t, sum: '{summed}', window: 1d, max: 3.30}}]")
    return rules.limits[0].share(ToolCall(tool="t", arguments=arguments), bytes.hex, enforced=True).amount


@pytest.mark.parametrize(
    ("summed", "expected"),
    [
        ("arguments.price * arguments.count", "3.3"),
        ("arguments.price * double(arguments.count)", "3.3"),
        ("arguments.exact * 3.0", "3.3"),
        ("1.10 * 3", "3.3"),
        ("arguments.price + 2.2", "3.3"),
        ("(arguments.price + 99) - 100", "0.1"),
        ("3.3 / arguments.count", "1.1"),
        ("[1, 2].map(x, arguments.price * (x + 1))[1]", "3.3"),
        ("arguments.count > 2 ? math.greatest(arguments.price * 3, 1.0) : 0", "3.3"),
        ("arguments.count * 9007199254740993", "27021597764222979"),
        ("arguments.count / 2", "1"),
        ('size("a" + "b")', "2"),
    ],
)
def test_a_sum_computes_with_numbers_as_they_are_written(summed, expected):
    assert amount(summed, price=1.10, exact=Decimal("1.10"), count=3) == expected


@pytest.mark.parametrize("summed", ["arguments.price / 0.0", "arguments.price * arguments.name"])
def test_a_sum_that_gives_no_number_has_no_amount(summed):
    with pytest.raises(Unjudgeable):
        amount(summed, price=1.10, name="a")


async def test_three_times_1_10_fits_under_3_30(open_bank):
    summed = "sum: arguments.price * arguments.count"
    bank = open_bank(
        Rules(f"default: allow\nlimits: [{{id: a, tools: buy, {summed}, window: 1d, max: 3.30}}]")
    )

    @tool
    def buy(price: Decimal, count: int) -> None:
        bank.effects.append(price * count)

    bank.tools.append(buy)
    await bank.run(call("buy", price="1.10", count=3), call("buy", price="0.01", count=1))
    assert bank.effects == [Decimal("3.30")]
