"""Real agents' logs: whatever the middleware writes must verify, and every call in it must be provable."""

import asyncio
import copy
import json
import os
import random
from contextlib import suppress
from datetime import date, timedelta

import pytest
from agent_framework import Agent, AgentSession, Content, FunctionMiddleware, Message, tool

from maf_audit import ApprovalError, Decision, Governance
from maf_audit.review.sources import open_source
from maf_audit.review.tell.prove import prove
from maf_audit.review.verify import verify, verify_log
from maf_audit.testing import ScriptedClient, call
from tests.support.logs import verified
from tests.support.records import days_ago

SEEDS = range(500 if os.environ.get("SOAK") else 16)


@tool
def refund(amount: int, due: date | None = None) -> str:
    if amount == 13:
        raise RuntimeError("declined")
    return "refunded"


@tool(approval_mode="always_require")
def wire(amount: int) -> str:
    return "sent"


def policy(asked):
    amount = asked.arguments["amount"]
    if amount == 200:
        return Decision.transform({**asked.arguments, "amount": 100})
    return {300: Decision.require_approval("large"), 400: Decision.deny("too large")}.get(
        amount, Decision.allow()
    )


class Retry(FunctionMiddleware):
    async def process(self, context, call_next):
        with suppress(RuntimeError):
            await call_next()
        await call_next()


class Rewrite(FunctionMiddleware):
    async def process(self, context, call_next):
        context.arguments = {"amount": 7}
        await call_next()


def hosted_request():
    asked = Content.from_function_call("mcpr_1", "search", arguments='{"q": "a"}', hosted=True)
    return Content.from_function_approval_request("mcpr_1", asked)


class Shop:
    def __init__(self, governance, turns, *others, stream=False):
        self.governance, self.stream = governance, stream
        self.agent = Agent(ScriptedClient(turns), tools=[refund, wire], middleware=[governance, *others])
        self.session = self.agent.create_session()

    async def say(self, *contents, session=None):
        """Returns the requests that the run ends with."""
        run = self.agent.run(Message("user", contents), session=session or self.session, stream=self.stream)
        return (await (run.get_final_response() if self.stream else run)).user_input_requests

    async def approve(self, requests):
        return [await self.governance.approve(request, approver="alice") for request in requests]

    def copy_of_session(self):
        return AgentSession.from_dict(copy.deepcopy(self.session.to_dict()))


def checked(log):
    """The log's events, once it and the proof of each of its records have passed."""
    result, records = verify_log(log.location), log.records()
    assert (result.findings, result.unfinished) == ([], [])
    with open_source(log.location) as source:
        for record in records:
            assert record in verify(prove(source, record.id)).proof.records.values()
    return [record.event for record in records]


async def approved(log, turn, *others, rules=policy):
    """Ask, approve until nothing waits, and replay the first answers from a copy of the session."""
    with Governance(rules, log.location) as governance:
        shop = Shop(governance, [turn], *others)
        requests = await shop.say("Go")
        saved, answers = shop.copy_of_session(), await shop.approve(requests)
        assert verify_log(log.location).findings == []
        if again := await shop.say(*answers):
            await shop.say(*await shop.approve(again))
        await shop.say(*answers, session=saved)
    return checked(log)


async def test_an_approval_and_its_replay(log):
    events = await approved(log, call("refund", amount=300))
    assert (events.count("tool.started"), events.count("approval.refused")) == (1, 1)


@pytest.mark.parametrize("amount", [5, 13, 200, 300], ids=["allowed", "failing", "transformed", "asked"])
async def test_a_held_call(sqlite_log, amount):
    events = await approved(sqlite_log, [call("wire", amount=1), call("refund", amount=amount)])
    assert (events.count("tool.held"), events.count("tool.started")) == (1, 2)


async def test_calls_that_other_middleware_rewrites_after_the_approval(sqlite_log):
    events = await approved(sqlite_log, [call("wire", amount=1), call("refund", amount=5)], Rewrite())
    assert (events.count("approval.granted"), events.count("tool.started")) == (2, 2)


async def test_retries(sqlite_log):
    with Governance(policy, sqlite_log.location) as governance:
        await Shop(governance, [call("refund", amount=13)], Retry()).say("Go")
    assert checked(sqlite_log).count("tool.failed") == 2
    assert (await approved(sqlite_log, call("wire", amount=1), Retry())).count("tool.completed") == 1


async def test_a_hosted_approval(sqlite_log):
    assert (await approved(sqlite_log, hosted_request())).count("approval.forwarded") == 1


