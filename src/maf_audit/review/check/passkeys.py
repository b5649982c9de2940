"""Checking approvers' signatures offline, and the auditor's own list of their keys.

`state.approvals.replay` holds that a vote has an assertion where its request needs one.
Here each assertion passes if:

1. It names a key that was enrolled earlier, for the voter and the request's tenant.
2. That key was enrolled only once, and has not been withdrawn.
3. It is in the auditor's list, if there is one.
4. The assertion was made for this log.
5. The key signed this request, digest, verdict and name, with its user verified, and in no frame.
6. No earlier vote has a signature of the same text.
"""

import json
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import msgspec

from maf_audit.evidence.assertion import belongs_to, challenge, key_fingerprint, marks_of, signed
from maf_audit.evidence.errors import AuditError
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Passkey
from maf_audit.evidence.identity import person
from maf_audit.evidence.record import Record
from maf_audit.log.scratch import SpillMap
from maf_audit.log.text import read_text
from maf_audit.review.check.verification import Verification, add_control_caveat

_MAX_LIST = 32 * 2**20
_GRANTED = Event.APPROVAL_GRANTED  # an enum's lookup would show in `verify`'s rate


class PasskeyChecks:
    def __init__(self, origin: str | None, listed: Collection[Passkey] | None, result: Verification) -> None:
        self._origin = origin
        self._listed = None if listed is None else set(listed)
        self._result = result
        self._keys: dict[str, Passkey] = {}
        self._withdrawn: dict[Passkey, int] = {}
        self._enrolments: Counter[str | bytes] = Counter()
        self._uncounted: list[Passkey] = []
        """To count a key takes the extra, which a log with no signed vote must not need."""
        self._renamed: dict[tuple[str, str], int] = {}
        self._seen = SpillMap(int)
        self._last_signed: Record | None = None
        self._unsigned = self._first_unsigned = 0

    def read(self, index: int, record: Record) -> None:
        facts = record.data
        if facts.passkey and record.event == Event.KEY_ENROLLED:
            self._keys[record.id] = facts.passkey
            self._uncounted.append(facts.passkey)
        elif facts.passkey and record.event == Event.KEY_WITHDRAWN:
            self._withdrawn.setdefault(facts.passkey, index)
        elif facts.assertion:
            problem = self._problem(index, record)
            if problem:
                self._result.fail("passkey", f"record {index} ({record.event}) {problem}", index)
            else:
                self._result.passkey_votes += 1
                self._last_signed = record
        elif record.event == _GRANTED and not self._follows_signed_vote(record):
            self._first_unsigned = self._first_unsigned if self._unsigned else index
            self._unsigned += 1

    def _follows_signed_vote(self, grant: Record) -> bool:
        """A grant is written together with the last of its votes."""
        vote, granted = self._last_signed and self._last_signed.data.approval, grant.data.approval
        return bool(vote and granted and granted.voters and vote.request_record == granted.request_record)

    def add_caveats(self) -> None:
        for (voter, owner), index in self._renamed.items():
            add_control_caveat(
                self._result,
                f"The vote of {voter} in record {index} is signed with a key that the same account "
                f"enrolled as {owner}.",
            )
        if self._listed is None and self._result.passkey_votes:
            add_control_caveat(
                self._result,
                "The approvers' keys came from the log itself, where its operator can enrol one under any "
                "name. Give your own list with --approvers.",
            )
        if self._listed is not None and self._unsigned:
            add_control_caveat(
                self._result,
                f"Grants that no passkey signed, and that your list cannot vouch for: {self._unsigned:,}. "
                f"The first is record {self._first_unsigned}.",
            )

    def _problem(self, index: int, record: Record) -> str | None:
        facts = record.data
        assertion, voter = facts.assertion, facts.approval and facts.approval.approver
        assert assertion
        if not (facts.approval and voter) or record.event not in (
            Event.APPROVAL_VOTED,
            Event.APPROVAL_REJECTED,
        ):
            return "has a passkey's signature, and is nobody's vote"
        key = self._keys.get(assertion.key_record)
        if key is None:  # 1
            return "is signed with a key whose enrolment is not on record"
        if not belongs_to(key, facts.approval, facts.host.tenant if facts.host else None):
            return f"is the vote of {voter}, and is signed with the key of another person or tenant"
        named = (assertion.key_fingerprint, assertion.key_name)
        if named not in ((None, None), (key_fingerprint(key), key.name)):
            return "names another key than the one that it is signed with"
        if self._is_enrolled_twice(key):  # 2
            return f"is signed with the key {key_fingerprint(key)}, which was enrolled more than once"
        if key in self._withdrawn:
            return f"is signed with a key that record {self._withdrawn[key]} had withdrawn"
        if self._listed is not None and key not in self._listed:  # 3
            return f"is signed with the key {key_fingerprint(key)}, which your list does not have for {voter}"
        if self._origin not in (None, assertion.origin):  # 4
            return f"was signed for another log, {assertion.origin}"
        text = challenge(assertion.origin, facts, approved=record.event == Event.APPROVAL_VOTED)
        if not signed(assertion, key, text):  # 5
            return f"lacks {voter}'s valid signature of this request, digest and verdict"
        earlier = self._seen.get(text.hex())
        if earlier is not None:  # 6
            return f"uses again what {voter} signed in record {earlier}"
        self._seen.put(text.hex(), index)
        if person(voter) != person(key.approver):
            self._renamed.setdefault((voter, key.approver), index)
        return None

    def _is_enrolled_twice(self, key: Passkey) -> bool:
        while self._uncounted:
            self._enrolments.update(marks_of(self._uncounted.pop()))
        return any(self._enrolments[mark] > 1 for mark in marks_of(key))


class _Line(Passkey, frozen=True, forbid_unknown_fields=True):
    fingerprint: str | None = None


def list_line(key: Passkey) -> str:
    """One line of a list of approvers' keys."""
    return json.dumps(
        {"approver": key.approver, "fingerprint": key_fingerprint(key)} | msgspec.to_builtins(key)
    )


def read_approvers(path: Path) -> list[Passkey]:
    """The keys in a file of `list_line`s. Blank lines, and those that start with #, are skipped."""
    text = read_text(path, _MAX_LIST + 1)
    if len(text) > _MAX_LIST:
        raise AuditError(f"{path} is over {_MAX_LIST // 2**20} MiB, which is more than any list of approvers")
    keys = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            *fields, claimed = msgspec.structs.astuple(msgspec.json.decode(line, type=_Line))
        except (ValueError, RecursionError) as error:
            raise AuditError(
                f"{path}, line {number}, is not as `maf-audit key approvers` prints: {error}"
            ) from None
        key = Passkey(*fields)
        keys.append(key)
        if claimed not in (None, key_fingerprint(key)):  # people compare the fingerprint, and trust the key
            raise AuditError(f"{path}, line {number}, has a fingerprint that is not its key's")
    return keys
