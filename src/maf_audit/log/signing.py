"""Binding a log to its keys, and signing its head."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.record import FORMAT, now
from maf_audit.log.database import Location, StoreError, open_database
from maf_audit.log.keys import Keys, KeySource
from maf_audit.log.schema import SCHEMA
from maf_audit.log.store import Head, Store
from maf_audit.log.transaction import Transaction
from maf_audit.tlog import merkle
from maf_audit.tlog.note import Checkpoint, Signer


class Contradiction(AuditError):
    """The log disagrees with what was signed: a failure of the evidence, not of the call."""


def open_for_writing(store: Store, source: KeySource) -> Keys:
    """Make the log if the database is empty, and return its keys. Other keys are refused."""
    database = store.database
    with database.reading():
        exists = store.exists()  # before any write, so that a stranger's file is left as it is
    if not exists:
        with database.writing():
            if not store.exists():
                keys = source.load_or_create()
                signer = Signer(f"maf-audit/{os.urandom(8).hex()}", keys.seeds[-1])
                database.create(SCHEMA)
                database.execute(
                    "INSERT INTO maf_audit_head VALUES (?, ?, ?, 0, ?)",
                    (FORMAT, str(signer.verifier), keys.secret_id, b""),
                )
    head, keys = store.head(), source.load()
    current_signer(head, keys, source)
    return keys


@contextmanager
def open_existing(location: Location, timeout: float = 30) -> Iterator[Store]:
    """A log that is already there, for an operator's change. A mistyped name creates nothing."""
    database = open_database(location, "write", timeout)
    try:
        store = Store(database)
        with database.reading():
            if not store.exists():
                raise StoreError(f"There is no audit log at {database.name}")
        yield store
    finally:
        database.disconnect()


def load_keys(store: Store, key_file: str | os.PathLike[str] | None) -> Keys:
    """The log's keys. Other keys are refused."""
    source = KeySource(key_file, store.database.default_key_file)
    keys = source.load()
    current_signer(store.head(), keys, source)
    return keys


def load_signer(store: Store, key_file: str | os.PathLike[str] | None) -> Signer:
    source = KeySource(key_file, store.database.default_key_file)
    return current_signer(store.head(), source.load(), source)


def current_signer(head: Head, keys: Keys, source: KeySource) -> Signer:
    """The log's signer. The source is read again if the key was rotated since `keys` were loaded."""
    signer = keys.signer(head.key) or source.load().signer(head.key)
    if signer is None or keys.secret_id != head.secret_id:
        raise AuditError(
            f"The keys in {source} are not the current keys of the log {head.key.name}. "
            "Give every writer the same keys, through MAF_AUDIT_KEY_FILE or MAF_AUDIT_KEYS."
        )
    return signer


def sign_head(store: Store, head: Head, *signers: Signer) -> Checkpoint:
    """Sign `head`, unless it contradicts the last checkpoint. The first signer is the current key."""
    if last := store.last_checkpoint():
        if not last[0].signed_by(signers[0].verifier):
            raise Contradiction(
                f"The last checkpoint in {store.database.name} is not signed by the log's key"
            )
        require_extension(store, head, last[0].size, last[0].root)
    return Checkpoint.sign(head.key.name, head.tree.size, head.tree.root(), signers)


def head_checkpoint(store: Store, key_file: str | os.PathLike[str] | None) -> Checkpoint:
    """A checkpoint of the head, without a write: the stored one if it is current, which needs no secret."""
    head, last = store.head(), store.last_checkpoint()
    if (
        last
        and (last[0].size, last[0].root) == (head.tree.size, head.tree.root())
        and last[0].signed_by(head.key)
    ):
        return last[0]
    return sign_head(store, head, load_signer(store, key_file))


def require_extension(store: Store, head: Head, old_size: int, old_root: bytes) -> None:
    if not merkle.extends(store.subtree, old_size, old_root, head.tree.size, head.tree.root()):
        raise Contradiction(
            f"Refusing to sign {store.database.name}: its first {old_size} records are no longer "
            "what they were. Run `maf-audit verify`."
        )


def add_checkpoint(txn: Transaction, *signers: Signer) -> Checkpoint:
    """Sign the head with all that `txn` has appended, and keep the checkpoint in the store."""
    txn.flush()
    checkpoint = sign_head(txn.store, txn.head, *signers)
    txn.store.database.execute(
        "INSERT INTO maf_audit_checkpoints VALUES (?, ?, ?) ON CONFLICT (size) DO NOTHING",
        (checkpoint.size, now(), str(checkpoint)),
    )
    return checkpoint
