"""Large logs, made of copies of one real run. Each copy has IDs of its own, as random as the original's."""

import asyncio
import os
import re
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

from benchmarks.workload import POLICY, Shop, governed
from maf_audit.evidence.record import decode, new_id
from maf_audit.log.change import Change
from maf_audit.log.journal import Journal
from maf_audit.log.store import read_store

RUN = 4
"""Records in a run of one call."""
RECORD = "record: [{tools: refund, clear: [order, amount]}]\n"
_IDS = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<=[\"_-])[0-9a-f]{16,32}(?=\")")


@cache
def _original(recording):
    async def run(governance):
        await Shop([governance]).run()

    with tempfile.TemporaryDirectory() as folder:
        with governed(log := Path(folder) / "audit.db", policy=POLICY + RECORD * recording) as governance:
            asyncio.run(run(governance))
        with read_store(log) as store:
            return b"\n".join(body for _, body in store.rows("body", start=1))


def new_run(recording=False):
    """The records of one more run."""
    renamed = {}

    def rename(match):
        old = match[0]
        if old not in renamed:
            ordered = old[13:15] == b"-7"
            renamed[old] = (new_id() if ordered else os.urandom(len(old) // 2).hex()).encode()
        return renamed[old]

    return [decode(body) for body in _IDS.sub(rename, _original(recording)).split(b"\n")]


@cache
def log_of(folder, records, recording=False):
    """The path of a log with that many records, and some of its call IDs."""
    path, call_ids = folder / f"log-{records}{'-recording' * recording}.db", []
    with closing(Journal(path, timeout=600)) as journal:
        for done in range(0, records, 1000):
            batch = [record for _ in range(min(1000, records - done) // RUN) for record in new_run(recording)]
            call_ids.append(batch[1].data.correlation.call_id)
            journal.write_blocking(Change(batch))
    return path, call_ids
