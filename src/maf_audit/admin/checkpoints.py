"""Putting the log's signed head where its writers cannot change it."""

from pathlib import Path

from maf_audit.export.objects import open_objects
from maf_audit.log.signing import Contradiction, head_checkpoint
from maf_audit.log.store import read_store
from maf_audit.review.sources import CHECKPOINT_SUFFIX, read_checkpoint
from maf_audit.tlog import merkle
from maf_audit.tlog.note import Checkpoint


def publish(log: str | None, key_file: Path | None, location: str) -> Checkpoint:
    """Add a checkpoint of the head to `location`, unless the log contradicts the newest one there."""
    objects = open_objects(location)
    if "://" not in objects.name:
        Path(objects.name).mkdir(parents=True, exist_ok=True)
    # Read before the log, so that another publisher's newer checkpoint is never taken for a cut tail.
    name = max((name for name in objects.names() if name.endswith(CHECKPOINT_SUFFIX)), default=None)
    newest = read_checkpoint(objects, name) if name else None
    with read_store(log) as store:
        checkpoint = head_checkpoint(store, key_file)
        if newest and newest.origin != checkpoint.origin:
            raise Contradiction(
                f"{objects.name} holds checkpoints of {newest.origin}, and this log is {checkpoint.origin}. "
                "Either the log was replaced, or it needs a folder of its own."
            )
        if newest and not merkle.extends(
            store.subtree, newest.size, newest.root, checkpoint.size, checkpoint.root
        ):
            raise Contradiction(
                f"Nothing was published: the log no longer starts with the {newest.size:,} records "
                f"of {name}. Run `maf-audit verify --checkpoint {objects.name}`."
            )
    if not newest or checkpoint.size > newest.size:
        objects.write(f"{checkpoint.size:018d}{CHECKPOINT_SUFFIX}", str(checkpoint).encode())
    return checkpoint
