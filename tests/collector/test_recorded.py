"""Recorded arguments on their way through a real Collector, to Jaeger and to the sink."""

import json
from decimal import Decimal

from agent_framework import Agent
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from maf_audit import Governance, Rules
from maf_audit.testing import ScriptedClient, call
from tests.collector.otlp import send, stored
from tests.export.logs import findings, reconcile, ship
from tests.support.cli import maf_audit
from tests.support.servers import wait_for

POLICY = "default: allow\nrecord: [{tools: pay, clear: [claim, amount, body, größe], sealed: [iban]}]"


def pay(claim: str, amount: Decimal, body: list[str], größe: int, iban: str) -> str:
    return "paid"


async def test_jaeger_finds_a_claim_and_the_sink_has_its_clear_values_alone(
    collector_to_jaeger, jaeger, app, isolated
):
    collector, spans = collector_to_jaeger, InMemorySpanExporter()
    provider = TracerProvider(resource=Resource({"service.name": app.service}), shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    same = {"body": ["a"], "größe": 3, "iban": "DE8937"}
    calls = [
        call("pay", claim="C-17", amount="12000.10", **same),
        call("pay", claim="C-18", amount="0.10000000000000000001", **same),
    ]
    with Governance(Rules(POLICY), "audit.db", tracer_provider=provider) as governance:
        await Agent(client=ScriptedClient(calls), tools=[pay], middleware=[governance]).run("go")
    send(collector, encode_spans(spans.get_finished_spans()))
    live = stored(collector)
    assert ship("audit.db", f"http://{collector.http}").code == 0

    for tags in ({"maf_audit.argument.claim": "C-17"}, {"maf_audit.argument.amount": "12000.1"}):
        assert wait_for(lambda tags=tags: jaeger.search(app.service, tags))
    assert jaeger.search(app.service, {"maf_audit.argument.claim": "C-19"}) == []
    for some in (live, stored(collector)[len(live) :]):
        first, second = (
            {
                pair["key"].split(".")[-1]: pair["value"]
                for pair in span["attributes"]
                if ".argument." in pair["key"]
            }
            for span in some
            if span["name"] == "allow pay"
        )
        assert first == {
            "claim": {"stringValue": "C-17"},
            "amount": {"doubleValue": 12000.1},
            "body": {"stringValue": '["a"]'},
            "größe": {"intValue": "3"},
        }
        assert second["amount"] == {"stringValue": "0.10000000000000000001"}
    assert "DE8937" not in json.dumps(stored(collector))
    assert findings(reconcile("audit.db", collector.sink)) == {}
    assert "amount = 12000.10," in maf_audit("explain", calls[0].call_id, "--log", collector.sink).out
