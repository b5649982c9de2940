"""The demo's agent: a shop's support desk on MAF's real loop. Only the model follows a script."""

from agent_framework import Agent, AgentSession, Message, tool

from maf_audit.governance import Governance
from maf_audit.testing import ScriptedClient, call

SESSION = "demo-session"
POLICY = """\
default: deny
rules:
  - id: cap-search
    tools: search_orders
    when: arguments.limit > 20
    decision: transform
    set: {limit: 20}
    reason: A search returns 20 orders at most

  - id: routine
    tools: [search_orders, send_receipt]
    decision: allow

  - id: small-refunds
    tools: refund
    when: arguments.amount <= 100
    decision: allow

  - id: large-refunds
    tools: refund
    decision: require_approval
    reason: A person reviews refunds over 100

  - id: no-exports
    tools: export_customers
    decision: deny
    reason: Customer data stays in the shop
"""


async def play(governance: Governance) -> list[int]:
    """Run the four turns of the demo. Returns the refunds that were really paid."""
    paid: list[int] = []

    @tool
    def search_orders(limit: int) -> str:
        return f"{limit} orders"

    @tool
    def refund(order: int, amount: int) -> str:
        paid.append(amount)
        return f"order {order} refunded"

    @tool
    def send_receipt(order: int) -> str:
        raise ConnectionError(f"no receipt for order {order}: the mail server is down")

    @tool
    def export_customers() -> str:
        return "exported"

    model = ScriptedClient(
        [
            call("search_orders", limit=500),
            call("refund", order=7, amount=40),
            call("send_receipt", order=7),
            call("export_customers"),
            "Order 7 is refunded.",
            call("refund", order=8, amount=900),
        ]
    )
    tools = [search_orders, refund, send_receipt, export_customers]
    agent = Agent(client=model, name="support", tools=tools, middleware=[governance])
    session = AgentSession(session_id=SESSION)

    await agent.run("Refund order 7, and export our customers", session=session)
    paused = await agent.run("Refund order 8", session=session)
    saved = session.to_dict()
    answer = await governance.approve(paused.user_input_requests[0], approver="demo-approver")
    for _ in range(2):  # two workers restore one session. MAF alone would pay twice
        await agent.run(Message("user", [answer]), session=AgentSession.from_dict(saved))
    return paid
