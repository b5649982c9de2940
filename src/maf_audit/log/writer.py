"""One thread for each log, which commits whatever is waiting as one transaction."""

import asyncio
import logging
import os
import queue
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from maf_audit.evidence.errors import AuditError
from maf_audit.log import signing
from maf_audit.log.database import StoreError
from maf_audit.log.store import Store
from maf_audit.log.transaction import Transaction, transaction
from maf_audit.tlog import merkle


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


class Tree(NamedTuple):
    size: int
    root: bytes


def tree_of(txn: Transaction) -> Tree:
    return Tree(txn.head.tree.size, txn.head.tree.root())


class KnownHeads:
    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._last = Tree(0, merkle.EMPTY_ROOT)
        """The head after our last commit."""
        self._unchecked = self._last
        """An earlier head of ours. Others have written since, and `_last` may not extend it."""

    def check_before_writing(self, txn: Transaction) -> None:
        """The checks that cost no query. A log that forgot records has also forgotten what was spent."""
        name, head = txn.store.database.name, tree_of(txn)
        if not str(txn.head.verifier).startswith(self._origin + "+"):
            raise StoreError(f"{name} was replaced by another log")
        if head.size <= self._last.size and head != self._last:
            self._unchecked = self._last
            raise StoreError(
                f"{name} has lost records that this process wrote. Run `maf-audit verify`. "
                "If it was restored from a backup, revoke all approvals and restart the workers."
            )

    def committed(self, before: Tree, after: Tree) -> None:
        if before == self._unchecked or not self._unchecked.size:
            self._unchecked = after
        self._last = after

    def check_before_signing(self, txn: Transaction) -> None:
        for tree in {self._unchecked, self._last}:
            signing.require_extension(txn.store, txn.head, *tree)
        self._unchecked = self._last


logger = logging.getLogger("maf_audit")

_LINGER = 0.01  # how long a record that nobody waits for may wait for company
_RETRY = 0.1
_BATCH = 1000


class Tally:
    def __init__(self) -> None:
        self._count = 0
        self._lock = threading.Lock()

    def add(self) -> int:
        with self._lock:
            self._count += 1
            return self._count

    def take(self) -> int:
        with self._lock:
            count, self._count = self._count, 0
        return count


class _Doubt(NamedTuple):
    """The heads around a commit that was sent. It can succeed although its answer is lost."""

    before: Tree
    after: Tree


