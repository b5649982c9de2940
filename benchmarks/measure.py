"""Comparing fairly on a noisy machine, and printing the result."""

import asyncio
import multiprocessing
import random
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MIB = 2**20


def interleaved(contenders, rounds):
    """Each contender's results. They take turns in shuffled order, so that a slow spell hits them alike."""
    names, shuffle = list(contenders), random.Random(0).shuffle
    results = {name: [] for name in names}
    for _ in range(rounds):
        shuffle(names)
        for name in names:
            results[name].append(contenders[name]())
    return results


def seconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


async def longest_stall(work):
    """The most seconds by which a task that wakes every millisecond is late, until `work` is done."""
    task, longest, last = asyncio.ensure_future(work), 0, time.perf_counter()
    while not task.done():
        await asyncio.sleep(0.001)
        longest, last = max(longest, time.perf_counter() - last - 0.001), time.perf_counter()
    task.result()
    return longest


def percentile(values, share):
    return sorted(values)[min(len(values) - 1, int(len(values) * share))]


def processes(count):
    """Fresh interpreters, which inherit neither memory nor threads."""
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def apart(function, *arguments):
    with processes(1) as pool:
        return pool.submit(function, *arguments).result()


def peak_memory():
    """The most bytes that this process has had resident."""
    if sys.platform == "linux":  # where ru_maxrss starts from the parent's
        return _status("VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def own_memory():
    """Without the pages of files, which Linux may drop in a long run and so hide a leak."""
    return _status("RssAnon") + _status("VmSwap") if sys.platform == "linux" else peak_memory()


def _status(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def require(condition, problem):
    """A benchmark that skipped its work would look fast."""
    if not condition:
        raise RuntimeError(f"The benchmark is void: {problem}")


def table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
