"""The inbox's sign-ins that were ended early, so that no worker takes a copy of their cookie.

They are no evidence, and have no records. A person's row keeps each only while its cookie could be good.
"""

import time

import msgspec

from maf_audit.log.schema import Table
from maf_audit.log.store import Store
from maf_audit.state.commit import Attempt

_decode = msgspec.json.Decoder(dict[str, float]).decode


def has_ended(store: Store, person: str, sign_in: str) -> bool:
    return sign_in in _decode(store.row(Table.SIGN_OUTS, person) or b"{}")


async def end(attempt: Attempt, person: str, sign_in: str, keep_until: float) -> None:
    ended = _decode(await attempt.row(Table.SIGN_OUTS, person) or b"{}")
    kept = {each: until for each, until in ended.items() if until > time.time()}
    attempt.put(Table.SIGN_OUTS, person, "ended", msgspec.json.encode(kept | {sign_in: keep_until}))
