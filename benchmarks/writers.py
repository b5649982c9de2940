"""Processes that do nothing but write runs to one log, beside the released commit doing the same."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks.logs import RUN, new_run
from benchmarks.measure import interleaved, percentile, require, table
from maf_audit.evidence.record import encode
from maf_audit.review.verify import verify_log

_WAITING = (1, 32)  # concurrent runs in each process
_SCRIPT = Path(__file__).with_name("writer_process.py")


def run(folder, *, tiny, alone):
    stores = {"SQLite": lambda: str(folder / f"writers-{os.urandom(4).hex()}.db")}
    pythons = {"now": sys.executable}
    rows, runs = [], 64 if tiny else 5120
    with ExitStack() as stack:
        if not alone:
            from tests.support import released
            from tests.support.servers import Postgres

            stores["PostgreSQL"] = stack.enter_context(Postgres()).new_database
            pythons["released"] = released.python(max(released.COMMITS))
        for count in (2,) if tiny else (1, 2, 4, 8):
            for number in range(count):
                lines = (b"\t".join(map(encode, new_run())) for _ in range(runs // count))
                (folder / f"runs-{number}").write_bytes(b"\n".join(lines))
            with ExitStack() as started:
                fleets = {
                    name: [started.enter_context(_start(python)) for _ in range(count)]
                    for name, python in pythons.items()
                }
                for store, waiting in product(stores, _WAITING):
                    contenders = {
                        name: partial(_sample, fleet, folder, stores[store], waiting, runs)
                        for name, fleet in fleets.items()
                    }
                    results = interleaved(contenders, 1 if tiny else 3).values()
                    medians = [list(map(median, zip(*each, strict=True))) for each in results]
                    cells = [f"{rate:,.0f} / {p99 * 1e3:.0f}" for rate, p99 in medians]
                    ratios = [f"{medians[0][0] / rate:.2f}" for rate, _ in medians[1:]]
                    rows.append([store, count, waiting, *cells, *ratios])
    columns = [f"Records a second / p99 in ms, {name}" for name in pythons]
    table(["Store", "Processes", "At once", *columns, *["Ratio"] * (len(pythons) - 1)], sorted(rows))


def _start(python):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1, "text": True}
    return subprocess.Popen([python, "-I", _SCRIPT], **pipes)


def _sample(fleet, folder, new_log, waiting, runs):
    log, key_file = new_log(), str(folder / "writers.key")
    for number, process in enumerate(fleet):
        print(json.dumps([log, key_file, str(folder / f"runs-{number}"), waiting]), file=process.stdin)
    require(all(process.stdout.readline() for process in fleet), "a writer did not start")
    for process in fleet:
        print("go", file=process.stdin)
    times, waits = zip(*(json.loads(process.stdout.readline()) for process in fleet), strict=True)
    result = verify_log(log)
    require(result.ok and result.records == RUN * runs, "the log is not whole")
    return result.records / max(times), percentile([wait for each in waits for wait in each], 0.99)
