"""Joining records into calls, in the order of the log and in constant memory.

Records join by naming each other: providers reuse call IDs, and a client can repeat an occurrence ID.
So a call that middleware tried twice comes out as two tries, each with its own arguments, and a sum over
them is a sum over what ran. `whole_calls` lays such tries side by side, for a story.
"""

from collections.abc import Hashable, Iterable, Iterator
from operator import attrgetter

from maf_audit.evidence.events import Event
from maf_audit.evidence.record import Record, decode, lookup
from maf_audit.log.scratch import SpillMap
from maf_audit.review.calls import REQUESTS, LoggedCall, closes_request, is_of_a_call, references
from maf_audit.review.sources import LoggedRecord

IN_MEMORY = 1000
"""How many open calls are held in memory. More wait in a temporary file."""

WITHOUT_EFFECT = (Event.APPROVAL_REFUSED, Event.APPROVAL_DEFERRED)
"""Answers that changed nothing. Anyone can send any number, so the joiner holds none."""

_OPENING = (Event.TOOL_STARTED, *REQUESTS)
_ANSWERS = (Event.APPROVAL_VOTED, Event.APPROVAL_GRANTED)

_Stored = list[tuple[int, bytes]]
"""The index and the bytes of each record, which take less room than the decoded ones."""


class CallJoiner:
    def __init__(self) -> None:
        self._open = SpillMap(_Stored, IN_MEMORY)
        """By the ID of the start or request that the call's next record will name."""
        self._latest: LoggedRecord | None = None
        """Most calls end before the next begins, and then their start need not be decoded again."""

    def add(self, step: LoggedRecord) -> LoggedCall | None:
        """Take the next record of a call. Returns a try of which no more can come."""
        record = step.record
        if record.event in WITHOUT_EFFECT:
            return LoggedCall([step])
        named = _continues(record)
        earlier: _Stored = []
        if named:
            earlier = self._open.pop(named) or []
        if record.event in _OPENING:
            return self._hold(record.id, earlier, step)
        if named and _leaves_open(record, was_open=bool(earlier)):
            return self._hold(named, earlier, step)
        return LoggedCall([*map(self._decoded, earlier), step])

    def unfinished(self) -> Iterator[LoggedCall]:
        """The tries that are still open after the last record."""
        for stored in self._open.values():
            yield LoggedCall([*map(self._decoded, stored)])

    def _hold(self, key: str, earlier: _Stored, step: LoggedRecord) -> LoggedCall | None:
        displaced = self._open.pop(key)  # only in a log that repeats an ID
        self._open.put(key, [*earlier, (step.position, step.body)])
        self._latest = step
        if displaced:
            return LoggedCall([*map(self._decoded, displaced)])
        return None

    def _decoded(self, stored: tuple[int, bytes]) -> LoggedRecord:
        position, body = stored
        if self._latest and self._latest.body is body:
            return self._latest
        record = decode(body)
        return LoggedRecord(position, record, lookup(record), body)


def _continues(record: Record) -> str | None:
    """The ID of the start that `record` ends, or of the request that it answers, uses or replaces."""
    facts = record.data
    if facts.start_id or facts.approval is None:
        return facts.start_id
    return facts.approval.replaces or facts.approval.request_record


def _leaves_open(record: Record, *, was_open: bool) -> bool:
    if record.data.start_id:
        return False
    if record.event in _ANSWERS:  # even if its request is pruned or missing, a start may follow
        return True
    return was_open and not closes_request(record)


def whole_calls(steps: Iterable[LoggedRecord]) -> list[LoggedCall]:
    """Each call with all its tries and the answers that had no effect, in the order of their beginnings."""
    calls: list[list[LoggedRecord]] = []
    call_with: dict[Hashable, list[LoggedRecord]] = {}
    for part in _tries(steps):
        marks = list(_marks(part))
        call = next((call_with[mark] for mark in marks if mark in call_with), None)
        if call is None:
            call = []
            calls.append(call)
        call += part.steps
        for mark in marks:
            call_with.setdefault(mark, call)
    return [LoggedCall(sorted(call, key=attrgetter("position"))) for call in calls]


def _tries(steps: Iterable[LoggedRecord]) -> list[LoggedCall]:
    joiner = CallJoiner()
    ours = sorted((step for step in steps if is_of_a_call(step.record)), key=attrgetter("position"))
    tries = list(filter(None, map(joiner.add, ours)))
    tries += joiner.unfinished()
    return sorted(tries, key=lambda each: each.steps[0].position)


def _marks(part: LoggedCall) -> Iterator[Hashable]:
    """What the parts of one call share, the surest first: a record, or an occurrence within one run."""
    for step in part.steps:
        yield step.record.id
        yield from references(step.record)
    for _, record, columns, _ in part.steps:
        if record.run_id and columns.occurrence_id and "occurrence_id" not in record.data.gaps:
            yield record.run_id, columns.occurrence_id
