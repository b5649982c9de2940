"""Processes that compete for one limit, and are killed meanwhile."""

import time
from pathlib import Path

from maf_audit import AuditLog
from tests.faults import rounds, workers
from tests.faults.ledger import check_promises, orders

WORKERS = 8


def test_eight_processes_fill_a_limit_exactly_though_some_are_killed(any_store, start, rng):
    most, kills = rounds(96, 5000), rounds(4, 100)
    AuditLog(any_store).close()
    fleet = [start(workers.spend_a_limit, any_store, most) for _ in range(WORKERS)]
    deadline = time.monotonic() + rounds(120, 1500)

    def wait_for(condition):
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.002)

    wait_for(lambda: len(orders("ready")) == WORKERS)
    Path("go").touch()
    for number in range(kills):
        wait_for(lambda due=number * most // (2 * kills): orders("charge").total() > due)
        victim = fleet.pop(rng.randrange(WORKERS))
        if number % 2 == 0:  # between its start and its end
            Path(f"doom-{victim.pid}").touch()
        else:
            victim.kill()
        victim.join(60)
        fleet.append(start(workers.spend_a_limit, any_store, most))
    for worker in fleet:
        worker.join(deadline - time.monotonic())
    assert [worker.exitcode for worker in fleet] == [0] * WORKERS

    log = check_promises(any_store)
    started = [each for each in log if each.event == "tool.started" and each.data.tool == "charge"]
    ended = {each.data.start_id for each in log}
    assert orders("charge").total() <= len(started) == most
    assert [each for each in started if each.id not in ended], "no kill left a share in doubt"
