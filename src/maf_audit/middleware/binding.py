"""What ties a request in a session, which anyone can copy or edit, to its trusted record in the store."""

from agent_framework import Content

from maf_audit.evidence.approval import Pending
from maf_audit.evidence.digest import Undigestible, canonical, digest
from maf_audit.log.signing import Keys
from maf_audit.middleware.arguments import parsed

NOTE = "maf_audit"
"""The key of our note among the additional properties of a call that we ask about."""


def digests(keys: Keys, salt_id: str, call: Content) -> tuple[str, str | None]:
    """`Pending.binding` and `Pending.note` for `call`. Raises `Undigestible`."""
    salt, note = keys.salt(salt_id), call.additional_properties.get(NOTE)
    shown = [call.name, call.call_id, bool(call.hosted), call.server_name]
    binding = digest(salt, canonical("binding", shown) + canonical("binding", parsed(call)))
    return binding, None if note is None else digest(salt, canonical("note", note))


def mismatch(keys: Keys, pending: Pending, call: Content) -> str | None:
    """The refusal that `call` meets if it is not the call that `pending` is about."""
    try:
        binding, note = digests(keys, pending.request.data.salt_id or "", call)
    except Undigestible:
        return "altered"
    if note != pending.note:
        return "stale"
    return "altered" if binding != pending.binding else None
