"""The event loop's longest stall, in ms, while a run waits for a log that another connection has locked."""

import asyncio
from contextlib import ExitStack

from benchmarks.measure import longest_stall, require, table
from benchmarks.workload import Shop, governed
from tests.support.stores import write_lock


def run(folder, *, tiny, alone):
    logs, held, rows = {"SQLite": folder / "loop.db"}, 0.2 if tiny else 2, []
    with ExitStack() as stack:
        if not alone:
            from tests.support.servers import Postgres

            logs["PostgreSQL"] = stack.enter_context(Postgres()).new_database()
        for name, log in logs.items():
            with governed(log, folder / "loop.key") as governance:
                stall = asyncio.run(_stall_while_locked(Shop([governance]), log, held))
            rows.append([name, f"{held * 1e3:,.0f}", f"{stall * 1e3:.1f}"])
    table(["Store", "Locked for", "Longest stall"], rows)


async def _stall_while_locked(shop, log, held):
    await shop.run()
    with write_lock(log):
        waiting = asyncio.ensure_future(shop.run())
        longest = await longest_stall(asyncio.sleep(held))
        require(shop.refunds == 1, "the run did not wait for the log")
    await waiting
    return longest
