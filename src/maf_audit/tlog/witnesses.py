"""Cosignatures (c2sp.org/tlog-cosignature), and the file that says whose count (c2sp.org/tlog-policy)."""

import base64
import re
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from maf_audit.tlog.note import Checkpoint, Signature, Verifier, key_id

MAX_WITNESSES = 100
NO_QUORUM = "none"

_ED25519, _ML_DSA_44 = 0x04, 0x06
_KEY_BYTES = {_ED25519: 32, _ML_DSA_44: 1312}
_CLOCK_SKEW = 24 * 3600  # enough for a clock that was set in the wrong time zone
_VKEY = re.compile(r"([^\s+]+)\+([0-9a-f]{8})\+((?:[A-Za-z0-9+/]{4})+(?:[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?)")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_FORMS = {
    "log": "log KEY [URL]",
    "witness": "witness NAME KEY [URL]",
    "group": "group NAME all|any|COUNT MEMBER...",
    "quorum": "quorum NAME",
}


class BadCosignature(ValueError):
    """A signature line names a known witness's key, and does not verify."""


def is_dated(time: int, now: float) -> bool:
    """Whether a cosignature of this time counts.

    With time 0, a signer does not say that this was the newest head. With a time in the future, a log that
    was cut back to this checkpoint would look freshly witnessed.
    """
    return 0 < time <= now + _CLOCK_SKEW


@dataclass(frozen=True)
class Witness:
    name: str
    """Its name in the policy file, which need not be its key's."""
    key_name: str
    key: bytes
    """The signature type, then the public key."""
    url: str | None
    _verify: Callable[[bytes, bytes], None] = field(repr=False, compare=False)

    @classmethod
    def parse(cls, name: str, vkey: str, url: str | None = None) -> Self:
        key_name, key = _parse_vkey(vkey)
        if len(key) - 1 != _KEY_BYTES.get(key[0]):
            raise ValueError(
                f"the key of {name} is no cosigner's: it has type {key[0]} and {len(key) - 1} bytes, "
                "and Ed25519 (type 4) or ML-DSA-44 (type 6) is needed"
            )
        if key[0] == _ED25519:
            return cls(name, key_name, key, url, Ed25519PublicKey.from_public_bytes(key[1:]).verify)
        try:
            from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PublicKey

            return cls(name, key_name, key, url, MLDSA44PublicKey.from_public_bytes(key[1:]).verify)
        except (ImportError, UnsupportedAlgorithm):
            raise ValueError(
                f"{name} has an ML-DSA-44 key, which the installed cryptography cannot check. "
                'Run: pip install "cryptography>=49,<50"'
            ) from None

    def cosignature(self, checkpoint: Checkpoint) -> tuple[int, Signature] | None:
        """The POSIX time and the line of this witness's newest signature on `checkpoint`, if it has one."""
        found, own_id = [], key_id(self.key_name, self.key)
        for name, data in checkpoint.signatures:
            if (name, data[:4]) != (self.key_name, own_id):
                continue
            time = int.from_bytes(data[4:12])
            try:
                self._verify(data[12:], self._message(checkpoint, time))
            except (InvalidSignature, ValueError):
                raise BadCosignature(f"a cosignature of {self.name} that does not verify") from None
            found.append((time, (name, data)))
        return max(found, default=None)

    def _message(self, checkpoint: Checkpoint, time: int) -> bytes:
        if self.key[0] == _ED25519:
            return f"cosignature/v1\ntime {time}\n{checkpoint.text}".encode()
        name, origin = self.key_name.encode(), checkpoint.origin.encode()
        return b"".join(
            [
                b"subtree/v1\n\0",
                bytes([len(name)]) + name,
                struct.pack(">Q", time),
                bytes([len(origin)]) + origin,
                struct.pack(">QQ", 0, checkpoint.size),
                checkpoint.root,
            ]
        )


class Group(NamedTuple):
    name: str
    threshold: int
    members: tuple[str, ...]


