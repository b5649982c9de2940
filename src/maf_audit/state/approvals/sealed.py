"""What is sealed of a request: the call that approvers are to see, and their reasons."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from maf_audit.evidence.digest import Undigestible
from maf_audit.evidence.identity import Gap
from maf_audit.evidence.record import Record
from maf_audit.log.change import SealedRow
from maf_audit.log.sealed import Opening, Reader, read_sealed, seal, unseal_all
from maf_audit.log.signing import Contradiction, Keys
from maf_audit.log.store import Store
from maf_audit.state.approvals.digits import Digits, digits_in, with_digits
from maf_audit.state.approvals.request import SEALED_CALL, Request, Shown

MAX_REASON = 2000
REASON = "reason"
"""Its name in an answer's `Facts.sealed`."""


def with_call(
    keys: Keys, request: Record, shown: Shown, runs: dict[str, Any] | None
) -> tuple[Record, list[SealedRow]]:
    """`request` with the call sealed, or with a gap if JSON would not give the same call back.

    `runs` is what will run, if the arguments of `shown` do not say that.
    """
    salt = keys.salt(request.data.salt_id or "")
    with suppress(TypeError, ValueError, RecursionError, Undigestible):
        fields = shown._asdict()
        written = fields.pop("text")  # not sealed, since it may hold what a transform took out
        digits = digits_in(written, runs or shown.arguments)
        text = json.dumps(fields).encode()
        if Shown(**json.loads(text)).digests(salt) == shown.digests(salt):
            if runs is not None:
                fields["runs"] = runs
            if digits:
                fields["digits"] = digits
            if runs is not None or digits:
                text = json.dumps(fields).encode()
            return seal(keys, request, {SEALED_CALL: text})
    gaps = request.data.gaps | {SEALED_CALL: Gap("not_json")}
    return replace(request, data=replace(request.data, gaps=gaps)), []


def call_in(keys: Keys, request: Request, opening: Opening | None) -> Shown | None:
    """The sealed call as it will run, if it is the one to which an approval would be bound."""
    if opening is None:
        return None
    fields = json.loads(opening.text)
    runs = fields.pop("runs", None)
    fields.pop("digits", None)
    shown = Shown(**fields)
    if request.refuses_copy(shown, keys.salt(request.salt_id)):
        return None
    if runs is None:
        return shown
    return shown._replace(arguments=runs)


def unchecked_arguments(opening: Opening) -> dict[str, Any]:
    """Those of `call_in`, without its digests: enough to search, but not to show."""
    fields = json.loads(opening.text)
    return dict(with_digits(fields.get("runs", fields["arguments"]), fields.get("digits")))


def digits_of(opening: Opening | None) -> Digits:
    if not opening:
        return {}
    return dict(json.loads(opening.text).get("digits", {}))


def checked_reason(reason: str | None) -> str | None:
    if not isinstance(reason, str | None):
        raise TypeError("reason must be text")
    if reason and len(reason) > MAX_REASON:
        raise ValueError(f"reason may have {MAX_REASON:,} characters at most")
    return (reason or "").encode(errors="replace").decode().strip() or None


def with_reason(
    keys: Keys, answer: Record, request: Request, reason: str | None
) -> tuple[Record, list[SealedRow]]:
    """A reason speaks of the request, so it is forgotten with that request's user and session."""
    if reason is None:
        return answer, []
    return seal(keys, answer, {REASON: json.dumps(reason, ensure_ascii=False).encode()}, about=request.asked)


async def reason_of(keys: Keys, log: Reader, answer: Record) -> str | None:
    """The reason that came with `answer`, unless it was erased or tampered with."""
    try:
        opening = (await read_sealed(keys, log, answer, REASON)).get(REASON)
    except Contradiction:
        return None
    if not opening:
        return None
    return str(opening.value)


def opened(keys: Keys, store: Store, records: Sequence[Record], name: str) -> dict[str, Opening | None]:
    """The value `name` of each record that has it still, by the record's ID. None if it was tampered with."""
    narrowed = [
        replace(record, data=replace(record.data, sealed={name: sealed[name]}))
        for record in records
        if name in (sealed := record.data.sealed or {})
    ]
    try:
        values = zip(narrowed, unseal_all(keys, store, narrowed), strict=True)
        return {record.id: value[name] for record, value in values if value[name]}
    except Contradiction:  # one must not hide the others
        if len(narrowed) == 1:
            return {narrowed[0].id: None}
        return {key: value for each in narrowed for key, value in opened(keys, store, [each], name).items()}
