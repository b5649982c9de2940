"""An application that knows nothing of governance. It prints what it did, and the spans that it saw."""

import asyncio
import json
import sys

from agent_framework import Agent, WorkflowBuilder, workflow
from agent_framework.observability import configure_otel_providers
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from maf_audit.testing import ScriptedClient, call


def pay(amount: int) -> str:
    print("paid", amount)
    return "paid"


def payer():
    client = ScriptedClient([call("pay", amount=5), call("pay", amount=500)])
    return Agent(client=client, name="payer", tools=[pay])


@workflow(name="payroll")
async def functional(text: str) -> str:
    return (await payer().run(text)).text


async def main():
    exporter = InMemorySpanExporter()
    if "--configure-otel-providers" in sys.argv:  # MAF's helper, which needs an SDK older than 1.46
        configure_otel_providers(service_name="shop", exporters=[exporter])
    else:
        provider = TracerProvider(resource=Resource.create({"service.name": "shop"}))
        provider.add_span_processor(BatchSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
    await WorkflowBuilder(start_executor=payer()).build().run("go")
    await functional.build().run("go")
    trace.get_tracer_provider().force_flush()
    print(json.dumps({f"{span.context.span_id:016x}": span.name for span in exporter.get_finished_spans()}))


asyncio.run(main())
