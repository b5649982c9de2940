"""The set-up in docs/collector.md, on Azure's real distribution and a loopback receiver."""

import json
import os
import re
import subprocess
from collections import Counter

import pytest

from tests.export.receiver import Answer, Receiver
from tests.support import programs

ROOT = programs.CONFIGS.parent
PAGE = (ROOT / "docs/collector.md").read_text()
REFERENCE = (ROOT / "docs/reference/export.md").read_text()
(SET_UP,) = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)

# Each of these would call another host.
NO_OTHER_HOSTS = {
    "APPLICATIONINSIGHTS_STATSBEAT_DISABLED_ALL": "true",
    "APPLICATIONINSIGHTS_SDKSTATS_DISABLED": "true",
    "APPLICATIONINSIGHTS_CONTROLPLANE_DISABLED": "true",
    "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": "otel",
}
BEFORE = """
import functools, os, sys

def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        print("It looked up", arguments[0], file=sys.stderr, flush=True)
        os._exit(1)

sys.addaudithook(stay_on_loopback)
import azure.monitor.opentelemetry as distro
distro.configure_azure_monitor = functools.partial(distro.configure_azure_monitor, enable_live_metrics=False)
"""
AFTER = """
import asyncio
from agent_framework import Agent, AgentSession
from maf_audit.testing import ScriptedClient, call

tracer = trace.get_tracer("shop")

def search() -> str:
    with tracer.start_as_current_span("query"):
        return "found"

def pay() -> str:
    raise SystemExit("paid")

async def main():
    for number in range(100):
        client = ScriptedClient([call("search"), call("pay")])
        agent = Agent(client=client, tools=[search, pay], middleware=[governance])
        with tracer.start_as_current_span("request"):
            await agent.run("Pay", session=AgentSession(session_id=f"session-{number}"))

with governance:
    asyncio.run(main())
"""
POLICY = """
default: allow
rules: [{id: no-payments, tools: pay, decision: deny}]
"""


def items_sent(set_up, folder):
    (folder / "policy.yaml").write_text(POLICY)
    with Receiver() as receiver:
        receiver.otherwise = lambda body: Answer(
            200, b'{"errors": []}', (("Content-Type", "application/json"),)
        )
        key = "InstrumentationKey=00000000-0000-4000-8000-000000000000"
        urls = f"IngestionEndpoint={receiver.url};LiveEndpoint={receiver.url}"
        env = NO_OTHER_HOSTS | {
            "APPLICATIONINSIGHTS_CONNECTION_STRING": f"{key};{urls}",
            "OTEL_SERVICE_NAME": "shop",
            "PYTHONPATH": str(ROOT / "src"),
            "PATH": os.environ["PATH"],
            **dict.fromkeys(("HOME", "TMPDIR"), str(folder)),
        }
        command = [programs.azure_monitor(), "-c", BEFORE + set_up + AFTER]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    items = (item for request in receiver.requests for item in json.loads(request.body))
    return [item for item in items if item["data"]["baseType"] == "RemoteDependencyData"]


def names(items):
    return Counter(item["data"]["baseData"]["name"] for item in items)


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    return items_sent(SET_UP, tmp_path_factory.mktemp("shop"))


def test_every_governance_span_arrives_and_the_applications_own_stay_sampled(sent):
    count = names(sent)

    assert (count["deny pay"], count["allow search"], count["run"]) == (100, 100, 100)
    assert 0 < count["request"] == count["query"] < 60  # around our spans, and inside them


def test_a_denial_counts_once_and_has_what_the_queries_ask_for(sent):
    queries = "".join(re.findall(r"```kql\n(.*?)```", REFERENCE, re.DOTALL))
    asked = set(re.findall(r'customDimensions\["(.*?)"\]', queries))
    denials = [item for item in sent if item["data"]["baseData"]["name"] == "deny pay"]
    properties = denials[-1]["data"]["baseData"]["properties"]

    assert asked and asked <= properties.keys()
    assert (properties["maf_audit.decision.outcome"], properties["maf_audit.decision.enforced"]) == (
        "deny",
        "True",
    )
    assert {(item.get("sampleRate", 100), item["tags"]["ai.cloud.role"]) for item in denials} == {
        (100, "shop")
    }


def test_with_the_defaults_denials_are_lost(tmp_path):
    shared = SET_UP.replace(", tracer_provider=unsampled", "").replace("sampling_ratio=0.25", "")

    assert 0 < names(items_sent(shared, tmp_path))["deny pay"] < 100
