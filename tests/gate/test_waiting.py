"""A call whose run cannot pause waits in place for its answer."""

import asyncio
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest
from agent_framework import Agent, AgentSession, Message, tool
from agent_framework.exceptions import ToolException

from maf_audit import ApprovalError, Decision, Governance, Rules
from maf_audit.testing import ScriptedClient, call, capture
from tests.support.bank import Bank, halve, review_all, yes
from tests.support.cli import COMMAND, maf_audit
from tests.support.stores import verified

WAITS = {"inbox": True, "approval_wait": timedelta(minutes=1)}
ASKED, GRANTED, RAN = ["approval.requested"], ["approval.granted"], ["tool.started", "tool.completed"]


def review_payments(asked):
    return review_all(asked) if asked.tool == "pay" else Decision.allow()


@pytest.fixture
def open_bank_once(isolated):
    """`open_bank` for what does not depend on streaming."""
    with ExitStack() as stack:
        yield lambda policy=review_payments, **settings: Bank(
            stack.enter_context(capture(policy, "audit.db", **WAITS | settings)), False
        )
    assert verified("audit.db").unfinished == []


async def pending(governance, count=1):
    async with asyncio.timeout(30):
        while len(requests := await governance.requests()) < count:
            await asyncio.sleep(0.01)
    return requests


async def waiting(bank, amount=5):
    """A run with no session, and the request for which its payment waits."""
    run = asyncio.create_task(bank.run(call("pay", amount=amount), session=None))
    [request] = await pending(bank.governance)
    return run, request


def in_sub_agent(bank, middleware=()):
    model = ScriptedClient([call("pay", amount=5)])
    bank.tools.append(Agent(model, name="clerk", tools=bank.tools[:], middleware=middleware).as_tool())
    return bank.run(call("clerk", task="pay"))


def in_governed_sub_agent(bank):
    return in_sub_agent(bank, [bank.governance])


def in_code(bank):
    @tool
    async def settle() -> None:
        await bank.tools[0].invoke(amount=5)

    bank.tools.append(settle)
    return bank.run(call("settle"))


async def in_a_step(bank):
    async with bank.governance.govern("nightly"):
        await bank.tools[0].invoke(amount=5)


def with_no_session(bank):
    return bank.run(call("pay", amount=5), session=None)


@pytest.mark.parametrize("start", [in_sub_agent, in_governed_sub_agent, in_code, in_a_step, with_no_session])
async def test_it_runs_once_it_is_approved(open_bank, start):
    bank = open_bank(review_payments, **WAITS)
    with bank.governance.scope(user="anna", tenant="acme"):
        run = asyncio.create_task(start(bank))
    [request] = await pending(bank.governance)
    assert (request.arguments, request.user, request.tenant) == ({"amount": 5}, "anna", "acme")
    assert bank.effects == []

    await bank.governance.approve(request.id, approver="mia")
    await run
    assert bank.effects == [("pay", 5)]
    of_pay = [each for each in bank.evidence.records("tool.", "approval.") if each["data"]["tool"] == "pay"]
    assert [each["event"] for each in of_pay] == ASKED + GRANTED + RAN
    assert of_pay[2]["data"]["approval"]["approver"] == "mia"
    assert {"require_approval pay", "approved pay"} <= {span.name for span in bank.evidence.spans}


@pytest.mark.parametrize("governed", [False, True])
async def test_so_does_the_call_of_a_tool_that_always_requires_approval(open_bank, governed):
    bank = open_bank(**WAITS)
    model = ScriptedClient([[call("wire", amount=5), call("wire", amount=6), call("pay", amount=1)]])
    clerk = Agent(model, name="clerk", tools=bank.tools[:], middleware=[bank.governance] * governed)
    bank.tools.append(clerk.as_tool())
    run = asyncio.create_task(bank.run(call("clerk", task="wire")))
    for request in await pending(bank.governance, 2):
        assert request.kind == "always_require"
        answer = bank.governance.approve if request.arguments == {"amount": 5} else bank.governance.reject
        await answer(request.id, approver="mia")
    await run
    assert sorted(bank.effects) == [("pay", 1), ("wire", 5)]
    await bank.ask(call("wire", amount=7))  # the run around it can pause, and still does


async def test_a_run_that_can_pause_still_does(open_bank_once):
    bank = open_bank_once()
    await bank.ask(call("pay", amount=5))
    [request] = await bank.governance.requests()
    assert request.expires_at - request.asked_at > timedelta(hours=23)


