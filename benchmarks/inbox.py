"""Milliseconds for the inbox's first page, with 100 requests open and with 10,000."""

import asyncio
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks.measure import interleaved, require, seconds, table
from maf_audit import AuditLog, Governance
from maf_audit.inbox.lists import PAGE
from tests.inbox.office import Office, policy
from tests.support.servers import Postgres

_AT_ONCE = 50


def run(folder, *, tiny, alone):
    sizes, rows = (_AT_ONCE, 2 * _AT_ONCE) if tiny else (100, 10_000), []
    for store in ["SQLite"] if alone else ["SQLite", "PostgreSQL"]:
        with ExitStack() as stack:
            loop = stack.enter_context(asyncio.Runner())
            postgres = stack.enter_context(Postgres()) if store == "PostgreSQL" else None
            contenders = {}
            for size in sizes:
                location = postgres.new_database() if postgres else folder / f"inbox-{size}.db"
                audit = stack.enter_context(AuditLog(location, key_file=folder / f"inbox-{store}-{size}.key"))
                office = Office(stack.enter_context(Governance(policy, audit, inbox=True)))
                loop.run(_open(office, size))
                contenders[size] = partial(_first_page, loop, office.visitor("mia"))
            times = interleaved(contenders, 2 if tiny else 101)
        small, large = (median(times[size]) for size in sizes)
        rows.append([store, f"{small * 1e3:.1f}", f"{large * 1e3:.1f}", f"{large / small:.2f}"])
    table(["Store", *(f"{size:,} open" for size in sizes), "Ratio"], rows)


async def _open(office, count):
    for _ in range(count // _AT_ONCE):
        await asyncio.gather(*(office.ask(900, note="Invoice 2291") for _ in range(_AT_ONCE)))
    require(len(await office.governance.requests()) == count, "not every request is open")


def _first_page(loop, visitor):
    def load():
        require(loop.run(visitor.get("/")).text.count("Invoice 2291") == PAGE, "the page is not full")

    return seconds(load)
