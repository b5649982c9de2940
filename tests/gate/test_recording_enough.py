"""What a replay and a check need on record: all arguments, facts, and the tools that were offered."""

import datetime
from decimal import Decimal
from typing import Annotated

import pytest
from agent_framework import FunctionTool, tool
from pydantic import BaseModel, Field

from maf_audit import Rules
from maf_audit.evidence.facts import python_value
from maf_audit.evidence.value_types import Ambiguous, restored, types_in
from maf_audit.evidence.values import value_at
from maf_audit.testing import call
from tests.gate.test_recording import IBAN, claim, everything_stored, evidence, pay_claim
from tests.support.cli import maf_audit

ALL = Rules("default: allow\nrecord: [{tools: '*', sealed: '*', facts: '*'}, {tools: '*', clear: claim}]")
NOON = datetime.datetime(2026, 3, 1, 12, tzinfo=datetime.UTC)


@pytest.fixture
def streamed():
    return False


async def test_a_star_seals_each_argument_that_no_entry_names_and_each_fact(open_bank):
    bank = open_bank(ALL)
    bank.tools = [pay_claim]
    with bank.governance.scope(user="anna", facts={"plan": "platinum"}):
        await bank.run(claim())

    [(_, values)] = evidence(bank, "tool.started")
    assert values == {
        "recorded.claim": "C-17",
        "recorded.amount": Decimal("12000.10"),
        "recorded.payee": {"name": "Zoë", "iban": IBAN},
        "recorded.pin": "gap: secret",
        "recorded.note": "",
    }
    started = bank.one("tool.started")
    assert (started["recorded"], started["complete"]) == ({"claim": "C-17"}, ["arguments", "facts"])
    assert not [word for word in (IBAN, "platinum", "hunter2") if word.encode() in everything_stored(bank)]
    explain = ("explain", bank.session.session_id, "--unseal", "--log", "audit.db")
    assert 'facts.plan = "platinum"' in maf_audit(*explain).out
    maf_audit("forget", "--user", "anna", "--actor", "dpo", "--log", "audit.db")
    assert "facts.plan = (erased)" in maf_audit(*explain).out


async def test_a_name_that_the_model_made_up_is_sealed_with_its_value(open_bank):
    bank = open_bank(ALL)
    schema = {"type": "object", "properties": {"query": {"type": "string"}}}
    bank.tools = [FunctionTool(name="search", func=lambda **_: "found", input_model=schema)]
    await bank.run(call("search", query="a", **{IBAN: 7}))

    assert IBAN.encode() not in everything_stored(bank)
    assert bank.one("tool.started")["sealed"].keys() == {"recorded.query", "recorded.*"}
    found = maf_audit("calls", "--unseal", "--where", f"arguments.{IBAN} == 7", "--log", "audit.db")
    assert "search" in found.out


class Order(BaseModel):
    total: Decimal = Field(alias="Total")
    due: datetime.datetime | None = None


@tool(description="A confidential description")
def place(order: Order, note: Annotated[str, "Its confidential meaning"] = "confidential default") -> str:
    return "placed"


async def test_tools_are_on_record_once_for_each_change_with_no_descriptions_or_defaults(open_bank):
    for tools in ([place], [place], [place, pay_claim]):
        bank = open_bank()  # a restart
        bank.tools = tools
        for _ in range(2):
            await bank.run(agent=bank.agent(name="shop"))

    first, second = [data["offered"] for data in bank.data("run.") if "offered" in data]
    parameters = {"order": "object", "order.total": "number|string", "order.due": "null|timestamp"}
    assert first == [{"name": "place", "agent": "shop", "parameters": parameters | {"note": "string"}}]
    assert [each["name"] for each in second] == ["pay_claim", "place"]
    assert b"confidential" not in everything_stored(bank)


async def test_a_deny_rule_that_nearly_names_a_tool_draws_one_warning(open_bank, caplog):
    rules = "[{id: typo, tools: [Wires, delete], decision: deny}, {id: fine, tools: pays, decision: allow}]"
    bank = open_bank(Rules(f"default: allow\nrules: {rules}"))
    for _ in range(3):
        await bank.run(call("pay", amount=1))
    assert caplog.messages == [
        "The rule typo denies the tool Wires, which the agent does not have. Did you mean 'wire'?"
    ]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *(
            (each, each)
            for each in (5, 5.0, 1e300, "5", None, Decimal(5), Decimal("0.10"), b"\xfb\xff", NOON)
        ),
        (datetime.timedelta(days=2, microseconds=5),) * 2,
        ({"count": 2.5, "total": Decimal(5)}, {"count": Decimal("2.5"), "total": Decimal(5)}),
        ({"b", "a"}, ["a", "b"]),
        ({"count": 2, "total": Decimal(5)}, {"count": Ambiguous, "total": Ambiguous}),
        (["noon", NOON], ["noon", Ambiguous]),
        ({1: "a"}, Ambiguous),
    ],
)
def test_a_value_comes_back_as_a_condition_saw_it_or_not_at_all(value, expected):
    types = types_in(value, (), ()) or ""
    back = restored(python_value(value_at({"a": value}, "a", 1000)), types.split())
    assert (back, type(back)) == (expected, type(expected))
