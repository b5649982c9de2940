"""IDs whose times a test can rely on."""

import itertools
from types import SimpleNamespace

from maf_audit.evidence import stamps


def pace_ids(monkeypatch):
    """Advance the records' clock by a millisecond at each reading, as on a busy worker.

    A lookup reads each block with a record of the same 16 ms. Unpaced, its work varies from run to run.
    """
    clock = itertools.count(1_700_000_000 * 10**9, 10**6)  # in the past, so that no approval has expired
    monkeypatch.setattr(stamps, "time", SimpleNamespace(time_ns=clock.__next__))