@pytest.mark.parametrize("amount", [1, 400], ids=["spent", "denied on resume"])
async def test_a_closed_approval_that_is_put_back_in_its_table_is_found(log, amount):
    with Governance(policy, log.location) as governance:
        shop = Shop(governance, [call("wire", amount=amount)])
        requests = await shop.say("Go")
        [(pending,)] = log.sql("SELECT body FROM maf_audit_approvals")
        saved, answers = shop.copy_of_session(), await shop.approve(requests)
        await shop.say(*answers)
        assert log.verify().findings == []
        log.sql("UPDATE maf_audit_approvals SET state = 'pending', body = ?", pending)
        assert "which the log has closed" in log.verify().messages
        if amount == 1:  # once it is spent again the table looks right, and the records do not
            await shop.say(*answers, session=saved)
            assert "already spent" in log.verify().messages


async def test_a_pruned_approval_stays_spent(log):
    with Governance(policy, log.location) as governance:
        shop = Shop(governance, [call("wire", amount=1)])
        answers = await shop.approve(await shop.say("Go"))
        saved = shop.copy_of_session()
        await shop.say(*answers)
        assert log.run("prune", "--before", days_ago(0), "--force", "--actor", "ops").code == 0
        await shop.say(*answers, session=saved)
    kept = [record for record in log.records() if record and record.data.tool]
    assert [(record.event, record.data.reason) for record in kept] == [("approval.refused", "replayed")]
    assert log.verify().verdict == "verified"


async def test_the_arguments_that_a_real_tool_received_are_disclosed(sqlite_log):
    asked = call("refund", amount="200", due="2026-01-31")
    with Governance(policy, sqlite_log.location) as governance:
        await Shop(governance, [asked]).say("Go")
    for amount, role in ((100, "ran"), (200, "proposed")):
        arguments = json.dumps({"amount": amount, "due": {"$type": "date", "value": "2026-01-31"}})
        proof = sqlite_log.save("proof.json", "prove", asked.call_id, "--arguments", arguments)
        assert verified(proof).proof["disclosed"]["role"] == role


@pytest.mark.parametrize("seed", SEEDS)
async def test_any_conversation_verifies_at_every_step(sqlite_log, seed):
    rng = random.Random(seed)

    def turn():
        tools = rng.choices(["refund", "wire", "invented"], [5, 3, 1], k=rng.randint(1, 3))
        batch = [call(name, amount=rng.choice([5, 13, 200, 300, 400, "x"])) for name in tools]
        return rng.choice([batch] * 6 + ["Anything else?", hosted_request()])

    async def answer(request):
        if named := rng.choice([governance.approve, governance.approve, governance.reject, None]):
            with suppress(ApprovalError):
                return await named(request, approver=rng.choice(["alice", "bob"]))
        return request.to_function_approval_response(rng.random() < 0.8)

    settings = {
        "mode": rng.choice(["enforce", "enforce", "observe"]),
        "approval_ttl": rng.choice([timedelta(days=1)] * 5 + [timedelta(microseconds=1)]),
    }
    with Governance(policy, sqlite_log.location, **settings) as governance:
        others = rng.choice([[], [], [Retry()], [Rewrite()]])
        shop = Shop(governance, [turn() for _ in range(12)], *others, stream=rng.random() < 0.5)
        requests = []
        for _ in range(6):
            contents = [await answer(request) for request in requests if rng.random() < 0.9] or ["Go on"]
            sessions = [shop.session, *(shop.copy_of_session() for _ in range(rng.randint(0, 1)))]
            requests, *_ = await asyncio.gather(*(shop.say(*contents, session=each) for each in sessions))
            assert verify_log(sqlite_log.location).findings == []
    assert any(event.startswith(("tool.", "approval.")) for event in checked(sqlite_log))


async def test_the_restore_steps_leave_no_approval_to_spend_twice(log):
    with Governance(policy, log.location) as governance:
        shop = Shop(governance, [call("wire", amount=1)])
        answers = await shop.approve(await shop.say("Go"))
        backup, saved = log.backup(), shop.copy_of_session()
        await shop.say(*answers)
    assert log.run("checkpoint", "--publish", "old").code == 0

    log.restore(backup)
    assert log.verify("--checkpoint", "old").found == [("checkpoint", len(log.records()))]
    assert log.run("approvals", "revoke", "--all", "--actor", "ops").code == 0
    assert [log.run("checkpoint", "--publish", shelf).code for shelf in ("old", "new")] == [1, 0]
    with Governance(policy, log.location) as governance:
        await Shop(governance, []).say(*answers, session=saved)
    events = checked(log)
    assert "approval.refused" in events and "tool.started" not in events
    assert log.verify("--checkpoint", "new").verdict == "verified"
