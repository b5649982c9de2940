"""Values that are encrypted beside the tree. A record holds only a commitment, so they can be erased.

A row is found by its commitment, so a record that repeats an earlier one's data finds the same value.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec.structs import replace

from maf_audit.evidence.digest import digest
from maf_audit.evidence.facts import Facts, Subject, python_value
from maf_audit.evidence.identity import fingerprint
from maf_audit.evidence.record import Record
from maf_audit.log.change import SealedRow
from maf_audit.log.schema import Table
from maf_audit.log.signing import Contradiction, Keys
from maf_audit.log.store import Store

SALT_BYTES = 32

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Opening:
    """A value as JSON, and the salt of its commitment. With the salt erased, no guess can be tested."""

    text: bytes = field(repr=False)
    salt: bytes = field(repr=False)

    @classmethod
    def of(cls, text: bytes) -> Self:
        return cls(text, os.urandom(SALT_BYTES))

    @property
    def commitment(self) -> str:
        return digest(self.salt, self.text)

    @property
    def value(self) -> Any:
        """Numbers are exact: see `python_value`."""
        return python_value(self.text)


Unsealed = dict[str, Opening | None]
"""By the names in `Facts.sealed`. None for a value that the store no longer has."""


class Owner(NamedTuple):
    """By whom `forget` finds a value: the fingerprints of a user and a session."""

    user: str | None
    session: str | None

    @classmethod
    def all_of(cls, facts: Facts, session_id: str | None = None) -> list[Self]:
        """The user and session of `facts`, and whoever first asked, if someone else has asked again."""

        def known_as(name: str | None, field: str) -> str | None:
            if name is not None:
                return fingerprint(name)
            return facts.gaps[field].sha256 if field in facts.gaps else None  # it was not fit to record

        user = facts.host.user if facts.host else None
        if facts.correlation:
            session_id = facts.correlation.session_id
        own = cls(known_as(user, "host.user"), known_as(session_id, "session_id"))
        requester = facts.approval and facts.approval.requester
        if requester:
            return [own, cls(fingerprint(requester), None)]
        return [own]


class _Box(msgspec.Struct, frozen=True, array_like=True):
    record_id: str
    nonce: bytes
    ciphertext: bytes


class Reader(Protocol):
    async def read(self, query: Callable[[Store], T]) -> T: ...


def seal(
    keys: Keys, record: Record, values: Mapping[str, bytes], about: Record | None = None
) -> tuple[Record, list[SealedRow]]:
    """`record` with commitments to `values`, which are JSON, and the rows for the same `Change`.

    `forget` finds them by the user and session of `about`, which is `record` itself unless given.
    """
    about = about or record
    owners = Owner.all_of(about.data, about.session_id)
    rows = {name: row_of(keys, record, name, Opening.of(text), owners) for name, text in values.items()}
    sealed = {**(record.data.sealed or {}), **{name: row.key for name, row in rows.items()}}
    return replace(record, data=replace(record.data, sealed=sealed or None)), list(rows.values())


def row_of(keys: Keys, record: Record, name: str, opening: Opening, owners: Sequence[Owner]) -> SealedRow:
    commitment, nonce = opening.commitment, os.urandom(12)
    ciphertext = _cipher(keys, commitment).encrypt(
        nonce, opening.salt + opening.text, _place(record.id, name)
    )
    users = _digests(keys, "user", (owner.user for owner in owners))
    sessions = _digests(keys, "session", (owner.session for owner in owners))
    body = msgspec.msgpack.encode(_Box(record.id, nonce, ciphertext))
    return SealedRow(commitment, record.id, users, sessions, body)


def unseal(keys: Keys, store: Store, record: Record) -> Unsealed:
    """The sealed values of `record`. Raises `Contradiction` if one is not what the record commits to."""
    return unseal_all(keys, store, [record])[0]


def unseal_all(keys: Keys, store: Store, records: Sequence[Record]) -> list[Unsealed]:
    """`unseal` for each record, in few queries."""
    wanted = [commitment for record in records for commitment in (record.data.sealed or {}).values()]
    bodies = {}
    if wanted and store.has(Table.SEALED):
        bodies = store.bodies(Table.SEALED, wanted)
    return [_opened(keys, record, record.data.sealed or (), bodies) for record in records]


async def read_sealed(keys: Keys, log: Reader, record: Record, *names: str) -> Unsealed:
    """`unseal` through a `Journal`: those of `names` that the record has, or with none given, all."""
    sealed = record.data.sealed or {}
    wanted = {name: sealed[name] for name in names or sealed if name in sealed}
    if not wanted:
        return {}
    bodies = await log.read(lambda store: store.bodies(Table.SEALED, list(wanted.values())))
    return _opened(keys, record, wanted, bodies)


def unseal_commitments(keys: Keys, store: Store, name: str, commitments: Sequence[str]) -> Unsealed:
    """Values that were sealed as `name`, by their commitments. One that is gone or damaged is left out."""
    bodies = store.bodies(Table.SEALED, commitments)
    openings = {each: _decrypted(keys, name, each, body) for each, body in bodies.items()}
    return {commitment: opening for commitment, opening in openings.items() if opening}


def subject_digest(keys: Keys, kind: Subject, name: str) -> str:
    """How a row, and `log.forgotten`, name a user or a session."""
    return keys.derive(kind, fingerprint(name)).hex()


def commitments_of(store: Store, kind: Subject, digest: str) -> list[str]:
    """The values of the user or session with this digest. It reads the whole table."""
    sql = f"SELECT key FROM {Table.SEALED} WHERE {kind}_digest LIKE ?"
    return [key for (key,) in store.database.execute(sql, (f"%{digest}%",))]


def _digests(keys: Keys, kind: Subject, fingerprints: Iterable[str | None]) -> str | None:
    return " ".join(keys.derive(kind, each).hex() for each in dict.fromkeys(fingerprints) if each) or None


def _opened(keys: Keys, record: Record, names: Iterable[str], bodies: Mapping[str, bytes | None]) -> Unsealed:
    sealed, found = record.data.sealed or {}, Unsealed()
    for name in names:
        body = bodies.get(sealed[name])
        if body is None:
            found[name] = None
        else:
            found[name] = _decrypted(keys, name, sealed[name], body)
        if body is not None and found[name] is None:
            raise Contradiction(f"The sealed value {name!r} is not what record {record.id} commits to")
    return found


def _decrypted(keys: Keys, name: str, commitment: str, body: bytes) -> Opening | None:
    try:
        box = msgspec.msgpack.decode(body, type=_Box)
        plain = _cipher(keys, commitment).decrypt(box.nonce, box.ciphertext, _place(box.record_id, name))
    except (InvalidTag, ValueError, TypeError):
        return None
    opening = Opening(plain[SALT_BYTES:], plain[:SALT_BYTES])
    if opening.commitment != commitment:
        return None
    return opening


def _cipher(keys: Keys, commitment: str) -> AESGCM:
    """A key for each value, so that random nonces cannot collide however many there are."""
    return AESGCM(keys.derive("seal", commitment))


def _place(record_id: str, name: str) -> bytes:
    return f"{record_id}\n{name}".encode()
