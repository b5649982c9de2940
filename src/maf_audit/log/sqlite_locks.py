"""Locks on a SQLite log that outlast what else its process does with the files.

SQLite uses POSIX locks, and a process loses all of those on a file when it closes any descriptor of it, as a
copy of the log's folder does. Other processes then write at the same time, or delete side files in use.
"""

import logging
import os
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":  # where a lock belongs to its handle, so that SQLite's own are enough
    import fcntl

logger = logging.getLogger("maf_audit")

# The bytes that SQLite read-locks while it has a database open, and its `-shm`: sqlite.org/walformat.html
_DATABASE_IN_USE = (0x40000002, 510)
_SHM_IN_USE = (128, 1)

_NOTE = struct.Struct("<qq")  # the database file's size and time


class WriterLock:
    """The `-lock` file. Writers take turns on it, and note there how they left the database file."""

    def __init__(self, path: str, database: os.stat_result) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)
        if sys.platform != "win32":
            # Like SQLite's side files, it is for whoever may write to the database, whoever made it.
            with suppress(OSError):
                os.fchmod(self._descriptor, database.st_mode & 0o666)
                os.fchown(self._descriptor, database.st_uid if os.geteuid() == 0 else -1, database.st_gid)

    def try_acquire(self) -> bool:
        if sys.platform != "win32":
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def release(self) -> None:
        if sys.platform != "win32":
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def note(self, file: os.stat_result, *, changing: bool = False) -> None:
        """`changing` comes before a checkpoint, which a kill may interrupt."""
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        os.write(self._descriptor, _NOTE.pack(file.st_size, -1 if changing else file.st_mtime_ns))

    def explains(self, file: os.stat_result) -> bool:
        """Whether the database file is as a writer left it."""
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        size, time = _NOTE.unpack(os.read(self._descriptor, _NOTE.size).ljust(_NOTE.size, b"\0"))
        return bool(file.st_size >= size if time == -1 else (file.st_size, file.st_mtime_ns) == (size, time))

    def close(self) -> None:
        os.close(self._descriptor)


def create_database(path: Path) -> None:
    """Make an empty file for its owner alone, if there is none. The side files will take its mode."""
    # Under the mutex, no connection of this process can have joined and locked the file before it is closed.
    with _mutex, suppress(FileExistsError):
        Path(os.path.realpath(path)).touch(0o600, exist_ok=False)


def former_name(database: Path) -> str | None:
    """What `database` was called, if it was renamed within its folder and left a WAL behind.

    A rename keeps a file's size and time, so the old name's `-lock` file still describes it.
    """
    file = database.stat()
    for lock in database.resolve().parent.glob("*-lock"):
        name = str(lock).removesuffix("-lock")
        with suppress(OSError):
            if (
                Path(f"{name}-wal").stat().st_size
                and not (Path(name).exists() and Path(name).stat().st_size)
                and lock.read_bytes() == _NOTE.pack(file.st_size, file.st_mtime_ns)
            ):
                return name
    return None


class InUse:
    """Linux's open-file-description locks on the bytes by which SQLite tells that a log is in use.

    The connections of a process share one, since closing its descriptors drops their POSIX locks.
    """

    def __init__(self, inode: tuple[int, int]) -> None:
        self._inode = inode
        self._connections = 0
        self._descriptors: list[int] = []

    @classmethod
    def join(cls, file: os.stat_result) -> "InUse":
        with _mutex:
            inode = (file.st_dev, file.st_ino)
            shared = _in_use.setdefault(inode, cls(inode))
            shared._connections += 1
            return shared

    def lock(self, database: Path, shm: str) -> None:
        """Call this once a connection has read in WAL mode, and so holds SQLite's own locks."""
        with _mutex:
            if sys.platform != "linux" or self._descriptors:
                return
            try:
                for file, place in ((database, _DATABASE_IN_USE), (shm, _SHM_IN_USE)):
                    self._descriptors.append(os.open(file, os.O_RDONLY))
                    _set_lock(self._descriptors[-1], fcntl.F_RDLCK, *place)
            except OSError as error:
                logger.warning(
                    "Do not open or copy %s from this process: a lock failed (%s)", database, error
                )

    def leave(self, close_connection: Callable[[], None]) -> None:
        with _mutex:
            self._connections -= 1
            if self._connections or _in_use.get(self._inode) is not self:  # the latter in a forked child
                close_connection()
                return
            del _in_use[self._inode]
            try:
                for descriptor in self._descriptors:  # first, or the last to close could not tidy up
                    with suppress(OSError):
                        _set_lock(descriptor, fcntl.F_UNLCK, 0, 0)
                close_connection()
            finally:
                for descriptor in self._descriptors:
                    os.close(descriptor)


def _set_lock(descriptor: int, kind: int, start: int, length: int) -> None:
    if sys.platform == "linux":
        fcntl.fcntl(
            descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)
        )


_in_use: dict[tuple[int, int], InUse] = {}
_mutex = threading.RLock()


def _reset_in_child() -> None:
    global _mutex
    _mutex = threading.RLock()
    _in_use.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
