"""Checkpoints and keys that are kept away from the log."""

from pathlib import Path

from maf_audit.evidence.errors import AuditError
from maf_audit.export.objects import Objects, open_objects
from maf_audit.log.signing import Contradiction, head_checkpoint
from maf_audit.log.store import read_store
from maf_audit.tlog import merkle
from maf_audit.tlog.note import Checkpoint, Verifier

SUFFIX = ".checkpoint"
_MAX_NOTE = 2**16


def read_key(path: Path) -> Verifier:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MAX_NOTE)
    try:
        return Verifier.parse(text)
    except ValueError as error:
        if text.startswith("maf-audit-keys"):
            raise AuditError(
                f"{path} holds the secret keys, which a verifier never needs. "
                "`maf-audit key` prints the public one."
            ) from None
        raise AuditError(f"{path} is {error}, saved as UTF-8") from None


def read_checkpoints(location: str) -> list[Checkpoint]:
    """The checkpoint in a file, or those that were published to a folder or an `s3://` prefix."""
    objects = open_objects(location)
    names = list(objects.names())
    if len(names) != 1:
        names = [name for name in names if name.endswith(SUFFIX)]
    if not names:
        raise AuditError(f"{objects.name} holds no {SUFFIX} files")
    return [_read(objects, name) for name in names]


def publish(log: str | None, key_file: Path | None, location: str) -> Checkpoint:
    """Add a checkpoint of the head to `location`, unless the log contradicts the newest one there."""
    objects = open_objects(location)
    if "://" not in objects.name:
        Path(objects.name).mkdir(parents=True, exist_ok=True)
    # Read before the log, so that another publisher's newer checkpoint is never taken for a cut tail.
    name = max((name for name in objects.names() if name.endswith(SUFFIX)), default=None)
    newest = _read(objects, name) if name else None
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
        objects.write(f"{checkpoint.size:018d}{SUFFIX}", str(checkpoint).encode())
    return checkpoint


def _read(objects: Objects, name: str) -> Checkpoint:
    with objects.open(name) as file:
        lines = file.read(_MAX_NOTE).splitlines()
    # As pasted from a terminal or a mail, lines may have gained spaces and other ends.
    text = b"\n".join(line.strip() for line in lines).decode("utf-8-sig", "replace")
    try:
        return Checkpoint.parse(text)
    except ValueError as error:
        raise AuditError(f"{name} is {error}, as `maf-audit checkpoint` prints, saved as UTF-8") from None
