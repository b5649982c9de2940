"""Making the proof of one call. Each step goes through an index, so the log's size hardly counts."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import rfc8785

from maf_audit.evidence.digest import canonical
from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import RECORDED
from maf_audit.evidence.record import Record
from maf_audit.log import sealed, signing
from maf_audit.log.signing import Keys
from maf_audit.log.source import Query, StoreSource
from maf_audit.log.store import Store
from maf_audit.review.check.proof import Disclosure, Proof, UnsealedValue, disclosed, verify_proof
from maf_audit.review.sources import LoggedRecord, find_records, lookup_value
from maf_audit.review.tell.story import tell
from maf_audit.tlog import merkle
from maf_audit.tlog.inclusion import Inclusion
from maf_audit.tlog.note import Checkpoint, Verifier


class Unprovable(signing.Contradiction):
    """The log does not hold what was to be proven."""


def prove(
    source: StoreSource,
    wanted: str,
    *,
    checkpoints: Sequence[Checkpoint] = (),
    arguments: Mapping[str, Any] | None = None,
    unseal: Sequence[str] = (),
    key_file: str | os.PathLike[str] | None = None,
) -> Proof:
    """The proof of the call that `wanted` names, or of the one record if it belongs to no call.

    Args:
        checkpoints: Prove against the newest of these. Default: the log's own, cosigned if there is one.
        arguments: The call's arguments, to be disclosed in the proof.
        unseal: The names of sealed values to be disclosed in the proof.
    """
    store, call = source.store, _call_records(source, wanted)
    size = call[-1].position + 1
    checkpoint = _covering(source, size, checkpoints, key_file)

    disclosure = None
    if arguments is not None:
        disclosure = _disclose(signing.load_keys(store, key_file), [each.record for each in call], arguments)
        if disclosure is None:
            raise Unprovable(
                "These are not the arguments of that call. Give them as the tool received them: after MAF's "
                'coercion (2 for "2"), with no defaults added, and a value that JSON lacks as, for example, '
                '{"$type": "date", "value": "2026-01-31"}.'
            )

    unsealed: tuple[UnsealedValue, ...] = ()
    if unseal:
        keys = signing.load_keys(store, key_file)
        unsealed = tuple(
            _unseal(keys, store, [each.record for each in call], name) for name in dict.fromkeys(unseal)
        )

    subtree = cache(store.subtree)
    records = [
        (body, Inclusion(index, tuple(merkle.prove_inclusion(subtree, index, checkpoint.size)), checkpoint))
        for index, _, _, body in (*_enrolments(source, call), *call)
    ]
    proof = Proof(source.name, _signer_of(source, checkpoint), records, disclosure, unsealed)
    findings = verify_proof(proof, (), None).findings
    if findings:
        raise Unprovable(f"The proof would not verify: {findings[0].message}. Run `maf-audit verify`.")
    return proof


def _covering(
    source: StoreSource, size: int, given: Sequence[Checkpoint], key_file: str | os.PathLike[str] | None
) -> Checkpoint:
    """A checkpoint of `size` records or more. Only a new one takes the secret keys."""
    store = source.store
    if not given:
        cosigned = source.cosigned(size)
        if cosigned:
            return cosigned[0]
        last = store.last_checkpoint()
        if last and last[0].size >= size:
            return last[0]
        return signing.head_checkpoint(store, key_file)
    newest, tree = max(given, key=lambda each: (each.size, len(each.signatures))), store.head().tree
    if not merkle.extends(store.subtree, newest.size, newest.root, tree.size, tree.root()):
        raise Unprovable(f"The log does not start with the {newest.size:,} records of the given checkpoint.")
    if newest.size < size:
        raise Unprovable(
            f"The given checkpoint covers {newest.size:,} records, and the call goes on to "
            f"record {size - 1}. Give a later one."
        )
    return newest


def _signer_of(source: StoreSource, checkpoint: Checkpoint) -> Verifier:
    if not checkpoint.signed_by(source.key()):  # only then is it worth a pass over the log
        for step in find_records(source, Query(equal={"event": Event.KEY_ROTATED})):
            rotation = step.record.data.rotation
            with suppress(ValueError):
                previous = None
                if rotation:
                    previous = Verifier.parse(rotation.previous)
                if previous and checkpoint.signed_by(previous):
                    return previous
    return source.key()


def _call_records(source: StoreSource, wanted: str) -> list[LoggedRecord]:
    """The records that `explain` shows for one call, in order."""
    value = lookup_value(wanted)
    for column in ("id", "occurrence_id", "request_id", "call_id"):
        story = tell(source, Query(equal={column: value}))
        if source.problems:
            raise Unprovable(source.problems[0])
        if len(story.calls) > 1:
            firsts = (call.steps[0].record for call in story.calls[:20])
            choices = (
                f"  {first.id}  {first.time}  {first.event}  {first.data.tool or ''}" for first in firsts
            )
            raise AuditError(
                "\n".join(
                    [f"{len(story.calls):,} calls have that ID. Name one by its first record:", *choices]
                )
            )
        if story.matches:
            if story.calls:
                return story.calls[0].steps
            if story.runs:
                return story.runs[0].steps
            return story.matches
    if next(source.find(Query(any_id=(value,))), None):
        raise AuditError("That ID names a session, a run or a trace. `maf-audit explain` shows its calls.")
    raise Unprovable(f"No call or record in {source.name} has that ID.")


def _enrolments(source: StoreSource, call: Sequence[LoggedRecord]) -> Iterator[LoggedRecord]:
    """The `key.enrolled` records of the passkeys that signed the call's votes."""
    assertions = filter(None, (step.record.data.assertion for step in call))
    for record_id in {assertion.key_record for assertion in assertions}:
        yield from find_records(source, Query(equal={"id": record_id}))


def _disclose(keys: Keys, records: Sequence[Record], arguments: Mapping[str, Any]) -> Disclosure | None:
    """The disclosure of `arguments`, if a digest in `records` is theirs. Its salt opens no other call."""
    for tool, salt_id in dict.fromkeys((record.data.tool, record.data.salt_id) for record in records):
        if tool and salt_id:
            for action in _actions(tool, arguments):
                disclosure = Disclosure(keys.salt(salt_id), action.decode())
                if disclosed(disclosure, records):
                    return disclosure
    return None


def _unseal(keys: Keys, store: Store, records: Sequence[Record], wanted: str) -> UnsealedValue:
    """The value of the call's last start, or else of its last record that has one."""
    names = dict.fromkeys(name for record in records for name in record.data.sealed or ())
    name = next((each for each in (RECORDED + wanted, wanted) if each in names), None)
    if name is None:
        known = ", ".join(each.removeprefix(RECORDED) for each in names) or "none"
        raise Unprovable(f"That call has no sealed value {wanted[:200]!r}. It has: {known}.")
    holders = [record for record in records if name in (record.data.sealed or ())]
    record = ([each for each in holders if each.event == Event.TOOL_STARTED] or holders)[-1]
    opening = sealed.unseal(keys, store, record)[name]
    if opening is None:
        raise Unprovable(f"The sealed value {wanted!r} of that call has been erased.")
    return UnsealedValue(name, opening.salt, opening.text.decode())


def _actions(tool: str, arguments: Mapping[str, Any]) -> Iterator[bytes]:
    """JSON has no dates, so `{"$type": ...}` may be a value already in digest form, or a plain mapping."""
    with suppress(ValueError):
        yield canonical(tool, arguments)
    with suppress(ValueError, RecursionError):
        yield rfc8785.dumps({"tool": tool, "arguments": dict(arguments)})
