"""Packages that run tools in their own way: Monty's code-act, and the agents of other SDKs."""

import asyncio
import subprocess
import uuid

import pytest
from agent_framework import Agent, WorkflowBuilder, WorkflowContext, executor
from agent_framework_claude import ClaudeAgent
from agent_framework_github_copilot import GitHubCopilotAgent
from agent_framework_monty import MontyCodeActProvider
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from maf_audit import Governance, MafAuditError
from maf_audit.instrumentor import MafAuditInstrumentor
from maf_audit.testing import call, capture
from tests.collector.otlp import stored
from tests.export.logs import ship
from tests.gate.test_waiting import WAITS, pending, review_payments
from tests.maf.test_routes import DENY, UP_TO_100, outcomes, wrapped
from tests.support.bank import Bank
from tests.support.cli import maf_audit
from tests.support.servers import wait_for


@pytest.fixture(params=[ClaudeAgent, GitHubCopilotAgent])
def kind(request, monkeypatch):
    """Each SDK would start a program that calls its maker's service, so here no program can start."""

    def refuse(*_, **__):
        raise ConnectionError("this is where the SDK would start its program")

    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
    monkeypatch.setattr(subprocess.Popen, "_child_created", False)
    monkeypatch.setattr(GitHubCopilotAgent, "start", refuse)
    monkeypatch.setattr(ClaudeAgent, "_get_stream", refuse)
    return request.param


def code_act(bank):
    provider = MontyCodeActProvider(tools=bank.tools[:1])
    return Agent(client=bank.model, context_providers=[provider], middleware=[bank.governance])


def runs(*lines):
    return [call("execute_code", code=line) for line in lines]


async def test_code_act_is_governed(streamed):
    with capture(UP_TO_100) as evidence:
        bank = Bank(evidence, streamed)
        await bank.run(*runs("await pay(amount=500)", "await pay(amount=5)"), agent=code_act(bank))
    assert bank.effects == [("pay", 5)]
    of_pay = [event for event, tool in outcomes(bank) if tool == "pay"]
    assert of_pay == ["tool.denied", "tool.started", "tool.completed"]
    outer, inner = evidence.records("tool.started")[-2:]
    assert (inner["data"]["parent"]["start_id"], inner["span"]["parent_id"]) == (
        outer["id"],
        outer["span_id"],
    )


async def test_a_call_in_code_act_can_wait_for_its_approval(streamed):
    with capture(review_payments, **WAITS) as evidence:
        bank = Bank(evidence, streamed)
        run = asyncio.create_task(bank.run(*runs("await pay(amount=500)"), agent=code_act(bank)))
        [request] = await pending(bank.governance)
        await bank.governance.approve(request.id, approver="mia")
        await run
    assert bank.effects == [("pay", 500)]


async def test_an_agent_of_another_sdk_is_refused_before_it_starts(kind, streamed):
    with capture(DENY) as evidence, pytest.raises(MafAuditError, match=f"tools of {kind.__name__}"):
        await Bank(evidence, streamed).run(agent=kind(middleware=[evidence.governance]))


async def test_in_a_block_with_a_policy_it_is_refused_too(kind):
    with capture(DENY) as evidence, pytest.raises(MafAuditError, match="cannot govern the tools"):
        async with evidence.governance.govern("nightly"):
            await kind().run("go")


async def test_under_the_instrumentor_it_runs_with_a_gap(kind, isolated, caplog):
    with capture(DENY) as evidence:
        MafAuditInstrumentor().instrument(governance=evidence.governance)
        try:
            with pytest.raises(ConnectionError, match="would start"):
                await kind().run("go")
        finally:
            MafAuditInstrumentor().uninstrument()
    assert evidence.records("run.")[0]["data"]["gaps"]["tools"] == {"reason": "not_governed"}
    assert caplog.text.count("cannot govern the tools") == 1


async def test_a_workflows_step_outside_any_governed_run_is_missed(isolated):
    @executor(id="step")
    async def step(amount: int, context: WorkflowContext) -> None:
        await bank.tools[0].invoke(amount=amount)

    with capture(DENY) as evidence:
        bank = Bank(evidence, streamed=False)
        await WorkflowBuilder(start_executor=step).build().run(5)
    assert (bank.effects, bank.events()) == ([("pay", 5)], [])


async def test_a_wrapper_clients_denial_and_a_code_act_call_reach_jaeger_and_a_sink_that_verifies(
    collector_to_jaeger, jaeger, isolated
):
    service, endpoint = f"routes-{uuid.uuid4().hex[:8]}", f"http://{collector_to_jaeger.http}"
    provider = TracerProvider(resource=Resource({"service.name": service}), shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{endpoint}/v1/traces")))
    with capture() as unused, Governance(UP_TO_100, "audit.db", tracer_provider=provider) as governance:
        bank = Bank(unused, streamed=False)
        bank.governance = governance
        await bank.run(denied := call("pay", amount=500), agent=wrapped(bank))
        await bank.run(*runs("await pay(amount=5)"), agent=code_act(bank))
    provider.shutdown()

    def names(tags):
        traces = wait_for(lambda: jaeger.search(service, tags))
        return {span["operationName"] for trace in traces for span in trace["spans"]}

    assert "deny pay" in names({"gen_ai.tool.call.id": denied.call_id})
    assert "allow pay" in names({"gen_ai.tool.name": "pay", "maf_audit.tool.ran": "yes"})
    assert {"deny pay", "allow pay", "allow execute_code"} <= {
        span["name"] for span in stored(collector_to_jaeger)
    }
    assert ship("audit.db", endpoint).code == 0
    assert maf_audit("verify", "--log", collector_to_jaeger.sink).code == 0
