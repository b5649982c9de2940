"""SQLite as the database: one file, shared by the processes of one machine."""

import os
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import apsw

from maf_audit.log.database import Access, StoreError


class SQLite:
    def __init__(self, path: Path, access: Access, timeout: float) -> None:
        self.name = str(path)
        self.default_key_file = path.with_name(path.name + ".key")
        self._path = path
        self._wal = f"{os.path.realpath(path)}-wal"
        self._shm = f"{os.path.realpath(path)}-shm"
        self._access = access
        self._timeout = timeout
        self._connection: apsw.Connection | None = None
        self._inodes: dict[str, int | None] = {}
        """The files that the connection writes to. SQLite goes on using one that has been unlinked."""
        self._busy_since = 0.0

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        try:
            return (self._connection or self._connect()).execute(sql, parameters).fetchall()
        except (apsw.Error, OSError, UnicodeDecodeError) as error:
            if isinstance(error, apsw.BusyError):
                raise StoreError(f"{self.name} is locked by another process", transient=True) from None
            if isinstance(error, apsw.NotADBError):
                raise StoreError(f"{self.name} is not a maf-audit log") from None
            raise StoreError(f"{self.name}: {error}") from None

    def tables(self) -> set[str]:
        return {name for (name,) in self.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")}

    def create(self, statements: Sequence[str]) -> None:
        for statement in statements:
            self.execute(statement.format(bytes="BLOB", index="INTEGER"))

    @contextmanager
    def writing(self) -> Iterator[None]:
        if not self._inodes:
            self._use_wal()
        with self._transaction("BEGIN IMMEDIATE"):
            self._inodes = self._inodes or {file: _inode(file) for file in (self.name, self._wal, self._shm)}
            self._require(self._shm)  # it holds the lock: with two of them, writers overwrite each other
            yield
        self._require(self.name)
        self._require(self._wal)

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._transaction("BEGIN"):
            yield

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            if self._inodes and (self._lost(self._wal) or self._lost(self._shm)):
                self._salvage(connection)
            connection.close(force=True)
        self._inodes = {}

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[None]:
        self.execute(begin)
        try:
            yield
            self.execute("COMMIT")
        except BaseException:
            if self._connection and self._connection.in_transaction:
                with suppress(StoreError):
                    self.execute("ROLLBACK")
            raise

    def _connect(self) -> apsw.Connection:
        target, flags = self._path.as_uri(), apsw.SQLITE_OPEN_READWRITE
        if self._path.is_dir():
            raise StoreError(f"{self.name} is a folder; name a file in it, such as audit.db")
        if self._path.is_file() and self._path.stat().st_size == 1:  # SQLite would take it for empty
            raise apsw.NotADBError
        if self._access == "create":
            self._path.parent.mkdir(parents=True, exist_ok=True)
            flags |= apsw.SQLITE_OPEN_CREATE
        elif not self._path.exists():
            raise StoreError(f"There is no audit log at {self.name}")
        elif self._access == "read":
            # A read-only connection cannot remove the side files that it makes, so take one only if
            # they exist. On read-only media it cannot even make them, and nothing can be writing.
            if Path(self._wal).exists():
                flags = apsw.SQLITE_OPEN_READONLY
            elif not (os.access(self._path, os.W_OK) and os.access(self._path.parent, os.W_OK)):
                target, flags = target + "?immutable=1", apsw.SQLITE_OPEN_READONLY
        connection = apsw.Connection(target, flags=flags | apsw.SQLITE_OPEN_URI)
        if self._access != "read" and connection.readonly("main"):
            # Before any read, which would leave read-only side files that outlast the repair.
            connection.close()
            raise StoreError(f"{self.name} is read-only")
        connection.set_busy_handler(self._wait)
        connection.execute("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        if self._access == "read":
            connection.execute("PRAGMA query_only = ON")
        else:
            self._access = "write"  # a log that vanishes later must not come back empty
        self._connection = connection
        return connection

    def _use_wal(self) -> None:
        # The switch needs the file to itself, and SQLite does not call the busy handler for it.
        attempt = 0
        while True:
            try:
                self.execute("PRAGMA journal_mode = WAL")
                return
            except StoreError as error:
                if not (error.transient and self._wait(attempt)):
                    raise
            attempt += 1

    def _wait(self, attempt: int) -> bool:
        # SQLite's own handler backs off to 100 ms, which starves a writer among busy ones.
        if attempt == 0:
            self._busy_since = time.monotonic()
        time.sleep(random.uniform(0.0002, 0.002))
        return time.monotonic() - self._busy_since < self._timeout

    def _lost(self, file: str) -> bool:
        inode = _inode(file)
        return inode is None or inode != self._inodes[file]

    def _require(self, file: str) -> None:
        if self._lost(file):  # the next connection sees what is left
            raise StoreError(f"{file} was deleted or replaced", transient=True)

    def _salvage(self, connection: apsw.Connection) -> None:
        """Save the commits of a deleted WAL, which only open connections can still read."""
        # Our view of the WAL is stale, so closing must neither apply nor delete what others have written.
        connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        wal = Path(self._wal)
        with suppress(apsw.Error, OSError):
            if self._lost(self._wal) and not (wal.exists() and wal.stat().st_size):
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _inode(file: str) -> int | None:
    try:
        return os.stat(file).st_ino  # noqa: PTH116 (on every commit)
    except OSError:
        return None
