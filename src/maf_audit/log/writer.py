"""One thread for each log, which commits whatever is waiting as one transaction."""

import logging
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from itertools import islice

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import QUEUE_FULL, Facts
from maf_audit.evidence.site import untraced
from maf_audit.log import forks, signing
from maf_audit.log.change import Change
from maf_audit.log.committer import Committer
from maf_audit.log.database import Diverged, Rejected, StoreError
from maf_audit.log.jobs import Job, Read, Sign, finish
from maf_audit.log.store import Head, Store
from maf_audit.log.transaction import Encoded, encoded

logger = logging.getLogger("maf_audit")

_LINGER = 0.01  # the longest delay for batching a record that nobody waits for
_RETRY = 0.1
_BATCH = 1000


class _Signal(Enum):
    """Why the thread is woken."""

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
        self._committer = Committer(store, head, keys, source)
        self._interval = interval
        self.failure: AuditError | None = None
        """Why the last attempt failed, if it did."""
        self._reset()
        forks.watch(self)

    def _reset(self) -> None:
        self._inbox: deque[Job] = deque()
        self._reads: deque[Job] = deque()
        self._batch: list[Job] = []
        self._one_by_one = 0
        """How many jobs go one at a time, to find the one that made the database reject their batch."""
        self._committer.unconfirmed_tree = None
        self._turned_away = 0
        self._lost = Counter[str]()
        self._signals: queue.SimpleQueue[_Signal] = queue.SimpleQueue()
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
    def origin(self) -> str:
        return self._committer.origin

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
            self._signals.put(_Signal.READ)
            return
        self._inbox.append(job)
        if self._idle:
            self._idle = False
            self._signals.put(_Signal.QUEUED)

    def hurry(self) -> None:
        """Someone waits for what is queued."""
        if self._inbox:
            self._signals.put(_Signal.AWAITED)

    def count_turned_away(self) -> None:
        with self._lock:
            self._turned_away += 1

    def count_lost(self, events: Iterable[str]) -> None:
        with self._lock:
            self._lost.update(events)

    def stop(self, timeout: float) -> None:
        """End the thread. It first writes what is queued, unless the store is failing."""
        self._stopping = True
        self._signals.put(_Signal.AWAITED)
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
            self._fill_batch()
            self._answer_reads()
            if self._batch:
                with self._connection:
                    done = self._attempt()
                finish(done)
                self._tidy()
        with self._connection:
            self._store.database.disconnect()

    def _wait_for_work(self) -> None:
        """Return when a commit is due. A read does not make it so: what is queued can share the next one."""
        # Linger first, so that a busy process does not wake the thread for every record.
        deadline: float | None = time.monotonic() + _LINGER
        while not (self._reads and self.failure):
            try:
                signal = self._signals.get(timeout=deadline and max(0, deadline - time.monotonic()))
            except queue.Empty:
                was_idle, self._idle = self._idle, True
                if was_idle or self._inbox:
                    break
                deadline = self._due
                continue
            if signal is _Signal.AWAITED:
                break
            if signal is _Signal.QUEUED:
                deadline = time.monotonic() + _LINGER
            self._answer_reads()
        self._idle = False

    def _fill_batch(self) -> None:
        while not self._signals.empty():
            self._signals.get()
        # A batch stays as it is until we know whether its last commit landed.
        if not self._committer.unconfirmed_tree:
            batch = self._batch = [job for job in self._batch if not job.withdrawn]
            if not batch and self._due is not None and self._due <= time.monotonic():
                batch.append(Job(Sign()))
                self._due = None
            while self._inbox and len(batch) < (1 if self._one_by_one else _BATCH):
                # A checkpoint goes alone, so that its failure costs no record.
                if batch and (isinstance(self._inbox[0].task, Sign) or isinstance(batch[0].task, Sign)):
                    break
                job = self._inbox.popleft()
                if not job.withdrawn:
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
                        self._committer.require_same_log()
                        job.result = job.task.query(self._store)
                except Exception as error:
                    failure = job.error = self._note_failure(error)
                    if failure.transient:
                        job.error = None
                        break
            answered.append(self._reads.popleft())
        finish(answered)

    def _attempt(self) -> Sequence[Job]:
        """Try to commit the batch. Returns the jobs that are finished, well or badly."""
        queued = len(self._inbox)
        try:
            try:
                self._commit(self._batch)
            except Exception as error:
                if not self._isolate_bad_job(error):
                    raise
                self._committer.unconfirmed_tree = None
        except Exception as error:  # the thread must outlive anything, or nothing is written again
            return self._fail(self._note_failure(error), queued)
        done, self._batch = self._batch, []
        self._one_by_one = max(0, self._one_by_one - len(done))
        self._queue_records_of_overflow()
        return done

    def _queue_records_of_overflow(self) -> None:
        """The log can be written, so say what a full queue has cost meanwhile."""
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

    def _tidy(self) -> None:
        with self._connection:
            try:
                self._store.database.tidy()
            except StoreError as error:
                self._note_failure(error)

    def _isolate_bad_job(self, error: Exception) -> bool:
        """Deal with an error that is one job's and not the store's, so that the job blocks no other."""
        job = self._batch[0]
        of_the_store = isinstance(error, StoreError) and not isinstance(error, Rejected)
        if isinstance(job.task, Sign):
            if isinstance(error, Diverged) or (isinstance(error, StoreError) and error.transient):
                return False
            if isinstance(error, StoreError):
                error = AuditError(f"No checkpoint was signed: {error}")
            job.error = error
            self._store.database.disconnect()
            if job.waiter is None:
                logger.error("A write to the audit log failed: %s", job.error)
                self._due = time.monotonic() + self._interval
        elif of_the_store:
            return False
        elif len(self._batch) > 1:
            self._one_by_one = len(self._batch)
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
        self._committer.unconfirmed_tree = None
        self._commit([Job(_record_of(Event.LOG_DROPPED, facts, records[0].trace_id if records else None))])
        logger.error("The audit log rejected a write (%s), and has recorded the loss: %s", events, error)

    def _note_failure(self, error: Exception) -> StoreError:
        error = self._as_store_error(error)
        if self.failure is None:
            logger.error("The audit log cannot be written: %s", error)
        self.failure = error
        self._store.database.disconnect()
        self._committer.note_failure(error)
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
        has_grown = self._committer.commit(batch, after_failure=self.failure is not None)
        if has_grown and not self._due:
            self._due = time.monotonic() + self._interval
        if self.failure:
            logger.warning("The audit log can be written again")
            self.failure = None

    # What `forks` calls.

    def before_fork(self) -> None:
        self._connection.acquire()
        self._store.database.disconnect()

    def after_fork_in_parent(self) -> None:
        self._connection.release()

    def after_fork_in_child(self) -> None:
        self._reset()  # what is queued is the parent's to write


def _record_of(event: Event, facts: Facts, trace_id: str | None = None) -> Encoded:
    return encoded(Change([untraced(event, facts, trace_id=trace_id)]))
