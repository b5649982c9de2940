"""Writing to a log: `Journal` for the rest of the package, and `AuditLog` for an application."""

import asyncio
import atexit
import logging
import math
import os
import re
import threading
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, Self, TypeVar, cast

import msgspec

from maf_audit.evidence.digest import MAX_DEPTH
from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.identity import Gaps, checked_id
from maf_audit.evidence.record import OUR_PREFIXES, Facts, PolicyText, Record, encode, untraced
from maf_audit.log import signing
from maf_audit.log.change import Change, Table
from maf_audit.log.database import Location, StoreError, open_database
from maf_audit.log.signing import KeySource
from maf_audit.log.store import Store
from maf_audit.log.transaction import Transaction, stored_form
from maf_audit.log.writer import Job, Writer, wake
from maf_audit.tlog.note import Checkpoint

MAX_BACKLOG = 100_000

T = TypeVar("T")


def _applying(change: Change) -> Callable[[Transaction], bool]:
    # Encoded here, where the caller hears of a record that no retry would mend.
    bodies = [stored_form(record) for record in change.records]
    otherwise = _applying(change.otherwise) if change.otherwise else None

    def work(txn: Transaction) -> bool:
        met = change.requires is None or txn.has(change.requires)
        if not (met and all(txn.row(row.table, row.key) == row.expected for row in change.rows)):
            if otherwise:
                otherwise(txn)
            return False
        for row in change.rows:
            txn.set_row(row)
        for record, body in zip(change.records, bodies, strict=True):
            txn.append(record, body)
        return True

    return work


class Journal:
    def __init__(
        self,
        location: Location,
        key_file: str | os.PathLike[str] | None = None,
        timeout: float = 10,
        checkpoint_interval: float = 60,
    ) -> None:
        database = open_database(location, "create", timeout)
        store = Store(database)
        self.name = database.name
        self.key_source = KeySource(key_file, database.default_key_file)
        try:
            self.keys = signing.open_for_writing(store, self.key_source)
            self._writer = Writer(store, checkpoint_interval, self._sign)
        except BaseException:
            database.disconnect()
            raise
        self._timeout = timeout
        self.closed = False

    def admit(self) -> None:
        """Refuse new work while the queue is full. Work that was admitted can always record its end."""
        self._require_open()
        if self._writer.backlog < MAX_BACKLOG:
            return
        if self._writer.turned_away.add() == 1:
            self.keep(self._overflow_record())
        raise AuditError(f"{MAX_BACKLOG:,} records are already waiting for {self.name}{self._cause()}")

    def queue(self, change: Change) -> None:
        """Queue `change` without waiting. It is retried until it is durable."""
        self.keep(_applying(change))

    async def write(self, change: Change) -> bool:
        """Wait until `change`, and all that was queued before it, is durable.

        Returns False if its conditions failed. If this raises or is cancelled, it may still have landed.
        """
        return await self.commit(_applying(change))

    async def read(self, table: Table, *keys: str) -> list[bytes | None]:
        """The body of each row, no older than any change that this process has waited for."""
        return await self.commit(lambda txn: [txn.row(table, key) for key in keys])

    def flush(self) -> None:
        """Block until all that was queued is durable."""
        self.commit_blocking(lambda txn: None)

    def append(self, record: Record, also: Callable[[Transaction], object] | None = None) -> None:
        """Queue a record, and `also` in its transaction. It is retried until durable; `commit` waits."""
        body = stored_form(record)  # here, where the caller hears of a record that no retry would mend

        def work(txn: Transaction) -> None:
            txn.append(record, body)
            if also:
                also(txn)

        self.keep(work)

    def keep(self, work: Callable[[Transaction], object]) -> None:
        """Like `append`, for records that depend on what the log holds."""
        self._require_open()
        self._writer.submit(Job(work))

    async def commit(self, work: Callable[[Transaction], T]) -> T:
        """Run `work` in a transaction. When this returns, it and all that was queued before are durable.

        If it raises or is cancelled, the work may still have landed.
        """
        self._require_open()
        loop = asyncio.get_running_loop()
        woken = loop.create_future()
        job = Job(work, woken)
        timer = loop.call_later(self._timeout, wake, woken)
        self._writer.submit(job)
        loop.call_soon(self._writer.hurry)  # after the tasks that are ready, so that they share one flush
        try:
            await woken
        finally:
            timer.cancel()
            job.withdrawn = True
        return cast(T, self._outcome(job))

    def commit_blocking(self, work: Callable[[Transaction], T]) -> T:
        """`commit` for callers with no event loop."""
        self._require_open()
        return self._wait_for(work)

    def remember_policy(self, policy: PolicyText) -> None:
        """Keep the text of a policy version, unless the log has it."""

        def work(txn: Transaction) -> None:
            record = untraced("policy.loaded", Facts(policy=policy, gaps={}))
            sql = "INSERT INTO maf_audit_policies VALUES (?, ?) ON CONFLICT DO NOTHING RETURNING version"
            if txn.store.database.execute(sql, (policy.version, record.id)):
                txn.append(record)

        self.commit_blocking(work)

    def checkpoint(self) -> Checkpoint:
        return self.commit_blocking(self._sign)

    @property
    def unused(self) -> bool:
        """Whether this process has had nothing to write."""
        return not self._writer.started

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True  # first, so that the checkpoint covers every record that was accepted
        try:
            self._wait_for(self._sign)
        except AuditError as error:
            if unwritten := self._writer.kept:
                raise AuditError(f"{error}. Queued writes that may be lost: {unwritten:,}") from None
            raise
        finally:
            self._writer.stop(timeout=1 if self._writer.backlog else self._timeout)

    def _wait_for(self, work: Callable[[Transaction], T]) -> T:
        finished = threading.Event()
        job = Job(work, finished)
        self._writer.submit(job)
        self._writer.hurry()
        try:
            finished.wait(self._timeout)
        finally:
            job.withdrawn = True
        return cast(T, self._outcome(job))

    def _sign(self, txn: Transaction) -> Checkpoint:
        txn.flush()
        try:
            self._writer.known.check_before_signing(txn)
            return signing.add_checkpoint(txn, signing.current_signer(txn.head, self.keys, self.key_source))
        except StoreError as error:
            if error.transient:
                raise
            # No longer a StoreError, so this job fails alone and the batch's records still go in.
            raise AuditError(f"No checkpoint was signed: {error}") from None

    def _overflow_record(self) -> Callable[[Transaction], None]:
        count = 0  # survives a rollback, after which the work runs again

        def work(txn: Transaction) -> None:
            nonlocal count
            count += self._writer.turned_away.take()
            if count:
                txn.append(untraced("log.overflowed", Facts(count=count, gaps={})))

        return work

    def _outcome(self, job: Job) -> object:
        if not job.finished:
            raise AuditError(f"{self.name} took no write within {self._timeout:g} s{self._cause()}")
        if isinstance(job.error, StoreError):
            raise AuditError(str(job.error))  # the original is shared by the whole batch
        if job.error:
            raise job.error
        return job.result

    def _cause(self) -> str:
        return f" ({self._writer.failure or 'it is locked, overloaded or not answering'})"

    def _require_open(self) -> None:
        if self.closed:
            raise AuditError(f"The audit log {self.name} is closed")


