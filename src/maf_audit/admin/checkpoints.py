"""Putting the log's signed head beyond its writers' reach: with witnesses, and in a folder or a bucket."""

import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from maf_audit.evidence.errors import MafAuditError
from maf_audit.export.objects import NameTaken, Objects, open_objects
from maf_audit.log import restores
from maf_audit.log.database import StoreError
from maf_audit.log.signing import Contradiction, head_checkpoint, keep_cosignatures, open_existing
from maf_audit.log.store import Store, read_store
from maf_audit.review.sources import CHECKPOINT_SUFFIX, read_checkpoint
from maf_audit.tlog import merkle
from maf_audit.tlog.note import Checkpoint, Signature, b64
from maf_audit.tlog.witnesses import NO_QUORUM, BadCosignature, Witness, WitnessPolicy, is_dated

WITNESS_SECONDS = 30.0
"""How long the witnesses have, all at once."""
_TRIES = 4
_MAX_ANSWER = 2**16
_REFUSALS = {
    403: "it does not know the log's current key (HTTP 403). Give its operator what `maf-audit key` prints",
    404: "it does not know this log, or the URL is wrong (HTTP 404)",
}


@dataclass(frozen=True)
class Taken:
    checkpoint: Checkpoint
    failures: tuple[str, ...] = ()
    """Why each witness that did not cosign did not."""
    has_quorum: bool = True
    not_kept: str | None = None
    """Why the log did not take the cosignatures."""
    not_published: str | None = None
    restore: restores.Unrecorded | None = None


class _Cosigned(NamedTuple):
    time: int
    signature: Signature


class _Failed(NamedTuple):
    reason: str
    fork: bool = False


def take(
    log: str | None, key_file: Path | None, publish_to: str | None, policy: WitnessPolicy | None
) -> Taken:
    """A checkpoint of the head. If what was published or witnessed contradicts it, it goes no further.

    Any other failure of the place or of the witnesses does not keep it from the other.
    """
    objects = newest = not_published = None
    if publish_to is not None:
        try:
            objects = open_objects(publish_to)
            # Read before the log, so that another publisher's newer checkpoint is never taken for a cut tail.
            newest = _newest_published(objects)
        except (MafAuditError, OSError) as error:
            objects, not_published = None, str(error)
    with read_store(log) as store:
        taken = Taken(head_checkpoint(store, key_file))
        if objects and newest:
            _require_extension(store, taken.checkpoint, objects.name, newest)
        restore = restores.unrecorded(store)
    if restore and restore.seen:  # a checkpoint would vouch for a log that hides the loss
        raise Contradiction(f"No checkpoint was taken: {restore.text}")
    if policy:
        taken = _cosign(log, taken.checkpoint, policy)
    checkpoint = taken.checkpoint
    if objects and (not newest or checkpoint.size > newest.size or checkpoint.cosignatures):
        try:
            _publish(objects, checkpoint)
        except Contradiction:
            raise
        except (MafAuditError, OSError) as error:
            not_published = str(error)
    return replace(taken, not_published=not_published, restore=restore)


def _publish(objects: Objects, checkpoint: Checkpoint) -> None:
    # Cosignatures may come after the size was published, and an object is never replaced.
    note = str(checkpoint).encode()
    version = ""
    if checkpoint.cosignatures:
        version = f"-{sha256(note).hexdigest()[:12]}"
    name = f"{checkpoint.size:018d}{version}{CHECKPOINT_SUFFIX}"
    try:
        objects.create(name, note, public=True)
    except NameTaken:
        if read_checkpoint(objects, name).text != checkpoint.text:
            raise Contradiction(
                f"Nothing was published: {objects.name} has another checkpoint of {checkpoint.size:,} "
                f"records. Run `maf-audit verify --checkpoint {objects.name}`."
            ) from None


def _newest_published(objects: Objects) -> Checkpoint | None:
    if "://" not in objects.name:
        Path(objects.name).mkdir(parents=True, exist_ok=True)
    name = max((name for name in objects.names() if name.endswith(CHECKPOINT_SUFFIX)), default=None)
    if not name:
        return None
    return read_checkpoint(objects, name)


def _require_extension(store: Store, checkpoint: Checkpoint, place: str, published: Checkpoint) -> None:
    if published.origin != checkpoint.origin:
        raise Contradiction(
            f"{place} holds checkpoints of {published.origin}, and this log is {checkpoint.origin}. "
            "Either the log was replaced, or it needs a folder of its own."
        )
    if not merkle.extends(store.subtree, published.size, published.root, checkpoint.size, checkpoint.root):
        raise Contradiction(
            f"Nothing was published: the log no longer starts with the {published.size:,} records "
            f"of the newest checkpoint in {place}. Run `maf-audit verify --checkpoint {place}`."
        )


