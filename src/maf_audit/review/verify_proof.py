"""The verifier of a proof file. A proof passes if:

1. Its checkpoint is signed by the key, and is one of those given, if any are.
2. Each record is in that checkpoint's tree, at an index of its own.
3. The records mean what they should: see `meaning`.
4. Disclosed arguments have a digest that is in the records.
"""

from collections.abc import Sequence
from functools import partial

from maf_audit.evidence.record import FORMAT, Record, decode
from maf_audit.review.disclosure import disclosed
from maf_audit.review.meaning import Meaning
from maf_audit.review.proof_file import Proof
from maf_audit.review.verification import Proven, Verification
from maf_audit.tlog.note import Checkpoint, Verifier


def verify_proof(proof: Proof, given: Sequence[Checkpoint], key: Verifier | None) -> Verification:
    result = Verification(proof.name, records=len(proof.records))
    result.key, result.key_from = str(key or proof.key()), "given" if key else "log"
    _check_checkpoint(proof, given, key or proof.key(), result)
    records = _included(proof, result)

    if result.ok:  # 3
        meaning = Meaning(partial(result.fail, "meaning"))
        for index, record in records.items():
            meaning.read(index, record)
        for start in meaning.starts.values():
            result.note_unfinished(start.index, start.id, start.event)

    shown = disclosed(proof.disclosure, list(records.values())) if proof.disclosure else None
    if proof.disclosure and not shown:  # 4
        result.fail("disclosure", "the disclosed arguments have a digest that is in no proven record")

    if result.ok:
        result.signed, result.witnessed = result.records, result.records if given else 0
        result.proof = Proven(proof.checkpoint.origin, proof.checkpoint.size, records, shown)
        result.caveats.append(
            "A proof shows that these records are in the log, not that there are no others."
        )
    if not key:
        result.caveats.append(
            "The key came from the proof itself, so anyone could have made both. "
            "Give your own copy with --key."
        )
    if not given:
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
            if records[index].v != FORMAT:
                result.fail("record", f"record {index} has a format that needs a newer maf-audit", index)
    return records
