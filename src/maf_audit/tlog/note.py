"""Checkpoints: c2sp.org/tlog-checkpoint inside c2sp.org/signed-note, signed with Ed25519."""

import base64
import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_ED25519 = b"\x01"
_FORBIDDEN = re.compile(r"[\x00-\x09\x0b-\x1f\ud800-\udfff]")  # a note is UTF-8, with no control but \n
_VERIFIER = re.compile(r"([^\s+]+)\+([0-9a-f]{8})\+([A-Za-z0-9+/]{44})")
_TEXT = re.compile(r"([^\n]+)\n(0|[1-9][0-9]{0,17})\n([A-Za-z0-9+/]{43}=)\n(?:[^\n]+\n)*")
_SIGNATURE = re.compile(r"— ([^\s+]+) ((?:[A-Za-z0-9+/]{4})+(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?)")


Signature = tuple[str, bytes]
"""A signature line: the key's name, and the key's ID followed by the signature."""


def key_id(name: str, key: bytes) -> bytes:
    """`key` is the signature type, then the public key."""
    return sha256(name.encode() + b"\n" + key).digest()[:4]


def b64(data: bytes) -> str:
    return base64.b64encode(data).decode()


@dataclass(frozen=True)
class Verifier:
    """A public key, named after the log that it speaks for."""

    name: str
    public: bytes

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _VERIFIER.fullmatch(text.strip())
        if match and not _FORBIDDEN.search(match[0]):
            verifier = cls(match[1], base64.b64decode(match[3])[1:])
            if str(verifier) == match[0]:
                return verifier
        raise ValueError("not an Ed25519 verifier key of the form NAME+ID+KEY, as `maf-audit key` prints")

    @property
    def key_id(self) -> bytes:
        return key_id(self.name, _ED25519 + self.public)

    def __str__(self) -> str:
        return f"{self.name}+{self.key_id.hex()}+{b64(_ED25519 + self.public)}"


class Signer:
    def __init__(self, name: str, seed: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self.verifier = Verifier(name, self._key.public_key().public_bytes_raw())

    def sign(self, text: str) -> Signature:
        return self.verifier.name, self.verifier.key_id + self._key.sign(text.encode())


@dataclass(frozen=True)
class Checkpoint:
    """A signed statement that the log `origin` had `size` records, with this root."""

    origin: str
    size: int
    root: bytes
    text: str
    signatures: tuple[Signature, ...]

    @classmethod
    def sign(cls, origin: str, size: int, root: bytes, signers: Iterable[Signer], *extensions: str) -> Self:
        text = "".join(f"{line}\n" for line in (origin, size, b64(root), *extensions))
        return cls(origin, size, root, text, tuple(signer.sign(text) for signer in signers))

    @classmethod
    def parse(cls, note: str) -> Self:
        """Read a note's form. Only `signed_by` says whether to believe it."""
        note = note.strip()
        body, _, block = note.rpartition("\n\n")
        head = _TEXT.fullmatch(body + "\n")
        lines = [_SIGNATURE.fullmatch(line) for line in block.split("\n")]
        if not head or not all(lines) or _FORBIDDEN.search(note):
            raise ValueError(
                "not a checkpoint: expected an origin, a size, a root hash, a blank line and signatures"
            )
        signatures = tuple((line[1], base64.b64decode(line[2])) for line in lines if line)
        return cls(head[1], int(head[2]), base64.b64decode(head[3]), head[0], signatures)

    @property
    def extensions(self) -> list[str]:
        return self.text.split("\n")[3:-1]

    @property
    def own_signatures(self) -> tuple[Signature, ...]:
        """The lines under the log's name. A handover has two."""
        return tuple(line for line in self.signatures if line[0] == self.origin)

    @property
    def cosignatures(self) -> tuple[Signature, ...]:
        return tuple(line for line in self.signatures if line[0] != self.origin)

    def with_signatures(self, added: Iterable[Signature]) -> Self:
        """Each takes the place of an earlier one by the same key."""
        by_key = {(name, data[:4]): (name, data) for name, data in (*self.signatures, *added)}
        return replace(self, signatures=tuple(by_key.values()))

    def signed_by(self, verifier: Verifier) -> bool:
        if verifier.name != self.origin:
            return False
        for name, signature in self.signatures:
            if name == verifier.name and signature[:4] == verifier.key_id:
                try:
                    Ed25519PublicKey.from_public_bytes(verifier.public).verify(
                        signature[4:], self.text.encode()
                    )
                except InvalidSignature:
                    return False
                return True
        return False

    def __str__(self) -> str:
        return self.text + "\n" + "".join(f"— {name} {b64(data)}\n" for name, data in self.signatures)


class KeyChain:
    """A log's keys, oldest first. Both keys sign each handover, so trust in one extends to them all."""

    def __init__(self, trusted: Verifier | None) -> None:
        self.keys = [trusted] if trusted else []
        self._handovers: list[int] = []

    def rotate(self, previous: Verifier, current: Verifier, endorsement: Checkpoint) -> bool:
        """Follow a handover at the endorsement's size. False if it is none from the newest key."""
        if not (endorsement.signed_by(previous) and endorsement.signed_by(current)):
            return False
        if not self._handovers:
            self.keys = [previous]
        if previous != self.keys[-1] or current in self.keys:
            return False
        self.keys.append(current)
        self._handovers.append(endorsement.size)
        return True

    def vouches(self, checkpoint: Checkpoint) -> bool:
        """Whether the key of its time signed `checkpoint`. An old key's time ends at its handover."""
        return checkpoint.signed_by(self.keys[bisect_right(self._handovers, checkpoint.size - 1)])
