"""People's passkeys in the log: enrolling and withdrawing one, and checking a vote against them.

A row has the `key.enrolled` and `key.withdrawn` records of one account, or of one name that had none.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Literal

import msgspec

from maf_audit.evidence import assertion as passkeys
from maf_audit.evidence.errors import ApprovalError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Assertion, Facts, Passkey
from maf_audit.evidence.identity import fingerprint, person
from maf_audit.evidence.record import Record
from maf_audit.log.schema import Table
from maf_audit.log.source import StoreSource
from maf_audit.log.store import Store
from maf_audit.state.commit import Attempt
from maf_audit.state.replay import DAMAGE, Fail, Replay, Rule, TableMismatch

MAX_KEYS = 20
MAX_NAME = 60

_NEWEST = "newest"
"""The row with the last enrolment. Each one writes it, so two of one credential cannot pass each other."""

_decode = msgspec.json.Decoder(list[Record]).decode


async def enrolled(
    attempt: Attempt, approver: str, tenant: str | None, account: str | None = None, issuer: str | None = None
) -> list[Record]:
    """The records of one person's keys, oldest first."""
    row_keys = dict.fromkeys([_row_key(approver, tenant), _row_key(approver, tenant, account, issuer)])
    records = [record for key in row_keys for record in await _row(attempt, key)]
    return sorted(records, key=lambda record: record.time)


def keys_in(records: list[Record]) -> dict[str, Passkey]:
    """Those that are not withdrawn, by the ID of their enrolment."""
    ended = withdrawals_in(records)
    return {record_id: key for record_id, key in _enrolments_in(records).items() if key not in ended}


def withdrawals_in(records: list[Record]) -> dict[Passkey | None, Record]:
    return {record.data.passkey: record for record in records if record.event == Event.KEY_WITHDRAWN}


async def enrol(attempt: Attempt, key: Passkey) -> None:
    """Record `key`, unless its owner has it already."""
    own = keys_in(await enrolled(attempt, key.approver, key.tenant, key.account, key.issuer)).values()
    if any((each.id, each.public_key) == (key.id, key.public_key) for each in own):
        return
    if len(own) >= MAX_KEYS:
        raise ApprovalError(f"One person may have {MAX_KEYS} passkeys at most. Withdraw one first.")
    await attempt.row(Table.PASSKEYS, _NEWEST)
    if await attempt.log.read(partial(_count_enrolments, key)):
        raise ApprovalError("This passkey is someone else's, or was withdrawn. Make a new one.")
    record = attempt.note(Event.KEY_ENROLLED, Facts(passkey=key, gaps={}))
    await _append(attempt, key, record)
    attempt.put(Table.PASSKEYS, _NEWEST, "enrolled", msgspec.json.encode([record]))


async def withdraw(attempt: Attempt, key: Passkey, actor: str) -> bool:
    """End an enrolled key. False if it was withdrawn already."""
    if key in withdrawals_in(await _row(attempt, _row_of(key))):
        return False
    await _append(attempt, key, attempt.note(Event.KEY_WITHDRAWN, Facts(passkey=key, actor=actor, gaps={})))
    return True


def every_key(store: Store) -> list[Passkey]:
    """All that were ever enrolled. It reads the whole table."""
    bodies = (body for key, _, body in store.state_rows(Table.PASSKEYS) if key != _NEWEST)
    return [key for body in bodies for key in _enrolments_in(_decode(body)).values()]


async def assertion_in(
    attempt: Attempt, origin: str, response: str, vote: Facts, *, approved: bool
) -> Assertion | Literal["passkey_invalid", "passkey_withdrawn"]:
    """The assertion in a browser's `response`, if one of the voter's own keys signed this very `vote`."""
    voter, tenant = vote.approval, vote.host.tenant if vote.host else None
    assert voter and voter.approver
    records = await enrolled(attempt, voter.approver, tenant, voter.account, voter.issuer)
    keys = _enrolments_in(records)
    assertion = passkeys.read_assertion(response, origin, keys)
    if assertion is None:
        return "passkey_invalid"
    key = keys[assertion.key_record]
    if not passkeys.signed(assertion, key, passkeys.challenge(origin, vote, approved=approved)):
        return "passkey_invalid"
    if key in withdrawals_in(records):
        return "passkey_withdrawn"
    if await attempt.log.read(partial(_count_enrolments, key)) > 1:  # as format 2 allowed
        return "passkey_invalid"
    return assertion


