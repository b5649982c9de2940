"""Committing a batch on top of the tree that this process knows, and noticing a log that has lost records."""

from collections.abc import Sequence

from maf_audit.log import restores, signing
from maf_audit.log.change import RowIs
from maf_audit.log.database import Diverged, StoreError
from maf_audit.log.jobs import Job, Sign
from maf_audit.log.store import Head, Store
from maf_audit.log.transaction import Encoded, Leaf, Transaction, append_at, fits_one_statement, transaction
from maf_audit.tlog.merkle import Frontier


class Committer:
    """Only the thread of its `Writer` commits."""

    def __init__(
        self, store: Store, head: Head | None, keys: signing.Keys, source: signing.KeySource
    ) -> None:
        self._store = store
        self._keys, self._source = keys, source
        self.origin = ""
        if head:
            self._opened_at(head)
        self.unconfirmed_tree: Frontier | None = None
        """The tree after a commit that was sent. It can succeed although its answer is lost."""
        self._alone = True
        """Whether nobody else wrote between our last two commits, so the head is likely as we left it."""
        self._diverged: str | None = None
        self._marked = 0
        """The size of the last tree of which this process has left a mark."""

    def _opened_at(self, head: Head) -> None:
        self._known = head
        """The newest head that this process has seen. Whoever can edit the database cannot edit this."""
        self.origin = head.key.name

    def commit(self, batch: Sequence[Job], *, after_failure: bool) -> bool:
        """Returns whether the batch has added records. If this raises, send the same batch again."""
        self.require_same_log()
        may_guess_head = self._alone and not self.unconfirmed_tree and not after_failure
        if not (may_guess_head and self._append_unread(batch)):
            self._commit_in_transaction(batch, after_failure)
        grown = self.unconfirmed_tree
        if grown is None:
            return False
        if grown.size > self._known.tree.size:
            self._known = self._known._replace(tree=grown)
        self.unconfirmed_tree = None
        return True

    def note_failure(self, error: StoreError) -> None:
        """The log may have lost records, which neither this process nor its restart must forget."""
        if isinstance(error, Diverged):
            self._diverged = str(error)
        if self.origin and not error.transient and self._marked != self._known.tree.size:
            if restores.leave_mark(self._store, self._known.tree):
                self._marked = self._known.tree.size
            self._store.database.disconnect()

    def _commit_in_transaction(self, batch: Sequence[Job], after_failure: bool) -> None:
        changes = (job.task.change for job in batch if isinstance(job.task, Encoded))
        conditions = [condition for change in changes for condition in change.conditions]
        with transaction(self._store, self._known.tree.size, conditions) as txn:
            self._catch_up(txn, after_failure)
            has_landed_already = self.unconfirmed_tree and txn.extends(self.unconfirmed_tree)
            if not has_landed_already:
                self.unconfirmed_tree = None
                self._apply(batch, txn)

    def _append_unread(self, batch: Sequence[Job]) -> bool:
        """Commit a small batch that needs nothing read, on the guess that the head is where we left it."""
        leaves: list[Leaf] = []
        rows: set[RowIs] = set()
        for job in batch:
            if not isinstance(job.task, Encoded) or job.task.change.effects:
                return False
            for condition in job.task.change.conditions:
                if not isinstance(condition, RowIs):
                    return False
                rows.add(condition)
            leaves += job.task.leaves
            job.result = True
        if not fits_one_statement(self._known, len(leaves)):
            return False
        self.unconfirmed_tree = grown = self._known.tree.copy()
        for leaf in leaves:
            grown.append(leaf[0])
        if not append_at(self._store, self._known, rows, leaves, grown):
            self.unconfirmed_tree = None
        return self.unconfirmed_tree is not None

    def _apply(self, batch: Sequence[Job], txn: Transaction) -> None:
        for job in batch:
            if job.withdrawn:
                continue
            if isinstance(job.task, Encoded):
                job.result = txn.apply(job.task)
            elif isinstance(job.task, Sign):
                signer = signing.current_signer(txn.head, self._keys, self._source)
                job.result = signing.add_checkpoint(txn, signer)
        txn.flush()
        if txn.head.tree.size > self._known.tree.size:
            self.unconfirmed_tree = txn.head.tree

    def _catch_up(self, txn: Transaction, after_failure: bool) -> None:
        """Take in what others wrote. A log that forgot records has also forgotten what was spent."""
        name, head = self._store.database.name, txn.head
        if not str(head.verifier).startswith(self.origin + "+"):
            raise Diverged(f"{name} was replaced by another log.")
        if not txn.extends(self._known.tree):
            raise Diverged(f"{name} has lost records that this process wrote or saw.")
        if after_failure and self._store.database.is_copy():  # others may have spent what we never saw
            raise Diverged(f"{name} was restored from a backup while this process could not reach it.")
        self._alone = head.tree.size == self._known.tree.size
        self._known = head._replace(tree=head.tree.copy())

    def require_same_log(self) -> None:
        if self._diverged:
            raise StoreError(self._diverged)
        if not self.origin:
            self._opened_at(signing.open_for_writing(self._store, self._source, create=False)[1])
