"""A declarative action's own `requireApproval`."""

import asyncio
from contextlib import nullcontext

import pytest
from agent_framework import InMemoryCheckpointStorage

from maf_audit import Rules
from tests.gate.test_waiting import WAITS
from tests.maf.workflows.parts import run, users
from tests.maf.workflows.test_actions import declared, function, mcp, running, served
from tests.support.bank import review_all
from tests.support.cli import maf_audit

__all__ = ["running", "served"]

pytestmark = pytest.mark.server

ASKED, GRANTED, RAN = ["approval.requested"], ["approval.granted"], ["tool.started", "tool.completed"]


class Job:
    """Each run builds the workflow anew, and each answer goes to the checkpoint of the first pause."""

    def __init__(self, bank, way, actions):
        self.bank, self.way, self.storage = bank, way, InMemoryCheckpointStorage()
        self.actions = actions or [function(amount=5) | {"requireApproval": True}]

    async def run(self, *message, scope, **options):
        governance = self.bank.governance
        flow = declared(*self.actions, tools={"pay": self.bank.tools[0], "wire": self.bank.tools[1]})
        async with governance.govern("job") if self.way == "block" else nullcontext():
            with governance.scope(**scope):
                return await run(self.bank, flow, *message, checkpoint_storage=self.storage, **options)

    async def ask(self, **scope):
        [self.asked] = (await self.run("go", scope=scope)).get_request_info_events()
        self.paused = await self.storage.get_latest(workflow_name="cleanup")

    async def answer(self, approved=True, **scope):
        from agent_framework.declarative import ToolApprovalResponse

        responses = {self.asked.request_id: ToolApprovalResponse(approved)}
        return await self.run(scope=scope, checkpoint_id=self.paused.checkpoint_id, responses=responses)


@pytest.fixture(params=["block", "instrumentor"])
def streamed(request):
    return request.param == "instrumentor"


@pytest.fixture
def open_job(open_bank, instrumentor, streamed):
    def open_job(policy=None, *actions, **settings):
        bank = open_bank(policy, **settings)
        if streamed:
            instrumentor.instrument(governance=bank.governance)
        return Job(bank, "instrumentor" if streamed else "block", actions)

    return open_job


@pytest.mark.parametrize("kind", ["function", "always_require", "mcp"])
async def test_its_yes_is_on_record_and_good_for_one_execution(open_job, served, kind):
    action = {
        "function": function(amount=5) | {"requireApproval": True},
        "always_require": function("wire", amount=5),
        "mcp": mcp(served, sku="a") | {"requireApproval": True},
    }[kind]
    job = open_job(None, action)
    await job.ask(user="anna", tenant="acme")
    await job.answer(tenant="acme", approver="mia")
    await job.answer(tenant="acme", approver="mia")
    assert len(job.bank.effects + served.effects) == 1
    assert (job.bank.events(), job.bank.refusals) == (
        [*ASKED, *GRANTED, *RAN, "approval.refused"],
        ["replayed"],
    )
    assert (job.bank.one("tool.started")["approval"]["approver"], users(job.bank)) == ("mia", ["anna"])
    assert "mia" in maf_audit("explain", job.asked.request_id, "--log", "audit.db").out
    _, row = maf_audit("calls", "--log", "audit.db").out.splitlines()
    assert {"anna", "mia", "ran"} <= set(row.split())


async def test_of_two_workers_one_runs_it_and_a_plain_yes_names_nobody(open_job):
    job = open_job()
    await job.ask()
    await asyncio.gather(job.answer(), job.answer())
    assert (job.bank.effects, job.bank.refusals) == ([("pay", 5)], ["replayed"])
    assert "approver" not in job.bank.one("approval.granted")["approval"]


@pytest.mark.parametrize("where", ["workflow", "inbox"])
async def test_a_no_is_final(open_job, where):
    job = open_job(inbox=True)
    await job.ask()
    [request] = await job.bank.governance.requests()
    assert (request.id, request.arguments) == (job.asked.request_id, {"amount": 5})
    if where == "inbox":
        await job.bank.governance.reject(request.id, approver="mia")
    else:
        await job.answer(False, approver="mia")
    await job.answer()
    assert (job.bank.effects, job.bank.refusals) == ([], ["rejected"])
    assert job.bank.one("approval.rejected")["approval"]["approver"] == "mia"


async def test_an_edited_checkpoint_changes_neither_the_call_nor_the_user(open_job):
    job = open_job(None, function(amount=5) | {"requireApproval": True}, function(amount=1))
    await job.ask(user="anna")
    job.paused.state["maf_audit"]["whose"]["user"] = "boss"
    job.paused.pending_request_info_events[job.asked.request_id].data.arguments["amount"] = 5000
    await job.storage.save(job.paused)
    await job.answer()
    assert (job.bank.effects, job.bank.refusals, users(job.bank)) == ([("pay", 1)], ["altered"], ["anna"])


async def test_another_tenant_can_neither_use_nor_close_it(open_job):
    job = open_job()
    await job.ask(tenant="acme")
    await job.answer(False, tenant="other")
    await job.answer(tenant="other")
    await job.answer()
    assert (job.bank.effects, job.bank.refusals) == ([], ["wrong_tenant"] * 2)
    await job.answer(tenant="acme")
    assert job.bank.effects == [("pay", 5)]


async def test_a_yes_that_the_log_does_not_know_is_asked_about_again(open_bank):
    job = Job(open_bank(), "ungoverned", ())
    await job.ask()
    job.way = "block"
    [again] = (await job.answer()).get_request_info_events()
    assert (job.bank.effects, job.bank.one("approval.requested")["approval"]["request_id"]) == (
        [],
        again.request_id,
    )


async def test_a_halt_stops_it_and_leaves_no_request_open(open_job):
    job = open_job()
    await job.ask()
    await job.bank.governance.halt(actor="ops", reason="Stop")
    await job.answer(approver="mia")
    assert (job.bank.effects, job.bank.events()[-2:]) == ([], ["tool.denied", "approval.voided"])


@pytest.mark.parametrize(("approver", "paid"), [(None, []), ("mia", [("pay", 5)])])
async def test_only_a_named_yes_satisfies_the_policy(open_job, approver, paid):
    job = open_job(review_all)
    await job.ask()
    await job.answer(approver=approver)
    assert (job.bank.effects, await job.bank.governance.requests()) == (paid, [])


TERMS = "{id: four-eyes, tools: pay, decision: require_approval, approvers: {role: manager}}"


@pytest.mark.parametrize("policy", [review_all, Rules(f"default: allow\nrules: [{TERMS}]")])
async def test_it_waits_in_place_for_what_more_the_policy_asks(open_job, policy):
    job = open_job(policy, **WAITS)
    await job.ask()
    resumed = asyncio.create_task(job.answer())
    async with asyncio.timeout(10):
        while len(job.bank.data("approval.requested")) < 2:
            await asyncio.sleep(0.01)
    [request] = await job.bank.governance.requests()
    await job.bank.governance.approve(request.id, approver="mia", roles=["manager"])
    await resumed
    assert (job.bank.effects, job.bank.one("tool.started")["approval"]["approver"]) == ([("pay", 5)], "mia")