def _count_enrolments(key: Passkey, store: Store) -> int:
    marks = passkeys.marks_of(key)
    return sum(bool(marks & passkeys.marks_of(each)) for each in every_key(store))


def _enrolments_in(records: list[Record]) -> dict[str, Passkey]:
    enrolments = (record for record in records if record.event == Event.KEY_ENROLLED)
    return {record.id: record.data.passkey for record in enrolments if record.data.passkey}


async def _row(attempt: Attempt, row_key: str) -> list[Record]:
    return _decode(await attempt.row(Table.PASSKEYS, row_key) or b"[]")


async def _append(attempt: Attempt, key: Passkey, record: Record) -> None:
    records = [*await _row(attempt, _row_of(key)), record]
    attempt.put(Table.PASSKEYS, _row_of(key), "enrolled", msgspec.json.encode(records))


class PasskeysReplay(Replay):
    """Rebuilds the table. `review.check.passkeys` checks the signatures, with the auditor's own list."""

    def __init__(self, fail: Fail, *, rebuilds: bool) -> None:
        super().__init__(fail, rebuilds=rebuilds)
        self._rows: defaultdict[str, list[Record]] = defaultdict(list)
        self._indexes: dict[str, int] = {}
        self._keys: dict[str, Passkey] = {}
        self._withdrawn: dict[str, int] = {}
        """By the ID of an enrolment, the index of its withdrawal."""

    def rules(self) -> Mapping[str, Rule]:
        return {Event.KEY_ENROLLED: self._enrol, Event.KEY_WITHDRAWN: self._withdraw}

    def needs(self, record: Record) -> Iterator[int]:
        assertion = record.data.assertion
        for indexes in (self._indexes, self._withdrawn):
            if assertion and assertion.key_record in indexes:
                yield indexes[assertion.key_record]
        if assertion and assertion.key_record in self._keys:  # a key that was enrolled twice signs nothing
            key = self._keys[assertion.key_record]
            for record_id, other in self._keys.items():
                if key.id == other.id or key.public_key == other.public_key:
                    yield self._indexes[record_id]

    def differences(self, source: StoreSource, *, pruned: bool) -> Iterator[TableMismatch]:
        """Workers go by the table, so a key that was put there would sign for its person."""
        if not source.store.has(Table.PASSKEYS):
            return
        try:
            stored = {key: _decode(body) for key, _, body in source.store.state_rows(Table.PASSKEYS)}
        except DAMAGE:
            stored = None
        if stored != self._rows:
            yield TableMismatch("the table of passkeys differs from the keys that the log has enrolled")

    def _enrol(self, index: int, record: Record) -> None:
        key = record.data.passkey
        if key:
            self._rows[_row_of(key)].append(record)
            self._indexes[record.id], self._keys[record.id] = index, key
            if record.v > 1:
                self._rows[_NEWEST] = [record]

    def _withdraw(self, index: int, record: Record) -> None:
        key = record.data.passkey
        if key:
            self._rows[_row_of(key)].append(record)
            for record_id, each in _enrolments_in(self._rows[_row_of(key)]).items():
                if each == key:
                    self._withdrawn[record_id] = index


def _row_of(key: Passkey) -> str:
    return _row_key(key.approver, key.tenant, key.account, key.issuer)


def _row_key(approver: str, tenant: str | None, account: str | None = None, issuer: str | None = None) -> str:
    owner = [person(approver)] if account is None else [issuer, account]
    return fingerprint(json.dumps([tenant, *owner]))
