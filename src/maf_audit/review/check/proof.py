"""The proof file: one call's records, each with its inclusion proof. It passes if:

1. Its checkpoint is signed by the key, and is one of those given, if any are.
2. Each record is in that checkpoint's tree, at an index of its own.
3. The records can be true: see `checks.Replay`, and `passkeys` for signed votes.
4. Disclosed arguments have a digest that is in the records.
5. Each unsealed value is one that a record commits to, under that name.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import msgspec

from maf_audit.evidence.digest import digest
from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Passkey
from maf_audit.evidence.record import VERSIONS, Record, decode
from maf_audit.log.source import Entry, Query, scan
from maf_audit.log.text import read_text
from maf_audit.review.check.passkeys import PasskeyChecks
from maf_audit.review.check.verification import Disclosed, Opened, Proven, Role, Verification
from maf_audit.state.approvals.replay import ApprovalsReplay
from maf_audit.state.kinds import Replays
from maf_audit.state.starts import StartsReplay
from maf_audit.tlog.inclusion import Inclusion
from maf_audit.tlog.note import Checkpoint, Verifier

MAX_BYTES = 64 * 2**20

_START = re.compile(r'\s*\{\s*"(?:format|key|records|disclosure|unsealed)"\s*:')


class Disclosure(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a call's digest was made from."""

    salt: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
    action: str


