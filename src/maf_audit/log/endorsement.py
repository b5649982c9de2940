"""Records that the log's key must sign for itself.

Whoever can write to the database can append a record, and the next checkpoint will cover it. That must not
be enough to hand the log to another key, or to pass a removal off as pruning. So those records carry an
endorsement: a checkpoint of the tree just before them, with one more line that names their content.
"""

import hashlib
import json

import rfc8785
from msgspec.structs import replace

from maf_audit.evidence.record import Facts, Record, encode, untraced
from maf_audit.log.transaction import Transaction
from maf_audit.tlog.note import Checkpoint, Signer, b64


def append_endorsed(txn: Transaction, event: str, facts: Facts, *signers: Signer) -> Record:
    txn.flush()
    record, tree = untraced(event, facts), txn.head.tree
    note = Checkpoint.sign(txn.head.key.name, tree.size, tree.root(), signers, _line(encode(record)))
    return txn.append(replace(record, data=replace(facts, endorsement=str(note))))


def endorsement_of(record: Record, body: bytes) -> Checkpoint | None:
    """The note in `record`, if it names this content. Its place and signatures are the caller's to check."""
    try:
        note = Checkpoint.parse(record.data.endorsement or "")
        return note if note.extensions == [_line(body)] else None
    except (ValueError, RecursionError):
        return None


def _line(body: bytes) -> str:
    content = json.loads(body)
    content["data"].pop("endorsement", None)
    return "endorses " + b64(hashlib.sha256(rfc8785.dumps(content)).digest())