async def test_without_the_setting_the_denial_names_it(open_bank_once):
    bank = open_bank_once(approval_wait=None)
    await with_no_session(bank)
    assert bank.effects == [] and "approval_wait" in bank.told[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"approval_wait": timedelta(minutes=1)}, "needs inbox=True"),
        ({"approval_wait": 60, "inbox": True}, "must be a timedelta"),
        ({"approval_wait": timedelta(0), "inbox": True}, "above zero"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(isolated, settings, message):
    with pytest.raises(ValueError, match=message):
        Governance(**settings)


async def test_the_model_is_told_why_it_was_rejected(open_bank_once):
    bank = open_bank_once()
    run, request = await waiting(bank)
    await bank.governance.reject(request.id, approver="mia", reason="No invoice")
    await run
    assert bank.effects == [] and "No invoice" in bank.told[0]
    assert bank.events() == [*ASKED, "approval.rejected"]
    assert await bank.governance.requests(state="answered") == []  # no session is to go on


async def test_code_gets_an_exception_when_the_time_is_up(open_bank_once):
    @tool
    async def settle() -> None:
        with pytest.raises(ToolException, match="has expired"):
            await bank.tools[0].invoke(amount=5)

    bank = open_bank_once(approval_wait=timedelta(seconds=0.05))
    bank.tools.append(settle)
    await bank.run(call("settle"))
    assert bank.events() == ["tool.started", *ASKED, "approval.expired", "tool.completed"]
    with pytest.raises(ApprovalError, match="expired"):
        await bank.governance.approve(bank.one(*ASKED)["approval"]["request_id"], approver="mia")


async def test_a_request_lasts_no_longer_than_the_wait_so_a_dead_workers_is_closed(open_bank_once):
    bank = open_bank_once(lambda _: Decision.require_approval("Review", expires=timedelta(days=2)))
    run, request = await waiting(bank)
    assert request.expires_at <= datetime.now(UTC) + WAITS["approval_wait"]
    assert maf_audit("approvals", "revoke", request.id, "--actor", "ops", "--log", "audit.db").code == 0
    await run
    assert bank.told == ["Not run: the request was revoked."]


WAITING_WORKER = """
import asyncio, datetime
from agent_framework import tool
from maf_audit import Governance, Rules

@tool
def pay(amount: int) -> None: ...

async def main():
    policy, wait = Rules("default: require_approval"), datetime.timedelta(seconds=5)
    async with Governance(policy, "audit.db", inbox=True, approval_wait=wait).govern("nightly"):
        await pay.invoke(amount=5)

asyncio.run(main())
"""


@pytest.mark.server
@pytest.mark.parametrize("is_granted", [False, True])
async def test_the_request_of_a_killed_worker_expires_with_its_wait(isolated, is_granted):
    with capture(None, "audit.db", inbox=True) as evidence:
        governance = evidence.governance
        with subprocess.Popen([sys.executable, "-c", WAITING_WORKER]) as worker:
            try:
                [request] = await pending(governance)
            finally:
                worker.kill()
        if is_granted:
            await governance.approve(request.id, approver="mia")
        left = (request.expires_at - datetime.now(UTC)).total_seconds()
        assert left <= 5
        await asyncio.sleep(left + 0.01)

        assert await governance.requests() == await governance.requests(state="answered") == []
        with pytest.raises(ApprovalError, match="expired"):
            await governance.approve(request.id, approver="max")
    events = [each["event"] for each in evidence.records("tool.", "approval.")]
    assert events == [*ASKED, *GRANTED * is_granted, "approval.expired", "approval.refused"]
    verified("audit.db")


async def test_a_cancellation_closes_the_request(open_bank):
    bank = open_bank(review_payments, **WAITS)
    run, request = await waiting(bank)
    run.cancel()
    await asyncio.wait([run])
    assert bank.one("approval.revoked")["reason"] == "stopped_waiting"
    with pytest.raises(ApprovalError, match="revoked"):
        await bank.governance.approve(request.id, approver="mia")
    assert "its call had stopped waiting" in maf_audit("explain", request.id, "--log", "audit.db").out


async def test_so_does_a_cancellation_that_comes_again_and_again(open_bank_once):
    bank = open_bank_once()
    run, _ = await waiting(bank)
    while run.cancel():  # as AnyIO's cancel scopes do
        await asyncio.sleep(0)
    async with asyncio.timeout(10):
        while await bank.governance.requests():
            await asyncio.sleep(0.01)
    assert bank.events() == [*ASKED, "approval.revoked"]


async def test_so_does_closing_the_governance(open_bank_once):
    bank = open_bank_once()
    run, _ = await waiting(bank)
    await asyncio.sleep(0.1)
    bank.governance.close()
    await asyncio.wait_for(asyncio.gather(run, return_exceptions=True), 10)
    assert bank.effects == [] and bank.events() == [*ASKED, "approval.revoked"]


async def test_terms_hold(open_bank_once):
    terms = "{role: manager, count: 2, not_requester: true}"
    rule = f"{{id: two, tools: pay, decision: require_approval, approvers: {terms}}}"
    bank = open_bank_once(Rules(f"default: deny\nrules: [{rule}]"))
    with bank.governance.scope(user="anna"):
        run, request = await waiting(bank)
    with pytest.raises(ApprovalError, match="whoever made the request"):
        await bank.governance.approve(request.id, approver="anna", roles=["manager"])
    await bank.governance.approve(request.id, approver="mia", roles=["manager"])
    assert not (await asyncio.wait([run], timeout=0.25))[0]
    await bank.governance.approve(request.id, approver="max", roles=["manager"])
    await run
    assert bank.one("tool.started")["approval"]["voters"] == ["mia", "max"]


async def test_the_policy_is_asked_again(open_bank_once):
    answers = [Decision.require_approval("Review"), Decision.deny("Not now")]
    bank = open_bank_once(lambda _: answers.pop(0))
    run, request = await waiting(bank)
    await bank.governance.approve(request.id, approver="mia")
    await run
    assert bank.effects == [] and bank.events() == [*ASKED, *GRANTED, "tool.denied"]


async def test_a_new_policy_voids_the_request(open_bank_once):
    bank = open_bank_once(Rules("default: require_approval"))
    run, request = await waiting(bank)
    bank.governance.use(Rules("default: allow"))
    await bank.governance.approve(request.id, approver="mia")
    await run
    assert bank.effects == [] and bank.refusals == ["policy_changed"]


async def test_other_arguments_are_asked_about_again_within_the_same_wait(open_bank_once):
    def policy(asked):
        return Decision("require_approval", "Review", arguments=halve(asked).arguments if halves else None)

    bank, halves = open_bank_once(policy), False
    run, first = await waiting(bank, amount=8)
    halves = True
    await bank.governance.approve(first.id, approver="mia")
    [second] = await pending(bank.governance)
    assert (second.arguments, second.expires_at) == ({"amount": 4}, first.expires_at)
    await bank.governance.approve(second.id, approver="mia")
    await run
    assert bank.effects == [("pay", 4)]


async def test_a_halt_stops_it_and_leaves_no_grant_behind(open_bank_once):
    bank = open_bank_once()
    run, request = await waiting(bank)
    await bank.governance.halt(tools="pay", actor="ops", reason="Fraud")
    await bank.governance.approve(request.id, approver="mia")
    await run
    assert bank.effects == [] and "halted" in bank.told[0]
    assert (await bank.governance.request(request.id)).state == "revoked"
    assert "pay: stopped by a halt" in maf_audit("explain", request.id, "--log", "audit.db").out


async def test_a_limit_holds_among_calls_that_were_all_approved(open_bank_once):
    bank = open_bank_once(
        Rules("default: require_approval\nlimits: [{id: one, tools: pay, max: 1, per: [], window: 1d}]")
    )
    run = asyncio.create_task(bank.run([call("pay", amount=5), call("pay", amount=5)], session=None))
    for request in await pending(bank.governance, 2):
        await bank.governance.approve(request.id, approver="mia")
    await run
    assert bank.effects == [("pay", 5)] and bank.one("tool.denied")["decision"]["rule"] == "one"


async def test_no_session_can_use_its_request(open_bank_once):
    bank = open_bank_once(plain_approvals="all")
    run, request = await waiting(bank)
    own = await bank.ask(call("pay", amount=5))
    copy = bank.saved(lambda text: text.replace(own.id, request.id))
    own.id = own.function_call.id = request.id
    await bank.send(yes(own), session=copy)
    assert bank.effects == [] and bank.refusals == ["waits_in_place"]
    run.cancel()
    await asyncio.wait([run])


async def test_observe_mode_says_that_it_would_have_asked(open_bank_once):
    bank = open_bank_once(mode="observe")
    await with_no_session(bank)
    assert bank.effects == [("pay", 5)] and bank.evidence.decisions == [("pay", "require_approval")]


@pytest.mark.server
async def test_a_thousand_share_one_watch_and_another_process_is_heard_within_a_second(any_store):
    started = {}

    async def pay(amount: int) -> None:
        started[amount] = time.time()

    with Governance(review_all, any_store, inbox=True, approval_wait=timedelta(minutes=3)) as governance:

        def run(amount, **options):
            agent = Agent(ScriptedClient([call("pay", amount=amount)]), tools=[pay], middleware=[governance])
            return agent.run("go", **options)

        await run(-1, session=(session := AgentSession()))
        resuming = asyncio.create_task(governance.answers(session, wait=170))
        runs = []
        for batch in range(10):
            runs += [asyncio.create_task(run(100 * batch + each)) for each in range(100)]
            paused, *requests = await pending(governance, len(runs) + 1)
        assert [each.name for each in threading.enumerate()].count("maf-audit-watch") == 1

        command = [
            *COMMAND,
            "approvals",
            "approve",
            requests[500].id,
            "--approver",
            "mia",
            "--log",
            any_store,
        ]
        await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
        await asyncio.wait(runs, return_when=asyncio.FIRST_COMPLETED)
        [vote] = (await governance.request(requests[500].id)).votes
        assert started.keys() == {requests[500].arguments["amount"]}
        assert max(started.values()) - vote.time.timestamp() < 1

        await governance.approve(paused.id, approver="mia")
        assert isinstance(await asyncio.wait_for(resuming, 1), Message)
        for each in runs:
            each.cancel()
        await asyncio.wait(runs)
        assert await governance.requests() == []
    assert verified(any_store).unfinished == []
