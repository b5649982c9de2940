"""Workers that are killed, stopped, cancelled, frozen and forked."""

import asyncio
import os
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.faults import rounds, workers
from tests.faults.ledger import check_promises, orders
from tests.faults.shop import Shop, refused
from tests.support.process import wait_for
from tests.support.stores import new_schema, verified


def exit_code(process):
    process.join(90)
    return process.exitcode


@pytest.mark.parametrize(
    ("number", "times"),
    [(signal.SIGKILL, rounds(12, 200)), (signal.SIGTERM, rounds(6, 30))],
    ids=["KILL", "TERM"],
)
def test_workers_die_at_random_moments(any_store, start, rng, number, times):
    fleet = [start(workers.trade, any_store, rng.random()) for _ in range(4)]
    for _ in range(times):
        victim = fleet.pop(rng.randrange(len(fleet)))
        if rng.random() < 0.9:  # the others may die while they open the log
            wait_for(lambda: str(victim.pid) in orders("busy") or victim.exitcode)  # noqa: B023
        time.sleep(rng.uniform(0, 0.2))
        if rng.random() < 0.3:  # the worst moment, which chance would seldom hit: just after a side effect
            Path(f"doom-{victim.pid}.{number:d}").touch()
        else:
            os.kill(victim.pid, number)
        assert exit_code(victim) == -number
        fleet.append(start(workers.trade, any_store, rng.random()))
    wait_for(lambda: orders("refund") and orders("sold"))
    Path("stop").touch()
    assert list(map(exit_code, fleet)) == [0] * 4

    events = Counter(record.event for record in check_promises(any_store))
    assert events["run.started"] > events["run.finished"], "no signal interrupted a run"
    effects = sum(orders(tool).total() for tool in ("charge", "ship", "refund"))
    print(
        f"\n{times} x {number.name}: {events.total():,} records, {effects:,} side effects, "
        f"{orders('refund').total():,} approved, {events['approval.refused']:,} answers refused, "
        f"{events['tool.started'] - events['tool.completed'] - events['tool.failed']:,} calls with no end"
    )


def test_a_worker_dies_while_it_creates_the_log(start, rng, isolated):
    for number in range(rounds(5, 100)):
        folder = isolated / str(number)
        worker = start(workers.trade, str(folder / "audit.db"), number)
        deadline = time.monotonic() + 30
        while not folder.exists() and time.monotonic() < deadline:
            time.sleep(0.0002)
        time.sleep(rng.uniform(0, 0.008))
        worker.kill()
        assert exit_code(worker) == -signal.SIGKILL
        with Shop(folder / "audit.db") as shop:
            shop.audit.log("app.note")
        assert verified(folder / "audit.db").signed


async def test_an_approval_stays_spent_when_its_worker_dies_in_the_tool(any_store, start):
    with Shop(any_store) as shop:
        order = await shop.ask()
        assert exit_code(start(workers.die_in_an_approved_tool, any_store, order)) == -signal.SIGKILL
        await shop.resume(order)
    assert orders("refund") == {order: 1}
    assert "replayed" in [record.data.reason for record in check_promises(any_store)]
    assert "tool.started" in [start.event for start in verified(any_store).unfinished]


def test_a_server_that_exits_on_sigterm_ends_its_runs_and_signs(any_store, start, rng):
    worker = start(workers.trade_until_sigterm, any_store, rng.random(), method="spawn")
    wait_for(lambda: orders("refund") and orders("sold"))
    worker.terminate()
    assert exit_code(worker) == 0
    result = verified(any_store)
    assert (result.unsigned, result.unfinished) == (0, [])
    check_promises(any_store)


async def test_runs_are_cancelled_at_random_moments(any_store, rng):
    with Shop(any_store) as shop:
        for _ in range(rounds(25, 500)):
            runs = [asyncio.create_task(shop.any_work(rng)) for _ in range(3)]
            for _ in range(rng.randrange(40)):
                await asyncio.sleep(rng.choice([0, 0, 0.001]))
            for run in runs:
                run.cancel()
            for outcome in await asyncio.gather(*runs, return_exceptions=True):
                assert not isinstance(outcome, Exception)
        await asyncio.get_running_loop().shutdown_default_executor()  # a tool in a thread goes on
    assert "cancelled" in [record.data.status for record in check_promises(any_store)]
    assert verified(any_store).unfinished == []


def test_workers_forked_after_first_use_share_the_log(any_store, start, rng):
    forks = rounds(4, 30)
    assert exit_code(start(workers.preload_and_fork, any_store, rng.random(), forks)) == 0
    log = check_promises(any_store)
    assert (orders("refund").total(), orders("sold").total()) == (1, forks + 1)
    assert {record.id for record in log if record.event == "app.note"} == set(orders("logged"))
    assert verified(any_store).unfinished == []


async def test_a_lock_held_by_another_process_stops_tools_until_it_is_gone(any_store, start):
    with Shop(any_store, timeout=1) as shop:
        order = await shop.ask()
        holder = start(workers.hold_the_lock, any_store)
        wait_for(lambda: orders("locked"))
        await refused(shop.sell(), shop.resume(order), match="took no write within 1 s.*lock")
        assert not orders("charge") + orders("ship") + orders("refund")
        holder.kill()
        await shop.recover()
        await shop.resume(order)
    assert orders("refund") == {order: 1}
    check_promises(any_store)
    assert verified(any_store).unfinished == []


async def test_a_frozen_worker_loses_postgresqls_lock_and_goes_on_when_it_wakes(postgres, start):
    url = new_schema(postgres)
    with Shop(url, timeout=10) as shop:
        frozen = start(workers.freeze_while_writing, url)
        wait_for(lambda: orders("locked"))
        await shop.sell()
        os.kill(frozen.pid, signal.SIGCONT)
        assert exit_code(frozen) == 0
    check_promises(url)
    assert verified(url).unfinished == []
