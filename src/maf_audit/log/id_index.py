"""Checking the index of IDs against the records, in one pass over each and in constant memory."""

import os
from operator import attrgetter
from typing import Any

from maf_audit.log.schema import BLOCK, ID_COLUMNS, RECORD_KEY
from maf_audit.log.store import Store

_OTHER_IDS = [attrgetter(column) for column in ID_COLUMNS if column != "id"]
_PAGE = 2000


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
        self._records: list[Any] = []
        self._blocks = 0
        self._sum = 0

    def read(self, columns: object) -> None:
        self._records.append(columns)
        if len(self._records) == BLOCK:
            self._add_block()

    def first_hidden(self) -> int | None:
        """A record that a lookup by one of its IDs would miss, if there is one."""
        if self._store.head().format == 1 or self._stored_sum() == self._sum:
            return None
        return self._store.first_unindexed()

    def _add_block(self) -> None:
        keys = {record.id[:RECORD_KEY] for record in self._records if type(record.id) is str}
        for column in _OTHER_IDS:
            keys.update(map(column, self._records))
        prefix = f"{self._salt} {self._blocks} "
        self._sum += sum([hash(prefix + key) for key in keys if type(key) is str])
        self._records, self._blocks = [], self._blocks + 1

    def _stored_sum(self) -> int:
        sql = f"SELECT key, block FROM maf_audit_ids WHERE (key, block) > (?, ?) ORDER BY 1, 2 LIMIT {_PAGE}"
        salt, total, after = self._salt, 0, ("", -1)
        while page := self._store.database.execute(sql, after):
            # SQLite lets an editor store any type in any column, and a lookup would not match it.
            found = [f"{salt} {at} {key}" for key, at in page if type(key) is str and type(at) is int]
            total, after = total + sum(map(hash, found)), page[-1]
        return total
