"""Check 9: what a database derives from its records. Writers and `prove` rely on it, and no key covers it."""

from collections.abc import Iterator

from maf_audit.log.merkle import Frontier
from maf_audit.log.schema import STORED_LEVEL
from maf_audit.log.store_source import StoreSource
from maf_audit.review.keyring import Keyring
from maf_audit.review.meaning import Meaning
from maf_audit.review.verification import Verification, records_text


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
        """An approval that the table holds open could be spent, so the log must hold it open too."""
        try:
            for pending in self._source.store.open_requests():
                name, request = pending.request.id, meaning.requests.get(pending.request.id)
                if pending.request.data.approval and pending.expired:
                    continue
                if request is None:
                    self._fail(f"holds the request {name} open, which the log has closed or never had")
                elif pending.state == "granted" and request.grant != (pending.answer and pending.answer.id):
                    self._fail(f"has a grant for the request {name} that is not in the log")
        except (ValueError, TypeError):
            self._fail("has a damaged row")

    def _fail(self, what: str) -> None:
        self._result.fail("store", f"the table of approvals {what}")
