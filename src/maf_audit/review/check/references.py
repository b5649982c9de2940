"""The earlier records that a record names. The file of a period must have them, unless they are pruned."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import UNCHECKED, Verdict, digests_in
from maf_audit.evidence.record import Record
from maf_audit.evidence.stamps import nanoseconds

_NAMED_BY_ID = (Event.LOG_HALTED, Event.APPROVAL_REQUESTED, Event.TOOL_HELD)
_POLICYS_OWN = ("policy", "policy_error", "policy_limit")
_TIME_IN_ID = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-7")
_STALL = 60 * 10**9  # between a record's date and its ID's, in nanoseconds


class Reference(NamedTuple):
    kind: Literal["halt", "policy", "request", "remembered call"]
    name: str
    """A record's ID, or a policy's version."""

    def may_be_pruned(self, before: str) -> bool:
        """By a pruning of what is older than `before`. An ID starts with its time."""
        time = _TIME_IN_ID.match(self.name)
        if self.kind in ("halt", "policy") or not time:
            return False
        return int(time[1] + time[2], 16) * 10**6 < nanoseconds(before) + _STALL


def name_of(record: Record) -> str | None:
    """By which later records can name `record`."""
    if record.event == Event.POLICY_LOADED and record.data.policy:
        return record.data.policy.version
    if record.event in _NAMED_BY_ID or record.data.remembered:
        return record.id
    return None


def references_of(record: Record) -> Iterator[Reference]:
    facts = record.data
    request = facts.approval and facts.approval.request_record
    if facts.halt_id:
        yield Reference("halt", facts.halt_id)
    if request and record.event != Event.APPROVAL_REFUSED:
        yield Reference("request", request)
    if not UNCHECKED.keys() & facts.gaps.keys():
        for recalled in facts.recalled:
            yield from (Reference("remembered call", origin.record) for origin in recalled.origins)
    # Format 2 did not say which versions have a text, and an answer may repeat a decision of that format.
    if record.v > 1 and not request:
        for verdict in filter(None, (facts.decision, facts.shadow)):
            yield from (Reference("policy", version) for version in _versions_with_text(verdict))


def says_a_text_was_lost(record: Record) -> bool:
    return record.event == Event.LOG_DROPPED and Event.POLICY_LOADED in (record.data.reason or "")


def _versions_with_text(verdict: Verdict) -> list[str]:
    if verdict.source not in _POLICYS_OWN or verdict.textless:
        return []
    return digests_in(verdict.policy_version)
