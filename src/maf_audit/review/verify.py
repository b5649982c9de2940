"""Verifying a log or a proof. `check.verifier` lists what is checked."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from maf_audit.evidence.facts import Passkey
from maf_audit.evidence.record import Record
from maf_audit.export.period_file import PeriodFile
from maf_audit.log.database import Location
from maf_audit.log.sealed import Unsealed
from maf_audit.log.source import Source
from maf_audit.review.check.passkeys import read_approvers
from maf_audit.review.check.period import PeriodVerifier
from maf_audit.review.check.proof import Proof, verify_proof
from maf_audit.review.check.verification import Verification
from maf_audit.review.check.verifier import LogVerifier, Reader, Watch
from maf_audit.review.check.witnesses import check_quorum, listed_key
from maf_audit.review.sources import open_source, read_checkpoints, read_key, read_witnesses, unsealer
from maf_audit.tlog.note import Checkpoint, Verifier
from maf_audit.tlog.witnesses import NO_QUORUM, WitnessPolicy


def verify_log(
    log: Location = None,
    *,
    checkpoints: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] = (),
    key: str | os.PathLike[str] | None = None,
    witnesses: str | os.PathLike[str] | None = None,
    approvers: str | os.PathLike[str] | None = None,
    unseal: bool = False,
    key_file: str | os.PathLike[str] | None = None,
    watch: Watch = iter,
) -> Verification:
    """`maf-audit verify` as a function. Bad evidence gives findings; input that cannot be opened raises.

    Args:
        log: A database, an export file or period, a sink or a proof. Default: as for `AuditLog`.
        checkpoints: Files, folders or buckets with checkpoints that were kept away from the log.
        key: The file with a verifier key of the log.
        witnesses: A C2SP `tlog-policy` file, whose quorum must have cosigned a checkpoint.
        approvers: Your own list of the passkeys that may sign votes, as `maf-audit key approvers` prints it.
        unseal: Also check what depends on sealed values, such as a limit on their sum. `log` is a database.
        key_file: The secret keys, for `unseal`. Default: as for `AuditLog`.
    """
    if isinstance(checkpoints, str | os.PathLike):
        checkpoints = [checkpoints]
    trusted = None if key is None else read_key(Path(key))
    policy = None
    if witnesses is not None:
        policy = read_witnesses(Path(witnesses))
    listed = None
    if approvers is not None:
        listed = read_approvers(Path(approvers))
    # Read before the log, so that one published meanwhile is not taken for a cut tail.
    given = [each for location in checkpoints for each in read_checkpoints(os.fspath(location))]
    with open_source(log) as source:
        return verify(
            source,
            checkpoints=given,
            key=trusted,
            witnesses=policy,
            approvers=listed,
            watch=watch,
            unseal=unsealer(source, key_file) if unseal else None,
        )


def verify(
    source: Source,
    *,
    checkpoints: Sequence[Checkpoint] = (),
    key: Verifier | None = None,
    witnesses: WitnessPolicy | None = None,
    approvers: Collection[Passkey] | None = None,
    watch: Watch = iter,
    reader: Reader | None = None,
    unseal: Callable[[Record], Unsealed] | None = None,
) -> Verification:
    """Check all of `source`.

    Args:
        checkpoints: Checkpoints kept away from the log. Only they show a cut tail or a re-signed log.
        key: A verifier key of the log, past or current. Default: the one in `witnesses`, else the log's own.
        witnesses: Whose cosignatures a checkpoint must have.
        approvers: The passkeys that may sign votes. Default: all that the log has enrolled.
        watch: Wraps the entries as they are read, to show progress.
        reader: Gets each record that is checked, or None for a pruned one.
        unseal: Reads a record's sealed values.
    """
    if witnesses and not key:
        key = listed_key(witnesses, source, checkpoints)
    needs_quorum = witnesses is not None and witnesses.quorum != NO_QUORUM
    incomparable: set[Checkpoint] = set()
    if isinstance(source, Proof):
        result = verify_proof(source, checkpoints, key, needs_quorum, approvers)
    elif isinstance(source, PeriodFile):
        verifier = PeriodVerifier(source, checkpoints, key, reader, approvers)
        result = verifier.run(watch, needs_quorum)
        incomparable = {checkpoint for checkpoint, _ in verifier.incomparable}
    else:
        result = LogVerifier(source, checkpoints, key, reader, approvers, unseal).run(watch, needs_quorum)
    if witnesses and result.ok:  # 10
        check_quorum(witnesses, source, [each for each in checkpoints if each not in incomparable], result)
    return result
