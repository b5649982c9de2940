"""An operator ends a passkey. It needs none of the log's keys, so that it works in an emergency."""

from functools import partial

from maf_audit.evidence.assertion import key_fingerprint
from maf_audit.evidence.facts import Passkey
from maf_audit.log.database import Location
from maf_audit.log.signing import open_existing
from maf_audit.state import passkeys
from maf_audit.state.commit import commit_blocking
from maf_audit.state.logs import CommandLog


def withdraw(location: Location, fingerprint: str, actor: str) -> dict[Passkey, bool]:
    """Each key with this fingerprint, and whether it was still in use."""
    with open_existing(location) as store:
        log = CommandLog(store)
        with store.database.reading():
            keys = passkeys.every_key(store)
        named = [key for key in keys if _digits(key_fingerprint(key)) == _digits(fingerprint)]
        return {key: commit_blocking(log, partial(passkeys.withdraw, key=key, actor=actor)) for key in named}


def _digits(fingerprint: str) -> str:
    return "".join(filter(str.isalnum, fingerprint)).lower()
