"""How far a log has been shipped to one endpoint. Losing it costs duplicates, never records."""

import codecs
from hashlib import sha256
from pathlib import Path
from typing import Annotated

import msgspec

from maf_audit.evidence.errors import MafAuditError
from maf_audit.export.objects import write_file
from maf_audit.log.store import Store


class Cursor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    origin: str
    size: Annotated[int, msgspec.Meta(ge=0, lt=2**62)] = 0
    """The records before this index have been dealt with."""
    last_hash: bytes = b""
    """The leaf hash of the last of them, which shows whether the log is still the same."""
    checkpoint: Annotated[int, msgspec.Meta(ge=-1, lt=2**62)] = -1
    """The size of the last checkpoint that was sent."""


def default_path(store: Store, endpoint: str) -> Path:
    name = sha256(f"{store.head().key.name} {endpoint}".encode()).hexdigest()[:12]
    return store.database.default_key_file.with_name(f"ship-{name}.cursor")


def load(path: Path, origin: str) -> Cursor:
    try:
        cursor = msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), type=Cursor)
    except FileNotFoundError:
        return Cursor(origin)
    except (ValueError, RecursionError):
        raise MafAuditError(
            f"{path} is not a cursor. If it was one, delete it to ship the log from its start."
        ) from None
    if cursor.origin != origin:
        raise MafAuditError(f"{path} is the cursor of the log {cursor.origin}, and this log is {origin}.")
    return cursor


def save(path: Path, cursor: Cursor) -> None:
    try:
        write_file(path, msgspec.json.encode(cursor) + b"\n")
    except OSError as error:
        raise MafAuditError(f"Cannot write {path}: {error.strerror}. Name another with --cursor.") from None
