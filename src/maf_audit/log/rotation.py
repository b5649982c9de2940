"""Handing a log to a new signing key.

The new seed is durable before the log names it, and the log changes in one transaction, so a crash leaves
at worst a spare seed, which the next rotation uses. Old seeds stay: a restored backup may need one.
"""

import os

from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.record import Facts, Rotation
from maf_audit.log import signing
from maf_audit.log.endorsement import append_endorsed
from maf_audit.log.keys import Keys, KeySource
from maf_audit.log.note import Signer, Verifier
from maf_audit.log.store import Store
from maf_audit.log.transaction import transaction


def staged(store: Store, source: KeySource) -> Keys:
    """The log's keys with a spare seed last. A key file is updated; a variable is the caller's to set."""
    head, keys = store.head(), source.load()
    signing.current_signer(head, keys, source)
    if Signer(head.key.name, keys.seeds[-1]).verifier == head.key:
        keys = Keys(keys.secret, (*keys.seeds, os.urandom(32)))
        if source.is_file:
            source.save(keys, replace=True)
    return keys


def rotate(store: Store, source: KeySource, actor: str, *, stage: bool) -> Verifier:
    """Move to the spare seed. `stage` makes one if need be, which is safe if all writers read this file."""
    with transaction(store) as txn:
        keys = staged(store, source) if stage and source.is_file else source.load()
        old = signing.current_signer(txn.head, keys, source)
        new = Signer(old.verifier.name, keys.seeds[-1])
        if new.verifier == old.verifier:
            raise AuditError(
                f"The keys in {source} hold no spare signing key. Run `maf-audit key stage`, "
                "give the staged keys to every writer, then rotate."
            )
        facts = Facts(actor=actor, rotation=Rotation(str(old.verifier), str(new.verifier)), gaps={})
        append_endorsed(txn, "key.rotated", facts, old, new)
        signing.add_checkpoint(txn, old, new)
        store.database.execute("UPDATE maf_audit_head SET verifier = ?", (str(new.verifier),))
    return new.verifier
