"""Handing a log to a new signing key.

The new seed is durable before the log names it, and the log changes in one transaction, so a crash leaves
at worst a spare seed, which the next rotation uses. Old seeds stay: a restored backup may need one.
"""

import os

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.facts import Facts, Rotation
from maf_audit.log import signing
from maf_audit.log.signing import Keys, KeySource, append_endorsed
from maf_audit.log.store import Store
from maf_audit.log.transaction import transaction
from maf_audit.tlog.note import Signer, Verifier


def with_spare(keys: Keys, current: Verifier) -> Keys:
    """`keys`, ending in a seed that the log has not used yet."""
    if Signer(current.name, keys.seeds[-1]).verifier != current:
        return keys
    return Keys(keys.secret, (*keys.seeds, os.urandom(32)))


def rotate(store: Store, source: KeySource, actor: str, *, stage: bool) -> Verifier:
    """Move to the spare seed. `stage` makes one if need be, which is safe if all writers read this file."""
    with transaction(store) as txn:
        keys = source.load()
        old = signing.current_signer(txn.head, keys, source)
        if stage and source.is_file:
            staged = with_spare(keys, old.verifier)
            if staged != keys:
                source.save(staged, replace=True)
                keys = staged
        new = Signer(old.verifier.name, keys.seeds[-1])
        if new.verifier == old.verifier:
            raise AuditError(
                f"The keys in {source} hold no spare signing key. Run `maf-audit key stage FILE`, "
                "give that file to every writer, then rotate with it."
            )
        facts = Facts(actor=actor, rotation=Rotation(str(old.verifier), str(new.verifier)), gaps={})
        append_endorsed(txn, "key.rotated", facts, old, new)
        signing.add_checkpoint(txn, old, new)
        txn.set_verifier(str(new.verifier))
    return new.verifier
