"""Durable Task runs a workflow's steps one by one, and never calls `workflow.run`."""

from contextlib import suppress

import pytest
from agent_framework import Executor, WorkflowBuilder, WorkflowContext, handler, response_handler
from agent_framework.exceptions import ToolException

from maf_audit import Rules
from maf_audit.testing import capture
from tests.maf.hosts.app import for_durable_task
from tests.support.bank import Bank
from tests.support.process import HOST, free_port, wait_for
from tests.support.stores import verified

pytestmark = pytest.mark.server

POLICY = Rules("""
default: allow
limits: [{id: once, tools: pay, per: identity.session_id, window: 1h, max: 1}]
rules: [{id: barred, tools: wire, when: 'identity.user == "mallory"', decision: deny}]
""")


def test_under_the_instrumentor_its_steps_are_governed_as_one_conversation(instrumentor, monkeypatch):
    from agent_framework_durabletask import DurableAIAgentWorker, DurableWorkflowClient
    from durabletask.client import TaskHubGrpcClient

    class Pays(Executor):
        @handler
        async def pay(self, _: str, context: WorkflowContext) -> None:
            await bank.tools[0].invoke(amount=1)
            await context.request_info("Again?", str)

        @response_handler
        async def again(self, question: str, answer: str, context: WorkflowContext[str, str]) -> None:
            for tool in bank.tools:
                with suppress(ToolException):
                    await tool.invoke(amount=2)
            await context.yield_output("done")

    monkeypatch.setenv("no_proxy", HOST)
    with capture(POLICY, "audit.db") as evidence:
        bank, port = Bank(evidence, streamed=False), free_port()
        instrumentor.instrument(governance=bank.governance)
        hub = for_durable_task(port)
        worker = DurableAIAgentWorker(hub["task_hub_worker"], deployment_mode="isolated_v2")
        worker.configure_workflow(WorkflowBuilder(name="shop", start_executor=Pays(id="pays")).build())
        worker.start()
        try:
            with TaskHubGrpcClient(host_address=f"{HOST}:{port}") as connection:
                client = DurableWorkflowClient(connection, workflow_name="shop")
                instance = client.start_workflow("go")
                [asked] = wait_for(lambda: client.get_pending_hitl_requests(instance))
                client.send_hitl_response(instance, asked["request_id"], "yes")
                client.await_workflow_output(instance)
        finally:
            worker.stop()
            hub["backend"].stop(0).wait()

    assert bank.effects == [("pay", 1)]
    assert [data["decision"]["rule"] for data in bank.data("tool.denied")] == ["once", "barred"]
    assert verified("audit.db").unfinished == []
