"""Checking the index of IDs against the records, in one pass over each and in constant memory."""

import os
from typing import Any

from maf_audit.evidence.record import Lookup
from maf_audit.log.schema import BLOCK, ID_COLUMNS, RECORD_KEY
from maf_audit.log.store import Store

_WIDTH = len(Lookup._fields)
_ID_PLACES = [Lookup._fields.index(column) for column in ID_COLUMNS]
_BLOCK_CELLS = BLOCK * _WIDTH
_PAGE = 500


class IndexCheck:
    """Give it the lookup columns of every record, in order, and then ask what the index hides.

    Looking up every ID would cost half as much again as the rest of `verify`. So the entries that the records
    call for, and those that the index has, are each summed under a keyed hash, which needs no order. Only
    if the sums differ are the IDs looked up.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        # The hash of a string is SipHash, but PYTHONHASHSEED may have made its key public.
        self._salt = os.urandom(8).hex()
        self._cells: list[Any] = []
        """The block so far, end to end. As tuples, it would keep the garbage collector busy."""
        self._blocks = 0
        self._sum = 0

    def read(self, columns: Lookup | None) -> None:
        self._cells += columns or ()
        if len(self._cells) == _BLOCK_CELLS:
            self._add_block()

    def first_hidden(self) -> int | None:
        """A record that a lookup by one of its IDs would miss, if there is one."""
        if self._store.head().format == 1 or self._stored_sum() == self._sum:
            return None
        return self._store.first_unindexed()

    def _add_block(self) -> None:
        own, *others = (self._cells[place::_WIDTH] for place in _ID_PLACES)
        keys = {each[:RECORD_KEY] for each in own if type(each) is str}.union(*others)
        prefix = f"{self._salt} {self._blocks} "
        self._sum += sum([hash(prefix + key) for key in keys if type(key) is str])
        self._cells, self._blocks = [], self._blocks + 1

    def _stored_sum(self) -> int:
        sql = f"SELECT key, block FROM maf_audit_ids WHERE (key, block) > (?, ?) ORDER BY 1, 2 LIMIT {_PAGE}"
        salt, total, after = self._salt, 0, ("", -1)
        while page := self._store.database.execute(sql, after):
            # SQLite lets an editor store any type in any column, and a lookup would not match it.
            found = [f"{salt} {at!r} {key}" for key, at in page if type(key) is str]
            total, after = total + sum(map(hash, found)), page[-1]
        return total
