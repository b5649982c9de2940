"""A fault in the host's telemetry costs spans, and never evidence."""

import threading

import pytest

from tests.faults import rounds, workers
from tests.faults.ledger import check_promises, orders
from tests.faults.shop import Shop
from tests.faults.telemetry import SECRET, fail, hang, provider_with
from tests.support.process import wait_for
from tests.support.stores import verified

LOG = "audit.db"


async def all_kinds_of_work(shop):
    for stream in (False, True):
        await shop.sell(stream)
        order = await shop.ask(stream)
        for _ in range(2):
            await shop.resume(order, stream)


def check_nothing_was_lost():
    assert orders("struck")
    assert [orders(tool).total() for tool in ("charge", "ship", "refund")] == [2, 2, 2]
    check_promises(LOG)
    assert verified(LOG).unfinished == []


@pytest.mark.parametrize("place", ["sampler", "on_start", "on_end", "exporter", "batched exporter"])
async def test_telemetry_that_raises_breaks_no_run(place, caplog):
    provider = provider_with(place, fail)
    with Shop(LOG, tracer_provider=provider) as shop:
        await all_kinds_of_work(shop)
    provider.shutdown()
    check_nothing_was_lost()
    assert not [r for r in caplog.records if r.name.startswith("maf_audit") and SECRET in r.getMessage()]


async def test_a_batched_exporter_that_hangs_holds_up_no_run():
    released, returned = threading.Event(), []
    provider = provider_with("batched exporter", lambda: returned.append(released.wait(60)))
    try:
        with Shop(LOG, tracer_provider=provider) as shop:
            await shop.ask()
            wait_for(lambda: orders("struck"))
            await all_kinds_of_work(shop)
        assert not returned
    finally:
        released.set()
        provider.shutdown()
    check_nothing_was_lost()


@pytest.mark.parametrize("place", ["on_start", "on_end"])
@pytest.mark.parametrize("action", [fail, hang])
def test_a_global_processor_that_stops_the_framework_leaves_the_log_true(start, rng, place, action):
    """MAF's own spans call the processor too, on the run's thread, where nothing of ours can contain it."""
    for after in rng.sample(range(6), rounds(3, 6)):
        worker = start(workers.sell_with_global_telemetry, LOG, place, action, after)
        wait_for(lambda: str(worker.pid) in orders("struck"))  # noqa: B023
        if action is hang:
            worker.kill()
        worker.join(60)
        assert worker.exitcode is not None
        check_promises(LOG)
