"""How far a log has been passed on. Losing a cursor costs duplicates, never records."""

import codecs
from hashlib import sha256
from pathlib import Path
from typing import Annotated

import msgspec

from maf_audit.evidence.errors import MafAuditError
from maf_audit.log.files import write_file
from maf_audit.log.signing import Contradiction
from maf_audit.log.source import Entry, StoreSource
from maf_audit.log.store import Store


class Cursor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    origin: str
    size: Annotated[int, msgspec.Meta(ge=0, lt=2**62)] = 0
    """The records before this index have been acknowledged."""
    last_hash: bytes = b""
    """The leaf hash of the last of them, which shows whether the log is still the same."""
    checkpoint: Annotated[int, msgspec.Meta(ge=-1, lt=2**62)] = -1
    """The size of the last checkpoint that `ship` sent."""
    cosigned: tuple[bytes, ...] = ()
    """Digests of the latest notes that it sent with cosignatures."""


class Bookmark:
    """A cursor and the file that keeps it. With no file, it lasts as long as the process."""

    def __init__(self, store: Store, path: Path | None) -> None:
        origin = store.head().key.name
        self._path = path
        self.cursor = _load(path, origin) if path else Cursor(origin)
        self.move(self.cursor)  # if it cannot be kept, say so before anything is sent

    def move(self, cursor: Cursor) -> None:
        try:
            if self._path:
                write_file(self._path, msgspec.json.encode(cursor) + b"\n")
        except OSError as error:
            raise MafAuditError(
                f"Cannot write {self._path}: {error.strerror}. Name another with --cursor."
            ) from None
        self.cursor = cursor

    def require_same_log(self, store: Store) -> None:
        at = self.cursor
        last = [entry.hash for entry in StoreSource(store).between(at.size - 1, at.size)]
        if store.head().key.name != at.origin or (at.size and last != [at.last_hash]):
            raise Contradiction(
                f"{store.database.name} is no longer the log whose first {at.size:,} records were passed on: "
                "it was restored from a backup, replaced or changed. `maf-audit reconcile` shows how it "
                "differs from a sink." + (f" To begin again, delete {self._path}." if self._path else "")
            )


def default_file(store: Store, command: str, address: str) -> Path:
    """Beside the log, and one for each receiver."""
    name = sha256(f"{store.head().key.name} {address}".encode()).hexdigest()[:12]
    return store.database.default_key_file.with_name(f"{command}-{name}.cursor")


def whole_page(store: Store, start: int, stop: int) -> list[Entry]:
    """The entries from `start` up to `stop`. A cursor must not move past one that is missing."""
    entries = list(StoreSource(store).between(start, stop))
    if len(entries) != stop - start:
        raise Contradiction(
            f"{store.database.name} lacks a record between {start} and {stop - 1}. Run `maf-audit verify`."
        )
    return entries


def _load(path: Path, origin: str) -> Cursor:
    try:
        cursor = msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), type=Cursor)
    except FileNotFoundError:
        return Cursor(origin)
    except (ValueError, RecursionError):
        raise MafAuditError(
            f"{path} is not a cursor. If it was one, delete it to begin again at the log's start."
        ) from None
    if cursor.origin != origin:
        raise MafAuditError(f"{path} is the cursor of the log {cursor.origin}, and this log is {origin}.")
    return cursor
