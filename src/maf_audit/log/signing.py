"""A log's keys, which are kept outside its database, and all that they sign."""

import base64
import hashlib
import hmac
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import rfc8785
from msgspec.structs import replace

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.record import Record, encode
from maf_audit.evidence.site import untraced
from maf_audit.evidence.stamps import now
from maf_audit.log import restores
from maf_audit.log.database import Location, StoreError
from maf_audit.log.drivers import open_database
from maf_audit.log.files import make_folder, sync_folder
from maf_audit.log.schema import FORMAT, SINCE_1, SINCE_2, SINCE_3
from maf_audit.log.store import Head, Store
from maf_audit.log.text import read_text
from maf_audit.log.transaction import Transaction, transaction
from maf_audit.tlog import merkle
from maf_audit.tlog.note import Checkpoint, Signer, Verifier, b64

_PREFIX = "maf-audit-keys-v1"
_FORM = re.compile(_PREFIX + r"(:[A-Za-z0-9+/]{43}=){2,}")


@dataclass(frozen=True)
class Keys:
    secret: bytes = field(repr=False)
    seeds: tuple[bytes, ...] = field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        return cls(os.urandom(32), (os.urandom(32),))

    @classmethod
    def parse(cls, text: str, source: str) -> Self:
        if not _FORM.fullmatch(text.strip()):
            raise AuditError(f"{source} does not hold maf-audit keys: expected one line, `{_PREFIX}:...`")
        secret, *seeds = map(base64.b64decode, text.strip().split(":")[1:])
        return cls(secret, tuple(seeds))

    def dumps(self) -> str:
        """One line, so that it fits in an environment variable."""
        return ":".join([_PREFIX, b64(self.secret), *map(b64, self.seeds)]) + "\n"

    def salt(self, salt_id: str) -> bytes:
        """The salt of one call. Disclosing it tells nothing about any other."""
        return self.derive("salt", salt_id)

    def derive(self, purpose: str, subject: str) -> bytes:
        """A key, or a digest that only the keys' holder can test a guess against."""
        keyed = self._keyed.copy()  # `hmac.digest` sets the key up anew, and gives up the GIL
        keyed.update(f"{purpose}:{subject}".encode())
        return keyed.digest()

    @cached_property
    def _keyed(self) -> hmac.HMAC:
        return hmac.new(self.secret, digestmod="sha256")

    def limit_key(self, name: bytes) -> str:
        """Stands for a total of a limit. Without the secret, nobody can try guesses at whose it is."""
        return hmac.digest(self.secret, b"limit:" + name, "sha256")[:16].hex()

    @property
    def secret_id(self) -> str:
        return hmac.digest(self.secret, b"id", "sha256").hex()

    def signer(self, verifier: Verifier) -> Signer | None:
        signers = (Signer(verifier.name, seed) for seed in self.seeds)
        return next((signer for signer in signers if signer.verifier == verifier), None)


class KeySource:
    """Where the keys are: the given file, else `MAF_AUDIT_KEYS`, `MAF_AUDIT_KEY_FILE` or the default file."""

    def __init__(self, path: str | os.PathLike[str] | None, default: Path) -> None:
        if path:
            self._text = None
        else:
            self._text = os.environ.get("MAF_AUDIT_KEYS") or None
        self.path = Path(path or os.environ.get("MAF_AUDIT_KEY_FILE") or default).expanduser().absolute()
        if _PREFIX + ":" in str(self.path):  # the secret would end up in messages and in a file's name
            raise AuditError("The key file's name holds the keys themselves. Put them in MAF_AUDIT_KEYS.")

    @property
    def is_file(self) -> bool:
        return self._text is None

    def __str__(self) -> str:
        if self.is_file:
            return str(self.path)
        return "MAF_AUDIT_KEYS"

    def load(self) -> Keys:
        try:
            return Keys.parse(self._text or read_text(self.path), str(self))
        except OSError as error:
            raise AuditError(
                f"Cannot read the log's keys from {self}: {error.strerror}. Every writer needs the keys "
                "that the log was created with, through MAF_AUDIT_KEY_FILE or MAF_AUDIT_KEYS."
            ) from None

    def load_or_create(self) -> Keys:
        if self.is_file and not os.path.lexists(self.path):
            self.save(Keys.generate(), replace=False)
        return self.load()

    def save(self, keys: Keys, *, replace: bool) -> None:
        """Write the file whole or not at all, readable by its owner alone."""
        try:
            make_folder(self.path.parent)
            with tempfile.TemporaryDirectory(dir=self.path.parent) as folder:
                descriptor, draft = tempfile.mkstemp(dir=folder)
                with os.fdopen(descriptor, "w") as file:
                    file.write(keys.dumps())
                    file.flush()
                    os.fsync(descriptor)
                (os.replace if replace else os.link)(draft, self.path)
            sync_folder(self.path.parent)
        except FileExistsError:
            pass  # another log's writer made them first, and theirs stand
        except OSError as error:
            raise AuditError(f"Cannot write the log's keys to {self}: {error.strerror}") from None


