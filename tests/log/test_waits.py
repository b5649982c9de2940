"""Waits that share one timer."""

import asyncio
import contextvars
import gc
import weakref
from contextlib import closing

from maf_audit.log.change import Change
from maf_audit.log.journal import Journal
from maf_audit.log.waits import Waits
from tests.support.process import wait_for


async def test_each_wait_gets_its_own_full_timeout():
    loop = asyncio.get_running_loop()
    waits = Waits(loop, 0.05, lambda: None)

    async def wait(after):
        await asyncio.sleep(after)
        began, woken = loop.time(), waits.begin()
        await woken
        waits.end(woken)
        return loop.time() - began

    waits.end(waits.begin())  # sets the timer, and leaves before it goes off
    times = await asyncio.wait_for(asyncio.gather(*map(wait, (0.01, 0.03, 0.03, 0.15))), 10)
    assert min(times) > 0.049


async def test_writes_that_begin_together_hurry_the_writer_once():
    calls = []
    waits = Waits(asyncio.get_running_loop(), 10, lambda: calls.append(1))
    for expected in (1, 2):
        waits.hurry_soon()
        waits.hurry_soon()
        assert len(calls) == expected - 1
        await asyncio.sleep(0)
        assert len(calls) == expected


def test_a_write_keeps_neither_its_context_nor_its_loop_alive(isolated):
    variable = contextvars.ContextVar("variable")

    async def write():
        variable.set(value := {"a set, since it can have weak references"})
        await journal.write(Change())
        return weakref.ref(value)

    async def main():
        value = await asyncio.create_task(write())
        await asyncio.sleep(0)
        return value, weakref.ref(asyncio.get_running_loop())

    def collected(reference):
        gc.collect()
        return reference() is None

    with closing(Journal("audit.db")) as journal:
        with asyncio.Runner() as runner:
            value, loop = runner.run(main())
            wait_for(lambda: collected(value))
        journal.flush()  # the writer holds its last batch
        wait_for(lambda: collected(loop))
