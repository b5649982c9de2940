"""Calls of our own functions, and system calls, for each tool call. The machine's noise does not move these.

System calls are counted with `strace`, if it is installed, and a bare agent's are taken off.
"""

import asyncio
import shutil
import subprocess
import sys
import threading
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import maf_audit
from benchmarks.measure import table
from benchmarks.workload import Shop, governed

_OURS = str(Path(maf_audit.__file__).parent)
_WARM_UP = 5


def run(folder, *, tiny, alone):
    runs = 2 if tiny else 200
    rows = []
    for calls in (1, 20):
        functions = sum(function_calls(folder / f"counts-{calls}.db", calls, runs).values())
        system = "-"
        if shutil.which("strace") and not tiny:
            added = _system_calls(folder, calls, runs, "governed") - _system_calls(
                folder, calls, runs, "bare"
            )
            system = f"{added / runs / calls:.1f}"
        rows.append([calls, f"{functions / runs / calls:.0f}", system])
    table(["Calls a run", "Our functions", "System calls"], rows)


def function_calls(log, calls, runs):
    """By function, on every thread. A coroutine or a generator counts again each time that it goes on."""
    counts = Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(_OURS):
            counts[frame.f_code] += 1

    threading.setprofile(count)
    try:
        with governed(log) as governance:
            shop = Shop([governance], calls)
            asyncio.run(_work(shop, _WARM_UP))
            counts.clear()
            sys.setprofile(count)
            asyncio.run(_work(shop, runs))
            return counts.copy()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def _system_calls(folder, calls, runs, agent):
    """The difference between two processes leaves out their starting and closing."""
    totals = []
    for count in (_WARM_UP, _WARM_UP + runs):
        name = folder / f"{agent}-{calls}-{count}"
        child = [sys.executable, "-m", __name__, agent, f"{name}.db", str(calls), str(count)]
        subprocess.run(["strace", "-f", "-c", "-U", "calls", "-o", name, *child], check=True)
        totals.append(int(name.read_text().split()[-2]))
    return totals[1] - totals[0]


async def _work(shop, runs):
    for _ in range(runs):
        await shop.run()


if __name__ == "__main__":
    agent, log, calls, runs = sys.argv[1:]
    with governed(log) if agent == "governed" else nullcontext() as governance:
        asyncio.run(_work(Shop([governance] if governance else [], int(calls)), int(runs)))
