"""A governed run with no agent: a block, or the instrumentor round a workflow."""

import asyncio
from datetime import timedelta

import pytest
from agent_framework import Agent, BaseAgent, Message, RawAgent, WorkflowBuilder, WorkflowExecutor
from agent_framework.exceptions import ToolException

from maf_audit import MafAuditError, PolicyError, Rules
from maf_audit.maf import hooks
from maf_audit.testing import ScriptedClient, call, capture
from tests.gate.test_waiting import pending
from tests.maf.workflows.parts import UP_TO_100, functional, graph, payer, run, users
from tests.support.bank import review_all

NOT_MALLORY = Rules("""
default: allow
rules: [{id: barred, tools: pay, when: 'identity.user == "mallory"', decision: deny}]
""")
ONE_A_SESSION = Rules("""
default: allow
limits: [{id: once, tools: pay, per: identity.session_id, window: 1h, max: 1}]
""")


def nested(bank):
    return WorkflowBuilder(start_executor=WorkflowExecutor(graph(bank), id="inner")).build()


async def test_a_blocks_calls_are_judged_recorded_and_traced_under_one_span(open_bank):
    bank = open_bank(UP_TO_100)
    async with bank.governance.govern("nightly", session_id="job-7"):
        await bank.tools[0].invoke(amount=5)
        with pytest.raises(ToolException, match="Denied by rule cap"):
            await bank.tools[0].invoke(amount=500)
    await bank.tools[0].invoke(amount=600)

    assert bank.effects == [("pay", 5), ("pay", 600)]
    records = bank.evidence.records("run.", "tool.")
    assert [each["event"] for each in records] == [
        *("run.started", "tool.started", "tool.completed", "tool.denied", "run.finished")
    ]
    assert {each["session_id"] for each in records} == {"job-7"}
    *calls, whole = bank.evidence.spans
    assert [span.name for span in bank.evidence.spans] == ["allow pay", "deny pay", "run nightly"]
    assert {span.parent.span_id for span in calls} == {whole.context.span_id}


async def test_a_blocks_calls_are_limited_and_halted(open_bank):
    bank = open_bank(ONE_A_SESSION)

    async def pay(session_id):
        async with bank.governance.govern("nightly", session_id=session_id):
            await bank.tools[0].invoke(amount=5)

    await pay("one")
    with pytest.raises(ToolException, match="Over the limit once"):
        await pay("one")
    await bank.governance.halt(agent="nightly", actor="olga", reason="a drill")
    with pytest.raises(ToolException, match="halted"):
        await pay("two")
    assert bank.effects == [("pay", 5)]
    assert [data["status"] for data in bank.data("run.finished")] == ["completed", "failed", "failed"]


@pytest.mark.parametrize("options", [{"name": ""}, {"name": "a\nb"}, {"name": "job", "session_id": 7}])
async def test_a_block_refuses_what_it_cannot_record(open_bank, options):
    bank = open_bank()
    with pytest.raises((ValueError, TypeError), match="must be"):
        async with bank.governance.govern(**options):
            pass
    assert bank.events("run.") == []


@pytest.mark.parametrize("instrumented", [False, True])
async def test_an_agent_in_a_block_has_a_run_of_its_own_and_can_pause(open_bank, instrumentor, instrumented):
    bank = open_bank(review_all)
    agent = Agent(client=bank.model, name="clerk", tools=bank.tools)
    with capture() as other:
        if instrumented:
            instrumentor.instrument(governance=other.governance)
        async with bank.governance.govern("nightly", session_id="job-7"):
            request = await bank.ask(call("pay", amount=5), agent=agent)
            await bank.send(await bank.approve(request), agent=agent)

    assert (bank.effects, other.records("run.")) == ([("pay", 5)], [])
    [block, *_] = bank.evidence.records("run.started")
    [start] = bank.evidence.records("tool.started")
    assert (start["data"]["agent"]["name"], start["session_id"]) == ("clerk", "session-1")
    assert start["data"]["conversation"] == {"run_id": block["run_id"], "session_id": "job-7"}
    assert start["trace_id"] == block["trace_id"]


async def test_a_raw_agents_calls_in_a_block_are_judged(open_bank):
    bank = open_bank(UP_TO_100)
    async with bank.governance.govern("nightly"):
        agent = RawAgent(bank.model, tools=bank.tools)
        await bank.run(call("pay", amount=500), call("pay", amount=5), agent=agent)
    assert bank.evidence.decisions == [("pay", "deny"), ("pay", "allow")]


async def test_an_agent_in_a_block_that_calls_no_middleware_is_named_as_a_gap(open_bank):
    class Remote(BaseAgent):
        async def run(self, message):
            return "done"

    bank = open_bank(UP_TO_100)
    async with bank.governance.govern("nightly"):
        await Remote(name="far").run("go")
    assert bank.one("run.observed")["gaps"]["tools"] == {"reason": "not_governed"}


@pytest.mark.parametrize("build", [graph, functional])
async def test_a_scope_that_opens_inside_a_block_holds_for_its_steps(open_bank, build):
    bank = open_bank(NOT_MALLORY)
    async with bank.governance.govern("nightly"):
        with bank.governance.scope(user="anna"):
            await run(bank, build(bank), 5)
        with bank.governance.scope(user="mallory"), pytest.raises(ToolException, match="barred"):
            await run(bank, build(bank), 6)
    assert (bank.effects, users(bank)) == ([("pay", 5)], ["anna"])


async def test_the_resolver_names_a_blocks_user(open_bank):
    bank = open_bank(NOT_MALLORY, resolver=lambda context: {"user": "anna"})
    async with bank.governance.govern("nightly"):
        await run(bank, graph(bank), 5)
    assert users(bank) == ["anna"]


