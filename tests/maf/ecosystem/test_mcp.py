"""The tools of a real MCP server, in another process."""

import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from agent_framework import MCPStdioTool

from maf_audit import Decision, Rules
from tests.maf.ecosystem.wire import call
from tests.support.bank import halve, review_all


@pytest.fixture
def api():
    return "completions"


@asynccontextmanager
async def served(bank, **settings):
    server = str(Path(__file__).with_name("mcp_server.py"))
    async with MCPStdioTool("bank", sys.executable, args=[server], **settings) as tools:
        bank.tools = [tools]
        yield


def effects():
    return [int(line) for line in Path("effects.txt").read_text().split()]


async def test_its_calls_are_denied_transformed_and_recorded_as_they_ended(open_bank):
    bank = open_bank(lambda q: Decision.deny("Too much") if q.arguments["amount"] > 100 else halve(q))
    async with served(bank):
        await bank.run(*(call("transfer", f"c{n}", amount=n) for n in (500, 10, 26)))
    assert effects() == [5]
    assert bank.events() == ["tool.denied", "tool.started", "tool.completed", "tool.started", "tool.failed"]
    assert bank.one("tool.completed")["correlation"]["call_id"] == "c10"


@pytest.mark.parametrize(("policy", "mode"), [(review_all, None), (None, "always_require")])
async def test_an_approval_reaches_the_server_once(open_bank, policy, mode):
    bank = open_bank(policy)
    async with served(bank, approval_mode=mode):
        answer = await bank.approve(await bank.ask(call("transfer", amount=7)))
        copy = bank.saved()
        await bank.send(answer)
        await bank.send(answer, session=copy)
    assert (effects(), bank.refusals) == ([7], ["replayed"])


async def test_rules_and_approvers_see_the_defaults_of_the_servers_schema(open_bank):
    condition = "arguments.payout.amount + arguments.fee > 100"
    rule = f"{{id: large, tools: pay_out, when: {condition}, decision: require_approval}}"
    bank = open_bank(Rules(f"default: allow\nrules: [{rule}]"))
    async with served(bank):
        request = await bank.ask(call("pay_out", "c1", payout={}))
        assert request.function_call.parse_arguments() == {"payout": {"amount": 9000}, "fee": 3}
        await bank.send(await bank.approve(request))
        # The server would get this in place of its default, so the rule cannot tell the fee.
        host = {"function_invocation_kwargs": {"fee": 500}}
        await bank.run(call("pay_out", "c2", payout={"amount": 1}), **host)
    assert effects() == [9003]
    assert bank.one("tool.denied")["decision"]["source"] == "policy_error"
