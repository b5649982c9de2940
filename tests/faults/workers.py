"""What the tests run in processes of their own."""

import asyncio
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
from agent_framework import AgentSession
from opentelemetry import trace

from maf_audit import AuditError, AuditLog, Rules
from maf_audit.log.change import Change, HasRecord
from maf_audit.log.transaction import Transaction
from maf_audit.testing import call
from tests.faults import ledger, rounds
from tests.faults.shop import Shop
from tests.faults.telemetry import provider_with
from tests.support.stores import verified, write_lock


def _told_to_stop():
    return Path("stop").exists()


def trade(location, seed):
    def during_a_tool():
        ledger.note("busy", os.getpid())
        for doom in Path().glob(f"doom-{os.getpid()}.*"):
            os.kill(os.getpid(), int(doom.suffix[1:]))

    with Shop(location) as shop:
        shop.during_a_tool = during_a_tool
        asyncio.run(shop.trade(random.Random(seed), _told_to_stop))


def trade_and_copy(location, seed):
    def copy():
        while not _told_to_stop():
            with suppress(shutil.Error):  # a side file may go meanwhile
                shutil.copytree(Path(location).parent, f"copy-{os.getpid()}", dirs_exist_ok=True)
            ledger.note("copied", os.getpid())
            time.sleep(0.005)

    with Shop(location) as shop:
        threading.Thread(target=copy, daemon=True).start()
        asyncio.run(shop.trade(random.Random(seed), _told_to_stop))


def write_much_and_die(location):
    """It leaves a WAL that builds on a checkpoint."""
    audit = AuditLog(location)
    for _ in range(130):
        audit.log("app.note", data={"text": "x" * 40_000})
    os.kill(os.getpid(), signal.SIGKILL)


POOL_LOGS = {}


def log_in_a_pool(location):
    if location not in POOL_LOGS:
        POOL_LOGS[location] = AuditLog(location)
    POOL_LOGS[location].log("app.note")


def trade_until_sigterm(location, seed):
    """A server that exits on SIGTERM, and leaves the closing of its log to the exit hook."""

    async def serve():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, sys.exit)
        await Shop(location, checkpoint_interval=3600).trade(random.Random(seed), _told_to_stop)

    asyncio.run(serve())


def die_in_an_approved_tool(location, order):
    shop = Shop(location)
    shop.during_a_tool = lambda: os.kill(os.getpid(), signal.SIGKILL)
    asyncio.run(shop.resume(order))


def hold_the_lock(location):
    with write_lock(location):
        ledger.note("locked", os.getpid())
        time.sleep(120)


def freeze_while_writing(location):
    """Stop with the lock held, as a paused VM or a debugger would, and go on when continued."""
    freezes, apply = [signal.SIGSTOP], Transaction.apply

    def freeze(txn, write):
        if freezes and HasRecord("any") in write.change.conditions:
            ledger.note("locked", os.getpid())
            os.kill(os.getpid(), freezes.pop())
        return apply(txn, write)

    Transaction.apply = freeze
    with Shop(location) as shop:
        shop.during_a_tool = lambda: shop.audit._journal.queue(Change(conditions=[HasRecord("any")]))
        asyncio.run(shop.sell())


def preload_and_fork(location, seed, forks):
    """A server that uses its agent, and forks workers while a thread of its own goes on writing."""
    rng = random.Random(seed)
    with Shop(location) as shop:
        order = asyncio.run(shop.ask())
        stream = shop.agent().run("A run that is open during the forks", stream=True)
        asyncio.run(anext(stream))

        async def serve():
            await shop.resume(order)
            await shop.sell()

        def write():
            while not forked.is_set():
                ledger.note("logged", shop.audit.log("app.note"))

        forked = threading.Event()
        thread = threading.Thread(target=write, daemon=True)
        thread.start()
        children = []
        for _ in range(forks):
            time.sleep(rng.uniform(0, 0.01))
            if not (child := os.fork()):
                signal.alarm(60)  # a child that hangs must not outlive the test
                asyncio.run(serve())
                shop.governance.close()
                os._exit(0)
            children.append(child)
        forked.set()
        thread.join()
        assert [os.waitpid(child, 0)[1] for child in children] == [0] * forks
        asyncio.run(shop.sell())


def race(location, orders, stream, together):
    with Shop(location) as shop:
        for order in orders:
            together.wait(120)
            asyncio.run(shop.resume(order, stream))


def _fill_up(location, seed, squeeze, release, cause):
    async def scene(shop):
        rng = random.Random(seed)
        for _ in range(rounds(1, 3)):
            order = await shop.ask()
            squeeze(rng.randrange(60_000, 200_000))
            refusals = 0
            for _ in range(2000):
                try:
                    await shop.any_work(rng)
                    refusals = 0
                except AuditError as error:
                    assert cause in str(error), error
                    if (refusals := refusals + 1) == 3:
                        break
            assert refusals == 3, "the disk never filled"
            release()
            await shop.resume(order)
            await shop.sell()

    with Shop(location) as shop:
        asyncio.run(scene(shop))
    ledger.check_promises(location)


def fill_a_small_disk(folder, seed):
    filler = Path(folder, "filler")

    def squeeze(room):
        disk = os.statvfs(folder)
        filler.write_bytes(bytes(disk.f_bavail * disk.f_frsize - room))

    _fill_up(f"{folder}/audit.db", seed, squeeze, filler.unlink, "disk is full")


def reach_the_file_size_limit(location, seed):
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)

    def squeeze(room):
        resource.setrlimit(resource.RLIMIT_FSIZE, (Path(location).stat().st_size + room, unlimited[1]))

    _fill_up(location, seed, squeeze, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, unlimited), location)


def meet_a_read_only_log(location):
    log = Path(location)
    with Shop(location) as shop:
        order = asyncio.run(shop.ask())
    for path, mode in ((log, 0o444), (log.parent, 0o555)):
        path.chmod(mode)
        with pytest.raises(AuditError, match=r"read-?only"), Shop(location) as shop:
            asyncio.run(shop.resume(order))
        assert not ledger.orders("refund")
        verified(location)
        path.chmod(mode | 0o200)
    with Shop(location) as shop:
        asyncio.run(shop.resume(order))
    assert ledger.orders("refund") == {order: 1}


def sell_with_global_telemetry(location, hook, action, after):
    """MAF's own spans meet the fault too."""
    trace.set_tracer_provider(provider_with(hook, action, after))
    with Shop(location) as shop:
        asyncio.run(shop.sell())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])


def spend_a_limit(location, most):
    """Sell until the limit on charges is met."""

    def during_a_tool():
        if Path(f"doom-{os.getpid()}").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    async def sell():
        while True:
            order = os.urandom(8).hex()
            await shop.run(shop.agent(call("charge", order=order)), "Sell it", AgentSession(session_id=order))
            if order not in ledger.orders("charge"):
                return

    limit = f"{{id: cap, tools: charge, sum: '0.1', window: 24h, max: {most / 10}}}"
    with Shop(location, policy=Rules(f"default: allow\nlimits: [{limit}]")) as shop:
        shop.during_a_tool = during_a_tool
        ledger.note("ready", os.getpid())
        while not Path("go").exists():
            time.sleep(0.01)
        asyncio.run(sell())
