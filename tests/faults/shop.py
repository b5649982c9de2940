"""An application with real agents. Its tools write to the ledger, and a refund needs an approval."""

import asyncio
import json
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
from agent_framework import Agent, AgentSession, Content, Message

from maf_audit import ApprovalError, AuditError, AuditLog, Decision, Governance
from maf_audit.testing import ScriptedClient, call
from tests.faults import ledger

_REQUESTS = Path("requests")


async def policy(call):
    return Decision.require_approval("a refund") if call.tool == "refund" else Decision.allow()


async def refused(*runs, match, within=4):
    """Each run must fail in time, and say that it released no tool."""

    async def check(run):
        began = time.monotonic()
        with pytest.raises(AuditError, match=match) as failure:
            await run
        assert time.monotonic() - began < within
        assert failure.value.tool_ran is False

    await asyncio.gather(*map(check, runs))


class Shop:
    def __init__(self, location, timeout=30, checkpoint_interval=0.5, policy=policy, **options):
        self.audit = AuditLog(location, timeout=timeout, checkpoint_interval=checkpoint_interval)
        self.governance = Governance(policy, self.audit, **options)
        self.during_a_tool = lambda: None
        _REQUESTS.mkdir(exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.governance.close()
        self.audit.close()

    def agent(self, *script):
        async def charge(order: str, details: object = None) -> str:
            return self._do("charge", order)

        def ship(order: str) -> str:  # not async, so it runs in a thread
            return self._do("ship", order)

        async def refund(order: str) -> str:
            return self._do("refund", order)

        client = ScriptedClient([*script, "done"])
        return Agent(client=client, name="shop", tools=[charge, ship, refund], middleware=[self.governance])

    def _do(self, tool, order):
        ledger.note(tool, order)
        self.during_a_tool()
        return "ok"

    async def run(self, agent, message, session, stream=False):
        if stream:
            return await agent.run(message, session=session, stream=True).get_final_response()
        return await agent.run(message, session=session)

    async def sell(self, stream=False):
        """One run with two parallel calls."""
        order = uuid.uuid4().hex
        agent = self.agent([call("charge", order=order), call("ship", order=order)])
        try:
            await self.run(agent, "Sell it", AgentSession(session_id=order), stream)
        except AuditError as error:
            ledger.note("not_safe_to_retry" if error.tool_ran else "safe_to_retry", order)
            raise
        ledger.note("sold", order)
        return order

    async def ask(self, stream=False):
        """Ask for a refund, and store the request and its session where every worker finds them."""
        order = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        session = AgentSession(session_id=order)
        result = await self.run(self.agent(call("refund", order=order)), "Refund it", session, stream)
        [request] = result.user_input_requests
        ledger.note("asked", order)
        draft = Path(f"{order}.draft")
        draft.write_text(json.dumps({"session": session.to_dict(), "request": request.to_dict()}))
        draft.rename(_REQUESTS / order)
        return order

    async def resume(self, order, stream=False):
        """Approve and resume a fresh copy of the stored session, which MAF alone would run every time."""
        stored = json.loads((_REQUESTS / order).read_text())
        request = Content.from_dict(stored["request"])
        try:
            answer = await self.governance.approve(request, approver="alice@example.com")
        except ApprovalError:  # as a worker would that got its answer before the approval was spent
            answer = request.to_function_approval_response(True)
        session = AgentSession.from_dict(stored["session"])
        await self.run(self.agent(), Message("user", [answer]), session, stream)

    async def recover(self):
        """Retry, as an application would, until a run succeeds."""
        async with asyncio.timeout(60):
            while True:
                with suppress(AuditError):
                    return await self.sell()

    async def any_work(self, rng):
        """Workers favour the newest requests, so they compete for them and replay them."""
        choice, stream = rng.random(), rng.random() < 0.3
        waiting = sorted(path.name for path in _REQUESTS.iterdir())[-2:]
        if choice < 0.35:
            await self.sell(stream)
        elif choice < 0.6 or not waiting:
            await self.ask(stream)
        else:
            await self.resume(rng.choice(waiting), stream)

    async def trade(self, rng, until, tolerate=()):
        """Three concurrent runs at a time, until `until()` or for two minutes."""
        deadline = time.monotonic() + 120

        async def serve():
            while not until() and time.monotonic() < deadline:
                with suppress(*tolerate):
                    await self.any_work(rng)
                await asyncio.sleep(0)

        await asyncio.gather(serve(), serve(), serve())
