"""Writing to a log: `Journal` for the rest of the package, and `AuditLog` for an application."""

import asyncio
import atexit
import logging
import math
import multiprocessing.util
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any, Self, TypeVar, cast
from weakref import WeakValueDictionary

import msgspec

from maf_audit.evidence.digest import MAX_DEPTH
from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.events import OUR_PREFIXES
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.identity import Gaps, checked_id
from maf_audit.evidence.record import Record, encode
from maf_audit.evidence.site import untraced
from maf_audit.log import restores
from maf_audit.log.change import Change
from maf_audit.log.database import Location, Password, StoreError, is_postgres, resolve
from maf_audit.log.drivers import open_database
from maf_audit.log.forks import no_fork
from maf_audit.log.jobs import Job, Read, Sign
from maf_audit.log.signing import Keys, KeySource, open_for_writing
from maf_audit.log.store import Head, Store, read_store
from maf_audit.log.transaction import Encoded, encoded, leaf_of
from maf_audit.log.waits import Waits
from maf_audit.log.writer import Writer
from maf_audit.tlog.note import Checkpoint

MAX_BACKLOG = 100_000

_DAY = 24 * 60 * 60
_SWITCH = {"true": True, "1": True, "false": False, "0": False}


T = TypeVar("T")

logger = logging.getLogger("maf_audit")


class Journal:
    def __init__(
        self,
        location: Location,
        key_file: str | os.PathLike[str] | None = None,
        timeout: float = 10,
        checkpoint_interval: float = 60,
        create: bool = True,
        password: Password | None = None,
        may_be_down: bool = False,
    ) -> None:
        """If the log `may_be_down` and its keys are there, the writer opens it once it can."""
        database = open_database(location, "create" if create else "append", timeout, password)
        store = Store(database)
        self.name = database.name
        if is_postgres(database.name):
            place = resolve(location)
        else:
            place = database.name
        self.reading = partial(read_store, place, timeout, password=password)
        """Opens a snapshot on a connection of its own, for a read that would hold the writer up."""
        self.key_source = KeySource(key_file, database.default_key_file)
        try:
            self.keys, head = self._open(store, create, may_be_down)
            self.may_be_restored = head is None or bool(restores.pending(store))
            """Whether it may hold requests open from before a restore. See `state.restores`."""
            self._writer = Writer(store, head, self.keys, self.key_source, checkpoint_interval)
        except BaseException:
            database.disconnect()
            raise
        self._timeout = timeout
        self._waits: WeakValueDictionary[int, Waits] = WeakValueDictionary()
        """By the `id` of their loop, whose timer keeps them alive."""
        self.closed = False

    def _open(self, store: Store, create: bool, may_be_down: bool) -> tuple[Keys, Head | None]:
        try:
            return open_for_writing(store, self.key_source, create=create)
        except StoreError as error:
            if may_be_down:
                with suppress(AuditError):
                    keys = self.key_source.load()
                    logger.error("The audit log cannot be opened, and its records are queued: %s", error)
                    store.database.disconnect()
                    return keys, None
            raise

    @property
    def origin(self) -> str:
        """The log's name. It is empty until the log has been opened."""
        return self._writer.origin

    @property
    def is_full(self) -> bool:
        return self._writer.backlog >= MAX_BACKLOG

    def count_lost(self, records: Sequence[Record]) -> None:
        """`log.dropped` will tell of these, once the log takes writes again."""
        self._writer.count_lost(record.event for record in records)

    def admit(self) -> None:
        """Refuse new work while the queue is full. Work that was admitted can always record its end."""
        self._require_open()
        if self._writer.backlog >= MAX_BACKLOG:
            self._writer.count_turned_away()
            raise AuditError(f"{MAX_BACKLOG:,} records are already waiting for {self.name}{self._cause()}")

    def queue(self, change: Change) -> Job:
        """Queue `change` without waiting. It is retried until it is durable.

        If the database will never take it, `log.dropped` says so in its place.
        """
        self._require_open()
        job = Job(encoded(change))  # here, where the caller hears of a record that no retry would mend
        if change.effects:
            self._writer.last_of_state = job
        self._writer.submit(job)
        return job

    async def write(self, change: Change) -> bool:
        """Wait until `change`, and all that was queued before it, is durable.

        Returns False if its conditions failed. If this raises or is cancelled, it may still have landed.
        """
        return bool(await self._await(encoded(change)))

    def write_blocking(self, change: Change, body: bytes | None = None) -> bool:
        """`write` for callers with no event loop. `body` is the stored form of an application's record."""
        self._require_open()
        if body:
            task = Encoded(change, [leaf_of(change.records[0], body)])
        else:
            task = encoded(change)
        return bool(self._block_on(task))

    async def read(self, query: Callable[[Store], T]) -> T:
        """Run a quick `query` on the writer's connection. It sees all that this process has queued.

        It takes no lock, so a row may change at once: only a `Change` that expects it can rely on it.
        """
        queued = self._writer.last_of_state
        if queued and not queued.finished:
            await self.write(Change())
        return cast(T, await self._await(Read(query)))

    def read_blocking(self, query: Callable[[Store], T]) -> T:
        """`read` for a thread that looks often. It may not see what is still queued."""
        self._require_open()
        return cast(T, self._block_on(Read(query)))

    def query(self, read: Callable[[Store], T]) -> T:
        """Run `read` on one snapshot. It blocks, on a connection of its own, so no agent waits for it."""
        self._require_open()
        queued = self._writer.last_of_state
        if queued and not queued.finished:
            self.flush()
        with nullcontext() if is_postgres(self.name) else no_fork, self.reading() as store:
            return read(store)

    def flush(self) -> None:
        """Block until all that was queued is durable."""
        self.write_blocking(Change())

    def checkpoint(self) -> Checkpoint:
        self._require_open()
        return cast(Checkpoint, self._block_on(Sign()))

    @property
    def unused(self) -> bool:
        """Whether this process has had nothing to write."""
        return not self._writer.started

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True  # first, so that the checkpoint covers every record that was accepted
        try:
            self._block_on(Sign())
        except AuditError as error:
            unwritten = self._writer.kept
            if unwritten:
                raise AuditError(f"{error}. Queued writes that may be lost: {unwritten:,}") from None
            raise
        finally:
            self._writer.stop(timeout=1 if self._writer.backlog else self._timeout)

    async def _await(self, task: Encoded | Read) -> object:
        self._require_open()
        loop = asyncio.get_running_loop()
        waits = self._waits.get(id(loop))
        if waits is None:
            waits = self._waits[id(loop)] = Waits(loop, self._timeout, self._writer.hurry)
        woken = waits.begin()
        job = Job(task, woken)
        try:
            self._writer.submit(job)
            if isinstance(task, Encoded):
                waits.hurry_soon()
            await woken
        finally:
            job.withdrawn = True
            waits.end(woken)
        return self._outcome(job)

    def _block_on(self, task: Encoded | Read | Sign) -> object:
        finished = threading.Event()
        job = Job(task, finished)
        self._writer.submit(job)
        self._writer.hurry()
        try:
            finished.wait(self._timeout)
        finally:
            job.withdrawn = True
        return self._outcome(job)

    def _outcome(self, job: Job) -> object:
        if not job.finished:
            raise AuditError(f"{self.name} took no write within {self._timeout:g} s{self._cause()}")
        if isinstance(job.error, StoreError):
            raise AuditError(str(job.error))  # the original is shared by the whole batch
        if job.error is not None:
            raise job.error
        return job.result

    def _cause(self) -> str:
        return f" ({self._writer.failure or 'it is locked, overloaded or not answering'})"

    def _require_open(self) -> None:
        if self.closed:
            raise AuditError(f"The audit log {self.name} is closed")


