"""A SQLite log whose disk fills, or whose file is protected or deleted."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from maf_audit import AuditError
from tests.faults import rounds, workers
from tests.faults.ledger import check_promises, orders
from tests.faults.shop import Shop, refused
from tests.support.stores import verified

LOG = "logs/audit.db"


@pytest.fixture
def run_under(pytestconfig):
    def run(wrapper, function, *arguments):
        command = [*wrapper, sys.executable, "-m", workers.__name__, function.__name__, *arguments]
        environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)
        assert done.returncode == 0, done.stderr

    return run


@pytest.mark.parametrize("_", range(rounds(1, 5)))
def test_a_full_disk_stops_tools_until_there_is_room(run_under, rng, _):
    Path("disk").mkdir()
    # The mount is the worker's own, and ends with it.
    mount = 'mount -t tmpfs -o size=16m tmpfs disk && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("this system lets no user mount a small disk")
    run_under(wrapper, workers.fill_a_small_disk, "disk", str(rng.random()))


@pytest.mark.parametrize("_", range(rounds(1, 5)))
def test_a_limit_on_file_size_stops_tools_until_it_is_lifted(start, rng, _):
    worker = start(workers.reach_the_file_size_limit, LOG, rng.random())
    worker.join(150)
    assert worker.exitcode == 0


def test_a_read_only_log_lets_no_tool_run_and_can_still_be_verified(run_under):
    bound_by_modes = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    run_under(bound_by_modes if os.geteuid() == 0 else [], workers.meet_a_read_only_log, LOG)
    check_promises(LOG)


@pytest.mark.parametrize("what", [LOG, "logs"])
async def test_a_log_that_is_taken_away_stops_tools_until_it_is_back(what):
    with Shop(LOG) as shop:
        order = await shop.ask()
        Path(what).rename("elsewhere")
        await refused(shop.sell(), shop.resume(order), match="There is no audit log at")
        assert not Path(what).exists()
        assert not orders("charge") + orders("ship") + orders("refund")
        Path("elsewhere").rename(what)
        await shop.sell()
        await shop.resume(order)
    assert orders("refund") == {order: 1}
    check_promises(LOG)
    assert verified(LOG).unfinished == []


async def test_a_log_deleted_during_a_tool_fails_the_run_and_its_approvals_die_with_it():
    shop = Shop(LOG)
    spent, pending = await shop.ask(), await shop.ask()
    shop.during_a_tool = lambda: shutil.rmtree("logs")
    with pytest.raises(AuditError, match="There is no audit log at") as failure:
        await shop.resume(spent)
    assert failure.value.tool_ran is True
    with pytest.raises(AuditError, match="may be lost"):
        shop.audit.close()
    assert not Path("logs").exists()

    with Shop(LOG) as restarted:
        await restarted.resume(spent)
        await restarted.resume(pending)
    assert orders("refund") == {spent: 1}
    verified(LOG)