class Contradiction(AuditError):
    """The log disagrees with what was signed: a failure of the evidence, not of the call."""


def open_for_writing(store: Store, source: KeySource, *, create: bool) -> tuple[Keys, Head]:
    """Make the log if the database is empty, or migrate an old one. Other keys than its own are refused.

    If the log was restored, that is recorded.
    """
    database = store.database
    with database.reading():
        exists = store.exists()  # before any write, so that a stranger's file is left as it is
    if not exists and not create:
        raise StoreError(f"There is no audit log at {database.name}")
    if not exists:
        with database.writing():
            if not store.exists():
                keys = source.load_or_create()
                signer = Signer(f"maf-audit/{os.urandom(8).hex()}", keys.seeds[-1])
                database.create([*SINCE_1, *SINCE_2, *SINCE_3])
                database.execute(
                    "INSERT INTO maf_audit_head VALUES (?, ?, ?, 0, ?)",
                    (FORMAT, str(signer.verifier), keys.secret_id, b""),
                )
    with transaction(store) as txn:
        keys = source.load()
        signer = current_signer(txn.head, keys, source)  # with other keys, a migration is undone
        marks = restores.record_any(txn)
        if txn.migrated:
            add_checkpoint(txn, signer)
    database.drop_marks(marks)
    return keys, txn.head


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
    last = store.last_checkpoint()
    if last:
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


def keep_cosignatures(store: Store, checkpoint: Checkpoint) -> Checkpoint:
    """Add the cosignatures on `checkpoint` to the stored note of its size, and return that note."""
    execute, size = store.database.execute, checkpoint.size
    with transaction(store) as txn:
        require_extension(store, txn.head, size, checkpoint.root)
        for (note,) in execute("SELECT note FROM maf_audit_checkpoints WHERE size = ?", (size,)):
            if not str(note).startswith(checkpoint.text + "\n"):
                raise Contradiction(f"{store.database.name} holds another checkpoint of size {size}")
            checkpoint = Checkpoint.parse(str(note)).with_signatures(checkpoint.cosignatures)
        execute(
            "INSERT INTO maf_audit_checkpoints VALUES (?, ?, ?)"
            " ON CONFLICT (size) DO UPDATE SET note = excluded.note",
            (size, now(), str(checkpoint)),
        )
    return checkpoint


def append_endorsed(txn: Transaction, event: str, facts: Facts, *signers: Signer) -> Record:
    """Append a record that the log's key must sign for itself.

    Whoever can write to the database can append a record, and the next checkpoint will cover it. That must
    not be enough to hand the log to another key, or to pass a removal off as pruning. So those records carry
    an endorsement: a checkpoint of the tree just before them, with one more line that names their content.
    """
    txn.flush()
    record, tree = untraced(event, facts), txn.head.tree
    note = Checkpoint.sign(txn.head.key.name, tree.size, tree.root(), signers, _line(encode(record)))
    return txn.append(replace(record, data=replace(facts, endorsement=str(note))))


def endorsement_of(record: Record, body: bytes) -> Checkpoint | None:
    """The note in `record`, if it names this content. Its place and signatures are the caller's to check."""
    try:
        note = Checkpoint.parse(record.data.endorsement or "")
        if note.extensions != [_line(body)]:
            return None
        return note
    except (ValueError, RecursionError):
        return None


def _line(body: bytes) -> str:
    content = json.loads(body)
    content["data"].pop("endorsement", None)
    return "endorses " + b64(hashlib.sha256(rfc8785.dumps(content)).digest())
