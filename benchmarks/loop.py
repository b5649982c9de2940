"""The event loop's longest stall, in ms, while a run waits for a log that another connection has locked."""

import asyncio
import time
from contextlib import ExitStack

from benchmarks.measure import require, table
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
                stall = asyncio.run(_longest_stall(Shop([governance]), log, held))
            rows.append([name, f"{held * 1e3:,.0f}", f"{stall * 1e3:.1f}"])
    table(["Store", "Locked for", "Longest stall"], rows)


async def _longest_stall(shop, log, held):
    await shop.run()
    longest = 0
    with write_lock(log):
        waiting = asyncio.ensure_future(shop.run())
        began = last = time.perf_counter()
        while last < began + held:
            await asyncio.sleep(0.001)
            longest, last = max(longest, time.perf_counter() - last - 0.001), time.perf_counter()
        require(shop.refunds == 1, "the run did not wait for the log")
    await waiting
    return longest
