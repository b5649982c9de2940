"""A governed agent as a process of its own, which sends its telemetry by the SDK's OTLP exporters."""

import asyncio
import os
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

SECRET = "card-4111-1111"
"""In the prompt, an argument, a result and an exception."""
DENIED_CALL = "call_denied"


def run(work, log, **env):
    """Do `work` in a new process whose only OpenTelemetry settings are `env`. Its session is named `work`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    env = inherited | {"no_proxy": "127.0.0.1", "OTEL_SERVICE_NAME": "billing"} | env
    command = [sys.executable, __file__, work, log]
    return subprocess.run(command, env=env, cwd=Path(log).parent, capture_output=True, text=True, timeout=120)


def set_up_telemetry():
    from opentelemetry import metrics, trace
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    package = "opentelemetry.exporter.otlp.proto." + os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"].split("/")[0]
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(
        BatchSpanProcessor(import_module(f"{package}.trace_exporter").OTLPSpanExporter())
    )
    reader = PeriodicExportingMetricReader(import_module(f"{package}.metric_exporter").OTLPMetricExporter())
    metrics.set_meter_provider(MeterProvider([reader]))


async def main(work, log):
    from agent_framework import Agent, Content, Message
    from agent_framework.observability import enable_sensitive_telemetry

    from maf_audit import Decision, Governance
    from maf_audit.testing import ScriptedClient, call

    def refund(amount: int, card: str = "") -> str:
        if amount == 13:
            raise ValueError(SECRET)
        return f"refunded to {card}"

    def crash() -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def policy(asked):
        amount = asked.arguments.get("amount", 0)
        if amount > 1000:
            return Decision.deny("over the limit")
        if amount > 100:
            return Decision.require_approval("large")
        return Decision.transform({"amount": 0}) if amount < 0 else Decision.allow()

    denied = Content.from_function_call(DENIED_CALL, "refund", arguments={"amount": 5000})
    scripts = {
        "day": [
            [call("refund", amount=5, card=SECRET), denied],
            [call("refund", amount=-1), call("refund", amount=13)],
            call("invented"),
            call("refund", amount=500),
        ],
        "rush": [[call("refund", amount=5) for _ in range(50)]],
        "crash": [call("refund", amount=5), call("crash")],
    }
    set_up_telemetry()
    enable_sensitive_telemetry()
    with Governance(policy, log) as governance:
        agent = Agent(
            ScriptedClient(scripts[work]), name="billing", tools=[refund, crash], middleware=[governance]
        )
        session = agent.create_session(session_id=work)
        result = await agent.run(f"Refund {SECRET}", session=session)
        for request in result.user_input_requests:
            answer = await governance.approve(request, approver="alice@example.com")
            await agent.run(Message("user", [answer]), session=session)
        governance.audit.log("books.closed", session_id=work)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