logger = logging.getLogger("maf_audit")

_DAY = 24 * 60 * 60


class AuditLog:
    """A tamper-evident log in SQLite or PostgreSQL, safe to share between threads and processes.

    Args:
        location: A path or a `postgresql://` URL. Default: `MAF_AUDIT_LOG`, else `.maf-audit/audit.db`.
        key_file: Where the keys are. Default: `MAF_AUDIT_KEYS`, `MAF_AUDIT_KEY_FILE`, else beside the log.
        timeout: Seconds to wait for a write to become durable.
        checkpoint_interval: Seconds that a record may stay unsigned.
    """

    def __init__(
        self,
        location: Location = None,
        *,
        key_file: str | os.PathLike[str] | None = None,
        timeout: float = 10,
        checkpoint_interval: float = 60,
    ) -> None:
        if not (0 < timeout <= _DAY and 0 < checkpoint_interval <= _DAY):
            raise ValueError("timeout and checkpoint_interval must be above zero, and a day at most")
        self._journal = Journal(location, key_file, timeout, checkpoint_interval)
        atexit.register(self._close_at_exit)

    def log(
        self,
        event: str,
        *,
        data: Mapping[str, Any] | None = None,
        session_id: str | None = None,
        trace_id: str | None = None,
    ) -> str:
        """Add a record of the application's own, and return its ID once it is durable.

        `data` is stored as JSON; its key `gaps` is the log's own. This blocks: in async code, call it
        through `asyncio.to_thread`. After an `AuditError` the record may or may not be in the log.
        """
        name = checked_id("event", event, {})
        if name is None or name.startswith(OUR_PREFIXES):
            raise ValueError(
                "event must be 1 to 256 printable ASCII characters, "
                f"not starting with {', '.join(OUR_PREFIXES)}"
            )
        if trace_id is not None and not re.fullmatch(r"(?!0{32})[0-9a-f]{32}", trace_id):
            raise ValueError("trace_id must be 32 lowercase hex digits, not all zero")
        gaps: Gaps = {}
        if session_id is not None:
            session_id = checked_id("session_id", session_id, gaps)
        record = untraced(name, Facts(gaps=gaps), session_id=session_id, trace_id=trace_id)
        body = encode(record, _as_json(data or {}) | ({"gaps": gaps} if gaps else {}))
        self._journal.admit()
        return self._journal.commit_blocking(lambda txn: txn.append(record, body)).id

    def checkpoint(self) -> str:
        """Flush, sign the head, and return the signed note."""
        return str(self._journal.checkpoint())

    def close(self) -> None:
        """Flush and sign a checkpoint. This also happens at exit."""
        atexit.unregister(self._close_at_exit)
        self._journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _close_at_exit(self) -> None:
        if self._journal.unused:  # nothing to flush, and Python 3.12 starts no thread at exit
            return
        try:
            self._journal.close()
        except AuditError as error:
            logger.error("The audit log was not flushed and signed at exit: %s", error)


def _as_json(data: Mapping[str, Any]) -> dict[str, Any]:
    """`data` as plain JSON values. What would be stored as something else, or not read back, is refused."""
    if "gaps" in data:
        raise ValueError('data may not have the key "gaps"')
    too_deep = ValueError(f"data nests over {MAX_DEPTH} levels deep")
    try:
        plain: dict[str, Any] = msgspec.to_builtins(dict(data))
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [plain]
    for _ in range(MAX_DEPTH + 1):
        if any(isinstance(value, float) and not math.isfinite(value) for value in level):
            raise ValueError("data holds NaN or infinity, which JSON cannot")
        containers = (
            value.values() if isinstance(value, dict) else value
            for value in level
            if isinstance(value, dict | list | tuple)
        )
        if not (level := list(chain.from_iterable(containers))):
            return plain
    raise too_deep
