"""What a log's writer is asked to do, and how whoever waits is told that it is done."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from maf_audit.log.store import Store
from maf_audit.log.transaction import Encoded
from maf_audit.log.waits import wake


class Read(NamedTuple):
    query: Callable[[Store], object]


class Sign:
    """Asks for a checkpoint of the head."""


@dataclass(slots=True, eq=False)
class Job:
    task: Encoded | Read | Sign
    waiter: asyncio.Future[None] | threading.Event | None = None
    """A change that nobody waits for is kept until it is durable, or the record of its loss is."""
    withdrawn: bool = False
    finished: bool = False
    result: Any = None
    error: Exception | None = None


def finish(jobs: Iterable[Job]) -> None:
    """Wakes each event loop once: every call costs a write to its pipe, and a fight for the GIL."""
    futures: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for job in jobs:
        job.finished = job.error is not None or not job.withdrawn
        if isinstance(job.waiter, threading.Event):
            job.waiter.set()
        elif job.waiter:
            futures[job.waiter.get_loop()].append(job.waiter)
    for loop, waiting in futures.items():
        with suppress(RuntimeError):  # the loop was closed while its jobs waited
            loop.call_soon_threadsafe(wake, *waiting)
