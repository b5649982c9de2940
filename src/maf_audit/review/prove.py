"""Making the proof of one call. Each step goes through an index, so the log's size hardly counts."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from maf_audit.evidence.errors import AuditError
from maf_audit.log import signing
from maf_audit.log.source import Query
from maf_audit.log.store_source import StoreSource
from maf_audit.review.disclosure import disclose
from maf_audit.review.proof_file import Inclusion, Proof
from maf_audit.review.steps import Step, find_steps, lookup_value
from maf_audit.review.story import tell
from maf_audit.review.verify_proof import verify_proof
from maf_audit.tlog import merkle
from maf_audit.tlog.note import Checkpoint, Verifier


class Unprovable(signing.Contradiction):
    """The log does not hold what was to be proven."""


def prove(
    source: StoreSource,
    wanted: str,
    *,
    checkpoints: Sequence[Checkpoint] = (),
    arguments: Mapping[str, Any] | None = None,
    key_file: str | os.PathLike[str] | None = None,
) -> Proof:
    """The proof of the call that `wanted` names, or of the one record if it belongs to no call.

    Args:
        checkpoints: Prove against the newest of these. Default: the log's own.
        arguments: The call's arguments, to be disclosed in the proof.
    """
    store, call = source.store, _steps(source, wanted)
    size = call[-1].position + 1
    checkpoint = _covering(source, size, checkpoints, key_file)

    disclosure = None
    if arguments is not None:
        disclosure = disclose(signing.load_keys(store, key_file), [each.record for each in call], arguments)
        if disclosure is None:
            raise Unprovable(
                "These are not the arguments of that call. Give them as the tool received them: after MAF's "
                'coercion (2 for "2"), with no defaults added, and a value that JSON lacks as, for example, '
                '{"$type": "date", "value": "2026-01-31"}.'
            )

    subtree = cache(store.subtree)
    records = [
        (body, Inclusion(index, tuple(merkle.prove_inclusion(subtree, index, checkpoint.size)), checkpoint))
        for index, _, _, body in call
    ]
    proof = Proof(source.name, _signer_of(source, checkpoint), records, disclosure)
    if findings := verify_proof(proof, (), None).findings:
        raise Unprovable(f"The proof would not verify: {findings[0].message}. Run `maf-audit verify`.")
    return proof


def _covering(
    source: StoreSource, size: int, given: Sequence[Checkpoint], key_file: str | os.PathLike[str] | None
) -> Checkpoint:
    """A checkpoint of `size` records or more. Only a new one takes the secret keys."""
    store = source.store
    if not given:
        last = store.last_checkpoint()
        return last[0] if last and last[0].size >= size else signing.head_checkpoint(store, key_file)
    newest, tree = max(given, key=lambda checkpoint: checkpoint.size), store.head().tree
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
        for step in find_steps(source, Query(equal={"event": "key.rotated"})):
            rotation = step.record.data.rotation
            with suppress(ValueError):
                if rotation and checkpoint.signed_by(previous := Verifier.parse(rotation.previous)):
                    return previous
    return source.key()


def _steps(source: StoreSource, wanted: str) -> list[Step]:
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
            return (
                story.calls[0].steps if story.calls else story.runs[0].steps if story.runs else story.matches
            )
    if next(source.find(Query(any_id=(value,))), None):
        raise AuditError("That ID names a session, a run or a trace. `maf-audit explain` shows its calls.")
    raise Unprovable(f"No call or record in {source.name} has that ID.")
