"""What a replay has found, and the walk over a log that both kinds of replay share."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from maf_audit.evidence.events import Event
from maf_audit.evidence.record import Record
from maf_audit.log.sealed import Unsealed
from maf_audit.log.source import Entry, Query
from maf_audit.trial.logged_policies import LoggedPolicies
from maf_audit.trial.recorded_call import Unseal

_JUDGED = frozenset({Event.TOOL_STARTED, Event.TOOL_DENIED, Event.APPROVAL_REQUESTED})
_AFTER_A_LOSS = (Event.LOG_DROPPED, Event.LOG_RESTORED)
_MOST_ROWS = 1000
"""A policy's code can name any number of rules."""


class Difference(NamedTuple):
    rule: str | None
    decision: str
    new_rule: str | None
    new_decision: str


class Lack(NamedTuple):
    tool: str
    cause: str


@dataclass
class ReplayCounts:
    calls: int = 0
    changes: Counter[Difference] = field(default_factory=Counter)
    lacks: Counter[Lack] = field(default_factory=Counter)
    latest: dict[Difference | Lack, str] = field(default_factory=dict)
    """The ID of a record for each of those."""
    approvals: int = 0
    """How many more there would have been."""
    fired: set[str | None] = field(default_factory=set)
    ungoverned: int = 0
    """Calls that ran where no policy was asked, and so have no arguments on record."""
    inputs: int = 0
    results: int = 0
    """Decisions on a run's input and on a call's result, which are never on record."""

    def changed(self, difference: Difference, record: Record) -> None:
        if difference not in self.changes and len(self.changes) >= _MOST_ROWS:
            difference = difference._replace(rule="(others)", new_rule="(others)")
        self.changes[difference] += 1
        self.latest[difference] = record.id

    def undecided(self, cause: str, record: Record) -> None:
        lack = Lack(record.data.tool or "-", cause)
        if lack not in self.lacks and len(self.lacks) >= _MOST_ROWS:
            lack = Lack("-", "other causes")
        self.lacks[lack] += 1
        self.latest[lack] = record.id


class Replayer:
    """Give `read` to the verifier, so that the replay is of the very bytes that it checks."""

    def __init__(self, period: Query, unseal: Unseal | None) -> None:
        self.tally = ReplayCounts()
        self.policies = LoggedPolicies()
        self._period, self._unseal = period, unseal
        self._next = 0
        self._latest = ""
        self._opened: tuple[Record, Unsealed] | None = None

    def read(self, entry: Entry, record: Record | None) -> None:
        if record is None:
            return
        self._latest = max(self._latest, record.time)
        if entry.position != self._next or record.event in _AFTER_A_LOSS:
            self._lack_records(self._latest)
        self._next = entry.position + 1
        if record.event == Event.POLICY_LOADED:
            self.policies.read(record)
        elif record.is_ours:
            self._read(record)

    def _read(self, record: Record) -> None:
        raise NotImplementedError

    def _lack_records(self, until: str) -> None:
        """Records are missing here: pruned, lost, or outside an exported period."""

    def _is_in_period(self, record: Record) -> bool:
        since, until = self._period.since, self._period.until
        return (since is None or record.time >= since) and (until is None or record.time < until)

    def _unsealed(self, record: Record) -> Unsealed | None:
        if not (self._unseal and record.data.sealed):
            return None
        if self._opened is None or self._opened[0] is not record:
            self._opened = record, self._unseal(record)
        return self._opened[1]


def is_judged(record: Record) -> bool:
    """Whether `record` has the gate's decision on a call. Other middleware may have one of its own."""
    decision = record.data.decision
    return record.event in _JUDGED and decision is not None and decision.source != "framework"


def request_behind(record: Record) -> str | None:
    """The ID of the request that `record` uses, or takes the place of."""
    approval = record.data.approval
    if not approval:
        return None
    return approval.replaces or approval.request_record
