"""An application that knows nothing of governance. It prints what it did, and the spans that it saw."""

import asyncio
import json

from agent_framework import Agent, WorkflowBuilder, workflow
from agent_framework.observability import configure_otel_providers
from opentelemetry import trace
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
    configure_otel_providers(service_name="shop", exporters=[exporter])
    await WorkflowBuilder(start_executor=payer()).build().run("go")
    await functional.build().run("go")
    trace.get_tracer_provider().force_flush()
    print(json.dumps({f"{span.context.span_id:016x}": span.name for span in exporter.get_finished_spans()}))


asyncio.run(main())
