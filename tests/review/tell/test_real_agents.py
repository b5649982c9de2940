"""`explain`, `list` and `report` on what real agents leave."""

import json

import pytest
from agent_framework import Agent, AgentSession, tool

from maf_audit import Decision, Governance, Rules
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.words import reason_text
from maf_audit.state.approvals.refusals import REFUSALS
from maf_audit.testing import ScriptedClient, call
from tests.review.stories import explained
from tests.support.cli import maf_audit
from tests.support.scenario import write_sample_log


@tool
def refund(amount: int) -> str:
    return "refunded"


@tool(approval_mode="always_require")
def wire(amount: int) -> str:
    return "sent"


def policy(call):
    if call.tool == "refund" and call.arguments["amount"] > 100:
        return Decision.require_approval("A person reviews it", rule="large")
    return Decision.allow(rule="rest")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "audit.db"


def agent(governance, *turns, name="support", tools=(refund, wire)):
    return Agent(client=ScriptedClient(turns), name=name, tools=list(tools), middleware=[governance])


def outcomes(told):
    return [(call["tool"], call["outcome"], call["approval"]) for call in told["calls"]]


async def test_the_sample_session_reads_the_same_from_the_store_and_from_an_export(any_store, tmp_path):
    await write_sample_log(any_store)
    told = explained(any_store, "demo-session")
    assert outcomes(told) == [
        ("search_orders", "ran", None),
        ("refund", "ran", None),
        ("send_receipt", "failed", None),
        ("export_customers", "denied", None),
        ("refund", "ran", "approved by demo-approver"),
    ]
    assert [run["status"] for run in told["runs"]] == ["completed", "paused", "completed", "completed"]
    assert told["calls"][-1]["records"][-1]["data"]["reason"] == "replayed"

    export = tmp_path / "log.jsonl"
    export.write_text(maf_audit("export", "--log", any_store).out)
    assert explained(export, "demo-session") == told
    for outcome, tools in (("deny", ["export_customers"]), ("transform", ["search_orders"] * 2)):
        lines = maf_audit("list", "--log", any_store, "--outcome", outcome, "--json").out.splitlines()
        assert [json.loads(line)["data"]["tool"] for line in lines] == tools


async def test_an_approver_is_not_credited_with_the_rest_of_the_batch(log):
    with Governance(policy, log) as governance:
        batch = [call("wire", amount=1), call("refund", amount=1), call("refund", amount=500)]
        support, session = agent(governance, batch), AgentSession(session_id="s1")
        [request] = (await support.run("hi", session=session)).user_input_requests
        await support.run(await governance.approve(request, approver="alice"), session=session)
    assert outcomes(explained(log, "s1")) == [
        ("wire", "ran", "approved by alice"),
        ("refund", "ran", "held with its batch, with no approval of its own"),
        ("refund", "pending", "no grant on record"),
    ]


async def test_a_request_that_the_policy_never_saw_is_charted_and_says_who_asked(log, tmp_path):
    with Governance(policy, log) as governance:
        await agent(governance, call("wire", amount=1)).run("hi", session=AgentSession(session_id="s1"))
    told = maf_audit("explain", "s1", "--log", log).out
    assert "wire: awaits approval\n    the tool always requires approval; no grant on record" in told
    maf_audit("report", "--log", log, "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Approval required <b>1</b>" in page and "none on record" not in page


async def test_what_a_subagent_did_is_part_of_the_session_and_the_call_that_began_it(any_store, tmp_path):
    with Governance(policy, any_store) as governance:
        payer = agent(governance, call("refund", amount=5), name="payer")
        clerk = agent(governance, call("payer", task="pay"), name="clerk", tools=[payer.as_tool()])
        front = agent(governance, call("clerk", task="pay"), name="front", tools=[clerk.as_tool()])
        await front.run("hi", session=AgentSession(session_id="s1"))
        await agent(governance, call("refund", amount=6)).run("hi", session=AgentSession(session_id="s2"))
    export = tmp_path / "log.jsonl"
    export.write_text(maf_audit("export", "--log", any_store).out)

    first = explained(any_store, "s1")["calls"][0]["records"][0]["id"]
    for source, wanted in ((any_store, "s1"), (any_store, first), (export, "s1")):
        assert [call["tool"] for call in explained(source, wanted)["calls"]] == ["clerk", "payer", "refund"]
    child = explained(any_store, first)["runs"][0]
    assert child["inside"] == first
    assert f"It began run {child['run_id']} of clerk." in maf_audit("explain", "s1", "--log", any_store).out

    page = tmp_path / "report.html"
    assert "Calls: 3." in maf_audit("report", "--log", any_store, "--session", "s1", "-o", page).out
    assert "by sub-agent payer" in page.read_text()


async def test_a_decision_on_the_input_is_not_taken_for_one_on_the_calls(log):
    rules = Rules("default: deny\nrules: [{id: short, stage: input, decision: allow}]")
    with Governance(rules, log) as governance:
        await agent(governance, call("refund", amount=5)).run("hi")
    assert "input allowed by rule short" in maf_audit("list", "--log", log, "--event", "run.started").out


def test_each_refusal_is_put_in_words():
    assert [code for code in REFUSALS if reason_text(Facts(reason=code, gaps={})) == code] == []
