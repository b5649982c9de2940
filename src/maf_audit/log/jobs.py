"""A piece of work for the writer, and waking whoever waits for it."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from maf_audit.log.transaction import Transaction


@dataclass(slots=True, eq=False)
class Job:
    """Work for a transaction. It may run again after a rollback, so it must change nothing else."""

    work: Callable[[Transaction], Any]
    waiter: asyncio.Future[None] | threading.Event | None = None
    """A job that nobody waits for is kept until it is durable."""
    withdrawn: bool = False
    finished: bool = False
    result: Any = None
    error: Exception | None = None


def finish(jobs: Iterable[Job]) -> None:
    """Wakes each event loop once: every call costs a write to its pipe, and a fight for the GIL."""
    futures: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for job in jobs:
        job.finished = True
        if isinstance(job.waiter, threading.Event):
            job.waiter.set()
        elif job.waiter:
            futures[job.waiter.get_loop()].append(job.waiter)
    for loop, waiting in futures.items():
        with suppress(RuntimeError):  # the loop was closed while its jobs waited
            loop.call_soon_threadsafe(wake, *waiting)


def wake(*futures: asyncio.Future[None]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
