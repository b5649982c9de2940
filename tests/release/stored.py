"""What users store, written by one release for all later ones to read. Its keys protect nothing.

`python -m tests.release.stored` writes the folder of a new format. An existing one is never written again.
"""

import asyncio
import json
import os
from datetime import timedelta
from pathlib import Path

from agent_framework import Agent, AgentSession, Message

from maf_audit import Governance, Rules
from maf_audit.log.schema import BLOCK, FORMAT
from maf_audit.testing import ScriptedClient, call
from tests.support.cli import maf_audit
from tests.support.scenario import write_sample_log

POLICY = "default: require_approval\n"


def refunding(governance, paid, *turns):
    def refund(amount: int) -> str:
        paid.append(amount)
        return "refunded"

    return Agent(client=ScriptedClient(turns), tools=[refund], middleware=[governance])


async def _write_approvals():
    """A paused session for each state in which a release may find an approval."""
    paused = {}
    with Governance(Rules(POLICY), "audit.db", approval_ttl=timedelta(days=3650)) as governance:
        for amount, state in enumerate(("pending", "granted", "spent"), 1):
            agent, session = refunding(governance, [], call("refund", amount=amount)), AgentSession()
            [request] = (await agent.run("Refund it", session=session)).user_input_requests
            paused[state] = json.loads(
                json.dumps({"session": session.to_dict(), "request": request.to_dict()})
            )
            if state != "pending":
                answer = await governance.approve(request, approver="reviewer@example.com")
            if state == "spent":
                await agent.run(Message("user", [answer]), session=session)
        for _ in range(BLOCK):  # so that the index of IDs has entries
            governance.audit.log("shop.visited")
        governance.audit.log("shop.closed", data={"till": 3})
    Path("paused.json").write_text(json.dumps(paused) + "\n")


def _command(*arguments):
    code, out, err = maf_audit(*arguments, "--log", "audit.db")
    assert code == 0, err
    return out


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"format-{FORMAT}")
    folder.mkdir()
    os.chdir(folder)
    asyncio.run(write_sample_log("audit.db"))
    Path("audit.pub").write_text(_command("key"))
    _command("key", "rotate", "--actor", "ops@example.com")
    asyncio.run(_write_approvals())
    Path("audit.checkpoint").write_text(_command("checkpoint"))
    Path("audit.db-lock").unlink()
    Path("audit.jsonl").write_text(export := _command("export"))
    spent = [line for line in export.splitlines() if '"tool.completed"' in line][-1]
    _command("prove", json.loads(spent)["id"], "--arguments", '{"amount": 3}', "--output", "proof.json")
