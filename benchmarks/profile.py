"""Where the time added to a call goes, in µs. Each column adds one layer, and they sum to about the whole."""

import asyncio
import gc
import time
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from statistics import median
from unittest import mock

from agent_framework import agent_middleware, chat_middleware, function_middleware
from opentelemetry.trace import NoOpTracerProvider

from benchmarks.measure import interleaved, table
from benchmarks.overhead import TINY, WORK, sample
from benchmarks.workload import POLICY, Shop, governed
from maf_audit import Governance, Rules


def run(folder, *, tiny, alone):
    rows = []
    for calls, runs, repeats, rounds in TINY if tiny else WORK:
        with ExitStack() as stack:
            log = folder / f"profile-{calls}-{runs}.db"
            untraced = stack.enter_context(
                Governance(Rules(POLICY), log, tracer_provider=NoOpTracerProvider())
            )
            layers = {
                "bare": [],
                "MAF's middleware": _empty_middleware(),
                "Our checks and records": [_without_log(stack, untraced)],
                "SDK spans": [_without_log(stack, stack.enter_context(governed(log)))],
                "Waiting for the log": [stack.enter_context(governed(log))],
            }
            runner = stack.enter_context(asyncio.Runner())
            stack.callback(gc.unfreeze)
            contenders = {
                name: partial(_timed, runner, Shop(each, calls), calls, runs, repeats)
                for name, each in layers.items()
            }
            samples = list(interleaved(contenders, rounds).values())
        steps = [_medians(after, before) for before, after in pairwise(samples)]
        rows.append([calls, runs, *(f"{wall * 1e6:,.0f}" for wall, _ in steps), f"{steps[-1][1] * 1e6:,.0f}"])
    table(["Calls a run", "Concurrent runs", *list(layers)[1:], "Of that, the writer's CPU"], rows)


def _medians(after, before):
    differences = ([a - b for a, b in zip(*pair, strict=True)] for pair in zip(after, before, strict=True))
    return [median(column) for column in zip(*differences, strict=True)]


def _timed(runner, shop, calls, runs, repeats):
    """Wall time, and the CPU time of other threads."""
    elsewhere = time.process_time() - time.thread_time()
    wall = sample(runner, shop, calls, runs, repeats)
    return wall, (time.process_time() - time.thread_time() - elsewhere) / shop.refunds


def _empty_middleware():
    """As many as maf-audit adds."""

    def empty():
        async def middleware(context, call_next):
            await call_next()

        return middleware

    kinds = (agent_middleware, chat_middleware, function_middleware)
    return [kind(empty()) for kind in kinds]


def _without_log(stack, governance):
    async def write(change):
        return True

    stack.enter_context(
        mock.patch.multiple(governance.audit._journal, write=write, queue=lambda change: None)
    )
    return governance