@dataclass(frozen=True)
class WitnessPolicy:
    logs: tuple[str, ...]
    """Verifier keys, of any type."""
    witnesses: tuple[Witness, ...]
    groups: tuple[Group, ...]
    """Each after its members."""
    quorum: str
    """A witness, a group, or `NO_QUORUM`."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError, whose message names the line."""
        parser = _Parser()
        for number, line in enumerate(text.split("\n"), 1):
            try:
                parser.read(line)
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
        if parser.quorum is None:
            raise ValueError("has no `quorum NAME` line")
        return cls(tuple(parser.logs.values()), tuple(parser.witnesses), tuple(parser.groups), parser.quorum)

    def log_keys(self) -> list[Verifier]:
        """The Ed25519 ones. A file that is shared with other kinds of log may list others."""
        keys = []
        for vkey in self.logs:
            with suppress(ValueError):
                keys.append(Verifier.parse(vkey))
        return keys

    def cosigning_times(self, checkpoint: Checkpoint) -> dict[str, int]:
        """By witness. Signatures of unknown keys are ignored. Raises BadCosignature."""
        found = ((witness.name, witness.cosignature(checkpoint)) for witness in self.witnesses)
        return {name: cosignature[0] for name, cosignature in found if cosignature}

    def quorum_time(self, times: Mapping[str, int]) -> int | None:
        """The latest time such that the cosignatures from then on make a quorum. None if all do not."""
        known = dict(times)
        for name, threshold, members in self.groups:
            newest_first = sorted((known[member] for member in members if member in known), reverse=True)
            if len(newest_first) >= threshold:
                known[name] = newest_first[threshold - 1]
        return known.get(self.quorum)


class _Parser:
    def __init__(self) -> None:
        self.logs: dict[bytes, str] = {}
        self.witnesses: list[Witness] = []
        self.groups: list[Group] = []
        self.quorum: str | None = None
        self._names = {NO_QUORUM}
        self._members: set[str] = set()

    def read(self, line: str) -> None:
        if _CONTROL.search(line):
            raise ValueError("it has a control character. Save the file as plain text, in UTF-8")
        # Only space and tab part the items: all that is not ASCII is opaque. Bytes that are not UTF-8 are
        # spelt out, so that a name with one can be printed and put in JSON.
        match re.findall(r"[^ \t]+", line.encode(errors="surrogateescape").decode(errors="backslashreplace")):
            case []:
                pass
            case [first, *_] if first.startswith("#"):
                pass
            case ["log", vkey] | ["log", vkey, _]:
                public = _parse_vkey(vkey)[1][1:]
                if public in self.logs:
                    raise ValueError("an earlier log has the same key")
                self.logs[public] = vkey
            case ["witness", name, vkey, *url] if len(url) < 2:
                self._add_witness(Witness.parse(name, vkey, *url))
            case ["group", name, threshold, *members] if members:
                self._add_group(name, threshold, members)
            case ["quorum", name]:
                if self.quorum is not None:
                    raise ValueError("there is a quorum line already")
                self._require_defined(name)
                self.quorum = name
            case [first, *_] if first in _FORMS:
                raise ValueError(f"expected `{_FORMS[first]}`, all on one line and with no comment after it")
            case _:  # it is not quoted, since this may be a file of secret keys
                raise ValueError(f"expected one of {', '.join(_FORMS)}, or a # comment")

    def _add_witness(self, witness: Witness) -> None:
        same = next((other for other in self.witnesses if other.key[1:] == witness.key[1:]), None)
        if same:
            raise ValueError(f"{witness.name} has the same key as {same.name}")
        if len(self.witnesses) == MAX_WITNESSES:
            raise ValueError(f"there are over {MAX_WITNESSES} witnesses")
        self._define(witness.name)
        self.witnesses.append(witness)

    def _add_group(self, name: str, threshold: str, members: list[str]) -> None:
        for member in members:
            self._require_defined(member)
            if member == NO_QUORUM:
                raise ValueError(f"{NO_QUORUM} cannot be a member of a group")
            if member in self._members:
                raise ValueError(f"{member} is a member twice, and may count only once")
            self._members.add(member)
        count = {"any": "1", "all": str(len(members))}.get(threshold, threshold)
        if not (re.fullmatch("[0-9]{1,9}", count) and 1 <= int(count) <= len(members)):
            raise ValueError(f"the threshold must be all, any, or a number from 1 to {len(members)}")
        self._define(name)
        self.groups.append(Group(name, int(count), tuple(members)))

    def _define(self, name: str) -> None:
        if name in self._names:
            raise ValueError(f"the name {name} is taken")
        self._names.add(name)

    def _require_defined(self, name: str) -> None:
        if name not in self._names:
            raise ValueError(f"{name} is no witness or group on an earlier line")


def _parse_vkey(vkey: str) -> tuple[str, bytes]:
    """A key's name, and its type and public key."""
    match = _VKEY.fullmatch(vkey)
    if not match:
        raise ValueError("expected a verifier key of the form NAME+ID+KEY")
    name, key = match[1], base64.b64decode(match[3])
    # Other types, such as ECDSA, derive their IDs in other ways.
    if key[0] in (0x01, *_KEY_BYTES) and key_id(name, key).hex() != match[2]:
        raise ValueError(f"the key {name}+{match[2]} is cut or mistyped: it does not have that ID")
    return name, key
