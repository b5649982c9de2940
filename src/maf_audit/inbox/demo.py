"""The inbox's demo: a claims agent on MAF's real loop, whose payments wait for people and then resume."""

import asyncio
from collections.abc import Callable

from agent_framework import Agent, AgentSession, tool

from maf_audit.governance import Governance
from maf_audit.inbox.sign_in import Approver
from maf_audit.testing import ScriptedClient, call

PEOPLE = (Approver("mia", ["manager"]), Approver("omar", ["manager"]))
POLICY = """\
default: deny
record:
  - {tools: pay_claim, clear: [claim, amount, currency]}
rules:
  - id: signed-payments
    tools: pay_claim
    when: arguments.amount > 50000
    decision: require_approval
    reason: A manager signs payments over 50,000 with a passkey
    approvers: {role: manager, not_requester: true, passkey: true}
    expires: 8h

  - id: two-managers
    tools: pay_claim
    when: arguments.amount > 10000
    decision: require_approval
    reason: Two managers check payments over 10,000
    approvers: {role: manager, count: 2, not_requester: true}
    expires: 4h
    editable: [amount]

  - id: one-manager
    tools: pay_claim
    decision: require_approval
    reason: A manager checks every payment
    approvers: {role: manager, not_requester: true}
"""

_IBAN = "DE89 3704 0044 0532 0130 00"  # the registry's own example
_CLAIMS = (
    ("anna", "C-20418", 18400, "Example Roofing GmbH", "Storm damage, invoice 2291"),
    ("jonas", "C-20422", 1250, "Example Glass AG", "Shop window, invoice 877"),
    ("anna", "C-20431", 74900, "Example Builders KG", "Kitchen fire, second instalment"),
    ("jonas", "C-20437", 3980, "Example Plumb\u200bing Ltd", "Burst pipe, invoice \u202e1044"),
    ("mia", "C-20440", 640, "Example Locks GmbH", "New locks after a burglary"),
)


async def work(governance: Governance, say: Callable[[str], object]) -> None:
    """Ask for each payment, and resume each one's session once it has its answers."""

    @tool
    def pay_claim(claim: str, amount: int, currency: str, payee: str, iban: str, reference: str) -> str:
        say(f"Paid {amount:,} {currency} for claim {claim}.")
        return "paid"

    async def resume(agent: Agent, session: AgentSession, user: str) -> None:
        while (answers := await governance.answers(session, wait=60)) is None:
            pass
        with governance.scope(user=user):
            await agent.run(answers, session=session)

    async with asyncio.TaskGroup() as waiting:
        for user, claim, amount, payee, reference in _CLAIMS:
            payment = {"amount": amount, "currency": "EUR", "payee": payee, "iban": _IBAN}
            model = ScriptedClient([call("pay_claim", claim=claim, **payment, reference=reference)])
            agent = Agent(client=model, name="claims", tools=[pay_claim], middleware=[governance])
            session = AgentSession(session_id=f"claim-{claim}")
            with governance.scope(user=user):
                await agent.run(f"Settle claim {claim}", session=session)
            waiting.create_task(resume(agent, session, user))
