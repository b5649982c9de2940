"""Whether a database's head, stored tree and index agree with its records. No key signs those."""

from collections.abc import Iterator

from maf_audit.log.id_index import IndexCheck
from maf_audit.log.schema import STORED_LEVEL
from maf_audit.log.source import StoreSource
from maf_audit.review.check.verification import Verification, records_text
from maf_audit.tlog.merkle import Frontier
from maf_audit.tlog.note import Verifier


class StoreChecks:
    """Compares what a database derives from its records with what the verifier derived from them."""

    def __init__(self, source: StoreSource, result: Verification) -> None:
        self._source = source
        self._result = result
        self._levels: dict[int, Iterator[tuple[int, bytes]]] = {}
        self._agrees = True
        self.ids = IndexCheck(source.store)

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

    def check_head(self, tree: Frontier, key: Verifier) -> None:
        head = self._source.store.head()
        if head.tree.size != tree.size:
            message = f"the database's head counts {head.tree.size:,} records, and there are {tree.size:,}"
            self._result.fail("store", message, min(head.tree.size, tree.size))
        elif self._agrees and head.tree.hashes != tree.hashes:
            self._result.fail("store", "the database's head is not that of its records")
        if head.key != key:
            self._result.fail("store", f"the database's key is {head.key}, where {key} is expected")

    def check_index(self) -> None:
        index = self.ids.first_hidden()
        if index is not None:
            self._result.fail("store", f"the index of IDs would hide record {index} from a lookup", index)