class AuditLog:
    """A tamper-evident log in SQLite or PostgreSQL, safe to share between threads and processes.

    Args:
        location: A path or a `postgresql://` URL. Default: `MAF_AUDIT_LOG`, else `.maf-audit/audit.db`.
        key_file: Where the keys are. Default: `MAF_AUDIT_KEYS`, `MAF_AUDIT_KEY_FILE`, else beside the log.
        timeout: Seconds to wait for a write to become durable.
        checkpoint_interval: Seconds that a record may stay unsigned.
        create: Whether to start a log where there is none. Default: `MAF_AUDIT_CREATE`, else true.
        password: Returns PostgreSQL's password, such as a short-lived token. Called for each new connection.
    """

    _may_be_down = False

    def __init__(
        self,
        location: Location = None,
        *,
        key_file: str | os.PathLike[str] | None = None,
        timeout: float = 10,
        checkpoint_interval: float = 60,
        create: bool | None = None,
        password: Password | None = None,
    ) -> None:
        if not (0 < timeout <= _DAY and 0 < checkpoint_interval <= _DAY):
            raise ValueError("timeout and checkpoint_interval must be above zero, and a day at most")
        if password is not None and not callable(password):
            raise TypeError("password must be a function. A fixed password goes in the URL, or in PGPASSWORD")
        if create is None:
            create = _create_by_default()
        self._journal = Journal(
            location, key_file, timeout, checkpoint_interval, create, password, self._may_be_down
        )
        atexit.register(self._close_at_exit)
        # A forked child of `multiprocessing` leaves through os._exit, and so skips `atexit`.
        multiprocessing.util.register_after_fork(self, AuditLog._sign_when_the_child_exits)
        if multiprocessing.parent_process():
            self._sign_when_the_child_exits()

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
        self._journal.write_blocking(Change([record]), body)
        return record.id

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

    def _sign_when_the_child_exits(self) -> None:
        # It does not close: the child's other threads may still be writing.
        multiprocessing.util.Finalize(None, _at_exit, (self._journal, Journal.checkpoint), exitpriority=0)

    def _close_at_exit(self) -> None:
        _at_exit(self._journal, Journal.close)


class DeferredAuditLog(AuditLog):
    """If it cannot be opened now, its records are queued until it can."""

    _may_be_down = True


def _at_exit(journal: Journal, sign: Callable[[Journal], object]) -> None:
    if journal.closed or journal.unused:  # nothing to flush, and Python 3.12 starts no thread at exit
        return
    try:
        sign(journal)
    except AuditError as error:
        logger.error("The audit log was not flushed and signed at exit: %s", error)


def _create_by_default() -> bool:
    text = os.environ.get("MAF_AUDIT_CREATE", "").strip().lower() or "true"
    if text not in _SWITCH:
        raise AuditError(f"MAF_AUDIT_CREATE must be true or false, not {text[:40]!r}.")
    return _SWITCH[text]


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
        level = list(chain.from_iterable(containers))
        if not level:
            return plain
    raise too_deep