class Writer:
    def __init__(self, store: Store, interval: float, periodic: Callable[[Transaction], object]) -> None:
        """`periodic` runs `interval` seconds after the first write since it last succeeded."""
        self._store = store
        self._interval = interval
        self._periodic = periodic
        self.known = KnownHeads(store.head().key.name)
        self.failure: AuditError | None = None
        """Why the last attempt failed, if it did."""
        self._reset()
        _writers.add(self)

    def _reset(self) -> None:
        self.turned_away = Tally()
        """Work that the full queue refused, and that no record counts yet."""
        self._inbox: deque[Job] = deque()
        self._batch: list[Job] = []
        self._doubt: _Doubt | None = None
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()  # True if someone waits
        self._idle = True
        self._due: float | None = None
        self._stopping = False
        self._starting = threading.Lock()
        self._connection = threading.Lock()
        self._thread: threading.Thread | None = None

    @property
    def backlog(self) -> int:
        return len(self._inbox) + len(self._batch)

    @property
    def kept(self) -> int:
        """How many of the queued jobs nobody waits for."""
        jobs = {*self._inbox.copy(), *self._batch}
        return sum(job.waiter is None and job.work is not self._periodic for job in jobs)

    @property
    def started(self) -> bool:
        return self._thread is not None

    def submit(self, job: Job) -> None:
        """Queue `job`. Jobs commit in order, so a job that is done vouches for the kept ones before it."""
        if self._thread is None:
            self._start()
        self._inbox.append(job)
        if self._idle:
            self._idle = False
            self._bell.put(False)

    def hurry(self) -> None:
        """Someone waits for what is queued."""
        if self._inbox:
            self._bell.put(True)

    def stop(self, timeout: float) -> None:
        """End the thread. It first writes what is queued, unless the store is failing."""
        self._stopping = True
        self._bell.put(True)
        if self._thread:
            self._thread.join(timeout)
        else:
            self._store.database.disconnect()

    def _start(self) -> None:
        with self._starting:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="maf-audit-writer", daemon=True)
                thread.start()
                self._thread = thread

    def _run(self) -> None:
        while not self._stopping or (self._inbox and not self.failure):
            self._wait_for_work()
            self._take()
            if self._batch:
                with self._connection:
                    done = self._attempt()
                finish(done)
        with self._connection:
            self._store.database.disconnect()

    def _wait_for_work(self) -> None:
        if self._batch:
            time.sleep(_RETRY)
            return
        self._linger()  # first, so that a busy process does not wake the thread for every record
        if self._inbox or self._stopping:
            return
        self._idle = True
        urgent = False
        with suppress(queue.Empty):
            until_due = None if self._due is None else max(0, self._due - time.monotonic())
            urgent = not self._inbox and self._bell.get(timeout=until_due)
        self._idle = False
        if not urgent:
            self._linger()

    def _linger(self) -> None:
        with suppress(queue.Empty):
            while not self._bell.get(timeout=_LINGER):
                pass

    def _take(self) -> None:
        if self._doubt:  # the batch must stay as it was until we know whether it landed
            return
        while not self._bell.empty():
            self._bell.get()
        self._batch = [job for job in self._batch if not job.withdrawn]
        while self._inbox and len(self._batch) < _BATCH:
            if not (job := self._inbox.popleft()).withdrawn:
                self._batch.append(job)
        if self._inbox:
            self._bell.put(True)
        if self._due is not None and self._due <= time.monotonic():
            self._batch.append(Job(self._periodic))
            self._due = None

    def _attempt(self) -> Sequence[Job]:
        """Try to commit the batch. Returns the jobs that are finished, well or badly."""
        queued = len(self._inbox)
        try:
            self._commit()
        except StoreError as error:
            return self._fail(error, queued)
        except Exception as error:  # the thread must outlive even this, or nothing is written again
            return self._fail(StoreError(f"{self._store.database.name}: {type(error).__name__}"), queued)
        if self.failure:
            logger.warning("The audit log can be written again")
        done, self._batch, self.failure = self._batch, [], None
        if any(job.error and job.work is self._periodic for job in done):
            self._due = time.monotonic() + self._interval
        return [job for job in done if not job.withdrawn]

    def _fail(self, error: StoreError, queued: int) -> Sequence[Job]:
        if self.failure is None:
            logger.error("The audit log cannot be written: %s", error)
        self.failure = error
        self._store.database.disconnect()
        if error.transient:
            return ()
        # Whoever waited for this attempt is told now. The kept records stay, for when the store is back.
        jobs = (*self._batch, *islice(self._inbox.copy(), queued))
        waiting = [job for job in jobs if job.waiter and not job.withdrawn]
        for job in waiting:
            job.error, job.withdrawn = error, True
        return waiting

    def _commit(self) -> None:
        while True:
            with suppress(_JobFailed):  # rolled back; the others go again without it
                with transaction(self._store) as txn:
                    self.known.check_before_writing(txn)
                    if not (self._doubt and self._holds(txn, self._doubt.after)):
                        self._run_batch(txn)
                break
        if self._doubt:
            self.known.committed(*self._doubt)
            self._doubt, self._due = None, self._due or time.monotonic() + self._interval

    def _run_batch(self, txn: Transaction) -> None:
        self._doubt, before = None, tree_of(txn)
        for job in self._batch:
            if not job.withdrawn and job.error is None:
                self._work(job, txn)
        txn.flush()
        if txn.head.tree.size > before.size:
            self._doubt = _Doubt(before, tree_of(txn))

    def _holds(self, txn: Transaction, tree: Tree) -> bool:
        """Whether the log starts with `tree`."""
        if tree.size >= txn.head.tree.size:
            return tree == tree_of(txn)
        return tree.root == merkle.range_hash(self._store.subtree, 0, tree.size)

    @staticmethod
    def _work(job: Job, txn: Transaction) -> None:
        try:
            job.result = job.work(txn)
        except StoreError:
            raise
        except Exception as error:
            job.error = error
            if job.waiter is None:
                logger.error("A write to the audit log failed: %s", error)
            raise _JobFailed from None

    # A connection must not cross a fork: SQLite in the child would believe that it holds the parent's locks.

    def _before_fork(self) -> None:
        self._connection.acquire()
        self._store.database.disconnect()

    def _after_fork_in_parent(self) -> None:
        self._connection.release()

    def _after_fork_in_child(self) -> None:
        self._reset()  # what is queued is the parent's to write


class _JobFailed(Exception):
    pass


_writers: weakref.WeakSet[Writer] = weakref.WeakSet()
_forking: list[Writer] = []
_fork_lock = threading.Lock()


def _before_fork() -> None:
    _fork_lock.acquire()
    _forking[:] = _writers
    for writer in _forking:
        writer._before_fork()


def _after_fork(resume: Callable[[Writer], None]) -> None:
    while _forking:
        resume(_forking.pop())
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(Writer._after_fork_in_parent),
        after_in_child=lambda: _after_fork(Writer._after_fork_in_child),
    )
