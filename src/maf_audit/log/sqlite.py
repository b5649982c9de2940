"""SQLite as the database: one file, shared by the processes of one machine.

SQLite trusts that nothing else touches its files. Operators do, so each commit checks that they are still the
same files, and that only a writer of ours has changed the database.
"""

import glob
import os
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import apsw

from maf_audit.log.database import Access, Diverged, NotScrubbed, Rejected, Rows, Statement, StoreError
from maf_audit.log.files import make_folder, sync_folder
from maf_audit.log.sqlite_locks import InUse, WriterLock, create_database, former_name

_BACKUP = 1  # in the header, so that a store of any format can say it
_ROWS_PER_INSERT = 64
_CHECKPOINT_PAGES = 1000
_WAL_BYTES = 5 * 2**20  # what the WAL shrinks to after a long reader; a little over its usual size
_REJECTIONS = (
    apsw.SQLITE_CONSTRAINT_CHECK,
    apsw.SQLITE_CONSTRAINT_TRIGGER,
    apsw.SQLITE_MISMATCH,
    apsw.SQLITE_TOOBIG,
)

_Stamp = tuple[int, int, int]
"""A file's inode, size and time."""


class SQLite:
    def __init__(self, path: Path, access: Access, timeout: float) -> None:
        self.name = str(path)
        self.default_key_file = path.with_name(path.name + ".key")
        self._path = path
        self._wal, self._shm, self._lock_file = (
            f"{os.path.realpath(path)}-{suffix}" for suffix in ("wal", "shm", "lock")
        )
        self._marked = f"{os.path.realpath(path)}-seen-"
        self._access = access
        self._timeout = timeout
        self._connection: apsw.Connection | None = None
        self._in_use: InUse | None = None
        self._lock: WriterLock | None = None
        self._inodes: dict[str, int | None] = {}
        """The files that the connection writes to. SQLite goes on using one that has been unlinked."""
        self._checked: tuple[int, int] | None = None
        """The size and time of the database file when this connection last found it sound."""
        self._header = b""
        self._wal_pages = 0
        self._wal_left: _Stamp | None = None
        """The WAL as this connection's last commit left it."""
        self._read_unlocked: _Stamp | None = None
        """The database file as a reader found it, if that reader may not make the side files for locks."""
        self._busy_since = 0.0
        self._waits_if_busy = True

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        try:
            return (self._connection or self._connect()).execute(sql, parameters).fetchall()
        except (apsw.Error, OSError, UnicodeDecodeError) as error:
            raise self._explain(error) from None
        finally:  # also after an error, which the change may have caused
            if self._read_unlocked and self._read_unlocked != _stamp(self.name):
                raise StoreError(f"A worker changed {self.name} while it was read", transient=True)

    def defer(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        self.execute(sql, parameters)

    def insert(self, table: str, rows: Rows) -> None:
        # One statement for many rows: each statement gives up the GIL, and must win it back.
        for offset in range(0, len(rows), _ROWS_PER_INSERT):
            some = rows[offset : offset + _ROWS_PER_INSERT]
            self.execute(_insert(table, len(some[0]), len(some)), [*chain(*some)])

    def tables(self) -> set[str]:
        return {name for (name,) in self.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")}

    def create(self, statements: Sequence[str]) -> None:
        for statement in statements:
            self.execute(
                statement.format(
                    bytes="BLOB", index="INTEGER", key="TEXT", clustered="WITHOUT ROWID", if_postgres="--"
                )
            )

    @contextmanager
    def writing(self, *queries: Statement) -> Iterator[list[list[Any]]]:
        with self._turn() as lock:
            with self._transaction("BEGIN IMMEDIATE"):
                yield [self.execute(*query) for query in queries]
            self._check_commit(lock)

    def insert_if(self, update: Statement, table: str, rows: Rows) -> bool:
        # `writing` spelt out, since a call waits for this and its four context managers would show.
        moved, self._waits_if_busy = False, False
        try:
            lock = self._take_turn()
            assert self._connection
            try:
                self._connection.execute(f"BEGIN IMMEDIATE; {update[0]}", update[1])
                moved = self._connection.changes() > 0
                if moved:
                    sql = _insert(table, len(rows[0]), len(rows))
                    self._connection.execute(f"{sql}; COMMIT", [*chain(*rows)])
                    self._check_commit(lock)
            finally:
                self._roll_back()
                lock.release()
        except (apsw.Error, OSError, _Busy) as error:
            failure = error if isinstance(error, _Busy) else self._explain(error)
            if moved or not isinstance(failure, _Busy):  # with the head moved, it may have landed
                raise failure from None
        finally:
            self._waits_if_busy = True
        return moved

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._transaction("BEGIN"):
            yield

    def tidy(self) -> None:
        """Checkpoint now if the lock is free, which spares the next commit from doing it."""
        if self._wal_pages >= _CHECKPOINT_PAGES:
            with suppress(_Busy), self._without_waiting(), self._turn():
                pass

    def scrub(self, table: str) -> None:
        """Every connection zeroes what it frees, so only the WAL and the pages behind it are left."""
        deadline = time.monotonic() + self._timeout
        while not self._empty_wal():
            if time.monotonic() > deadline:
                raise NotScrubbed("a long reader")
            time.sleep(0.1)

    def _empty_wal(self) -> bool:
        """One try, since to wait for readers with the lock in hand would stop the writers."""
        with self._turn() as lock, self._without_waiting():
            self._checkpoint(lock, self._check_database(lock), "TRUNCATE")
            return _size(self._wal) == 0

    def repack(self, table: str, where: str, parameters: Sequence[Any]) -> None:
        """A row that shrinks in place keeps its page, however empty. Deleting it merges pages."""
        rows = self.execute(f"SELECT * FROM {table} WHERE {where}", parameters)
        if rows:
            self.execute(f"DELETE FROM {table} WHERE {where}", parameters)
            self.insert(table, rows)

    def is_copy(self) -> bool:
        return self.execute("PRAGMA user_version") == [(_BACKUP,)]

    def claim(self) -> None:
        if self.is_copy():
            self.execute("PRAGMA user_version = 0")

    def add_mark(self, mark: str) -> None:
        """As a file's name, since a database that has failed is not safe to write to."""
        file = Path(self._marked + mark)
        file.touch(0o600)
        sync_folder(file.parent)

    def marks(self) -> list[str]:
        return [file.removeprefix(self._marked) for file in glob.glob(glob.escape(self._marked) + "*")]  # noqa: PTH207

    def drop_marks(self, marks: Sequence[str]) -> None:
        for mark in marks:
            with suppress(OSError):  # one that stays is not counted again
                Path(self._marked + mark).unlink()

    def copy_to(self, path: Path) -> None:
        """Write one snapshot of the database to an empty file, which then `is_copy`."""
        try:
            source = self._connection or self._connect()
            with closing(apsw.Connection(str(path))) as copy:
                with copy.backup("main", source, "main") as backup:
                    backup.step()
                copy.execute(f"PRAGMA user_version = {_BACKUP}")
                if copy.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:  # pages are copied unread
                    raise apsw.CorruptError("the file is damaged. Keep the earlier backups.")
        except apsw.Error as error:
            raise StoreError(f"Cannot copy {self.name}: {error}") from None

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        lock, self._lock = self._lock, None
        if connection and lock:
            with suppress(apsw.Error, OSError):
                self._choose_how_to_close(connection, lock)
        if lock:
            lock.close()
        if connection and self._in_use:
            self._in_use.leave(lambda: connection.close(force=True))
        self._inodes, self._checked, self._header, self._wal_pages = {}, None, b"", 0
        self._read_unlocked = None

    # Connections and transactions.

    def _connect(self) -> apsw.Connection:
        target, flags = self._path.as_uri(), apsw.SQLITE_OPEN_READWRITE
        if self._path.is_dir():
            raise StoreError(f"{self.name} is a folder; name a file in it, such as audit.db")
        if _size(self.name) == 1:  # SQLite would take it for empty
            raise apsw.NotADBError
        has_wal = _size(self._wal) > 0
        self._require_its_wal(has_wal)
        if self._access == "create":
            make_folder(self._path.parent)
            create_database(self._path)
        elif not self._path.exists():
            raise StoreError(f"There is no audit log at {self.name}")
        elif self._access == "read":
            # A read-only connection cannot remove the side files that it makes, so take one only if
            # they exist. Where it may not even make them, nothing is writing now, and it reads with no lock.
            if Path(self._wal).exists():
                flags = apsw.SQLITE_OPEN_READONLY
            elif not (os.access(self._path, os.W_OK) and os.access(self._path.parent, os.W_OK)):
                target, flags = target + "?immutable=1", apsw.SQLITE_OPEN_READONLY
                self._read_unlocked = _stamp(self.name)
        connection = apsw.Connection(target, flags=flags | apsw.SQLITE_OPEN_URI)
        self._in_use, self._connection = InUse.join(self._path.stat()), connection
        try:
            if self._access != "read" and connection.readonly("main"):
                # Before any read, which would leave read-only side files that outlast the repair.
                raise StoreError(f"{self.name} is read-only")
            # Closing must not fold a WAL into the database before we know that it is this database's.
            connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_wal)
            connection.set_busy_handler(self._wait)
            connection.set_wal_hook(self._count_pages)  # in place of SQLite's own checkpoints
            connection.execute(
                f"PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = {_WAL_BYTES};"
                # A reader passes through, which is fastest in a cache that fits the CPU's own.
                f"PRAGMA cache_size = {-256 if self._access == 'read' else -8000};"
                "PRAGMA temp_store = MEMORY;"  # for indexing a block
                "PRAGMA secure_delete = ON;"  # an erased value must not live on in a free page
                f"PRAGMA query_only = {self._access == 'read'}"
            ).fetchall()
            self._mark_in_use(connection)
        except BaseException:
            self.disconnect()
            raise
        if self._access == "create":
            self._access = "append"  # a log that vanishes later must not come back empty
        return connection

    def _mark_in_use(self, connection: apsw.Connection) -> None:
        mode = connection.execute("PRAGMA schema_version; PRAGMA journal_mode").fetchall()[-1]
        if self._in_use and mode == ("wal",) and _size(self._shm):
            self._in_use.lock(self._path, self._shm)

    @contextmanager
    def _turn(self) -> Iterator[WriterLock]:
        try:
            lock = self._take_turn()
            try:
                yield lock
            finally:
                lock.release()
        except (apsw.Error, OSError) as error:
            raise self._explain(error) from None

    def _take_turn(self) -> WriterLock:
        """Take the writers' lock, on files that are checked and a WAL that is short."""
        lock, attempt = self._lock or self._start_writing(), 0
        while not lock.try_acquire():
            if not self._wait(attempt):
                raise apsw.BusyError
            attempt += 1
        try:
            self._require(self._shm)  # with two of either, writers overwrite each other
            self._require(self._lock_file)
            file = self._check_database(lock)
            if _stamp(self._wal) != self._wal_left:  # cached pages would hide a WAL that was overwritten
                assert self._connection
                self._connection.release_memory()
            if self._wal_pages >= _CHECKPOINT_PAGES:
                self._checkpoint(lock, file)
        except BaseException:
            lock.release()
            raise
        return lock

    @contextmanager
    def _without_waiting(self) -> Iterator[None]:
        self._waits_if_busy = False
        try:
            yield
        finally:
            self._waits_if_busy = True

    def _start_writing(self) -> WriterLock:
        self._use_wal()
        self._lock = WriterLock(self._lock_file, self._path.stat())
        self._inodes = {file: _inode(file) for file in (self.name, self._wal, self._shm, self._lock_file)}
        return self._lock

    def _use_wal(self) -> None:
        # The switch needs the file to itself, and SQLite does not call the busy handler for it.
        attempt = 0
        while True:
            try:
                self.execute("PRAGMA journal_mode = WAL")
                break
            except _Busy:
                if not self._wait(attempt):
                    raise
            attempt += 1
        assert self._connection
        self._mark_in_use(self._connection)

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[None]:
        self.execute(begin)
        try:
            yield
            self.execute("COMMIT")
        except BaseException:
            self._roll_back()
            raise

    def _roll_back(self) -> None:
        if self._connection and self._connection.in_transaction:
            with suppress(StoreError):
                self.execute("ROLLBACK")

    def _wait(self, attempt: int) -> bool:
        # SQLite's own handler backs off to 100 ms, which starves a writer among busy ones.
        if not self._waits_if_busy:
            return False
        if attempt == 0:
            self._busy_since = time.monotonic()
        time.sleep(random.uniform(0.0002, 0.002))
        return time.monotonic() - self._busy_since < self._timeout

    def _count_pages(self, connection: apsw.Connection, name: str, pages: int) -> int:
        self._wal_pages = pages
        return apsw.SQLITE_OK

    def _checkpoint(self, lock: WriterLock, file: os.stat_result, mode: str = "PASSIVE") -> None:
        """Move the WAL into the database. Its commits are durable already, so a full disk is no error."""
        self._wal_pages = 0
        with suppress(OSError):
            lock.note(file, changing=True)
        with suppress(StoreError):
            self.execute(f"PRAGMA wal_checkpoint({mode})")
        self._checked = None
        self._check_database(lock)

    def _explain(self, error: Exception) -> StoreError:
        if isinstance(error, apsw.BusyError):
            return _Busy(f"{self.name} is locked by another process", transient=True)
        if isinstance(error, apsw.NotADBError):
            return StoreError(f"{self.name} is not a maf-audit log")
        if isinstance(error, apsw.CorruptError) and _size(self._wal):
            return StoreError(f"{self.name}: {error}. {self._leftover()}")
        rejected = getattr(error, "extendedresult", None) in _REJECTIONS
        return (Rejected if rejected else StoreError)(f"{self.name}: {error}")

    # What others do to the files.

    def _require_its_wal(self, has_wal: bool) -> None:
        """A log that was moved without its WAL lacks its newest records, and so what they spent."""
        if not _size(self.name):
            if has_wal:  # SQLite would delete the WAL
                raise StoreError(
                    f"There is no audit log at {self.name}, but {self._wal} holds the newest records of one. "
                    "If the log was moved, move it back, or rename the -wal file to match its new name. "
                    "If it is gone for good, stop its workers and move the -wal and -shm files away."
                )
        elif not has_wal and not _size(self._lock_file) and (former := former_name(self._path)):
            raise StoreError(
                f"{self.name} was renamed from {former}, and {former}-wal holds its newest records. "
                f"Stop its workers, and rename that file to {self._wal}."
            )

    def _check_commit(self, lock: WriterLock) -> None:
        """A commit counts only if it went to the files that the next reader will open."""
        self._wal_left = _stamp(self._wal)
        if not self._wal_left or self._wal_left[0] != self._inodes[self._wal]:
            raise StoreError(f"{self._wal} was deleted or replaced", transient=True)
        self._check_database(lock)
        assert self._connection
        if self._wal_pages and not self._wal_left[1]:  # the next connection sees what is left
            raise StoreError(f"{self._wal} was emptied", transient=True)
        if _wal_has_hole(self._connection):
            raise Diverged(
                f"{self._wal} was emptied while in use, and its records are lost. Stop the workers, move "
                "the -wal and -shm files away, and treat the log as a restored backup."
            )

    def _check_database(self, lock: WriterLock) -> os.stat_result:
        """Refuse a database file that was overwritten. The WAL and the page cache would hide that."""
        try:
            file = os.stat(self.name)  # noqa: PTH116 (on every commit)
        except FileNotFoundError:  # the next connection says what is left
            raise StoreError(f"{self.name} was moved or deleted", transient=True) from None
        if file.st_ino != self._inodes[self.name]:
            raise Diverged(f"{self.name} was replaced by another log, or by a copy.")
        if (file.st_size, file.st_mtime_ns) != self._checked:
            assert self._connection
            self._require(self._wal)  # first: another worker may have saved it into the database
            if not lock.explains(file):
                self._connection.release_memory()
            # SQLite's name, and the count of schema changes, which a backup starts afresh.
            page = self._connection.read("main", 0, 0, 44)[1]
            header, [(schema,)] = page[:16] + page[40:], self.execute("PRAGMA schema_version")
            if self._header and header not in (self._header, self._header[:16] + schema.to_bytes(4)):
                raise Diverged(f"{self.name} was overwritten while in use.")
            # Another program's checkpoint is harmless, and only a full read tells it from an older copy.
            if not lock.explains(file) and _size(self._wal) and not self._is_whole():
                raise Diverged(f"{self.name} does not fit its WAL. {self._leftover()}")
            lock.note(file)
            self._checked, self._header = (file.st_size, file.st_mtime_ns), header
            self._wal_pages = 0  # whoever changed the file has done the checkpoint
        return file

    def _is_whole(self) -> bool:
        assert self._connection
        counted = "SELECT (SELECT count(*) FROM maf_audit_records) >= size FROM maf_audit_head"
        try:
            if self._connection.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
                return False
            return not self.tables() or self._connection.execute(counted).fetchall() == [(1,)]
        except (apsw.CorruptError, apsw.NotADBError, apsw.SQLError):
            return False

    def _leftover(self) -> str:
        return (
            f"If a backup was copied over it, {self._wal} is left from the log that was there: stop the "
            "workers, move the -wal and -shm files away and keep them, and copy the backup again."
        )

    def _lost(self, file: str) -> bool:
        inode = _inode(file)
        return inode is None or inode != self._inodes[file]

    def _require(self, file: str) -> None:
        if self._lost(file):  # the next connection sees what is left
            raise StoreError(f"{file} was deleted or replaced", transient=True)

    def _choose_how_to_close(self, connection: apsw.Connection, lock: WriterLock) -> None:
        """The last connection to close folds the WAL into the database, which only suits files we know."""
        connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        if self._lost(self._wal):
            # Only open connections can still read a deleted WAL. Save its commits, unless others went on
            # or the database is no longer the one that they build on.
            if not _size(self._wal) and not self._lost(self.name) and lock.explains(self._path.stat()):
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        elif not self._lost(self._shm) and lock.explains(self._path.stat()) and not _wal_has_hole(connection):
            connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 0)


class _Busy(StoreError):
    pass


@cache
def _insert(table: str, columns: int, rows: int) -> str:
    return f"INSERT INTO {table} VALUES " + ", ".join([f"({', '.join('?' * columns)})"] * rows)


def _wal_has_hole(connection: apsw.Connection) -> bool:
    """SQLite goes on writing where an emptied WAL used to end. Recovery would discard all of that."""
    complete, start = connection.read("main", 1, 0, 64)
    return complete and not any(start)


def _stamp(file: str) -> _Stamp | None:
    try:
        status = os.stat(file)  # noqa: PTH116 (on every commit)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _inode(file: str) -> int | None:
    try:
        return os.stat(file).st_ino  # noqa: PTH116 (on every commit)
    except OSError:
        return None


def _size(file: str) -> int:
    try:
        return Path(file).stat().st_size
    except OSError:
        return 0
