"""Memory in MiB over many runs, each with a session of its own. One in ten is a stream left unread."""

import asyncio

from benchmarks.measure import MIB, apart, own_memory, require, table
from benchmarks.workload import Shop, governed
from maf_audit.log.store import read_store

_AT_ONCE = 10


def run(folder, *, tiny, alone):
    warm_up, calls = (20, 40) if tiny else (10_000, 200_000)
    before, after = apart(_measure, folder / "memory.db", warm_up, calls)
    with read_store(folder / "memory.db") as store:
        ends = store.rows("body", "event = 'run.finished'")
        abandoned = sum(b'"status":"abandoned"' in body for _, body in ends)
    require(abandoned == (warm_up + calls) // _AT_ONCE, "some streams were not abandoned")
    table(
        [f"After {warm_up:,} calls", f"After {calls:,} more", "Growth"],
        [[f"{size / MIB:.1f}" for size in (before, after, after - before)]],
    )


def _measure(log, *stages):
    async def abandon(shop):
        async for update in shop.run(stream=True):
            if update.role == "tool":
                return

    async def work(shop):
        sizes = []
        for calls in stages:
            for _ in range(calls // _AT_ONCE):
                await asyncio.gather(abandon(shop), *(shop.run() for _ in range(_AT_ONCE - 1)))
            sizes.append(own_memory())
        require(shop.refunds == sum(stages), "some calls did not reach the tool")
        return sizes

    with governed(log) as governance:
        return asyncio.run(work(Shop([governance])))
