"""Wall time of a call whose rule reads `seen`, in µs, and as a multiple of a call whose rule does not."""

import asyncio
import gc
import os
from contextlib import ExitStack, closing
from functools import partial
from statistics import median

from agent_framework import Agent, AgentSession
from msgspec.structs import replace

from benchmarks.logs import new_run
from benchmarks.measure import interleaved, require, table
from benchmarks.overhead import sample
from benchmarks.workload import POLICY, Shop, governed
from maf_audit.evidence.facts import Remembered
from maf_audit.log.change import Change, PutRow
from maf_audit.log.journal import Journal
from maf_audit.log.schema import Table
from maf_audit.log.sealed import seal
from maf_audit.log.store import read_store
from maf_audit.state.memory_rows import Addition, row_key
from maf_audit.testing import ScriptedClient, call

SESSION = "measured"
VALUES = 100
READS = """\
default: allow
remember:
  - {id: blocked, tools: look_up, values: result}
rules:
  - id: small-refunds
    tools: refund
    when: arguments.amount <= 100 && !(arguments.order in seen.blocked) && seen.blocked.size() == 100
    decision: allow
  - {id: others, tools: refund, decision: deny}
"""
# Parallel calls in a run, concurrent runs, times that a sample repeats them, and samples.
WORK = ((1, 1, 50, 21), (20, 1, 5, 21), (1, 64, 2, 21))
TINY = ((2, 2, 1, 1),)


def run(folder, *, tiny, alone):
    others = 100 if tiny else 100_000
    rows = _compare("SQLite", folder / "remember.db", folder, others, tiny)
    if not alone:
        from tests.support.servers import Postgres

        with Postgres() as server:
            rows += _compare("PostgreSQL", server.new_database(), folder, others, tiny)
    table(["Store", "Calls a run", "Concurrent runs", "No remember", "Reads seen", "Ratio"], rows)


def _compare(store, log, folder, others, tiny):
    """Both policies use the one full log."""
    keys, rows = folder / "remember.key", []
    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())
        stack.callback(gc.unfreeze)
        with governed(log, keys, READS) as governance:
            runner.run(_look_up(governance))
        _fill(log, keys, others)
        governances = [stack.enter_context(governed(log, keys, policy)) for policy in (POLICY, READS)]
        for calls, runs, repeats, rounds in TINY if tiny else WORK:
            contenders = {
                each: partial(sample, runner, Shop([each], calls, SESSION), calls, runs, repeats)
                for each in governances
            }
            interleaved(contenders, 1)  # warm up
            plain, reading = interleaved(contenders, rounds).values()
            ratio = median(time / base for time, base in zip(reading, plain, strict=True))
            times = (f"{median(each) * 1e6:,.0f}" for each in (plain, reading))
            rows.append([store, calls, runs, *times, f"{ratio:.2f}"])
    with read_store(log) as reader:
        require(sum(1 for _ in reader.state_rows(Table.MEMORY)) == VALUES + others, "the log is not full")
    return rows


async def _look_up(governance):
    """Each value comes from a call of its own, so that a decision has the most records to name."""

    def look_up() -> str:
        return os.urandom(11).hex()

    for _ in range(VALUES):
        agent = Agent(ScriptedClient([call("look_up")]), tools=[look_up], middleware=[governance])
        await agent.run("Look it up", session=AgentSession(session_id=SESSION))


def _fill(log, keys, count):
    """Add `count` conversations, each with one sealed value in its list."""
    with closing(Journal(log, keys, timeout=600)) as journal:
        for done in range(0, count, 1000):
            records, effects = [], []
            for _ in range(min(1000, count - done)):
                added = Remembered("blocked", f"{os.urandom(16).hex()}/{'0' * 16}", 0)
                end = new_run()[2]
                end = replace(end, data=replace(end.data, remembered=(added,)))
                end, sealed = seal(journal.keys, end, {"seen.blocked": b'["order-0"]'})
                row = PutRow(
                    Table.MEMORY, row_key(added.key, 0), "added", Addition.made_by(end, added).encode()
                )
                records.append(end)
                effects += row, *sealed
            journal.write_blocking(Change(records, effects))
