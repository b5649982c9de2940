"""Wall time added to a tool call over a bare agent, in µs, and ours as a multiple of each other's."""

import asyncio
import gc
import time
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks.floor import floor
from benchmarks.measure import interleaved, require, table
from benchmarks.workload import Shop, governed
from maf_audit.review.verify import verify_log

# Parallel calls in a run, concurrent runs, times that a sample repeats them, and samples.
# A sample is long enough to include what happens now and then, such as a WAL checkpoint.
WORK = ((1, 1, 100, 31), (20, 1, 10, 31), (1, 64, 3, 31), (20, 64, 1, 11))
TINY = ((1, 1, 2, 1), (3, 2, 1, 1))


def run(folder, *, tiny, alone):
    times, ratios = [], []
    for calls, runs, repeats, rounds in TINY if tiny else WORK:
        samples = _compare(folder / f"overhead-{calls}-{runs}", calls, runs, repeats, rounds, alone)
        bare = samples.pop("bare agent")
        added = {
            name: median(time - base for time, base in zip(each, bare, strict=True))
            for name, each in samples.items()
        }
        times.append([calls, runs, *(f"{each * 1e6:,.0f}" for each in (median(bare), *added.values()))])
        ours = added.pop("maf-audit")
        ratios.append([calls, runs, *(f"{ours / each:.2f}" for each in added.values())])
    work = ["Calls a run", "Concurrent runs"]
    table([*work, "Bare agent", *(f"+ {name}" for name in samples)], times)
    table([*work, *(f"Against {name}" for name in added)], ratios)


def _compare(folder, calls, runs, repeats, rounds, alone):
    """Seconds for each call, by contender and round."""
    folder.mkdir()
    with ExitStack() as stack:
        middleware = {"bare agent": [], "maf-audit": [stack.enter_context(governed(folder / "audit.db"))]}
        if not alone:
            from benchmarks import peer

            middleware["AGT policy engine"] = peer.policy_engine(folder / "engine.jsonl")
            middleware["AGT allow-list"] = peer.allow_list(folder / "list.jsonl")
        middleware["floor"] = [stack.enter_context(floor(folder / "floor.db"))]
        runner = stack.enter_context(asyncio.Runner())
        contenders = {
            name: partial(sample, runner, Shop(each, calls), calls, runs, repeats)
            for name, each in middleware.items()
        }
        stack.callback(gc.unfreeze)
        interleaved(contenders, 1)  # warm up
        samples = interleaved(contenders, rounds)
    result = verify_log(folder / "audit.db")
    records = 1 + (rounds + 1) * repeats * runs * (2 + 2 * calls)  # the policy, then starts and ends
    require(result.ok and result.records == records, "the log is not whole")
    return samples


def sample(runner, shop, calls, runs, repeats):
    async def work():
        began = time.perf_counter()
        for _ in range(repeats):
            await asyncio.gather(*(shop.run() for _ in range(runs)))
        return time.perf_counter() - began

    gc.collect()
    gc.freeze()  # so that nobody pays for collecting around what another contender keeps
    shop.refunds = 0
    elapsed = runner.run(work())
    require(shop.refunds == calls * runs * repeats, "some calls did not reach the tool")
    return elapsed / shop.refunds
