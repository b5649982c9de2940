"""Processes that do nothing but write runs to one log: records a second, and p99 of a commit in ms."""

import asyncio
import os
import time
from contextlib import ExitStack, closing
from functools import partial
from multiprocessing import get_context
from statistics import median

from benchmarks.logs import RUN, appending, new_run
from benchmarks.measure import interleaved, percentile, processes, require, table
from maf_audit.log.journal import Journal
from maf_audit.review.verify import verify_log

_WAITING = (1, 32)  # concurrent runs in each process


def run(folder, *, tiny, alone):
    stores = {"SQLite": lambda: folder / f"writers-{os.urandom(4).hex()}.db"}
    rows, runs = [], 64 if tiny else 5120
    with ExitStack() as stack:
        if not alone:
            from tests.support.servers import Postgres

            stores["PostgreSQL"] = stack.enter_context(Postgres()).new_database
        manager = stack.enter_context(get_context("spawn").Manager())
        for count in (2,) if tiny else (1, 2, 4, 8):
            with processes(count) as pool:
                sample = partial(_sample, pool, manager.Barrier(count), folder / "writers.key", runs // count)
                contenders = {
                    f"{name}, {waiting} at once": partial(sample, new_log, waiting)
                    for name, new_log in stores.items()
                    for waiting in _WAITING
                }
                results = interleaved(contenders, 1 if tiny else 3).values()
            medians = (map(median, zip(*each, strict=True)) for each in results)
            rows.append([count, *(f"{rate:,.0f} / {p99 * 1e3:.0f}" for rate, p99 in medians)])
    table(["Processes", *contenders], rows)


def _sample(pool, barrier, key_file, runs, new_log, waiting):
    log = new_log()
    writers = [pool.submit(_write, log, key_file, barrier, runs, waiting) for _ in range(barrier.parties)]
    times, waits = zip(*(writer.result() for writer in writers), strict=True)
    result = verify_log(log)
    require(result.ok and result.records == RUN * runs * barrier.parties, "the log is not whole")
    return result.records / max(times), percentile([wait for each in waits for wait in each], 0.99)


def _write(log, key_file, barrier, runs, waiting):
    work, waits = [appending(new_run()) for _ in range(runs)], []

    async def drain(journal):
        while work:
            began = time.perf_counter()
            await journal.commit(work.pop())
            waits.append(time.perf_counter() - began)

    async def together(journal):
        began = time.perf_counter()
        await asyncio.gather(*(drain(journal) for _ in range(waiting)))
        return time.perf_counter() - began

    with closing(Journal(log, key_file, timeout=60)) as journal:
        barrier.wait(120)
        return asyncio.run(together(journal)), waits
