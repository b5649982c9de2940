"""Records checked each second, and the peak memory of the process that checks them."""

import asyncio
from functools import partial
from statistics import median

from benchmarks.measure import MIB, apart, interleaved, peak_memory, require, seconds, table


def run(folder, *, tiny, alone):
    from benchmarks.logs import log_of  # not above, or the measured processes would hold MAF too

    sizes = {"maf-audit": 2000 if tiny else 1_000_000}
    contenders = {"maf-audit": partial(apart, _ours, log_of(folder, sizes["maf-audit"])[0], *sizes.values())}
    if not alone:
        sizes["AGT"] = apart(_write_agt, folder / "agt.jsonl", 5 if tiny else 1250)
        contenders["AGT"] = partial(apart, _theirs, folder / "agt.jsonl")
    rows = []
    for name, samples in interleaved(contenders, 1 if tiny else 5).items():
        times, peaks = zip(*samples, strict=True)
        rows.append([name, f"{sizes[name]:,}", f"{sizes[name] / median(times):,.0f}", max(peaks) // MIB])
    table(["Verifier", "Records", "Records a second", "Peak MiB"], rows)


def _ours(path, records):
    from maf_audit.review.verify import verify_log

    def check():
        result = verify_log(path)
        require(result.ok and result.signed >= records, "the log does not verify")

    return seconds(check), peak_memory()


def _theirs(path):
    from benchmarks import peer

    return seconds(lambda: require(peer.verifies(path), "AGT's file does not verify")), peak_memory()


def _write_agt(path, runs):
    """Fewer records than ours, since AGT holds them all in memory."""
    from benchmarks import peer
    from benchmarks.workload import Shop

    async def work():
        shop = Shop(peer.allow_list(path), calls=20)
        for _ in range(runs):
            await shop.run()

    asyncio.run(work())
    return path.read_bytes().count(b"\n")
