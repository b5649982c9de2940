"""Check 9: what a database derives from its records. Writers and `prove` rely on it, and no key covers it."""

from collections.abc import Iterator

import msgspec

from maf_audit.evidence.approval import OPEN, Pending, State
from maf_audit.evidence.record import Record, decode
from maf_audit.log.schema import STORED_LEVEL
from maf_audit.log.store_source import StoreSource
from maf_audit.review.keyring import Keyring
from maf_audit.review.meaning import Meaning, Request
from maf_audit.review.verification import Verification, records_text
from maf_audit.tlog.merkle import Frontier


class _Row(msgspec.Struct):
    key: str
    state: State = "pending"


_decode_row = msgspec.json.Decoder(_Row).decode
_decode_pending = msgspec.json.Decoder(Pending).decode


class StoreChecks:
    def __init__(self, source: StoreSource, result: Verification) -> None:
        self._source = source
        self._result = result
        self._levels: dict[int, Iterator[tuple[int, bytes]]] = {}
        self._agrees = True

    def check_subtrees(self, index: int, completed: list[bytes]) -> None:
        """Compare the subtrees that the record at `index` completes. The lowest one places a change best."""
        for level, node in enumerate(completed[STORED_LEVEL - 1 :], STORED_LEVEL):
            if level not in self._levels:
                self._levels[level] = self._source.subtrees(level)
            if self._agrees and next(self._levels[level], None) != (index >> level, node):
                self._agrees, first = False, index + 1 - (1 << level)
                self._result.fail(
                    "store", f"the stored tree differs from {records_text(first, index + 1)}", first
                )

    def check_head(self, tree: Frontier, keyring: Keyring) -> None:
        head = self._source.store.head()
        if head.tree.size != tree.size:
            message = f"the database's head counts {head.tree.size:,} records, and there are {tree.size:,}"
            self._result.fail("store", message, min(head.tree.size, tree.size))
        elif self._agrees and head.tree.hashes != tree.hashes:
            self._result.fail("store", "the database's head is not that of its records")
        if head.key != keyring.keys[-1]:
            self._result.fail(
                "store", f"the database's key is {head.key}, where {keyring.keys[-1]} is expected"
            )

    def check_approvals(self, meaning: Meaning) -> None:
        """An approval that the table holds open could be spent, so the log must hold it open too.

        Every row is read, since workers go by a row's body and `approvals revoke` by its columns.
        """
        for key, state, body in self._source.approvals():
            try:
                row = _decode_row(body)
                pending = _decode_pending(body) if row.state in OPEN else None
            except (ValueError, TypeError, RecursionError):
                self._fail(f"has a damaged row, {key}")
                continue
            if (row.key, row.state) != (key, state):
                self._fail(f"has a row, {key}, that disagrees with its columns")
            # An expired one can do no harm, and its records may have been pruned.
            if pending and not (pending.request.data.approval and pending.expired):
                self._check_open(pending, meaning.requests.pop(pending.request.id))

    def _check_open(self, pending: Pending, request: Request | None) -> None:
        name = f"the request {pending.request.id}"
        if request is None:
            self._fail(f"holds {name} open, which the log has closed or never had, or holds it twice")
            return
        asked, *granted = map(self._record, request.indexes)
        if pending.request != asked:
            self._fail(f"has other terms for {name} than the log has", request.indexes[0])
        elif (pending.state, pending.answer) != (("granted", *granted) if granted else ("pending", None)):
            self._fail(f"has another answer to {name} than the log has", request.indexes[-1])

    def _record(self, index: int) -> Record:
        return decode(self._source.body(index))

    def _fail(self, what: str, index: int | None = None) -> None:
        self._result.fail("store", f"the table of approvals {what}", index)
