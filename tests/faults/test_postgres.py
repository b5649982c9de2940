"""PostgreSQL restarts, crashes, freezes or is cut off, and the same agents go on."""

import asyncio
import time
from itertools import product

import pytest

from maf_audit import AuditError
from tests.faults import rounds
from tests.faults.ledger import check_promises, orders
from tests.faults.relay import Relay
from tests.faults.shop import Shop, refused
from tests.support.process import wait_for
from tests.support.stores import new_schema, verified

STEPS = ["approval.granted", "tool.started", "run.finished"]


@pytest.fixture
def url(postgres):
    yield new_schema(postgres)
    postgres.start().thaw()


def check_nothing_is_left_open(url):
    check_promises(url)
    assert verified(url).unfinished == []


@pytest.mark.parametrize("outage", ["stop", "kill"])
async def test_agents_trade_through_restarts(postgres, url, rng, outage):
    def strike():
        for _ in range(rounds(1, 10)):
            for act in (getattr(postgres, outage), postgres.start):
                sold = orders("sold").total()
                if postgres.running:
                    wait_for(lambda: orders("sold").total() > sold)  # noqa: B023
                time.sleep(rng.uniform(0, 0.4))
                act()

    with Shop(url, timeout=0.5) as one, Shop(url) as patient:
        striking = asyncio.ensure_future(asyncio.to_thread(strike))
        await asyncio.gather(
            striking, one.trade(rng, striking.done, [AuditError]), patient.trade(rng, striking.done)
        )
        await one.recover()
    check_nothing_is_left_open(url)


async def test_a_frozen_server_fails_runs_in_time_and_says_whether_a_tool_ran(postgres, url):
    with Shop(url, timeout=1) as shop:
        first, second = await shop.ask(), await shop.ask()
        shop.during_a_tool = postgres.freeze
        with pytest.raises(AuditError, match="took no write within 1 s") as failure:
            await shop.resume(first)
        assert failure.value.tool_ran is True
        shop.during_a_tool = lambda: None

        await refused(
            shop.sell(), shop.sell(stream=True), shop.resume(second), match="took no write within 1 s"
        )
        assert not orders("charge") + orders("ship")
        postgres.thaw()
        await shop.recover()
        await shop.resume(first), await shop.resume(second)
    assert orders("refund") == {first: 1, second: 1}
    check_nothing_is_left_open(url)


async def test_the_event_loop_goes_on_while_a_run_waits_for_a_frozen_server(postgres, url):
    with Shop(url) as shop:
        await shop.sell()
        postgres.freeze()
        selling = asyncio.ensure_future(shop.sell())
        await asyncio.sleep(0.3)  # a loop that waited for the server would wake after the run had failed
        assert not selling.done()
        postgres.thaw()
        await selling
    check_nothing_is_left_open(url)


@pytest.mark.parametrize("how", ["commit_lost", "answer_lost"])
async def test_a_connection_lost_at_any_commit_goes_unnoticed(postgres, url, how):
    with Relay(postgres.port) as relay, Shop(relay.route(url)) as shop:
        for cuts, event in enumerate(STEPS * 2, 1):
            order = await shop.ask()
            relay.cut(how, event)
            await shop.resume(order)
            await shop.sell()
            assert (orders("refund")[order], relay.cuts) == (1, cuts)
    assert "approval.refused" not in [record.event for record in check_promises(url)]


@pytest.mark.parametrize(
    ("how", "event"),
    rounds([("answer_stalls", "tool.started")], list(product(["commit_stalls", "answer_stalls"], STEPS))),
)
async def test_a_commit_that_stalls_fails_its_run_and_leaves_the_log_true(postgres, url, how, event):
    with Relay(postgres.port) as relay, Shop(relay.route(url), timeout=1) as shop:
        order = await shop.ask()
        relay.cut(how, event)
        with pytest.raises(AuditError, match="took no write within 1 s") as failure:
            await shop.resume(order)
        assert failure.value.tool_ran == (order in orders("refund"))
        await shop.recover()
        await shop.resume(order)
    # A start record that landed unseen has spent the approval, though its tool never ran.
    assert orders("refund")[order] == ((how, event) != ("answer_stalls", "tool.started"))
    check_nothing_is_left_open(url)
