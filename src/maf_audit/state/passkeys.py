"""People's passkeys in the log: enrolling one, and checking a vote against them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping

import msgspec

from maf_audit.evidence import assertion as passkeys
from maf_audit.evidence.errors import ApprovalError
from maf_audit.evidence.identity import fingerprint, person
from maf_audit.evidence.record import Assertion, Event, Facts, Passkey, Record
from maf_audit.log.schema import Table
from maf_audit.log.source import StoreSource
from maf_audit.state.commit import Attempt
from maf_audit.state.replay import DAMAGE, Difference, Fail, Replay, Rule

MAX_KEYS = 20

_decode = msgspec.json.Decoder(list[Record]).decode


async def enrolled(attempt: Attempt, approver: str, tenant: str | None) -> list[Record]:
    """One person's `key.enrolled` records, oldest first."""
    return _decode(await attempt.row(Table.PASSKEYS, _row_key(approver, tenant)) or b"[]")


def keys_in(records: list[Record]) -> dict[str, Passkey]:
    return {record.id: record.data.passkey for record in records if record.data.passkey}


async def enrol(attempt: Attempt, key: Passkey) -> None:
    """Record `key`, unless its owner has it already."""
    records = await enrolled(attempt, key.approver, key.tenant)
    if any(each.id == key.id for each in keys_in(records).values()):
        return
    if len(records) >= MAX_KEYS:
        raise ApprovalError(f"One person may enrol {MAX_KEYS} passkeys at most.")
    records.append(attempt.note(Event.KEY_ENROLLED, Facts(passkey=key, gaps={})))
    attempt.put(Table.PASSKEYS, _row_key(key.approver, key.tenant), "enrolled", msgspec.json.encode(records))


async def assertion_in(
    attempt: Attempt, origin: str, response: str, vote: Facts, *, approved: bool
) -> Assertion | None:
    """The assertion in a browser's `response`, if one of the voter's own keys signed this very `vote`."""
    assert vote.approval and vote.approval.approver
    keys = keys_in(await enrolled(attempt, vote.approval.approver, vote.host.tenant if vote.host else None))
    assertion = passkeys.read_assertion(response, origin, {key.id: name for name, key in keys.items()})
    challenge = passkeys.challenge(origin, vote, approved=approved)
    is_valid = assertion and passkeys.signed(assertion, keys[assertion.key_record], challenge)
    return assertion if is_valid else None


class PasskeysReplay(Replay):
    """Rebuilds the table. `review.check.passkeys` checks the signatures, with the auditor's own list."""

    def __init__(self, fail: Fail, *, rebuilds: bool) -> None:
        super().__init__(fail, rebuilds=rebuilds)
        self._rows: defaultdict[str, list[Record]] = defaultdict(list)
        self._indexes: dict[str, int] = {}

    def rules(self) -> Mapping[str, Rule]:
        return {Event.KEY_ENROLLED: self._enrol}

    def needs(self, record: Record) -> Iterator[int]:
        assertion = record.data.assertion
        if assertion and assertion.key_record in self._indexes:
            yield self._indexes[assertion.key_record]

    def differences(self, source: StoreSource, *, pruned: bool) -> Iterator[Difference]:
        """Workers go by the table, so a key that was put there would sign for its person."""
        if not source.store.has(Table.PASSKEYS):
            return
        try:
            stored = {key: _decode(body) for key, _, body in source.store.state_rows(Table.PASSKEYS)}
        except DAMAGE:
            stored = None
        if stored != self._rows:
            yield Difference("the table of passkeys differs from the keys that the log has enrolled")

    def _enrol(self, index: int, record: Record) -> None:
        if key := record.data.passkey:
            self._rows[_row_key(key.approver, key.tenant)].append(record)
            self._indexes[record.id] = index


def _row_key(approver: str, tenant: str | None) -> str:
    return fingerprint(json.dumps([tenant, person(approver)]))
