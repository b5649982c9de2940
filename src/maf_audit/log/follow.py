"""Following a log: each record at least once, in order, from where a cursor left off.

`ship`, `notify`, `list --follow` and the AGT mirror all read this way. Losing a cursor costs duplicates,
never records.
"""

import time
from collections.abc import Callable, Iterator
from hashlib import sha256
from pathlib import Path
from typing import Annotated, NoReturn, TypeVar

import msgspec
from msgspec.structs import replace

from maf_audit.evidence.errors import MafAuditError
from maf_audit.log.database import Location, StoreError
from maf_audit.log.files import write_file
from maf_audit.log.signing import Contradiction
from maf_audit.log.source import Entry, Query, Report, StoreSource
from maf_audit.log.store import Store, read_store
from maf_audit.log.text import read_text

T = TypeVar("T")

PAGE = 500
POLL_SECONDS = 1.0


class Cursor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How far a log has been passed on. A cursor's file holds this as JSON."""

    origin: str
    size: Annotated[int, msgspec.Meta(ge=0, lt=2**62)] = 0
    """The records before this index have been acknowledged."""
    last_hash: bytes = b""
    """The leaf hash of the last of them, which shows whether the log is still the same."""
    checkpoint: Annotated[int, msgspec.Meta(ge=-1, lt=2**62)] = -1
    """The size of the last checkpoint that `ship` sent."""
    cosigned: tuple[bytes, ...] = ()
    """Digests of the latest notes that it sent with cosignatures."""
    destination: str = ""
    """A digest of where the records went. A cursor that has none belongs to the next that uses it."""
    last_object: str = ""
    """The last that `ship` wrote to storage, which shows whether that is still the same."""

    def past(self, position: int, leaf: bytes | None) -> "Cursor":
        return replace(self, size=position + 1, last_hash=leaf or b"")


class Follower:
    """It lets go of the log before it hands anything on, so a slow receiver holds no snapshot open."""

    def __init__(self, location: Location, file: Path | None = None, destination: str = "") -> None:
        """With no `file`, the cursor lasts as long as this object. A file serves one `destination`."""
        self.location = location
        self._file = file
        with read_store(location) as store:
            self.name = store.database.name
            origin = store.head().key.name
        # A digest, since a webhook's URL is its password.
        self._start = Cursor(
            origin, destination=sha256(destination.encode(errors="replace")).hexdigest()[:32]
        )
        kept = _load(file, self._start) if file else None
        self.is_new = kept is None
        self.cursor = kept or self._start
        self.move(self.cursor)  # if it cannot be kept, say so before anything is sent

    def pages(self) -> Iterator[list[Entry]]:
        """The entries that are new. The cursor passes a page once the next one is asked for."""
        return self.batches(next_page)

    def batches(
        self,
        read: Callable[[Store, Cursor, int], tuple[T, Cursor]],
        finish: Callable[[Cursor], Cursor] = lambda cursor: cursor,
    ) -> Iterator[T]:
        """Like `pages`, for a reader that takes more from the log than its entries.

        `read` gets a snapshot, the cursor and the size at which to stop. It returns a batch, and the
        cursor that follows it. `finish` adds to that what is known only once the batch was passed on.
        """
        size = None
        while True:
            with read_store(self.location) as store:
                self._require_same_log(store)
                if size is None:  # fixed, or a busy log would always have more
                    size = store.head().tree.size
                batch, after = read(store, self.cursor, size)
            if after == self.cursor:
                return
            yield batch
            if after != self.cursor:  # the receiver may have moved it there, record by record
                self.move(finish(after))
            if after.size >= size:
                return

    def begin_again(self) -> None:
        self.move(self._start)

    def skip_to(self, since: str | None) -> None:
        """Move to the first record from that time on. With no such record or no time, to the log's end."""
        with read_store(self.location) as store:
            first = None
            if since:
                first = next(StoreSource(store).find(Query(since=since)), None)
            size = first.position if first else store.head().tree.size
            if size:
                [last] = _entries_between(store, size - 1, size)
                self.move(self.cursor.past(last.position, last.hash))

    def move(self, cursor: Cursor) -> None:
        try:
            if self._file:
                write_file(self._file, msgspec.json.encode(cursor) + b"\n")
        except OSError as error:
            raise MafAuditError(
                f"Cannot write {self._file}: {error.strerror}. Name another with --cursor."
            ) from None
        self.cursor = cursor

    def _require_same_log(self, store: Store) -> None:
        at = self.cursor
        last = [entry.hash for entry in StoreSource(store).between(at.size - 1, at.size)]
        if store.head().key.name == at.origin and (at.size == 0 or last == [at.last_hash]):
            return
        message = (
            f"{self.name} is no longer the log whose first {at.size:,} records were passed on: it was "
            "restored from a backup, replaced or changed. Keep what was passed on as evidence. "
            "`maf-audit reconcile` shows how the log differs from a sink."
        )
        if self._file:
            message += f" To begin again, delete {self._file}."
        raise Contradiction(message)


def next_page(store: Store, at: Cursor, size: int) -> tuple[list[Entry], Cursor]:
    """The entries that follow `at` among the log's first `size`, and the cursor that follows them."""
    stop = min(at.size + PAGE, size)
    if stop <= at.size:
        return [], at
    entries = _entries_between(store, at.size, stop)
    return entries, at.past(entries[-1].position, entries[-1].hash)


def keep_up(catch_up: Callable[[], object], report: Report, poll_seconds: float = POLL_SECONDS) -> NoReturn:
    """Call `catch_up` again and again, also while the log's database is away."""
    failure = None
    while True:
        try:
            catch_up()
            failure = None
        except StoreError as error:
            if not error.transient:
                raise
            if failure != str(error):
                report(f"{error}. Trying again.")
            failure = str(error)
        time.sleep(poll_seconds)


def default_cursor_file(location: Location, command: str, address: str) -> Path:
    """Beside the log, and one for each receiver."""
    with read_store(location) as store:
        name = sha256(f"{store.head().key.name} {address}".encode()).hexdigest()[:12]
        return store.database.default_key_file.with_name(f"{command}-{name}.cursor")


def _entries_between(store: Store, start: int, stop: int) -> list[Entry]:
    """A cursor must not move past a record that is missing."""
    entries = list(StoreSource(store).between(start, stop))
    if len(entries) != stop - start:
        raise Contradiction(
            f"{store.database.name} lacks a record between {start} and {stop - 1}. "
            "`maf-audit verify` names each missing or edited record."
        )
    return entries


def _load(path: Path, start: Cursor) -> Cursor | None:
    try:
        cursor = msgspec.json.decode(read_text(path), type=Cursor)
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError):
        raise MafAuditError(
            f"{path} is not a cursor. If it was one, delete it to begin again at the log's start."
        ) from None
    if cursor.origin != start.origin:
        raise MafAuditError(
            f"{path} is the cursor of the log {cursor.origin}, and this log is {start.origin}."
        )
    if cursor.destination not in ("", start.destination):
        raise MafAuditError(
            f"{path} is the cursor of another destination, and this one would miss records. "
            'Give each a cursor of its own. If it is the same one at a new address, take "destination" '
            "out of the file."
        )
    return replace(cursor, destination=start.destination)
