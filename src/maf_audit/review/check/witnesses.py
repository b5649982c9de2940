"""The verifier's last check: that a quorum of witnesses cosigned a checkpoint. It needs no network."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import chain

from maf_audit.log.source import Source
from maf_audit.review.check.verification import Cosigned, Verification, records_text
from maf_audit.tlog.note import Checkpoint, Verifier
from maf_audit.tlog.witnesses import NO_QUORUM, BadCosignature, WitnessPolicy, is_dated


def listed_key(policy: WitnessPolicy, source: Source, given: Sequence[Checkpoint]) -> Verifier | None:
    """Of the log keys in `policy`, the one most likely to be this log's. The verifier shows whether it is."""
    own = source.key()
    if own:
        origin = own.name
    elif given:
        origin = given[0].origin
    else:
        origin = None
    return max(
        policy.log_keys(),
        key=lambda key: (key == own, key.name == origin, any(each.signed_by(key) for each in given)),
        default=None,
    )


def check_quorum(
    policy: WitnessPolicy, source: Source, given: Sequence[Checkpoint], result: Verification
) -> None:
    """`result` must have passed: each checkpoint then has the records' root and the log's signature."""
    if result.key is None:
        result.fail("key", "there is no key of the log: give --key, or a `log` line in the witness file")
    elif policy.logs and {result.key, *result.keys}.isdisjoint(policy.logs):
        result.fail("key", "the witness file has `log` lines, and none has a key of this log")
    elif policy.quorum == NO_QUORUM:
        result.caveats.append("The witness file says `quorum none`, so no cosignature was checked.")
    elif result.proof:
        own = next(source.checkpoints())
        _find_quorum(policy, [own, *(each for each in given if each.text == own.text)], result)
    else:
        _find_quorum(policy, chain(source.checkpoints(), given), result)
        if result.cosigned and result.cosigned.size < result.reach:
            tail = records_text(result.cosigned.size, result.reach)
            result.caveats.append(
                f"No quorum of witnesses covers {tail}, which the key's holder could rewrite."
            )
        if result.cosigned and not given:
            result.caveats.append(
                f"Records after {result.cosigned.time} could have been cut, with their cosignatures. "
                "Check that this time is as recent as you expect."
            )


def _find_quorum(policy: WitnessPolicy, checkpoints: Iterable[Checkpoint], result: Verification) -> None:
    best: tuple[int, int, list[str]] | None = None
    most: list[str] = []
    undated: set[str] = set()
    now = datetime.now(UTC).timestamp()
    for checkpoint in checkpoints:
        try:
            signed = policy.cosigning_times(checkpoint)
        except BadCosignature as error:
            result.fail("witness", f"the checkpoint of size {checkpoint.size} has {error}")
            continue
        times = {name: time for name, time in signed.items() if is_dated(time, now)}
        undated |= signed.keys() - times.keys()
        if checkpoint.size:  # every log starts with the empty tree
            most = max(most, list(times), key=len)
            time = policy.quorum_time(times)
            if time:
                found = checkpoint.size, time, list(times)
                best = max(best, found) if best else found
    if undated:
        result.caveats.append(
            f"Cosignatures of {', '.join(sorted(undated))} were not counted: they have no time, "
            "or one that is over a day ahead of this machine's clock."
        )
    if not result.ok:
        return
    if best:
        size, time, names = best
        result.cosigned = Cosigned(size, f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}", names)
        return
    if most:
        cause = f"the best has only {', '.join(most)}"
    elif result.proof:
        cause = "ask for a proof made after `maf-audit checkpoint --witnesses`"
    else:
        cause = "the log was rewritten or never witnessed, or this copy needs a cosigned --checkpoint"
    result.fail("witness", f"no checkpoint is cosigned by the quorum {policy.quorum}: {cause}")
