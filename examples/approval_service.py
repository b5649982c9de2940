"""A claims service in which two managers approve a payment. It has no table of its own.

Each step is a process of its own, and they share only the log and MAF's store of sessions. Across machines,
set MAF_AUDIT_LOG to a postgresql:// URL and give every process the same MAF_AUDIT_KEYS.

    python examples/approval_service.py ask
    python examples/approval_service.py approve anna    # refused: she asked
    python examples/approval_service.py approve mia
    python examples/approval_service.py approve max     # or: reject max "No invoice"
    python examples/approval_service.py work            # pays, once
    maf-audit list
"""

import argparse
import asyncio

from agent_framework import Agent, AgentSession, Content, FileSessionStore

from maf_audit import ApprovalError, Governance, Rules
from maf_audit.testing import ScriptedClient, call

POLICY = Rules("""
default: deny
rules:
  - id: two-managers
    tools: pay_claim
    decision: require_approval
    approvers: {role: manager, count: 2, not_requester: true}
    expires: 4h
""")
SESSIONS = FileSessionStore(".maf-audit/sessions")
TENANT = "insurer-1"


def pay_claim(claim: str, amount: int) -> str:
    print(f"Paid {amount} on claim {claim}")
    return "Paid"


def clerk(governance: Governance, *script: Content) -> Agent:
    return Agent(client=ScriptedClient(script), tools=[pay_claim], middleware=[governance])


async def ask(governance: Governance) -> None:
    """Run the agent until it pauses, and keep its session."""
    agent, session = clerk(governance, call("pay_claim", claim="C-17", amount=12_000)), AgentSession()
    with governance.scope(tenant=TENANT, user="anna"):
        await agent.run("Pay claim C-17", session=session)
    await SESSIONS.set(session.session_id, session)


async def answer(governance: Governance, verdict: str, name: str, reason: str | None) -> None:
    """A manager's desk. Take the name, the roles and the tenant from your own sign-in."""
    give = governance.approve if verdict == "approve" else governance.reject
    with governance.scope(tenant=TENANT):
        for request in await governance.requests(role="manager"):
            print(f"{request.user} asks for {request.tool} {request.arguments}")
            try:
                await give(request.id, approver=name, roles=["manager"], reason=reason)
            except ApprovalError as error:
                print(error)


async def work(governance: Governance) -> None:
    """Wake each session that has all its answers. A service does this every few seconds."""
    for request in await governance.requests(state="answered"):
        session = await SESSIONS.get(request.session_id)
        with governance.scope(tenant=request.tenant):
            if session and (message := await governance.answers(session)):
                agent = clerk(governance)
                await agent.run(message, session=session)
                await SESSIONS.set(session.session_id, session)
                print("The model is told:", agent.client.heard[-1].contents[0].result)


async def main(step: str, name: str, reason: str | None) -> None:
    with Governance(POLICY, inbox=True) as governance:
        if step == "ask":
            await ask(governance)
        elif step == "work":
            await work(governance)
        else:
            await answer(governance, step, name, reason)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("step", choices=["ask", "approve", "reject", "work"])
    parser.add_argument("name", nargs="?", default="mia")
    parser.add_argument("reason", nargs="?")
    asyncio.run(main(**vars(parser.parse_args())))