@pytest.mark.parametrize("read", [dict.get, dict.__getitem__])
async def test_a_user_whom_the_resolver_knows_only_for_agents_is_not_absent_for_steps(open_bank, read):
    def resolver(context):
        return {"user": read(context.session.state if context.session else {}, "user")}

    bank = open_bank(NOT_MALLORY, resolver=resolver)
    bank.session.state["user"] = "anna"
    async with bank.governance.govern("nightly"):
        with pytest.raises(ToolException, match="barred could not be evaluated"):
            await bank.tools[0].invoke(amount=6)
        await bank.run(call("pay", amount=5))
    assert (bank.effects, bank.one("tool.started")["gaps"]) == ([("pay", 5)], {})


async def test_a_workflow_that_is_read_after_its_block_is_still_judged(open_bank):
    bank = open_bank(UP_TO_100)
    async with bank.governance.govern("nightly"):
        events = graph(bank).run(500, stream=True)
    with pytest.raises(ToolException):
        await events.get_final_response()
    assert bank.one("tool.denied")["gaps"]["run"] == {"reason": "outlived"}


@pytest.mark.parametrize("build", [graph, functional, nested])
async def test_the_instrumentor_governs_each_workflow_in_one_run(open_bank, instrumentor, build):
    bank = open_bank(UP_TO_100)
    instrumentor.instrument(governance=bank.governance)
    await run(bank, build(bank), 5)
    with pytest.raises(ToolException, match="Denied by rule cap"):
        await run(bank, build(bank), 500)
    assert bank.effects == [("pay", 5)]
    assert [data["status"] for data in bank.data("run.finished")] == ["completed", "failed"]
    assert [span.name for span in bank.evidence.spans][:2] == ["allow pay", "run workflow"]

    instrumentor.uninstrument()
    await run(bank, build(bank), 500)
    assert (bank.effects[-1], len(bank.data("run.started"))) == (("pay", 500), 2)


async def test_a_workflows_name_is_on_record_and_in_no_spans_name(open_bank, instrumentor):
    bank = open_bank()
    instrumentor.instrument(governance=bank.governance)
    await run(bank, graph(bank, name="refund-9"), 5)
    assert {data["workflow"]["name"] for data in bank.data("run.", "tool.")} == {"refund-9"}
    assert not [span for span in bank.evidence.spans if "refund-9" in span.name]


async def test_the_reader_of_a_workflows_stream_is_outside_its_run(open_bank, instrumentor):
    bank = open_bank(UP_TO_100)
    instrumentor.instrument(governance=bank.governance)
    events = graph(bank).run(5, stream=True)
    await anext(events)
    await bank.tools[0].invoke(amount=500)
    await events.close()
    assert (bank.events(), bank.one("run.finished")["status"]) == ([], "closed")


async def test_a_block_takes_the_place_of_the_instrumentors_run(open_bank, instrumentor):
    bank = open_bank()
    instrumentor.instrument(governance=bank.governance)
    async with bank.governance.govern("nightly"):
        await run(bank, WorkflowBuilder(start_executor=payer(bank, "a", 5, governed=False)).build(), "go")
    assert [data["agent"]["name"] for data in bank.data("run.started")] == ["nightly", "a"]


@pytest.mark.parametrize("build", [graph, functional])
async def test_with_a_bad_policy_file_no_step_runs(open_bank, instrumentor, monkeypatch, build):
    bank = open_bank()
    monkeypatch.setenv("MAF_AUDIT_POLICY", "missing.yaml")
    instrumentor.instrument()
    flow = build(bank)
    with pytest.raises(PolicyError, match=r"missing\.yaml") as kept:
        await run(bank, flow, 5)
    assert bank.effects == []

    monkeypatch.delenv("MAF_AUDIT_POLICY")
    await run(bank, flow, 5)
    assert (bank.effects, kept.type) == ([("pay", 5)], PolicyError)


@pytest.mark.parametrize("build", [graph, functional])
async def test_on_a_maf_that_we_cannot_hook_no_step_runs(open_bank, instrumentor, monkeypatch, build):
    def install():
        raise MafAuditError("it has no such name")

    bank = open_bank()
    monkeypatch.setattr(hooks, "install", install)
    instrumentor.instrument()
    with pytest.raises(MafAuditError, match="no such name"):
        await run(bank, build(bank), 5)
    instrumentor.uninstrument()
    await run(bank, build(bank), 6)
    assert bank.effects == [("pay", 6)]


async def test_a_step_is_denied_an_approval_that_nothing_waits_for(open_bank):
    bank = open_bank(review_all)
    with pytest.raises(ToolException, match="approval_wait"):
        async with bank.governance.govern("nightly"):
            await run(bank, graph(bank), 5)
    assert bank.effects == []


@pytest.mark.parametrize("build", [graph, functional])
async def test_a_step_waits_in_place_for_its_approval(open_bank, instrumentor, build):
    bank = open_bank(review_all, inbox=True, approval_wait=timedelta(minutes=1))
    instrumentor.instrument(governance=bank.governance)
    running = asyncio.create_task(run(bank, build(bank), 5))
    [request] = await pending(bank.governance)
    assert (request.arguments, bank.effects) == ({"amount": 5}, [])

    await bank.governance.approve(request.id, approver="mia")
    await running
    assert (bank.effects, bank.one("tool.started")["approval"]["approver"]) == ([("pay", 5)], "mia")


async def test_a_bare_client_in_a_block_is_judged(open_bank):
    bank = open_bank(UP_TO_100)
    async with bank.governance.govern("nightly"):
        client = ScriptedClient([call("pay", amount=500)])
        await client.get_response([Message("user", ["go"])], options={"tools": bank.tools})
    assert (bank.effects, bank.evidence.decisions) == ([], [("pay", "deny")])
