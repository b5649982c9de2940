"""The event loop's longest stall, in ms, for an argument of 100,000 three-field rows."""

import asyncio
import json
from functools import partial
from statistics import median

from agent_framework import Agent, AgentSession, Content, Message, tool
from pydantic import BaseModel

from benchmarks.measure import interleaved, longest_stall, require, table
from benchmarks.workload import governed
from maf_audit.testing import ScriptedClient


class Row(BaseModel):
    name: str
    count: int
    price: float


def run(folder, *, tiny, alone):
    size, rows = 10 if tiny else 100_000, []
    given = {"rows": [{"name": f"n{n}", "count": n, "price": n / 4} for n in range(size)]}
    with (
        governed(folder / "large.db", policy="default: allow") as allows,
        governed(folder / "large.db", policy="default: require_approval") as asks,
    ):
        for form, arguments in (("JSON text", json.dumps(given)), ("A dict", given)):
            contenders = {
                "MAF alone": partial(_stall, arguments),
                "Allowed": partial(_stall, arguments, allows),
                "Approved": partial(_stall, arguments, asks),
                "MAF alone, with its own approval": partial(_stall, arguments, mode="always_require"),
            }
            stalls = interleaved(contenders, 1 if tiny else 5)
            rows.append([form, *(f"{median(each) * 1e3:,.0f}" for each in stalls.values())])
    table(["The client gives", *contenders], rows)


def _stall(arguments, governance=None, mode="never_require"):
    loaded = []

    @tool(approval_mode=mode)
    def load(rows: list[Row]) -> None:
        loaded.append(len(rows))

    async def converse():
        client = ScriptedClient([Content.from_function_call("call_1", "load", arguments=arguments)])
        agent = Agent(client, tools=[load], middleware=[governance] if governance else [])
        session = AgentSession()
        for request in (await agent.run("Load them", session=session)).user_input_requests:
            if governance:
                yes = await governance.approve(request, approver="mia")
            else:
                yes = request.to_function_approval_response(True)
            await agent.run(Message("user", [yes]), session=session)

    longest = asyncio.run(longest_stall(converse()))
    require(len(loaded) == 1, "the tool did not run once")
    return longest
