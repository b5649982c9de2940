"""What `record:` adds to a run of one call, how long `forget` takes, and how long a worker waits for it."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from statistics import median

from benchmarks.measure import interleaved, percentile, require, seconds, table
from benchmarks.workload import POLICY, Shop, tracing
from maf_audit import Governance, Rules
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, Host
from maf_audit.evidence.site import untraced
from maf_audit.log.change import Change
from maf_audit.log.journal import Journal
from maf_audit.log.sealed import seal
from tests.support.cli import maf_audit

_ENTRIES = {
    "nothing": "[]",
    "two clear": "[{tools: refund, clear: [order, amount]}]",
    "two sealed": "[{tools: refund, sealed: [order, amount]}]",
}
_PER_USER = 100


def run(folder, *, tiny, alone):
    with ExitStack() as stack:
        provider, runner, shops = stack.enter_context(tracing()), stack.enter_context(asyncio.Runner()), {}
        for name, entries in _ENTRIES.items():
            policy, log = Rules(f"{POLICY}record: {entries}"), folder / f"record {name}.db"
            shops[name] = Shop([stack.enter_context(Governance(policy, log, tracer_provider=provider))])
        rounds = 2 if tiny else 300
        times = interleaved({name: partial(_one_run, runner, shop) for name, shop in shops.items()}, rounds)
        require(all(shop.refunds == rounds for shop in shops.values()), "a call did not run")
    table(
        ["Recorded", "Run, ms", "CPU, ms"],
        [
            [name, *(f"{median(each) * 1e3:.2f}" for each in zip(*both, strict=True))]
            for name, both in times.items()
        ],
    )
    sizes = (200,) if tiny else (10_000, 100_000)
    table(["Sealed values", "`forget`, s"], [[f"{size:,}", f"{_forget(folder, size):.2f}"] for size in sizes])
    if not alone:
        from tests.support.servers import Postgres

        with Postgres() as server:
            key_file = folder / "forget.key"
            rows = [_forget_beside_a_writer(server.new_database(), key_file, size) for size in sizes]
        table(["PostgreSQL, MB sealed", "`forget`, s", "A write's median, ms", "p99", "Longest"], rows)


def _one_run(runner, shop):
    async def timed():
        began, cpu = time.perf_counter(), time.process_time()
        await shop.run()
        return time.perf_counter() - began, time.process_time() - cpu

    return runner.run(timed())


def _fill(journal, size, value):
    for user in range(size // _PER_USER):
        record = untraced(Event.TOOL_DENIED, Facts(host=Host("host", user=f"user-{user}"), gaps={}))
        record, rows = seal(journal.keys, record, {f"recorded.{n}": value for n in range(_PER_USER)})
        journal.queue(Change([record], rows))
        if user % 20 == 0:
            journal.flush()
    journal.flush()


def _erase(log, *options):
    done = maf_audit("forget", "--user", "user-1", "--actor", "benchmark", "--log", log, *options)
    require(done.code == 0 and f"Erased {_PER_USER} " in done.out, f"it printed {done.out} {done.err}")


def _forget(folder, size):
    log = folder / f"sealed {size}.db"
    with closing(Journal(log, timeout=600)) as journal:
        _fill(journal, size, b'"DE89370400440532013000"')
    return seconds(partial(_erase, log))


def _forget_beside_a_writer(log, key_file, size):
    """The writer seals a value every 20 ms. The other values have 10 KB each."""
    waits = []
    with closing(Journal(log, key_file, timeout=600)) as journal, ThreadPoolExecutor(1) as pool:
        _fill(journal, size, b'"' + b"x" * 10_000 + b'"')
        erasing = pool.submit(seconds, partial(_erase, log, "--key-file", key_file))
        while not erasing.done():
            record = untraced(Event.TOOL_DENIED, Facts(gaps={}))
            record, rows = seal(journal.keys, record, {"recorded.n": b"1"})
            journal.queue(Change([record], rows))
            waits.append(seconds(journal.flush))
            time.sleep(0.02)
    milliseconds = (f"{wait * 1e3:.0f}" for wait in (median(waits), percentile(waits, 0.99), max(waits)))
    return [f"{size // 100:,}", f"{erasing.result():.1f}", *milliseconds]
