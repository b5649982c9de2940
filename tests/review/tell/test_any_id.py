"""`explain` takes every ID that it prints, and tells a workflow as one story."""

import json
import re
from contextlib import nullcontext

import pytest
from agent_framework import Agent, WorkflowBuilder

from maf_audit import Governance, Rules
from maf_audit.testing import ScriptedClient, call
from tests.support.cli import maf_audit

POLICY = "default: allow\nrules: [{id: review, tools: pay, decision: require_approval}]"


def look() -> None:
    pass


def pay() -> None:
    pass


def mail() -> None:
    pass


async def claim(governance, name, block, **coordinates):
    """Three agents in a row. The second pauses, and the resume names nothing."""
    first, second, third = (
        Agent(
            ScriptedClient([call(each.__name__)]),
            name=f"{each.__name__}er",
            tools=[each],
            middleware=[governance],
        )
        for each in (look, pay, mail)
    )
    workflow = WorkflowBuilder(name=name, start_executor=first).add_chain([first, second, third]).build()
    with governance.scope(**coordinates):
        async with block():
            [event] = (await workflow.run("go")).get_request_info_events()
    async with block():
        await workflow.run(responses={event.request_id: await governance.approve(event.data, approver="mia")})


@pytest.fixture(params=["in a block", "bare"])
async def log(request, isolated):
    with Governance(Rules(POLICY)) as governance:
        block = nullcontext if request.param == "bare" else lambda: governance.govern("nightly")
        await claim(governance, "claims", block, user="anna", workflow_id="wf-1", request_id="req-1")
        await claim(governance, "other", block, workflow_id="wf-2")


def story(wanted):
    done = maf_audit("explain", wanted, "--json")
    assert done.code == 0, done.err
    return json.loads(done.out)


def told(wanted):
    return [(each["tool"], each["outcome"]) for each in story(wanted)["calls"]]


def test_a_workflow_is_one_story_across_its_agents_and_its_resume(log):
    runs = story("wf-1")["runs"]
    for wanted in ("wf-1", "req-1", "claims", runs[0]["run_id"]):
        assert told(wanted) == [("look", "ran"), ("pay", "ran"), ("mail", "ran")], wanted
    assert told(runs[-1]["run_id"]) == [("mail", "ran")]
    assert maf_audit("explain", "wf-1").out.startswith("Workflow wf-1: ")


def test_it_takes_every_id_that_it_prints(log):
    printed = re.findall(r"^ +([a-z][a-z ]{9} )(\S.*)$", maf_audit("explain", "wf-1").out, re.MULTILINE)
    ids = {
        value.split()[-1]
        for label, values in printed
        if label[-2] == " " or label[:4] in ("occu", "host")
        for value in values.split(", ")
        if "gap" not in label + value
    }
    assert {"claims", "wf-1", "req-1", "anna", "payer"} < ids
    assert sum(each.startswith(("sha256:", "hmac")) for each in ids) >= 3
    assert [each for each in ids if maf_audit("explain", each).code] == []
    assert maf_audit("explain", "wf-3").code == 1
