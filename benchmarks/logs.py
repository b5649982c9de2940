"""Large logs, made of copies of one real run. Each copy has IDs of its own, as random as the original's."""

import asyncio
import os
import re
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from benchmarks.workload import POLICY, Shop, governed
from maf_audit import Rules
from maf_audit.evidence.facts import PolicyText
from maf_audit.evidence.record import decode, encode
from maf_audit.evidence.stamps import new_id
from maf_audit.log.change import Change
from maf_audit.log.journal import Journal
from maf_audit.log.store import read_store
from maf_audit.state import policies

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
            records = [decode(body) for _, body in store.rows("body", start=1)]
    # Only a log's first run has the tools.
    return b"\n".join(encode(replace(each, data=replace(each.data, offered=()))) for each in records)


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
        if recording:  # for a replay
            rules = Rules(POLICY + RECORD)
            journal.write_blocking(policies.loaded(PolicyText(rules.version, rules.text)))
        for done in range(0, records, 1000):
            batch = [record for _ in range(min(1000, records - done) // RUN) for record in new_run(recording)]
            call_ids.append(batch[1].data.correlation.call_id)
            journal.write_blocking(Change(batch))
    return path, call_ids
