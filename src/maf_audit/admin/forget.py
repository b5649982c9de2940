"""Erasing the sealed values of a user or a session. Their commitments stay, so the log still verifies."""

import os
from datetime import datetime, timedelta
from typing import NamedTuple

from maf_audit.admin import shares
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, Forgetting, Subject
from maf_audit.evidence.site import untraced
from maf_audit.log import sealed, signing
from maf_audit.log.change import Change, Effect, Erase
from maf_audit.log.database import NotScrubbed
from maf_audit.log.schema import Table
from maf_audit.log.store import Store
from maf_audit.log.transaction import encoded, make_current, transaction
from maf_audit.state.memory_rows import after_erasure


class Forgotten(NamedTuple):
    values: int
    counted_until: datetime | None
    """If a limit may sum sealed amounts, when those that it still counts can go."""
    unfinished: str | None = None
    """Why the old bytes may still be in the database's files."""


def forget(
    store: Store, kind: Subject, name: str, actor: str, key_file: str | os.PathLike[str] | None
) -> Forgotten:
    """With nothing to erase it still does every step, so a second try finishes an interrupted one."""
    digest = sealed.subject_digest(signing.load_keys(store, key_file), kind, name)
    make_current(store)
    values = sealed.commitments_of(store, kind, digest)  # before the lock, so that no worker waits for it
    facts = Facts(actor=actor, count=len(values), forgetting=Forgetting(kind, digest), gaps={})
    record = untraced(Event.LOG_FORGOTTEN, facts)
    with transaction(store) as txn:
        effects: list[Effect] = [*map(Erase, values), after_erasure()]
        txn.apply(encoded(Change([record], effects)))
        signing.add_checkpoint(txn, signing.load_signer(store, key_file))
    counted_until = _drop_old_amounts(store, datetime.fromisoformat(record.time))
    try:
        store.database.scrub(Table.SEALED)
    except NotScrubbed as error:
        return Forgotten(len(values), counted_until, str(error))
    return Forgotten(len(values), counted_until)


def _drop_old_amounts(store: Store, now: datetime) -> datetime | None:
    """Everyone's, since a share does not say whose it is. So the next `forget` takes what this one leaves."""
    windows = shares.windows_in(store)
    if not windows.may_sum_sealed:
        return None
    shares.drop_uncounted(store, windows, now, before=now)
    return now + timedelta(microseconds=windows.kept_for(windows.longest))
