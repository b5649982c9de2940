"""Processes that compete for one approval."""

import multiprocessing

import pytest

from tests.faults import rounds, workers
from tests.faults.ledger import check_promises, orders
from tests.faults.shop import Shop

WORKERS = 8


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
async def test_eight_processes_send_one_approval_and_one_executes(any_store, start, stream):
    with Shop(any_store) as shop:
        asked = [await shop.ask(stream) for _ in range(rounds(15, 250))]
    together = multiprocessing.get_context("forkserver").Barrier(WORKERS)
    fleet = [start(workers.race, any_store, asked, stream, together) for _ in range(WORKERS)]
    for worker in fleet:
        worker.join(rounds(150, 1500))
    assert [worker.exitcode for worker in fleet] == [0] * WORKERS

    assert orders("refund") == dict.fromkeys(asked, 1)
    log = check_promises(any_store)
    assert [each.session_id for each in log if each.event == "approval.granted"] == asked
    refusals = [(each.session_id, each.data.reason) for each in log if each.event == "approval.refused"]
    assert refusals == [(order, "replayed") for order in asked for _ in range(WORKERS - 1)]
