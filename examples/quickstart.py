"""One agent, three calls: one is allowed, one denied, and one waits for a person.

python examples/quickstart.py
maf-audit explain order-7
"""

import asyncio
from pathlib import Path

from agent_framework import Agent, AgentSession, Message

from maf_audit import Governance, Rules
from maf_audit.testing import ScriptedClient, call


def refund(order: str, amount: int) -> str:
    print(f"Refunded {amount} on order {order}")
    return "Refunded"


def close_account(customer: str) -> str:
    print(f"Closed the account of {customer}")
    return "Closed"


async def main() -> None:
    # Any MAF chat client fits here. This one needs no key.
    client = ScriptedClient(
        [
            call("refund", order="7", amount=40),
            call("close_account", customer="c-1"),
            call("refund", order="7", amount=900),
        ]
    )
    with Governance(policy=Rules.load(Path(__file__).with_name("policy.yaml"))) as governance:
        agent = Agent(client=client, tools=[refund, close_account], middleware=[governance])
        session = AgentSession(session_id="order-7")

        result = await agent.run("Refund order 7 and close the account", session=session)
        for request in result.user_input_requests:
            answer = await governance.approve(request, approver="reviewer@example.com")
            await agent.run(Message("user", [answer]), session=session)


if __name__ == "__main__":
    asyncio.run(main())
