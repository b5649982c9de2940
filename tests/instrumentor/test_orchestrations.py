"""Agents inside other agents and workflows are governed once, however the plugin was enabled."""

import pytest
from agent_framework import Agent, ContextProvider, WorkflowBuilder
from agent_framework.orchestrations import (
    ConcurrentBuilder,
    GroupChatBuilder,
    HandoffBuilder,
    SequentialBuilder,
)

from maf_audit import Decision
from maf_audit.testing import ScriptedClient, call, capture
from tests.support.stores import verified


class Team:
    def __init__(self, evidence, middleware):
        self.evidence, self.middleware, self.paid = evidence, middleware, []

    def member(self, name, *then, tools=(), **options):
        def pay(amount: int) -> str:
            self.paid.append((name, amount))
            return "paid"

        client = ScriptedClient([[call("pay", amount=5), call("pay", amount=500)], *then])
        return Agent(client=client, name=name, tools=[pay, *tools], middleware=self.middleware, **options)

    def assert_governed_once(self, *names):
        def by_agent(event):
            found = (record["data"] for record in self.evidence.records(event) if "agent" in record["data"])
            return sorted(data["agent"]["name"] for data in found if data.get("tool", "pay") == "pay")

        assert sorted(self.paid) == [(name, 5) for name in names]
        for event in ("run.started", "tool.started", "tool.completed", "tool.denied", "run.finished"):
            assert by_agent(event) == list(names), event


def small_only(question):
    return Decision.deny("Too much") if question.arguments.get("amount", 0) > 100 else Decision.allow()


@pytest.fixture(params=["instrumentor", "middleware", "both"])
def team(request, instrumentor):
    with capture(small_only, "audit.db") as evidence:
        if request.param != "middleware":
            instrumentor.instrument(governance=evidence.governance)
        yield Team(evidence, None if request.param == "instrumentor" else [evidence.governance])
    assert verified("audit.db").unfinished == []


def sequential(team):
    return SequentialBuilder(participants=[team.member("a"), team.member("b")])


def concurrent(team):
    return ConcurrentBuilder(participants=[team.member("a"), team.member("b")])


def group_chat(team):
    return GroupChatBuilder(
        participants=[team.member("a"), team.member("b")],
        selection_func=lambda state: "ab"[state.current_round],
        max_rounds=2,
    )


def handoff(team, **options):
    options["require_per_service_call_history_persistence"] = True
    first, second = team.member("a", call("handoff_to_b"), **options), team.member("b", **options)
    return HandoffBuilder(participants=[first, second]).with_start_agent(first)


def graph(team):
    first = team.member("a")
    return WorkflowBuilder(start_executor=first).add_edge(first, team.member("b"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("builder", [sequential, concurrent, group_chat, handoff, graph])
async def test_each_member_is_governed_once(team, builder, stream):
    run = builder(team).build().run("go", stream=stream)
    await (run.get_final_response() if stream else run)
    team.assert_governed_once("a", "b")


async def test_a_workflow_that_poses_as_an_agent_adds_no_agents_run(team):
    await sequential(team).build().as_agent(name="front").run("go")
    team.assert_governed_once("a", "b")


@pytest.mark.parametrize("providers", [False, True])
async def test_a_handoff_is_an_event_that_names_its_target(team, providers):
    """MAF answers the call in middleware, which it puts elsewhere if the agent has context providers."""
    await handoff(team, context_providers=[ContextProvider("notes")] * providers).build().run("go")
    found = [each for each in team.evidence.records() if each["data"].get("tool") == "handoff_to_b"]
    assert [(each["event"], each["data"]["handoff"]) for each in found] == [("run.handed_off", "b")]


async def test_a_childs_run_names_the_call_that_started_it(team):
    await team.member("a", call("b", task="help"), tools=[team.member("b").as_tool()]).run("go")
    team.assert_governed_once("a", "b")
    [start] = [each for each in team.evidence.records("tool.started") if each["data"]["tool"] == "b"]
    parent, child = team.evidence.records("run.started")
    assert "parent" not in parent["data"]
    assert child["data"]["parent"] == {
        "run_id": parent["run_id"],
        "start_id": start["id"],
        "occurrence_id": start["data"]["correlation"]["occurrence_id"],
    }
