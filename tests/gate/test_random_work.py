"""Seeded random work on three workers. What the tool did is held against the log, and against the rules."""

import asyncio
import json
import random
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from agent_framework import Agent, AgentSession, Content, Message

from maf_audit import ApprovalError, Governance, Rules
from maf_audit.evidence.record import decode
from maf_audit.evidence.stamps import now
from maf_audit.testing import ScriptedClient, call
from tests.release.test_stored import log, stored  # noqa: F401
from tests.support.cli import maf_audit
from tests.support.stores import bodies, verified

CAP, LARGE = 1500, 200
POLICY = """
# {edition}
default: allow
rules: [{{id: large, tools: refund, when: arguments.amount >= {large}, decision: require_approval}}]
limits:
  - {{id: cap, tools: refund, sum: arguments.amount, per: 'identity.user == "anna"', window: 24h, max: {cap}}}
record: [{{tools: refund, clear: amount}}]
"""


@dataclass
class Paused:
    amount: int
    request: Content
    session: dict
    approved: bool = False
    withdrawn: bool = False


class Fleet:
    """Each call has an amount of its own, by which its side effect is known."""

    def __init__(self, stack, location, seed):
        self.rng, self.location = random.Random(seed), location
        self.workers = [
            stack.enter_context(Governance(self.policy(0), location, on_policy_change=change))
            for change in ("rejudge", "rejudge", "void")
        ]
        self.amounts = iter(self.rng.sample([*range(10, LARGE), *range(LARGE + 2, 2 * LARGE)], 300))
        self.paid, self.user_of, self.halts = [], {}, []
        self.old = len(bodies(location))
        self.records = {}
        """Every record since the start, also those that were pruned later."""
        self.paused = [
            Paused(amount, Content.from_dict(each["request"]), each["session"], approved=amount == 2)
            for amount, each in enumerate(json.loads(Path("paused.json").read_text()).values(), 1)
        ]

    def policy(self, edition):
        return Rules(POLICY.format(edition=edition, large=LARGE, cap=CAP))

    @property
    def worker(self):
        return self.rng.choice(self.workers)

    def agent(self, *turns):
        def refund(amount: int) -> str:
            assert not self.halts
            self.paid.append(amount)
            return "refunded"

        return Agent(client=ScriptedClient(turns), tools=[refund], middleware=[self.worker])

    async def ask_for(self, user, amount):
        """Returns the request, if there is one, in a list."""
        self.user_of[amount], session = user, AgentSession()
        with self.worker.scope(user=user):
            result = await self.agent(call("refund", amount=amount)).run("go", session=session)
        saved = json.loads(json.dumps(session.to_dict()))
        return [Paused(amount, request, saved) for request in result.user_input_requests]

    async def propose(self):
        calls = [self.ask_for(self.rng.choice(["anna", "ben"]), next(self.amounts)) for _ in range(2)]
        for paused in await asyncio.gather(*calls):  # in the seed's order, whichever ended first
            self.paused += paused

    def recent(self):
        return self.rng.choice(self.paused[-5:])

    async def approve(self, paused=None):
        paused = paused or self.recent()
        with suppress(ApprovalError):
            await self.worker.approve(paused.request, approver="mia")
            paused.approved = True

    async def withdraw(self, paused=None):
        paused = paused or self.recent()
        done = maf_audit("approvals", "revoke", paused.request.id, "--actor", "ops", "--log", self.location)
        paused.withdrawn |= done.code == 0

    async def resume(self, paused=None):
        paused = paused or self.recent()
        answer = Message("user", [paused.request.to_function_approval_response(True)])
        copies = [AgentSession.from_dict(json.loads(json.dumps(paused.session))) for _ in range(3)]
        with self.worker.scope(user=self.rng.choice([None, "mia"])):
            await asyncio.gather(*(self.agent().run(answer, session=copy) for copy in copies))

    async def halt_or_lift(self):
        if self.halts:
            await self.worker.lift(self.halts.pop(), actor="ops")
        elif self.rng.random() < 0.4:
            self.halts.append(await self.worker.halt(tools="refund", actor="ops", reason="drill"))

    async def meet_each_control(self):
        """Races decide who gets the last of the cap, so no seed can promise these."""
        [paid] = await self.ask_for("anna", LARGE)
        [withdrawn] = await self.ask_for("ben", LARGE + 1)
        await self.approve(paid)
        halt = await self.worker.halt(tools="refund", actor="ops", reason="drill")
        self.halts.append(halt)
        await self.resume(paid)
        await self.halt_or_lift()
        await self.resume(paid)
        await self.withdraw(withdrawn)
        self.paused += [paid, withdrawn]

    async def exceed_the_cap(self):
        """So that every order of steps ends with the limit at work."""
        while self.halts:
            await self.halt_or_lift()
        for _ in range(10):
            await self.propose()
        await self.ask_for("anna", CAP)

    async def reload(self):
        self.worker.use(self.policy(self.rng.randrange(2)))

    async def prune(self):
        self.read_log()
        done = maf_audit("prune", "--before", now(), "--force", "--actor", "ops", "--log", self.location)
        assert done.code == 0, done.err

    def read_log(self):
        for worker in self.workers:
            worker.audit.checkpoint()
        for body in filter(None, bodies(self.location)[self.old :]):
            record = decode(body)
            self.records[record.id] = record


@pytest.mark.parametrize(("stored", "seed"), [(1, 1), (2, 2)], indirect=["stored"])
async def test_side_effects_agree_with_the_log_and_the_rules(log, seed):  # noqa: F811
    counts = {"propose": 16, "approve": 18, "resume": 18, "halt_or_lift": 10}
    counts |= {"withdraw": 3, "reload": 2, "prune": 2}
    with ExitStack() as stack:
        fleet = Fleet(stack, log, seed)
        steps = [step for step, count in counts.items() for _ in range(count)]
        fleet.rng.shuffle(steps)
        await fleet.approve()  # first, on what the older release left open
        await fleet.resume()
        await fleet.meet_each_control()
        for step in steps:
            await getattr(fleet, step)()
        await fleet.exceed_the_cap()
        fleet.read_log()
    assert verified(log).unfinished == []

    starts = [record.data for record in fleet.records.values() if record.event == "tool.started"]
    assert sorted(int(bytes(start.recorded["amount"])) for start in starts) == sorted(set(fleet.paid))
    assert len(set(fleet.paid)) == len(fleet.paid)
    for paused in fleet.paused:
        assert paused.amount not in fleet.paid or (paused.approved and not paused.withdrawn)
    asked_about = {paused.amount for paused in fleet.paused}
    assert all(amount < LARGE or amount in asked_about for amount in fleet.paid)
    for user in ("anna", "ben"):
        assert sum(amount for amount in fleet.paid if fleet.user_of.get(amount) == user) <= CAP

    # The work did reach each control.
    seen = Counter(record.event for record in fleet.records.values())
    seen.update(record.data.decision.source for record in fleet.records.values() if record.data.decision)
    assert {"halt", "policy_limit", "log.pruned", "approval.refused", "approval.revoked"} <= seen.keys()
    assert any(amount >= LARGE for amount in fleet.paid)
