"""An approval service whose queue delivers one job to four workers. The refund is paid once.

Each role is a process of its own, and they share the log alone. Across machines, set MAF_AUDIT_LOG to a
postgresql:// URL and give every process the same MAF_AUDIT_KEYS.

    python examples/approval_service.py
    maf-audit explain order-8
"""

import asyncio
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from agent_framework import Agent, AgentSession, Content, Message

from maf_audit import Governance, Rules
from maf_audit.testing import ScriptedClient, call

POLICY = Path(__file__).with_name("policy.yaml")
TENANT = "shop-1"


def refund(order: str, amount: int) -> str:
    print(f"Refunded {amount} on order {order}", flush=True)
    return "Refunded"


async def ask(_: str) -> str:
    """Run the agent until it pauses. The job holds its session and its request."""
    with Governance(Rules.load(POLICY)) as governance, governance.scope(tenant=TENANT, user="customer-3"):
        client = ScriptedClient([call("refund", order="8", amount=900)])
        agent = Agent(client=client, tools=[refund], middleware=[governance])
        session = AgentSession(session_id="order-8")
        [request] = (await agent.run("Refund order 8", session=session)).user_input_requests
    return json.dumps({"session": session.to_dict(), "request": request.to_dict()})


async def review(text: str) -> str:
    """The reviewer's desk needs no agent and no policy. Take the name from your own sign-in."""
    job = json.loads(text)
    with Governance() as governance, governance.scope(tenant=TENANT):
        answer = await governance.approve(Content.from_dict(job["request"]), approver="reviewer@example.com")
    return json.dumps(job | {"answer": answer.to_dict()})


async def work(text: str) -> str:
    """Resume a copy of the session, and return what the model is told of the call."""
    job, client = json.loads(text), ScriptedClient()
    with Governance(Rules.load(POLICY)) as governance, governance.scope(tenant=TENANT):
        agent = Agent(client=client, tools=[refund], middleware=[governance])
        answer = Message("user", [Content.from_dict(job["answer"])])
        await agent.run(answer, session=AgentSession.from_dict(job["session"]))
    return str(client.heard[-1].contents[0].result)


def play(role, job: str = "") -> str:
    return asyncio.run(role(job))


if __name__ == "__main__":
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        job = pool.submit(play, ask).result()
        job = pool.submit(play, review, job).result()
        for number, told in enumerate(list(pool.map(play, [work] * 4, [job] * 4)), 1):
            print(f"Worker {number}: {told}")
