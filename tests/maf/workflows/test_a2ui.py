"""`A2UIAgent` runs the tools of a turn itself, if its agent is not MAF's usual loop."""

from collections import deque

import pytest
from agent_framework import Agent, BaseAgent, BaseChatClient

from maf_audit import Rules
from maf_audit.testing import ScriptedClient, call
from tests.maf.workflows.parts import UP_TO_100, users


@pytest.fixture
def streamed():
    return True


class WithoutToolLoop(BaseChatClient):
    _inner_get_response, _next_turn = ScriptedClient._inner_get_response, ScriptedClient._next_turn


def planner(bank, *amounts, governed=True):
    client = WithoutToolLoop()
    client.turns = deque([[*(call("pay", amount=amount) for amount in amounts), call("generate_a2ui")]])
    return Agent(client, name="clerk", tools=bank.tools, middleware=[bank.governance] * governed)


async def render(agent, **options):
    from agent_framework_ag_ui import enable_a2ui

    return [update async for update in enable_a2ui(agent, ScriptedClient()).run("go", stream=True, **options)]


@pytest.mark.parametrize("governed", [True, False], ids=["middleware", "instrumentor"])
async def test_its_calls_are_judged_for_the_agents_user(open_bank, instrumentor, governed):
    bank = open_bank(UP_TO_100, resolver=lambda context: {"user": context.messages[0].text})
    if not governed:
        instrumentor.instrument(governance=bank.governance)
    await render(planner(bank, 5, 500, governed=governed))
    assert (bank.effects, users(bank), users(bank, "tool.denied")) == ([("pay", 5)], ["go"], ["go"])
    started, planned = bank.one("tool.started"), bank.evidence.records("run.started")[0]
    assert (started["agent"]["name"], started["conversation"]["run_id"]) == ("clerk", planned["run_id"])


async def test_a_call_that_the_agent_inside_a_wrapper_was_denied_stays_denied(open_bank):
    bank = open_bank(Rules("default: allow\nrules: [{id: never, tools: pay, decision: deny}]"))
    bank.model.turns.append([call("pay", amount=5), call("generate_a2ui")])

    class Front(BaseAgent):
        def run(self, *args, **options):
            return Agent(bank.model, middleware=[bank.governance]).run(*args, **options)

    await render(Front(), tools=bank.tools)
    assert (bank.effects, len(bank.data("tool.denied"))) == ([], 2)


async def test_an_ungoverned_agents_calls_run_as_ever(open_bank):
    bank = open_bank(UP_TO_100)
    await render(planner(bank, 500, governed=False))
    assert (bank.effects, bank.events("tool.", "run.")) == ([("pay", 500)], [])
