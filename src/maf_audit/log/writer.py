"""One thread for each log, which commits whatever is waiting as one transaction."""

import asyncio
import logging
import os
import queue
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from typing import Any, NamedTuple

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import QUEUE_FULL, Facts
from maf_audit.evidence.site import untraced
from maf_audit.log import restores, signing
from maf_audit.log.change import Change, RowIs
from maf_audit.log.database import Diverged, Rejected, StoreError
from maf_audit.log.store import Head, Store
from maf_audit.log.transaction import (
    Encoded,
    Leaf,
    Transaction,
    append_at,
    encoded,
    fits_one_statement,
    transaction,
)
from maf_audit.log.waits import wake
from maf_audit.tlog.merkle import Frontier

logger = logging.getLogger("maf_audit")

_LINGER = 0.01  # the longest delay for batching a record that nobody waits for
_RETRY = 0.1
_BATCH = 1000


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


class _Bell(Enum):
    QUEUED = auto()
    AWAITED = auto()
    READ = auto()


class Writer:
    def __init__(
        self, store: Store, head: Head | None, keys: signing.Keys, source: signing.KeySource, interval: float
    ) -> None:
        """The head is signed `interval` seconds after the first write since it last was.

        With no `head`, the log is opened before its first use.
        """
        self._store = store
        self._keys, self._source = keys, source
        self._interval = interval
        self.origin = ""
        if head:
            self._opened_at(head)
        self._alone = True
        """Whether nobody else wrote between our last two commits, so the head is likely as we left it."""
        self._diverged: str | None = None
        self._marked = 0
        """The size of the last tree of which this process has left a mark."""
        self.failure: AuditError | None = None
        """Why the last attempt failed, if it did."""
        self._reset()
        _writers.add(self)

    def _opened_at(self, head: Head) -> None:
        self._known = head
        """The newest head that this process has seen. Whoever can edit the database cannot edit this."""
        self.origin = head.key.name

    def _reset(self) -> None:
        self._inbox: deque[Job] = deque()
        self._reads: deque[Job] = deque()
        self._batch: list[Job] = []
        self._singly = 0
        """How many jobs go one at a time, to find the one that made the database reject their batch."""
        self._unconfirmed_tree: Frontier | None = None
        """The tree after a commit that was sent. It can succeed although its answer is lost."""
        self._turned_away = 0
        self._lost = Counter[str]()
        self._bell: queue.SimpleQueue[_Bell] = queue.SimpleQueue()
        self._idle = True
        self._due: float | None = None
        self._stopping = False
        self._lock = threading.Lock()
        self._connection = threading.Lock()
        self._thread: threading.Thread | None = None
        self.last_of_state: Job | None = None
        """The newest change to a row that nobody waits for."""

    # What other threads call.

    @property
    def backlog(self) -> int:
        return len(self._inbox) + len(self._batch)

    @property
    def kept(self) -> int:
        """How many of the queued changes nobody waits for."""
        jobs = {*self._inbox.copy(), *self._batch}
        return sum(job.waiter is None and not isinstance(job.task, Sign) for job in jobs)

    @property
    def started(self) -> bool:
        return self._thread is not None

    def submit(self, job: Job) -> None:
        """Queue `job`. Changes commit in order, so one that is done vouches for the kept ones before it."""
        if self._thread is None:
            self._start()
        if isinstance(job.task, Read):
            self._reads.append(job)
            self._bell.put(_Bell.READ)
            return
        self._inbox.append(job)
        if self._idle:
            self._idle = False
            self._bell.put(_Bell.QUEUED)

    def hurry(self) -> None:
        """Someone waits for what is queued."""
        if self._inbox:
            self._bell.put(_Bell.AWAITED)

    def count_turned_away(self) -> None:
        with self._lock:
            self._turned_away += 1

    def count_lost(self, events: Iterable[str]) -> None:
        with self._lock:
            self._lost.update(events)

    def stop(self, timeout: float) -> None:
        """End the thread. It first writes what is queued, unless the store is failing."""
        self._stopping = True
        self._bell.put(_Bell.AWAITED)
        if self._thread:
            self._thread.join(timeout)
        else:
            self._store.database.disconnect()

    def _start(self) -> None:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="maf-audit-writer", daemon=True)
                thread.start()
                self._thread = thread

    # The thread.

    def _run(self) -> None:
        while not self._stopping or (self._inbox and not self.failure):
            if self._batch or (self._reads and self.failure):
                time.sleep(_RETRY)
            else:
                self._wait_for_work()
            self._take()
            self._answer_reads()
            if self._batch:
                with self._connection:
                    done = self._attempt()
                _finish(done)
                self._tidy()
        with self._connection:
            self._store.database.disconnect()

    def _wait_for_work(self) -> None:
        """Return when a commit is due. A read does not make it so: what is queued can share the next one."""
        # Linger first, so that a busy process does not wake the thread for every record.
        deadline: float | None = time.monotonic() + _LINGER
        while not (self._reads and self.failure):
            try:
                bell = self._bell.get(timeout=deadline and max(0, deadline - time.monotonic()))
            except queue.Empty:
                was_idle, self._idle = self._idle, True
                if was_idle or self._inbox:
                    break
                deadline = self._due
                continue
            if bell is _Bell.AWAITED:
                break
            if bell is _Bell.QUEUED:
                deadline = time.monotonic() + _LINGER
            self._answer_reads()
        self._idle = False

    def _take(self) -> None:
        while not self._bell.empty():
            self._bell.get()
        if not self._unconfirmed_tree:  # else the batch must stay as it was, until we know whether it landed
            batch = self._batch = [job for job in self._batch if not job.withdrawn]
            if not batch and self._due is not None and self._due <= time.monotonic():
                batch.append(Job(Sign()))
                self._due = None
            while self._inbox and len(batch) < (1 if self._singly else _BATCH):
                # A checkpoint goes alone, so that its failure costs no record.
                if batch and (isinstance(self._inbox[0].task, Sign) or isinstance(batch[0].task, Sign)):
                    break
                if not (job := self._inbox.popleft()).withdrawn:
                    batch.append(job)
        self.hurry()

    def _answer_reads(self) -> None:
        if not self._reads:
            return
        answered = []
        while self._reads:
            job = self._reads[0]
            assert isinstance(job.task, Read)
            with self._connection:
                try:
                    if not job.withdrawn:
                        self._require_same_log()
                        job.result = job.task.query(self._store)
                except Exception as error:
                    failure = job.error = self._note_failure(error)
                    if failure.transient:
                        job.error = None
                        break
            answered.append(self._reads.popleft())
        _finish(answered)

    def _attempt(self) -> Sequence[Job]:
        """Try to commit the batch. Returns the jobs that are finished, well or badly."""
        queued = len(self._inbox)
        try:
            try:
                self._commit(self._batch)
            except Exception as error:
                if not self._blame_a_job(error):
                    raise
                self._unconfirmed_tree = None
        except Exception as error:  # the thread must outlive anything, or nothing is written again
            return self._fail(self._note_failure(error), queued)
        done, self._batch = self._batch, []
        self._singly = max(0, self._singly - len(done))
        if self._turned_away:
            with self._lock:
                count, self._turned_away = self._turned_away, 0
            self._inbox.appendleft(Job(_record_of(Event.LOG_OVERFLOWED, Facts(count=count, gaps={}))))
            self.hurry()
        if self._lost:
            with self._lock:
                lost, self._lost = self._lost, Counter()
            facts = Facts(count=lost.total(), reason=", ".join(sorted(lost)), error_type=QUEUE_FULL, gaps={})
            self._inbox.appendleft(Job(_record_of(Event.LOG_DROPPED, facts)))
            self.hurry()
        return done

    def _tidy(self) -> None:
        with self._connection:
            try:
                self._store.database.tidy()
            except StoreError as error:
                self._note_failure(error)

    def _blame_a_job(self, error: Exception) -> bool:
        """Deal with an error that is one job's and not the store's, so that the job blocks no other."""
        job = self._batch[0]
        of_the_store = isinstance(error, StoreError) and not isinstance(error, Rejected)
        if isinstance(job.task, Sign):
            if isinstance(error, Diverged) or (isinstance(error, StoreError) and error.transient):
                return False
            job.error = (
                AuditError(f"No checkpoint was signed: {error}") if isinstance(error, StoreError) else error
            )
            self._store.database.disconnect()
            if job.waiter is None:
                logger.error("A write to the audit log failed: %s", job.error)
                self._due = time.monotonic() + self._interval
        elif of_the_store:
            return False
        elif len(self._batch) > 1:
            self._singly = len(self._batch)
            self._inbox.extendleft(reversed(self._batch))
            self._batch = []
            self.hurry()
        elif job.waiter:
            job.error = self._as_store_error(error)
        else:
            self._record_loss(job, error)
        return True

    def _record_loss(self, job: Job, error: Exception) -> None:
        """If this fails too, the store is at fault after all, and the job stays queued."""
        assert isinstance(job.task, Encoded)
        records = job.task.change.records
        events = ", ".join(sorted({record.event for record in records}))
        facts = Facts(count=len(records), reason=events or None, error_type=type(error).__name__, gaps={})
        self._unconfirmed_tree = None
        self._commit([Job(_record_of(Event.LOG_DROPPED, facts, records[0].trace_id if records else None))])
        logger.error("The audit log rejected a write (%s), and has recorded the loss: %s", events, error)

    def _note_failure(self, error: Exception) -> StoreError:
        error = self._as_store_error(error)
        if isinstance(error, Diverged):
            self._diverged = str(error)
        if self.failure is None:
            logger.error("The audit log cannot be written: %s", error)
        self.failure = error
        self._store.database.disconnect()
        if self.origin and not error.transient and self._marked != self._known.tree.size:
            # The log may have lost records, which a restart must not forget.
            if restores.leave_mark(self._store, self._known.tree):
                self._marked = self._known.tree.size
            self._store.database.disconnect()
        return error

    def _as_store_error(self, error: Exception) -> StoreError:
        if isinstance(error, StoreError):
            return error
        return StoreError(f"{self._store.database.name}: {type(error).__name__}")

    def _fail(self, error: StoreError, queued: int) -> Sequence[Job]:
        if error.transient:
            return ()
        # Whoever waited for this attempt is told now. The kept records stay, for when the store is back.
        jobs = (*self._batch, *islice(self._inbox.copy(), queued))
        waiting = [job for job in jobs if job.waiter and not job.withdrawn]
        for job in waiting:
            job.error, job.withdrawn = error, True
        return waiting

    def _commit(self, batch: Sequence[Job]) -> None:
        self._require_same_log()
        if self._unconfirmed_tree or self.failure or not (self._alone and self._append_unread(batch)):
            changes = (job.task.change for job in batch if isinstance(job.task, Encoded))
            conditions = [condition for change in changes for condition in change.conditions]
            with transaction(self._store, self._known.tree.size, conditions) as txn:
                self._catch_up(txn)
                if not (self._unconfirmed_tree and txn.extends(self._unconfirmed_tree)):
                    self._unconfirmed_tree = None
                    self._apply(batch, txn)
        if self._unconfirmed_tree:
            if self._unconfirmed_tree.size > self._known.tree.size:
                self._known = self._known._replace(tree=self._unconfirmed_tree)
            self._unconfirmed_tree, self._due = None, self._due or time.monotonic() + self._interval
        if self.failure:
            logger.warning("The audit log can be written again")
            self.failure = None

    def _append_unread(self, batch: Sequence[Job]) -> bool:
        """Commit a small batch that needs nothing read, on the guess that the head is where we left it."""
        leaves: list[Leaf] = []
        rows: set[RowIs] = set()
        for job in batch:
            if not isinstance(job.task, Encoded) or job.task.change.effects:
                return False
            for condition in job.task.change.conditions:
                if not isinstance(condition, RowIs):
                    return False
                rows.add(condition)
            leaves += job.task.leaves
            job.result = True
        if not fits_one_statement(self._known, len(leaves)):
            return False
        self._unconfirmed_tree = grown = self._known.tree.copy()
        for leaf in leaves:
            grown.append(leaf[0])
        if not append_at(self._store, self._known, rows, leaves, grown):
            self._unconfirmed_tree = None
        return self._unconfirmed_tree is not None

    def _apply(self, batch: Sequence[Job], txn: Transaction) -> None:
        for job in batch:
            if job.withdrawn:
                continue
            if isinstance(job.task, Encoded):
                job.result = txn.apply(job.task)
            elif isinstance(job.task, Sign):
                signer = signing.current_signer(txn.head, self._keys, self._source)
                job.result = signing.add_checkpoint(txn, signer)
        txn.flush()
        if txn.head.tree.size > self._known.tree.size:
            self._unconfirmed_tree = txn.head.tree

    def _catch_up(self, txn: Transaction) -> None:
        """Take in what others wrote. A log that forgot records has also forgotten what was spent."""
        name, head = self._store.database.name, txn.head
        if not str(head.verifier).startswith(self.origin + "+"):
            raise Diverged(f"{name} was replaced by another log.")
        if not txn.extends(self._known.tree):
            raise Diverged(f"{name} has lost records that this process wrote or saw.")
        if self.failure and self._store.database.is_copy():  # others may have spent what we never saw
            raise Diverged(f"{name} was restored from a backup while this process could not reach it.")
        self._alone = head.tree.size == self._known.tree.size
        self._known = head._replace(tree=head.tree.copy())

    def _require_same_log(self) -> None:
        if self._diverged:
            raise StoreError(self._diverged)
        if not self.origin:
            self._opened_at(signing.open_for_writing(self._store, self._source, create=False)[1])

    # A connection must not cross a fork: SQLite in the child would believe that it holds the parent's locks.

    def _before_fork(self) -> None:
        self._connection.acquire()
        self._store.database.disconnect()

    def _after_fork_in_parent(self) -> None:
        self._connection.release()

    def _after_fork_in_child(self) -> None:
        self._reset()  # what is queued is the parent's to write


def _record_of(event: Event, facts: Facts, trace_id: str | None = None) -> Encoded:
    return encoded(Change([untraced(event, facts, trace_id=trace_id)]))


def _finish(jobs: Iterable[Job]) -> None:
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


_writers: weakref.WeakSet[Writer] = weakref.WeakSet()
_forking: list[Writer] = []
no_fork = threading.Lock()
"""Held through a fork, and by whoever has a connection to SQLite that no `Writer` would close first."""


def _before_fork() -> None:
    no_fork.acquire()
    _forking[:] = _writers
    for writer in _forking:
        writer._before_fork()


def _after_fork(resume: Callable[[Writer], None]) -> None:
    while _forking:
        resume(_forking.pop())
    no_fork.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(Writer._after_fork_in_parent),
        after_in_child=lambda: _after_fork(Writer._after_fork_in_child),
    )
