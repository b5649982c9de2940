"""The tools of a real MCP server, in another process."""

import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from agent_framework import MCPStdioTool

from maf_audit import Decision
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
