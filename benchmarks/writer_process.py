"""One process of `writers`. It runs under the released commit too, so it imports nothing from here.

For each line of input it opens a log and says so, waits for another line, writes, and prints its times.
"""

import asyncio
import json
import sys
import time
from contextlib import closing
from pathlib import Path

from maf_audit.evidence.record import decode
from maf_audit.log.change import Change
from maf_audit.log.journal import Journal


async def _write(journal, runs, waiting):
    waits = []

    async def drain():
        while runs:
            began = time.perf_counter()
            await journal.write(Change(runs.pop()))
            waits.append(time.perf_counter() - began)

    began = time.perf_counter()
    await asyncio.gather(*(drain() for _ in range(waiting)))
    return time.perf_counter() - began, waits


if __name__ == "__main__":
    for line in sys.stdin:
        log, key_file, runs_file, waiting = json.loads(line)
        runs = [
            [decode(body) for body in run.split(b"\t")] for run in Path(runs_file).read_bytes().splitlines()
        ]
        with closing(Journal(log, key_file, timeout=60)) as journal:
            print("ready", flush=True)
            sys.stdin.readline()
            times = asyncio.run(_write(journal, runs, waiting))
        print(json.dumps(times), flush=True)