class UnsealedValue(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What the commitment to one sealed value was made from."""

    name: str
    salt: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
    json: str


class _Item(msgspec.Struct, forbid_unknown_fields=True):
    record: str
    proof: str


# An unknown field is refused, since a reader of the file would take it for verified.
class _Document(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    format: Literal["maf-audit-proof-v1"]
    key: str
    records: Annotated[list[_Item], msgspec.Meta(min_length=1)]
    disclosure: Disclosure | None = None
    unsealed: tuple[UnsealedValue, ...] = ()


class Proof:
    """A `Source` of the proven records. Only `verify` says whether to believe them."""

    def __init__(
        self,
        name: str,
        key: Verifier,
        records: list[tuple[bytes, Inclusion]],
        disclosure: Disclosure | None = None,
        unsealed: tuple[UnsealedValue, ...] = (),
    ) -> None:
        self.name = name
        self.problems: list[str] = []
        self.records = sorted(records, key=lambda pair: pair[1].index)
        self.checkpoint = records[0][1].checkpoint
        self.disclosure = disclosure
        self.unsealed = unsealed
        self._key = key

    @classmethod
    def read(cls, path: Path) -> Self:
        if path.stat().st_size > MAX_BYTES:
            raise AuditError(f"{path} is over {MAX_BYTES // 2**20} MiB, which is more than any proof")
        try:
            document = msgspec.json.decode(read_text(path, errors="strict"), type=_Document)
            records = [(item.record.encode(), Inclusion.parse(item.proof)) for item in document.records]
            return cls(
                str(path), Verifier.parse(document.key), records, document.disclosure, document.unsealed
            )
        except (ValueError, RecursionError) as error:
            raise AuditError(f"{path} is cut, damaged or not from `maf-audit prove`: {error}") from None

    def dumps(self) -> bytes:
        items = [_Item(body.decode(), str(inclusion)) for body, inclusion in self.records]
        document = _Document("maf-audit-proof-v1", str(self._key), items, self.disclosure, self.unsealed)
        return msgspec.json.format(msgspec.json.encode(document)) + b"\n"

    def entries(self) -> Iterator[Entry]:
        return (Entry(inclusion.index, body) for body, inclusion in self.records)

    def find(self, query: Query) -> Iterator[Entry]:
        return scan(self, query)

    def checkpoints(self) -> Iterator[Checkpoint]:
        yield self.checkpoint

    def key(self) -> Verifier:
        return self._key


def is_proof(path: Path) -> bool:
    return bool(_START.match(read_text(path, 1024)))


def verify_proof(
    proof: Proof,
    given: Sequence[Checkpoint],
    key: Verifier | None,
    needs_quorum: bool = False,
    approvers: Collection[Passkey] | None = None,
) -> Verification:
    result = Verification(proof.name, records=len(proof.records))
    result.key, result.key_from = str(key or proof.key()), "given" if key else "log"
    _check_checkpoint(proof, given, key or proof.key(), result)
    records = _included(proof, result)

    if result.ok:  # 3
        replay = Replays(partial(result.fail, "meaning"), kinds=(ApprovalsReplay, StartsReplay))
        passkeys = PasskeyChecks(proof.checkpoint.origin, approvers, result)
        for index, record in records.items():
            replay.read(index, record)
            passkeys.read(index, record)
        passkeys.add_caveats()
        for start in replay[StartsReplay].open.values():
            result.note_unfinished(start.index, start.id, start.event)

    shown = None
    if proof.disclosure:
        shown = disclosed(proof.disclosure, list(records.values()))
    if proof.disclosure and not shown:  # 4
        result.fail("disclosure", "the disclosed arguments have a digest that is in no proven record")

    opened = _opened(proof.unsealed, records, result)

    if result.ok:
        result.signed, result.witnessed = result.records, result.records if given else 0
        result.proof = Proven(proof.checkpoint.origin, proof.checkpoint.size, records, shown, opened)
        result.caveats.append(
            "A proof shows that these records are in the log, not that there are no others."
        )
    if not key:
        result.caveats.append(
            "The key came from the proof itself, so anyone could have made both. "
            "Give your own copy with --key."
        )
    if not (given or needs_quorum):
        result.caveats.append(
            "The checkpoint came from the proof itself, so a rewrite by the key's holder would not show. "
            "Ask for a proof made with `prove --checkpoint`, and give that checkpoint here."
        )
    return result


def _check_checkpoint(proof: Proof, given: Sequence[Checkpoint], key: Verifier, result: Verification) -> None:
    """1."""
    checkpoint = proof.checkpoint
    if not checkpoint.signed_by(key):
        message = "the proof's checkpoint is not signed by the key"
        if key != proof.key() and key.name == checkpoint.origin:
            message += f". It names {proof.key()}: if the key was rotated, verifying the log lists every key"
        result.fail("key", message)
    if given and not any(checkpoint.text == other.text for other in given):
        if any(checkpoint.size == other.size for other in given):
            cause = "differs from the given checkpoint of that size"
        else:
            cause = "is none of those given. Ask for a proof made with `prove --checkpoint`"
        result.fail("checkpoint", f"the proof's checkpoint, of size {checkpoint.size}, {cause}")


def _included(proof: Proof, result: Verification) -> dict[int, Record]:
    """2. Returns the records that pass, by index."""
    records: dict[int, Record] = {}
    for body, inclusion in proof.records:
        index = inclusion.index
        if inclusion.checkpoint != proof.checkpoint:
            result.fail("checkpoint", f"record {index} comes with another checkpoint than the first", index)
        elif not inclusion.holds(body):
            result.fail("record", f"record {index} is not in the log: it or its path was edited", index)
        elif index in records:
            result.fail("sequence", f"record {index} is there twice", index)
        else:
            try:
                records[index] = decode(body)
            except (ValueError, RecursionError) as error:
                result.fail("record", f"record {index} is not a record: {error}", index)
                continue
            if records[index].v not in VERSIONS:
                result.fail("record", f"record {index} has a format that needs a newer maf-audit", index)
    return records


def _opened(
    values: Sequence[UnsealedValue], records: dict[int, Record], result: Verification
) -> tuple[Opened, ...]:
    """5. Returns the values that pass."""
    opened = []
    for value in values:
        commitment = digest(value.salt, value.json.encode())
        indexes = tuple(
            index
            for index, record in records.items()
            if (record.data.sealed or {}).get(value.name) == commitment
        )
        if indexes:
            opened.append(Opened(value.name, value.json, indexes))
        else:
            result.fail("disclosure", f"no proven record commits to the unsealed value {value.name[:200]!r}")
    return tuple(opened)


class _Action(msgspec.Struct):
    tool: str
    arguments: Any


def disclosed(disclosure: Disclosure, records: Sequence[Record]) -> Disclosed | None:
    """The most that `records` say of the disclosed action. None if no digest in them is its digest."""
    try:
        action = msgspec.json.decode(disclosure.action, type=_Action)
    except (ValueError, RecursionError):
        return None
    identity = digest(disclosure.salt, disclosure.action.encode())
    roles = {_role(record, identity) for record in records if record.data.tool == action.tool}
    return next(
        (Disclosed(action.tool, action.arguments, role) for role in get_args(Role) if role in roles), None
    )


def _role(record: Record, identity: str) -> Role | None:
    facts, correlation = record.data, record.data.correlation
    if not correlation:
        return None
    if facts.start_id and identity == (facts.executed_identity or correlation.enforced_identity):
        if facts.ran == "yes":
            return "ran"
        return "released"
    if record.event == Event.TOOL_STARTED and identity == correlation.enforced_identity:
        return "released"
    if identity not in (correlation.input_identity, correlation.enforced_identity):
        return None
    return "proposed"
