"""Wall time of a call under a limit, in µs, and as a multiple of a call with none."""

import asyncio
import gc
from contextlib import ExitStack, closing
from datetime import datetime
from functools import partial
from statistics import median

from msgspec.structs import replace

from benchmarks.logs import new_run
from benchmarks.measure import interleaved, require, table
from benchmarks.overhead import sample
from benchmarks.workload import POLICY, Shop, governed
from maf_audit.evidence.events import Event
from maf_audit.evidence.record import decode
from maf_audit.evidence.stamps import now
from maf_audit.log.change import Change
from maf_audit.log.journal import Journal
from maf_audit.log.store import read_store
from maf_audit.review.verify import verify_log
from maf_audit.state.limits import amount_of

LIMITED = (
    POLICY
    + """\
limits:
  - {id: cap, tools: refund, sum: arguments.amount, per: [identity.agent], window: 24h, max: 1000000000}
"""
)
# Parallel calls in a run, concurrent runs, times that a sample repeats them, and samples. All are on one key.
WORK = ((1, 1, 100, 21), (20, 1, 10, 21), (1, 64, 3, 21))
TINY = ((2, 2, 1, 1),)


def run(folder, *, tiny, alone):
    earlier = 100 if tiny else 100_000
    rows = _compare("SQLite", lambda name: folder / f"limits-{name}.db", folder, earlier, tiny)
    if not alone:
        from tests.support.servers import Postgres

        with Postgres() as server:
            rows += _compare("PostgreSQL", lambda _: server.new_database(), folder, earlier, tiny)
    full = f"With {earlier:,} in the window"
    table(["Store", "Calls a run", "Concurrent runs", "No limit", "A limit", "Ratio", full, "Ratio"], rows)


def _compare(store, new_log, folder, earlier, tiny):
    logs = {name: new_log(name) for name in ("none", "empty", "full")}
    keys, rows = folder / "limits.key", []
    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())
        stack.callback(gc.unfreeze)
        with governed(logs["full"], keys, LIMITED) as governance:
            sample(runner, Shop([governance]), 1, 1, 1)
        _fill(logs["full"], keys, earlier - 1)
        governances = {
            name: stack.enter_context(governed(log, keys, POLICY if name == "none" else LIMITED))
            for name, log in logs.items()
        }
        for calls, runs, repeats, rounds in TINY if tiny else WORK:
            contenders = {
                name: partial(sample, runner, Shop([governance], calls), calls, runs, repeats)
                for name, governance in governances.items()
            }
            interleaved(contenders, 1)  # warm up
            none, *limited = interleaved(contenders, rounds).values()
            rows.append([store, calls, runs, f"{median(none) * 1e6:,.0f}"])
            for times in limited:
                ratio = median(time / base for time, base in zip(times, none, strict=True))
                rows[-1] += f"{median(times) * 1e6:,.0f}", f"{ratio:.2f}"
    require(verify_log(logs["empty"]).ok, "the log fails verification")
    require(_shares(logs["full"]) == (1, _shares(logs["empty"])[1] + earlier), "calls went uncounted")
    return rows


def _fill(log, keys, count):
    """Add `count` starts on the key of the one that is there."""
    with read_store(log) as store:
        [(_, body)] = store.rows("body", "event = ?", [Event.TOOL_STARTED.value])
    shares = decode(body).data.limits
    with closing(Journal(log, keys, timeout=600)) as journal:
        for done in range(0, count, 1000):
            starts = (new_run()[1] for _ in range(min(1000, count - done)))
            for start in (
                replace(each, time=now(), data=replace(each.data, limits=shares)) for each in starts
            ):
                journal.queue(
                    Change(
                        [start],
                        [
                            amount_of(share, datetime.fromisoformat(start.time), start.id)
                            for share in start.data.limits
                        ],
                    )
                )
            journal.flush()


def _shares(log):
    with read_store(log) as store:
        return tuple(store.database.execute("SELECT count(DISTINCT key), count(*) FROM maf_audit_shares")[0])
