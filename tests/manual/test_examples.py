"""Each example, run as its docstring says."""

import subprocess
import sys

import pytest

from tests.maf.ecosystem import wire
from tests.maf.ecosystem.provider import Provider
from tests.support.stores import records, verified

pytestmark = pytest.mark.slow

LOG = ".maf-audit/audit.db"


@pytest.fixture
def example(isolated, pytestconfig):
    def run(name, *arguments, typed=None):
        command = [sys.executable, pytestconfig.rootpath / "examples" / name, *arguments]
        done = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    yield run
    assert verified(LOG).unfinished == []


def found(event):
    return [record for record in records(LOG) if record.event == event]


def test_quickstart(example):
    assert example("quickstart.py") == ["Refunded 40 on order 7", "Refunded 900 on order 7"]
    assert [record.data.tool for record in found("tool.denied")] == ["close_account"]


@pytest.mark.parametrize(("typed", "refunds"), [("y\n", 2), ("\n", 1)])
def test_the_named_endpoint_gets_the_key_and_the_terminal_decides(example, monkeypatch, typed, refunds):
    monkeypatch.setenv("OPENAI_API_KEY", "key-1")
    with Provider() as provider:
        provider.script(
            [wire.call("refund", order="7", amount=40), wire.call("refund", order="8", amount=900)]
        )
        printed = example("openai_compatible.py", provider.url, "model-1", typed=typed)
    assert "".join(printed).count("Refunded") == len(found("tool.completed")) == refunds
    assert (provider.keys, provider.requests[0]["model"]) == (["Bearer key-1"] * 2, "model-1")


def test_the_service_pays_once_two_managers_agree(example):
    steps = ["ask", "approve anna", "approve mia", "approve max", "work"]
    printed = [example("approval_service.py", *step.split()) for step in steps]
    shown = "anna asks for pay_claim {'claim': 'C-17', 'amount': 12000}"
    assert printed == [
        [],
        [shown, "The answer was refused: whoever made the request may not answer it."],
        [shown],
        [shown],
        ["Paid 12000 on claim C-17", "The model is told: Paid"],
    ]


@pytest.fixture(params=[[], ["--stream"]], ids=["plain", "streamed"])
def workflow(request, example):
    return lambda step: example("checkpointed_workflow.py", step, *request.param)


def test_a_workflow_goes_on_from_its_checkpoint_and_pays_once(workflow):
    printed = [workflow(step) for step in ("start", "approve", "resume", "resume")]
    assert printed == [[], [], ["Refunded 900 on order 9"], []]

    [request], [grant], [start] = map(found, ("approval.requested", "approval.granted", "tool.started"))
    assert (start.data.approval.request_record, start.data.approval.grant_record) == (request.id, grant.id)
    assert start.span.links == (request.link, grant.link)
    assert (request.data.host.checkpoint_id, start.data.host.workflow_id) == (None, "refund-9")
    assert start.data.host.checkpoint_id
    assert [record.data.reason for record in found("approval.refused")] == []


def test_the_rejected_branch_has_no_side_effect(workflow):
    assert [workflow(step) for step in ("start", "reject", "resume")] == [[], [], []]
    assert found("tool.started") == []
    assert (len(found("approval.rejected")), found("approval.refused")) == (1, [])
    assert [record.data.status for record in found("run.finished")] == ["paused", "completed"]
