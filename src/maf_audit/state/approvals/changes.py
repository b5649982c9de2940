"""An approver's change to a call: what it may be, and its record.

Whoever answers has neither the tool nor the policy. So the gate validates and judges the changed call, when
the agent comes back to it.
"""

import json
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from pydantic_core import to_json

from maf_audit.evidence.digest import Undigestible, canonical, digest, same
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import RECORDED, Changed, Facts
from maf_audit.evidence.identity import Gap
from maf_audit.evidence.record import Record
from maf_audit.evidence.values import MAX_CLEAR_BYTES, MAX_SEALED_BYTES, value_at
from maf_audit.log.change import SealedRow
from maf_audit.log.sealed import Opening, Reader, read_sealed, seal
from maf_audit.log.signing import Contradiction, Keys
from maf_audit.state.approvals.ids import REPLACEMENT, request_handle
from maf_audit.state.approvals.request import SEALED_CHANGE, Request
from maf_audit.state.approvals.votes import Voter
from maf_audit.state.commit import StepLike

Arguments = dict[str, Any]
"""JSON values, by the names under which a request shows them."""

_CHANGED = Gap("changed")


class Versions(NamedTuple):
    """A call's arguments as its request shows them, and as an approver wants them."""

    asked: Arguments
    wanted: Arguments

    @property
    def differences(self) -> Arguments:
        return {
            name: value
            for name, value in self.wanted.items()
            if name not in self.asked or not same(value, self.asked[name])
        }


def checked_arguments(given: Mapping[str, Any] | None) -> Arguments:
    """As JSON, in which a `Decimal` or a date is text. Raises TypeError or ValueError, with the cause."""
    if given is None:
        return {}
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise TypeError('arguments must be a mapping of names to new values, such as {"amount": 500}')
    try:
        text = to_json(dict(given))
        arguments: Arguments = msgspec.json.decode(text)  # it takes no NaN or Infinity
        canonical("", arguments)
    except (ValueError, RecursionError, Undigestible):
        raise ValueError("arguments must be JSON values") from None
    if len(text) > MAX_SEALED_BYTES:
        raise ValueError(f"arguments may take {MAX_SEALED_BYTES // 1024} KiB at most")
    return arguments


def as_typed(value: object) -> str:
    """A value as a person would type it."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def from_typed(name: str, text: str, old: object) -> Any:
    """What someone means who types `text` in the place of `old`. Raises ValueError, with the cause."""
    if isinstance(old, str):
        return text
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        value = text
    if old is not None and _kind(value) != _kind(old):
        raise ValueError(f"{name} must be {_kind(old)}")
    return value


def _kind(value: object) -> str:
    match value:
        case bool():
            return "true or false"
        case int() | float():
            return "a number, such as 1250 or 1250.50, with no comma or space"
        case list():
            return "a list in JSON"
        case dict():
            return "an object in JSON"
    return "text"


def values_in(opening: Opening, version: str) -> Arguments:
    """The changed arguments in a sealed change. `version` is "from" or "to"."""
    return dict(json.loads(opening.text)[version])


async def in_force(keys: Keys, log: Reader, request: Request) -> Arguments | None:
    """The new values of those arguments that are changed. None if they were erased or tampered with."""
    if not request.change:
        return {}
    try:
        opening = (await read_sealed(keys, log, request.change, SEALED_CHANGE)).get(SEALED_CHANGE)
    except Contradiction:
        return None
    if not opening:
        return None
    return values_in(opening, "to")


def changed_facts(keys: Keys, request: Request, versions: Versions, by: Voter) -> Facts:
    """The data of the record by which someone makes `request` one for the wanted version."""
    first, last = request.terms.changed or Changed((), ()), request.changed or Changed((), ())
    names = tuple(dict.fromkeys([*first.names, *versions.differences]))
    changed = Changed(names, (*last.by, by.name), last.number + 1)

    facts = _with_recorded_values(replace(request, change=msgspec.UNSET).answered_by(by), versions)
    assert facts.approval and facts.correlation and facts.tool
    identity = digest(keys.salt(request.salt_id), canonical(facts.tool, versions.wanted))
    return replace(
        facts,
        approval=replace(facts.approval, changed=changed),
        correlation=replace(facts.correlation, enforced_identity=identity, engine_enforced_identity=None),
    )


def change_record(
    keys: Keys, step: StepLike, request: Request, versions: Versions, by: Voter
) -> tuple[Record, list[SealedRow]]:
    facts = changed_facts(keys, request, versions, by)
    assert facts.approval
    new_id = f"{request_handle(request.terms.request_id)}{REPLACEMENT}{uuid.uuid4().hex}"
    facts = replace(facts, approval=replace(facts.approval, request_id=new_id))
    record = step.site.record(Event.APPROVAL_CHANGED, facts, request.links)
    new = versions.differences
    old = {name: versions.asked[name] for name in new if name in versions.asked}
    text = json.dumps({"from": old, "to": new}, ensure_ascii=False).encode()
    return seal(keys, record, {SEALED_CHANGE: text}, about=request.asked)


def _with_recorded_values(facts: Facts, versions: Versions) -> Facts:
    """`facts` must not give an old value as the call's. Where the new one can't stand, a gap does."""
    recorded, asked, gaps = dict(facts.recorded or {}), dict(facts.asked or {}), dict(facts.gaps)
    for name, old in (facts.recorded or {}).items():
        if not _may_differ(name, versions):
            continue
        new = value_at(versions.wanted, name, MAX_CLEAR_BYTES)
        # Only the tool's own types say whether a new part is a secret.
        if isinstance(new, Gap) or new.startswith((b"{", b"[")) or bytes(old) == b"null":
            del recorded[name]
            gaps[RECORDED + name] = _CHANGED
        else:
            recorded[name] = msgspec.Raw(new)
        asked.setdefault(name, old)

    sealed = dict(facts.sealed or {})
    for name in facts.sealed or ():
        if name.startswith(RECORDED) and _may_differ(name.removeprefix(RECORDED), versions):
            del sealed[name]
            gaps[name] = _CHANGED
    values = {"recorded": recorded or None, "asked": asked or None, "sealed": sealed or None}
    return replace(facts, **values, types=None, complete=(), gaps=gaps)


def _may_differ(dotted_name: str, versions: Versions) -> bool:
    """A request may show an argument under an alias, which says nothing of the name that is recorded."""
    argument = dotted_name.partition(".")[0]
    return argument in versions.differences or argument not in versions.asked
