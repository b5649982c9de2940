"""`maf-audit calls` on what a real agent leaves."""

from decimal import Decimal

import pytest
from agent_framework import Agent, Message, tool

from maf_audit import Rules
from maf_audit.testing import ScriptedClient, call, capture
from tests.review.listing.test_calls import rows
from tests.support.cli import maf_audit
from tests.support.logs import Log

POLICY = """
default: allow
record: [{tools: pay, clear: [amount], sealed: [iban]}]
rules:
  - {id: too-much, tools: pay, when: arguments.amount > 50000, decision: deny}
  - id: two-managers
    tools: pay
    when: arguments.amount > 10000
    decision: require_approval
    approvers: {role: manager, count: 2}
"""


@tool
def pay(amount: Decimal, iban: str) -> str:
    return "paid"


@pytest.fixture
async def log(isolated):
    turns = [
        call("pay", amount=amount, iban=f"DE{n}") for n, amount in enumerate(["9.90", "60000", "12000.50"])
    ]
    with capture(Rules(POLICY), "audit.db") as evidence:
        governance = evidence.governance
        agent = Agent(client=ScriptedClient(turns), tools=[pay], middleware=[governance])
        session = agent.create_session(session_id="claims-7")
        with governance.scope(user="anna"):
            [request] = (await agent.run("Pay", session=session)).user_input_requests
        for name in ("mia", "max"):
            answer = await governance.approve(request, approver=name, roles=["manager"])
        await agent.run(Message("user", [answer]), session=session)
    return Log("audit.db", isolated)


def test_each_call_has_its_amount_its_asker_and_all_its_approvers(log):
    found = rows(log.location)
    assert [(str(row["arguments"]["amount"]), row["outcome"], row["approvers"]) for row in found] == [
        *(("9.90", "ran", []), ("60000", "denied", []), ("12000.50", "ran", ["mia", "max"]))
    ]
    assert {(row["user"], row["session"], row["missing"]["iban"]) for row in found} == {
        ("anna", "claims-7", "sealed")
    }
    assert ",mia; max," in log.run("calls", "--format", "csv").out


def test_sealed_values_take_the_keys_and_an_erased_one_decides_nothing(log):
    where = "--where", "arguments.iban == 'DE2'"
    assert (rows(log.location, *where), len(rows(log.location, *where, "--undecided"))) == ([], 3)
    assert [row["arguments"] for row in rows(log.location, *where, "--unseal")] == [
        {"amount": Decimal("12000.50"), "iban": "DE2"}
    ]
    assert "Only the log's database" in maf_audit("calls", "--unseal", "--log", log.export()).err

    log.sql("UPDATE maf_audit_sealed SET body = x'00'")
    assert log.run("calls", "--unseal")[:2] == (1, "")
    log.sql("DELETE FROM maf_audit_sealed")
    erased = rows(log.location, *where, "--unseal", "--undecided")
    assert [row["missing"] for row in erased] == [{"iban": "erased"}] * 3
