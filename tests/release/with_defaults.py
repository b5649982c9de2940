"""An application whose tools have defaults. A release runs it as a script, and the tests import it."""

import asyncio
import json
import sys
from pathlib import Path
from uuid import UUID, uuid4

from agent_framework import Agent, AgentSession, tool
from pydantic import BaseModel, Field

from maf_audit import Governance, Rules
from maf_audit.testing import ScriptedClient, call

ASKING = "default: require_approval"
CAPPED = """
default: allow
limits:
  - {id: cap, tools: pay, sum: arguments.amount, per: arguments.payee, window: 1d, max: 1000, decision: %s}
"""


class Payee(BaseModel):
    iban: str
    country: str = "DE"


class Order(BaseModel):
    key: UUID = Field(default_factory=uuid4)


def agent(governance, paid, *turns):
    def pay(payee: Payee, amount: int = 900) -> str:
        paid.append((payee, amount))
        return "paid"

    @tool(approval_mode="always_require")
    def wire(order: Order, amount: int = 900) -> str:
        paid.append((list(order), amount))
        return "wired"

    return Agent(client=ScriptedClient(list(turns)), tools=[pay, wire], middleware=[governance])


async def main(log, policy, calls):
    """Make each call in a session of its own, and keep those that pause."""
    paused, governance = [], Governance(Rules(policy), log)
    for name, arguments in json.loads(calls):
        session = AgentSession()
        result = await agent(governance, [], call(name, **arguments)).run("go", session=session)
        paused += [(session.to_dict(), each.to_dict()) for each in result.user_input_requests]
    governance.close()
    Path("paused.json").write_text(json.dumps(paused))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
