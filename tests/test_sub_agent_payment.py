"""A sub-agent's payment, from the inbox page to Jaeger and to the sink."""

import asyncio
import json
import uuid
from datetime import timedelta

from agent_framework import Agent, AgentSession
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from maf_audit import Governance, Rules
from maf_audit.testing import ScriptedClient, call
from tests.collector.otlp import stored
from tests.export.logs import ship
from tests.gate.test_waiting import pending
from tests.inbox.office import Office, page_of, text_of
from tests.support.cli import maf_audit
from tests.support.servers import wait_for

POLICY = """
default: deny
rules:
  - {id: delegate, tools: clerk, decision: allow}
  - {id: review, tools: pay, decision: require_approval, approvers: {role: manager, not_requester: true}}
"""


async def test_it_is_approved_in_the_inbox_shows_in_jaeger_and_verifies_from_the_sink(
    isolated, collector_to_jaeger, jaeger
):
    def pay(amount: int) -> None:
        paid.append(amount)

    paid, collector, service = [], collector_to_jaeger, f"claims-{uuid.uuid4().hex[:8]}"
    provider = TracerProvider(resource=Resource({"service.name": service}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"http://{collector.http}/v1/traces")))
    waits = {"inbox": True, "approval_wait": timedelta(minutes=1)}
    with (
        Governance(Rules(POLICY), "audit.db", tracer_provider=provider, **waits) as worker,
        Governance(audit="audit.db", tracer_provider=provider) as inbox,
    ):
        clerk = Agent(ScriptedClient([call("pay", amount=900)]), name="clerk", tools=[pay])
        model = ScriptedClient([call("clerk", task="Pay the claim")])
        desk = Agent(model, name="desk", tools=[clerk.as_tool()], middleware=[worker])
        with worker.scope(user="anna", tenant="acme"):
            run = asyncio.create_task(desk.run("go", session=AgentSession()))
        [request] = await pending(inbox)
        async with Office(inbox).visitor("mia") as mia:
            assert "900" in text_of(await mia.get(page_of(request.id))) and paid == []
            await mia.answer(request.id)
        await run
    provider.shutdown()
    assert paid == [900]

    def shown():
        spans = {span["spanID"]: span for trace in jaeger.search(service) for span in trace["spans"]}
        return spans if len(spans) >= 6 else None

    spans = wait_for(shown)
    [payment] = [span for span in spans.values() if span["operationName"] == "approved pay"]
    refers_to = {spans[each["spanID"]]["operationName"] for each in payment["references"]}
    assert refers_to == {"allow clerk", "require_approval pay", "approval.granted pay"}

    assert ship("audit.db", f"http://{collector.http}").code == 0
    assert "approved pay" in [span["name"] for span in stored(collector)]
    (isolated / "audit.pub").write_text(maf_audit("key", "--log", "audit.db").out)
    assert maf_audit("verify", "--log", collector.sink, "--key", "audit.pub").code == 0
    [told] = json.loads(maf_audit("explain", request.id, "--json", "--log", collector.sink).out)["calls"]
    assert (told["outcome"], told["user"], told["approvers"]) == ("ran", "anna", ["mia"])
