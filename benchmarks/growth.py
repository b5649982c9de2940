"""Milliseconds for one operation on a log, and on one that is ten times as large."""

import random
from contextlib import ExitStack, closing
from functools import partial
from statistics import median

from benchmarks.logs import log_of, new_run
from benchmarks.measure import interleaved, require, seconds, table
from maf_audit.log.change import Change
from maf_audit.log.journal import Journal
from tests.support.cli import maf_audit

_APPENDS = 200  # in a sample, so that it holds a few WAL checkpoints


def run(folder, *, tiny, alone):
    sizes = (200, 2000) if tiny else (100_000, 1_000_000)
    logs = {size: log_of(folder, size) for size in sizes}
    commands = {"explain": [], "prove": ["--output", folder / "proof.json"]}
    samples = {
        name: interleaved(
            {size: partial(_command, name, more, *logs[size]) for size in sizes}, 2 if tiny else 51
        )
        for name, more in commands.items()
    }
    samples["list --last 10"] = interleaved(
        {size: partial(_last, logs[size][0]) for size in sizes}, 2 if tiny else 51
    )
    with ExitStack() as stack:
        journals = {size: stack.enter_context(closing(Journal(logs[size][0]))) for size in sizes}
        samples["append a run"] = interleaved(
            {size: partial(_append, journals[size]) for size in sizes}, 1 if tiny else 11
        )
    rows = []
    for name, times in samples.items():
        small, large = (median(times[size]) for size in sizes)
        rows.append([name, f"{small * 1e3:.2f}", f"{large * 1e3:.2f}", f"{large / small:.2f}"])
    table(["Operation", *(f"{size:,} records" for size in sizes), "Ratio"], rows)


def _command(name, more, path, call_ids):
    arguments = (name, random.choice(call_ids), "--log", path, *more)
    return seconds(lambda: require(maf_audit(*arguments).code == 0, f"{name} failed"))


def _last(path):
    return seconds(lambda: require(maf_audit("list", "--last", "10", "--log", path).code == 0, "list failed"))


def _append(journal):
    runs = [Change(new_run()) for _ in range(_APPENDS)]
    return sum(seconds(journal.write_blocking, change) for change in runs) / _APPENDS
