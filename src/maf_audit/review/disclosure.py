"""Showing one call's arguments. The log has only their digest, and the salt opens that call alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, get_args

import msgspec
import rfc8785

from maf_audit.evidence.digest import canonical, digest
from maf_audit.evidence.record import Record
from maf_audit.log.keys import Keys
from maf_audit.review.proof_file import Disclosure
from maf_audit.review.verification import Disclosed, Role


class _Action(msgspec.Struct):
    tool: str
    arguments: Any


def disclose(keys: Keys, records: Sequence[Record], arguments: Mapping[str, Any]) -> Disclosure | None:
    """The disclosure of `arguments`, if a digest in `records` is theirs."""
    for tool, salt_id in dict.fromkeys((record.data.tool, record.data.salt_id) for record in records):
        if tool and salt_id:
            for action in _actions(tool, arguments):
                disclosure = Disclosure(keys.salt(salt_id), action.decode())
                if disclosed(disclosure, records):
                    return disclosure
    return None


def disclosed(disclosure: Disclosure, records: Sequence[Record]) -> Disclosed | None:
    """The most that `records` say of the disclosed action. None if no digest in them is its digest."""
    try:
        action = msgspec.json.decode(disclosure.action, type=_Action)
    except (ValueError, RecursionError):
        return None
    identity = digest(disclosure.salt, disclosure.action.encode())
    roles = {_role(record, identity) for record in records if record.data.tool == action.tool}
    return next(
        (Disclosed(action.tool, action.arguments, role) for role in get_args(Role) if role in roles), None
    )


def _role(record: Record, identity: str) -> Role | None:
    facts, correlation = record.data, record.data.correlation
    if not correlation:
        return None
    if facts.start_id and identity == (facts.executed_identity or correlation.enforced_identity):
        return "ran" if facts.ran == "yes" else "released"
    if record.event == "tool.started" and identity == correlation.enforced_identity:
        return "released"
    return "proposed" if identity in (correlation.input_identity, correlation.enforced_identity) else None


def _actions(tool: str, arguments: Mapping[str, Any]) -> Iterator[bytes]:
    """JSON has no dates, so `{"$type": ...}` may be a value already in digest form, or a plain mapping."""
    with suppress(ValueError):
        yield canonical(tool, arguments)
    with suppress(ValueError, RecursionError):
        yield rfc8785.dumps({"tool": tool, "arguments": dict(arguments)})
