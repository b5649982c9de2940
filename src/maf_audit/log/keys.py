"""A log's secrets, kept outside its database: one that salts digests, and the seeds that sign."""

import base64
import hmac
import os
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from maf_audit.evidence.errors import AuditError
from maf_audit.tlog.note import Signer, Verifier, b64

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
        return hmac.digest(self.secret, b"salt:" + salt_id.encode(), "sha256")

    @property
    def secret_id(self) -> str:
        return hmac.digest(self.secret, b"id", "sha256").hex()

    def signer(self, verifier: Verifier) -> Signer | None:
        signers = (Signer(verifier.name, seed) for seed in self.seeds)
        return next((signer for signer in signers if signer.verifier == verifier), None)


class KeySource:
    """Where the keys are: the given file, else `MAF_AUDIT_KEYS`, `MAF_AUDIT_KEY_FILE` or the default file."""

    def __init__(self, path: str | os.PathLike[str] | None, default: Path) -> None:
        self._text = None if path else os.environ.get("MAF_AUDIT_KEYS") or None
        self.path = Path(path or os.environ.get("MAF_AUDIT_KEY_FILE") or default).expanduser().absolute()
        if _PREFIX + ":" in str(self.path):  # the secret would end up in messages and in a file's name
            raise AuditError("The key file's name holds the keys themselves. Put them in MAF_AUDIT_KEYS.")

    @property
    def is_file(self) -> bool:
        return self._text is None

    def __str__(self) -> str:
        return str(self.path) if self.is_file else "MAF_AUDIT_KEYS"

    def load(self) -> Keys:
        try:
            return Keys.parse(self._text or self.path.read_text("utf-8-sig", "replace"), str(self))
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
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent) as folder:
                descriptor, draft = tempfile.mkstemp(dir=folder)
                with os.fdopen(descriptor, "w") as file:
                    file.write(keys.dumps())
                    file.flush()
                    os.fsync(descriptor)
                (os.replace if replace else os.link)(draft, self.path)
            _sync_folder(self.path.parent)
        except FileExistsError:
            pass  # another log's writer made them first, and theirs stand
        except OSError as error:
            raise AuditError(f"Cannot write the log's keys to {self}: {error.strerror}") from None


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder, and journals the new name itself
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
