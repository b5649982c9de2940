"""A map that moves to a temporary database once it is large."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import apsw
import msgspec

from maf_audit.evidence.errors import AuditError

T = TypeVar("T")

IN_MEMORY = 20_000


class SpillMap(Generic[T]):
    """Values are whatever msgspec can encode. The newest stay in memory, where most lookups land."""

    def __init__(self, kind: type[T]) -> None:
        self._recent: dict[str, T] = {}
        self._decode: Callable[[Any], T] = msgspec.msgpack.Decoder(kind).decode
        self._disk: apsw.Connection | None = None

    def put(self, key: str, value: T) -> None:
        """Add a key that the map does not hold."""
        self._recent[key] = value
        if len(self._recent) > IN_MEMORY:
            self._spill()

    def pop(self, key: str) -> T | None:
        value = self._recent.pop(key, None)
        if value is None and self._disk:
            for (data,) in self._disk.execute(
                "DELETE FROM map WHERE key = ? RETURNING value", (key,)
            ).fetchall():
                return self._decode(data)
        return value

    def get(self, key: str) -> T | None:
        value = self._recent.get(key)
        if value is None and self._disk:
            for (data,) in self._disk.execute("SELECT value FROM map WHERE key = ?", (key,)).fetchall():
                return self._decode(data)
        return value

    def discard(self, unwanted: Callable[[T], bool]) -> None:
        self._recent = {key: value for key, value in self._recent.items() if not unwanted(value)}
        if self._disk:
            self._disk.create_scalar_function("unwanted", lambda *row: unwanted(self._decode(row[0])), 1)
            self._disk.execute("DELETE FROM map WHERE unwanted(value)").fetchall()

    def values(self) -> Iterator[T]:
        """Oldest first."""
        if self._disk:
            yield from (
                self._decode(data) for (data,) in self._disk.execute("SELECT value FROM map ORDER BY rowid")
            )
        yield from self._recent.values()

    def _spill(self) -> None:
        try:
            if self._disk is None:
                # With no name, it is a private file that goes away even if this process is killed.
                self._disk = apsw.Connection("")
                self._disk.execute(
                    "PRAGMA journal_mode = OFF; CREATE TABLE map (key UNIQUE, value); BEGIN"
                ).fetchall()
            rows = ((key, msgspec.msgpack.encode(value)) for key, value in self._recent.items())
            self._disk.executemany("INSERT OR REPLACE INTO map VALUES (?, ?)", rows)
        except apsw.Error as error:
            raise AuditError(f"No temporary space ({error}). Set TMPDIR to a folder with room.") from None
        self._recent = {}
