"""People's passkeys in the log: enrolling one, and checking a vote against them."""

import json
from collections.abc import Callable

import msgspec

from maf_audit.evidence import assertion as passkeys
from maf_audit.evidence.errors import ApprovalError
from maf_audit.evidence.identity import fingerprint, person
from maf_audit.evidence.record import Assertion, Event, Facts, Passkey, Record
from maf_audit.log.change import Change, Row, Table
from maf_audit.log.journal import Journal
from maf_audit.telemetry.live import Step

MAX_KEYS = 20

_decode = msgspec.json.Decoder(list[Record]).decode


async def enrolled(log: Journal, approver: str, tenant: str | None) -> list[Record]:
    """One person's `key.enrolled` records, oldest first."""
    [body] = await log.read(Table.PASSKEYS, _row_key(approver, tenant))
    return _decode(body or b"[]")


def keys_in(records: list[Record]) -> dict[str, Passkey]:
    return {record.id: record.data.passkey for record in records if record.data.passkey}


async def enrol(log: Journal, new_step: Callable[[], Step], key: Passkey) -> None:
    """Record `key`, unless its owner has it already."""
    log.admit()
    row_key = _row_key(key.approver, key.tenant)
    while True:
        [body] = await log.read(Table.PASSKEYS, row_key)
        records = _decode(body or b"[]")
        if any(each.id == key.id for each in keys_in(records).values()):
            return None
        if len(records) >= MAX_KEYS:
            raise ApprovalError(f"One person may enrol {MAX_KEYS} passkeys at most.")
        with new_step() as step:
            record = step.site.record(Event.KEY_ENROLLED, Facts(passkey=key, gaps={}))
            row = Row(Table.PASSKEYS, row_key, body, "enrolled", msgspec.json.encode([*records, record]))
            if await log.write(Change([record], [row])):
                return step.end(record)


async def assertion_in(log: Journal, response: str, vote: Facts, *, approved: bool) -> Assertion | None:
    """The assertion in a browser's `response`, if one of the voter's own keys signed this very `vote`."""
    assert vote.approval and vote.approval.approver
    keys = keys_in(await enrolled(log, vote.approval.approver, vote.host.tenant if vote.host else None))
    assertion = passkeys.read_assertion(response, log.origin, {key.id: name for name, key in keys.items()})
    challenge = passkeys.challenge(log.origin, vote, approved=approved)
    is_valid = assertion and passkeys.signed(assertion, keys[assertion.key_record], challenge)
    return assertion if is_valid else None


def _row_key(approver: str, tenant: str | None) -> str:
    return fingerprint(json.dumps([tenant, person(approver)]))
