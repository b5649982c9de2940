"""Milliseconds for the inbox's first page and for a search, with 100 requests open and with 10,000."""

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
            pages, searches = {}, {}
            for size in sizes:
                location = postgres.new_database() if postgres else folder / f"inbox-{size}.db"
                audit = stack.enter_context(AuditLog(location, key_file=folder / f"inbox-{store}-{size}.key"))
                office = Office(stack.enter_context(Governance(policy, audit, inbox=True)))
                loop.run(_open(office, size))
                pages[size] = partial(_first_page, loop, office.visitor("mia"))
                searches[size] = partial(_search, loop, office.visitor("mia"), size)
            for name, contenders, rounds in (("First page", pages, 101), ("Search", searches, 11)):
                times = interleaved(contenders, 2 if tiny else rounds)
                small, large = (median(times[size]) for size in sizes)
                rows.append([store, name, f"{small * 1e3:.1f}", f"{large * 1e3:.1f}", f"{large / small:.2f}"])
    table(["Store", "Page", *(f"{size:,} open" for size in sizes), "Ratio"], rows)


async def _open(office, count):
    for first in range(0, count, _AT_ONCE):
        notes = [f"Invoice 2291, claim C-{number:05}" for number in range(first, first + _AT_ONCE)]
        await asyncio.gather(*(office.ask(900, note=note) for note in notes))
    require(len(await office.governance.requests()) == count, "not every request is open")


def _first_page(loop, visitor):
    def load():
        require(loop.run(visitor.get("/")).text.count("Invoice 2291") == PAGE, "the page is not full")

    return seconds(load)


def _search(loop, visitor, size):
    def load():
        page = loop.run(visitor.get("/", params={"q": f"c-{size - 1:05}"})).text
        require(f"Searched all {size:,}" in page and page.count("Invoice 2291") == 1, "the search went wrong")

    return seconds(load)
