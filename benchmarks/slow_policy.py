"""Milliseconds for a run of ten parallel calls, under a policy that takes 100 ms for each."""

import asyncio
import gc
import time
from statistics import median

from benchmarks.measure import table
from benchmarks.overhead import sample
from benchmarks.workload import Shop, tracing
from maf_audit import Decision, Governance

_CALLS, _THINKS = 10, 0.1


async def _awaits(call):
    await asyncio.sleep(_THINKS)
    return Decision.allow()


def _blocks(call):
    time.sleep(_THINKS)
    return Decision.allow()


def run(folder, *, tiny, alone):
    rounds, rows = 1 if tiny else 11, []
    for name, policy in (("`async def`", _awaits), ("`def`", _blocks)):
        with (
            tracing() as provider,
            asyncio.Runner() as runner,
            Governance(policy, folder / "slow policy.db", tracer_provider=provider) as governance,
        ):
            shop = Shop([governance], _CALLS)
            times = [sample(runner, shop, _CALLS, 1, 1) * _CALLS for _ in range(rounds)]
        rows.append([name, f"{median(times) * 1e3:,.0f}"])
    gc.unfreeze()
    table(["Policy", "Run"], rows)
