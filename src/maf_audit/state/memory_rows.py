"""What is remembered, in the log: one row for each addition, and its values sealed beside it.

No row is ever deleted. So whoever has read an entry's first `n` places is up to date while place `n` is
free, and the log checks just that, in the transaction of a decision or an addition.
"""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec

from maf_audit.evidence.facts import Origin, Remembered
from maf_audit.evidence.record import Record
from maf_audit.log.change import PutRow, RowIs
from maf_audit.log.schema import Table
from maf_audit.log.sealed import unseal_commitments
from maf_audit.log.signing import Keys
from maf_audit.log.store import Store
from maf_audit.state.commit import Attempt, Log
from maf_audit.state.memory import NOTHING, Kept, origin_of, sealed_name
from maf_audit.state.replay import DAMAGE

ERASURES = "erasures"
"""The key of a row that changes whenever sealed values are erased, so that no worker goes on using them."""

_PAGE = 64
_CACHE_BYTES = 32 * 2**20
_ORIGIN_BYTES = 500
_SETTLED_CALLS = 20_000


class Addition(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A row."""

    origin: Origin | None
    """None once its record is pruned."""
    commitment: str | None
    """To its values, if it has any."""

    @staticmethod
    def made_by(record: Record, remembered: Remembered) -> "Addition":
        name = sealed_name(remembered.id, shadow=remembered.shadow)
        return Addition(origin_of(record, remembered), (record.data.sealed or {}).get(name))

    @staticmethod
    def decode(body: bytes) -> "Addition":
        """A damaged row still sets its flag, and makes its list unreadable. `verify` names it."""
        try:
            return msgspec.json.decode(body, type=Addition)
        except DAMAGE:
            return Addition(None, "damaged")

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    def pruned(self, row: str) -> PutRow:
        return PutRow(Table.MEMORY, row, "pruned", Addition(None, self.commitment).encode())


def row_key(key: str, place: int) -> str:
    return f"{key}/{place}"


def after_erasure() -> PutRow:
    return PutRow(Table.MEMORY, ERASURES, "mark", os.urandom(16))


class Copy(NamedTuple):
    """A worker's copy of one entry in one conversation."""

    kept: Kept
    erasures: bytes | None
    """That row, as it was before the values were read."""


class Copies:
    """A worker's memory of the rows, so that a call need not read them. The log checks each use."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._copies: dict[str, Copy] = {}
        self._erasures: bytes | None = None
        self._bytes = 0
        self.settled: set[object] = set()
        """The calls whose results can set no more flags."""

    def settle(self, call: object) -> None:
        if len(self.settled) >= _SETTLED_CALLS:
            self.settled = set()
        self.settled.add(call)

    def get(self, key: str) -> Copy:
        return self._copies.get(key) or Copy(NOTHING, self._erasures)

    def keep(self, key: str, copy: Copy) -> None:
        if self._bytes > _CACHE_BYTES:  # busy conversations are soon read again
            self._copies, self._bytes = {}, 0
        if copy.kept.origins:
            self._bytes += _size(copy.kept) - _size(self.get(key).kept)
            self._copies[key] = copy

    async def refresh(self, log: Log, names: Mapping[str, str]) -> dict[str, Copy]:
        """Catch up with the log in one trip. `names` has the `sealed_name` for each key."""
        known = {key: self.get(key) for key in names}
        erasures, copies = await log.read(partial(self._read, names=names, known=known))
        if erasures != self._erasures:
            self._copies, self._bytes, self._erasures = {}, 0, erasures
        for key, copy in copies.items():
            self.keep(key, copy)
        return copies

    def _read(
        self, store: Store, names: Mapping[str, str], known: Mapping[str, Copy]
    ) -> tuple[bytes | None, dict[str, Copy]]:
        erasures = store.row(Table.MEMORY, ERASURES)
        kept = {key: copy.kept if copy.erasures == erasures else NOTHING for key, copy in known.items()}
        next_rows = {row_key(key, len(each.origins)): key for key, each in kept.items()}
        for row in store.bodies(Table.MEMORY, list(next_rows)):
            key = next_rows[row]
            kept[key] = self._caught_up(store, key, names[key], kept[key])
        return erasures, {key: Copy(each, erasures) for key, each in kept.items()}

    def _caught_up(self, store: Store, key: str, name: str, kept: Kept) -> Kept:
        while True:
            rows = [row_key(key, len(kept.origins) + offset) for offset in range(_PAGE)]
            bodies = store.bodies(Table.MEMORY, rows)
            additions = [Addition.decode(bodies[row]) for row in takewhile(bodies.__contains__, rows)]
            commitments = [each.commitment for each in additions if each.commitment]
            openings = unseal_commitments(self._keys, store, name, commitments)
            for origin, commitment in map(msgspec.structs.astuple, additions):
                values: Sequence[Any] | None = ()
                if commitment:
                    opening = openings.get(commitment)
                    if opening:
                        values = msgspec.json.decode(opening.text)
                    else:
                        values = None
                kept = kept.after(origin, values)
            if len(additions) < _PAGE:
                return kept


def _size(kept: Kept) -> int:
    if not kept.origins:
        return 0
    return 2 * len(kept.json) + _ORIGIN_BYTES * len(kept.origins)


async def is_current(attempt: Attempt, key: str, copy: Copy) -> bool:
    """Whether `copy` is all that the log has. Whatever `attempt` writes lands only while that is so."""
    expected: dict[str, bytes | None] = {row_key(key, len(copy.kept.origins)): None}
    if copy.kept.places:
        expected[ERASURES] = copy.erasures
    for row, body in expected.items():
        attempt.guess(Table.MEMORY, row, body)
        if await attempt.row(Table.MEMORY, row) != body:
            return False
    return True


def put(attempt: Attempt, record: Record, remembered: Remembered) -> None:
    """`attempt` lands only if nobody else has taken that place."""
    row = row_key(remembered.key, remembered.place)
    attempt.conditions.append(RowIs(Table.MEMORY, row, None))
    attempt.effects.append(PutRow(Table.MEMORY, row, "added", Addition.made_by(record, remembered).encode()))
