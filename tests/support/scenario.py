"""The demo's log: allowed, denied, transformed, failed, approved, and a refused replay."""

from maf_audit import Governance, Rules
from maf_audit.demo import POLICY, play


async def write_sample_log(location, **settings):
    with Governance(Rules(POLICY), location, **settings) as governance:
        await play(governance)
