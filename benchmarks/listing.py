"""Milliseconds for the first page of one tenant's and one role's requests, with few open and with many."""

import asyncio
from contextlib import ExitStack
from functools import partial
from statistics import median

from agent_framework import Agent, AgentSession

from benchmarks.measure import interleaved, require, seconds, table
from maf_audit import AuditLog, Governance, Rules
from maf_audit.testing import ScriptedClient, call

_PAGE, _BATCH = 25, 50
_POLICY = Rules("""
default: deny
rules:
  - {id: odd, tools: pay, when: arguments.odd, decision: require_approval, approvers: {role: legal}}
  - {id: even, tools: pay, decision: require_approval, approvers: {role: manager, count: 2}}
""")


def run(folder, *, tiny, alone):
    sizes, rows = (100, 150 if tiny else 10_000), []
    with ExitStack() as stack:
        stores = {"SQLite": lambda size: folder / f"listing-{size}.db"}
        if not alone:
            from tests.support.servers import Postgres

            server = stack.enter_context(Postgres())
            stores["PostgreSQL"] = lambda _: server.new_database()
        for store, new_log in stores.items():
            desks = {size: _filled(stack, folder, new_log(size), size) for size in sizes}
            for whose, tenant in (("nearly all", "large"), ("the newest 50", "small")):
                pages = {size: partial(_page, desks[size], tenant) for size in sizes}
                times = interleaved(pages, 2 if tiny else 101)
                few, many = (median(times[size]) for size in sizes)
                rows.append([store, whose, f"{few * 1e3:.1f}", f"{many * 1e3:.1f}", f"{many / few:.2f}"])
    table(["Store", "The tenant has", *(f"{size:,} open" for size in sizes), "Ratio"], rows)


def pay(amount: int, odd: bool) -> str:
    return "paid"


def _filled(stack, folder, location, size):
    log = stack.enter_context(AuditLog(location, key_file=folder / "listing.key"))
    governance = stack.enter_context(Governance(_POLICY, log, inbox=True))
    for made in range(_BATCH, size + 1, _BATCH):
        client = ScriptedClient([[call("pay", amount=n, odd=n % 2 == 1) for n in range(_BATCH)]])
        agent = Agent(client=client, tools=[pay], middleware=[governance])
        with governance.scope(tenant="small" if made == size else "large", user="anna"):
            asyncio.run(_ask(agent))
    return governance


async def _ask(agent):
    result = await agent.run("Pay them", session=AgentSession())
    require(len(result.user_input_requests) == _BATCH, "a call did not pause")


def _page(governance, tenant):
    def read():
        found = asyncio.run(governance.requests(tenant=tenant, role=["manager", "clerk"], limit=_PAGE))
        require(len(found) == _PAGE and all(each.arguments for each in found), "the page is not whole")

    return seconds(read)
