"""An answer from the command line sends its span, and does not depend on its arrival."""

import asyncio

import pytest
from agent_framework import Agent, AgentSession

from maf_audit import Decision, Governance
from maf_audit.testing import ScriptedClient, call
from tests.export.receiver import Answer
from tests.support.cli import maf_audit
from tests.support.servers import wait_for


def pay(amount: int) -> str:
    return "Paid"


@pytest.fixture
def approve(isolated, receiver, monkeypatch):
    with Governance(lambda _: Decision.require_approval("Large"), inbox=True) as governance:
        agent = Agent(client=ScriptedClient([call("pay", amount=9)]), tools=[pay], middleware=[governance])
        [request] = asyncio.run(agent.run("Pay", session=AgentSession())).user_input_requests
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    return lambda: maf_audit("approvals", "approve", request.id, "--approver", "mia")


def test_the_span_arrives_before_the_command_ends(approve, receiver):
    assert approve() == (0, "The request is granted.\n", "")

    [(span, attributes)] = receiver.spans()
    assert (span.name, attributes["maf_audit.approval.approver"]) == ("approval.granted pay", "mia")


def test_the_exporter_can_be_turned_off(approve, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")

    assert (approve().code, receiver.requests) == (0, [])


@pytest.mark.parametrize("protocol", ["http/protobuf", "pigeon"])
def test_an_outage_or_a_bad_setting_is_reported_and_the_answer_counts(
    approve, receiver, monkeypatch, protocol
):
    receiver.otherwise = lambda _: Answer(503)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)

    done = approve()

    assert (done.code, done.out) == (0, "The request is granted.\n")
    assert done.err.startswith("Spans were not sent: ")


def test_a_failure_is_one_line_that_holds_no_secret(approve, receiver, monkeypatch):
    receiver.otherwise = lambda _: Answer(401)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{receiver.url}/v1/traces?token=s3cret")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "cookie=s3cret;more")

    [line] = approve().err.splitlines()

    assert ("401" in line, "s3cret" in line) == (True, False)
    assert receiver.requests[0].headers["cookie"] == "s3cret;more"


@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_the_collector_takes_the_span(approve, collector, monkeypatch, protocol, compression):
    address = collector.grpc if protocol == "grpc" else collector.http
    settings = {"ENDPOINT": f"http://{address}", "PROTOCOL": protocol, "COMPRESSION": compression}
    for name, value in settings.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)

    assert approve() == (0, "The request is granted.\n", "")

    wait_for(
        lambda: any(b"approval.granted pay" in each.read_bytes() for each in collector.sink.rglob("*.jsonl"))
    )