def _cosign(log: str | None, checkpoint: Checkpoint, policy: WitnessPolicy) -> Taken:
    """No lock or snapshot is held while a witness is asked, so a slow one holds up no agent."""
    # Only the log's own signatures are sent: witnesses limit a request's size, and ML-DSA's are large.
    own = replace(checkpoint, signatures=checkpoint.own_signatures)
    answers = _in_parallel([partial(_ask, witness, own, log) for witness in policy.witnesses])
    by_name = dict(zip((witness.name for witness in policy.witnesses), answers, strict=True))
    failed = {name: answer for name, answer in by_name.items() if isinstance(answer, _Failed)}
    cosigned = {name: answer for name, answer in by_name.items() if isinstance(answer, _Cosigned)}
    forks = [f"The witness {name} {answer.reason}." for name, answer in failed.items() if answer.fork]
    if forks:
        advice = "The log was rewritten, cut, or restored from a backup. Nothing was kept or published."
        raise Contradiction("\n".join([*forks, advice]))
    not_kept = None
    if cosigned:
        checkpoint = own.with_signatures(answer.signature for answer in cosigned.values())
        try:
            with open_existing(log) as store:
                checkpoint = keep_cosignatures(store, checkpoint)
        except StoreError as error:
            not_kept = str(error)
    quorum = policy.quorum_time({name: answer.time for name, answer in cosigned.items()})
    failures = tuple(f"The witness {name} did not cosign: {each.reason}." for name, each in failed.items())
    return Taken(checkpoint, failures, quorum is not None or policy.quorum == NO_QUORUM, not_kept)


def _in_parallel(jobs: Sequence[Callable[[], _Cosigned | _Failed]]) -> list[_Cosigned | _Failed]:
    """Daemon threads, since a socket's timeout does not bound a peer that sends a byte at a time."""
    answers: list[_Cosigned | _Failed] = [_Failed(f"no answer in {WITNESS_SECONDS:g} s")] * len(jobs)
    errors: list[Exception] = []

    def run(number: int) -> None:
        try:
            answers[number] = jobs[number]()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(number,), daemon=True) for number in range(len(jobs))]
    deadline = time.monotonic() + WITNESS_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    if errors:
        raise errors[0]
    return list(answers)


def _ask(witness: Witness, checkpoint: Checkpoint, log: str | None) -> _Cosigned | _Failed:
    """The `add-checkpoint` call of c2sp.org/tlog-witness.

    We keep no cursor that could be lost or restored: asked from size 0, a witness says which size it knows.
    """
    old, proof = 0, list[bytes]()
    for _ in range(_TRIES):
        lines = "".join(f"{b64(node)}\n" for node in proof)
        answer = _post(witness.url, f"old {old}\n{lines}\n{checkpoint}")
        if isinstance(answer, _Failed):
            return answer
        status, text = answer
        if status == 200:
            return _read_cosignature(witness, checkpoint, text)
        known = None
        if status == 409 and re.fullmatch(r"[0-9]{1,19}\n?", text):
            known = int(text)
        # Earlier versions of the protocol answer 409 to another root at the same size.
        # Every log extends the empty one, so a refusal from size 0 has some other cause.
        if old and (status == 422 or known == old == checkpoint.size):
            return _Failed(f"knows other records than the log's first {old:,}", fork=True)
        if known is None:
            return _Failed(_REFUSALS.get(status, f"it answered HTTP {status}"))
        with read_store(log) as store:
            size = store.head().tree.size
            if known > size:
                return _Failed(f"knows {known:,} records, and the log has {size:,}", fork=True)
            if known > checkpoint.size:
                break
            old, proof = known, merkle.prove_consistency(store.subtree, known, checkpoint.size)
    return _Failed("another process keeps sending it checkpoints of this log. Try again")


def _post(url: str | None, body: str) -> tuple[int, str] | _Failed:
    import requests

    if not (url and url.lower().startswith(("http://", "https://"))):
        return _Failed("the witness file gives no http:// or https:// URL for it")
    try:
        with requests.post(
            f"{url.rstrip('/')}/add-checkpoint",
            body.encode(),
            timeout=WITNESS_SECONDS,
            allow_redirects=False,
            stream=True,
        ) as response:
            content = b""
            for chunk in response.iter_content(_MAX_ANSWER):
                content = content + chunk
                if len(content) > _MAX_ANSWER:
                    return _Failed(f"its answer is over {_MAX_ANSWER // 2**10} KiB")
            return response.status_code, content.decode(errors="replace")
    except (requests.RequestException, ValueError) as error:  # its text may hold a password from the URL
        return _Failed(f"it cannot be reached ({type(error).__name__})")


def _read_cosignature(witness: Witness, checkpoint: Checkpoint, lines: str) -> _Cosigned | _Failed:
    try:
        answered = Checkpoint.parse(f"{checkpoint.text}\n{lines}")
        found = witness.cosignature(replace(checkpoint, signatures=answered.signatures))
    except BadCosignature as error:
        return _Failed(f"it sent {error}")
    except ValueError:
        return _Failed("its answer is no signature")
    if not found:
        return _Failed("it did not sign with the key in the witness file")
    if not is_dated(found[0], time.time()):
        return _Failed("it gave no time, or one that is over a day ahead of this machine's clock")
    return _Cosigned(*found)
