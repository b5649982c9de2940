"""What a process remembers of its log. Whoever can edit the database cannot edit that."""

from typing import NamedTuple

from maf_audit.log import signing
from maf_audit.log.database import StoreError
from maf_audit.log.transaction import Transaction
from maf_audit.tlog import merkle


class Tree(NamedTuple):
    size: int
    root: bytes


def tree_of(txn: Transaction) -> Tree:
    return Tree(txn.head.tree.size, txn.head.tree.root())


class Witness:
    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._last = Tree(0, merkle.EMPTY_ROOT)
        """The head after our last commit."""
        self._unchecked = self._last
        """An earlier head of ours. Others have written since, and `_last` may not extend it."""

    def check_before_writing(self, txn: Transaction) -> None:
        """The checks that cost no query. A log that forgot records has also forgotten what was spent."""
        name, head = txn.store.database.name, tree_of(txn)
        if not str(txn.head.verifier).startswith(self._origin + "+"):
            raise StoreError(f"{name} was replaced by another log")
        if head.size <= self._last.size and head != self._last:
            self._unchecked = self._last
            raise StoreError(
                f"{name} has lost records that this process wrote. Run `maf-audit verify`. "
                "If it was restored from a backup, revoke all approvals and restart the workers."
            )

    def committed(self, before: Tree, after: Tree) -> None:
        if before == self._unchecked or not self._unchecked.size:
            self._unchecked = after
        self._last = after

    def check_before_signing(self, txn: Transaction) -> None:
        for tree in {self._unchecked, self._last}:
            signing.require_extension(txn.store, txn.head, *tree)
        self._unchecked = self._last
