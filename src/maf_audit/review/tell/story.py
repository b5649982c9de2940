"""Gathering the records that belong with those that were asked for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice

from maf_audit.evidence.errors import MafAuditError
from maf_audit.evidence.events import Event, Tone
from maf_audit.evidence.record import Record
from maf_audit.log.source import Query, Source
from maf_audit.review.calls import LoggedCall, is_of_a_call, references
from maf_audit.review.joining import whole_calls
from maf_audit.review.phrases import decision_text, kinds_of_id
from maf_audit.review.sources import LoggedRecord, find_records
from maf_audit.tlog.ranges import Ranges

MAX_RECORDS = 50_000
"""A story is held in memory, and nobody reads a longer one."""
_IDS_PER_QUERY = 4000
_AFTER_A_LOST_END = 10_000
"""How many records past a start with no end are searched for the runs inside it."""
_LAST_INDEX = 2**63 - 1
_STATUS_OF: dict[str, str] = {Event.RUN_DENIED: "denied", Event.RUN_OBSERVED: "observed"}
_FIRST_OF_A_RUN = (Event.RUN_STARTED, *_STATUS_OF)


class TooLong(MafAuditError):
    def __init__(self) -> None:
        super().__init__(f"Over {MAX_RECORDS:,} records match.")


@dataclass(frozen=True)
class LoggedRun:
    id: str
    steps: list[LoggedRecord] = field(default_factory=list)
    """Its own records, without those of its calls."""

    @property
    def inside(self) -> str | None:
        """The start record of the call that began this run, if one did."""
        return self.steps[0].parent_start

    @property
    def status(self) -> str:
        last = self.steps[-1].record
        return _STATUS_OF.get(last.event) or last.data.status or "unknown"

    @property
    def status_text(self) -> str:
        decision = self.steps[-1].record.data.decision
        if self.status == "denied" and decision:
            return f"input {decision_text(decision)}"
        if self.status == "unknown":
            return "no end on record"
        return self.status

    @property
    def tone(self) -> Tone:
        if self.status in ("denied", "failed"):
            return "bad"
        if self.status in ("completed", "paused"):
            return "neutral"
        return "warning"


@dataclass(frozen=True)
class Story:
    matches: list[LoggedRecord]
    """The records that were asked for."""
    calls: list[LoggedCall]
    """Each call that has a record among them, whole."""
    runs: list[LoggedRun]
    """Each run that has one of its own records among them."""
    others: list[LoggedRecord]
    """The application's records, and the log's own."""
    agents: dict[str, str]
    """The agent's name or ID, for each run that these calls were part of."""

    @cached_property
    def _runs_inside(self) -> dict[str | None, list[LoggedRun]]:
        found: dict[str | None, list[LoggedRun]] = {}
        for run in self.runs:
            found.setdefault(run.inside, []).append(run)
        return found

    def began(self, call: LoggedCall) -> list[str]:
        """In words, the runs that `call` began, as an agent that is a tool does."""
        runs = (run for step in call.steps for run in self._runs_inside.get(step.record.id, ()))
        return [f"It began run {run.id} of {self.agents.get(run.id, 'an agent')}." for run in runs]


def tell(source: Source, query: Query) -> Story:
    return _gather(source, _limited(find_records(source, query)))


def tell_with_subagents(source: Source, query: Query) -> Story:
    """Also the calls and runs that began inside these calls. They have other IDs, but act for these."""
    matches = find_records(source, query)
    if query.whose:  # an answer names its sender, who may be of another tenant than its call
        matches = (step for step in matches if not _is_an_answer(step.record))
    return _with_subagents(source, _limited(matches))


def tell_of_id(source: Source, ids: tuple[str, ...], within: dict[str, str]) -> Story:
    """What has one of these IDs, and the rest of each workflow that it began or resumed.

    If no column has them, the whole log is read for any other ID that a story shows.
    """
    matches = _limited(find_records(source, Query(any_id=ids, equal=within)))
    if not matches:
        everything = find_records(source, Query(equal=within))
        matches = _limited(step for step in everything if any(any(kinds_of_id(step, each)) for each in ids))
    if not within:
        run_ids = _runs_of_workflows(source, matches)
        if run_ids:
            matches = _distinct(chain(matches, _find_ids(source, sorted(run_ids))))
    return _with_subagents(source, matches)


def _runs_of_workflows(source: Source, matches: list[LoggedRecord]) -> set[str]:
    """No column names a run's conversation, so this reads the first record of every run."""
    begun_by = set(filter(None, (_workflow_led_by(step.record) for step in matches)))
    if not begun_by:
        return set()
    firsts = (
        step for event in _FIRST_OF_A_RUN for step in find_records(source, Query(equal={"event": event}))
    )
    return {record.run_id for _, record, _, _ in firsts if record.run_id and _first_run(record) in begun_by}


def _workflow_led_by(record: Record) -> str | None:
    """The first run of a workflow or a governed block, if `record` is of that run or of one with no agent."""
    facts = record.data
    if facts.parent or not record.event.startswith("run."):
        return None
    has_agent = bool(facts.agent and facts.agent.id) or "agent.id" in facts.gaps
    if not has_agent or (facts.workflow and _first_run(record) == record.run_id):
        return _first_run(record)
    return None


def _first_run(record: Record) -> str | None:
    """Of its conversation."""
    if record.data.conversation:
        return record.data.conversation.run_id
    return record.run_id


def _is_an_answer(record: Record) -> bool:
    return record.event.startswith("approval.") and record.event != Event.APPROVAL_REQUESTED


def _distinct(steps: Iterable[LoggedRecord]) -> list[LoggedRecord]:
    found = {(step.position, step.body): step for step in islice(steps, 2 * MAX_RECORDS + 1)}
    return _limited(found[key] for key in sorted(found))


def _with_subagents(source: Source, matches: list[LoggedRecord]) -> Story:
    story = asked = _gather(source, matches, inner_calls=True)
    searched: set[str] = set()
    while True:
        run_ids = _runs_inside(source, story.calls, searched) - {run.id for run in story.runs}
        if not run_ids:
            return replace(story, matches=asked.matches)
        matches = _limited(chain(story.matches, _find_ids(source, sorted(run_ids))))
        story = _gather(source, matches, inner_calls=True)


def tell_of_halt(source: Source, halt_id: str, session_id: str | None = None) -> Story:
    """A halt, its lift, and each call that it stopped. No column names it, so this reads all after it."""
    halted = _limited(find_records(source, Query(equal={"id": halt_id})))
    near = ((halted[0].position if halted else 0, _LAST_INDEX),)
    later = (
        step
        for event in (Event.TOOL_DENIED, Event.APPROVAL_REFUSED, Event.LOG_LIFTED)
        for step in find_records(source, Query(equal={"event": event}, near=near))
        if step.record.data.halt_id == halt_id
        and (session_id in (None, step.columns.session_id) or step.record.event == Event.LOG_LIFTED)
    )
    return _gather(source, _limited(chain(halted, later)))


def _runs_inside(source: Source, calls: list[LoggedCall], searched: set[str]) -> set[str]:
    """No column names a run's parent. But its first record lies between the call's start and end, or, if it
    went on in the background, in the call's trace.
    """
    steps = [step for call in calls for step in call.steps]
    ends = {step.record.data.start_id: step.position for step in steps}
    starts = {
        step.record.id: step.position
        for step in steps
        if step.record.event in (Event.TOOL_STARTED, Event.TOOL_OBSERVED) and step.record.id not in searched
    }
    searched.update(starts)
    gaps = ((at + 1, ends.get(start, at + _AFTER_A_LOST_END)) for start, at in starts.items())
    near = tuple(Ranges((first, end) for first, end in gaps if first < end))
    traces = sorted({step.record.trace_id for step in steps if step.record.id in starts})
    between = (
        find_records(source, Query(equal={"event": event}, near=near)) for event in _FIRST_OF_A_RUN if near
    )
    return {
        record.run_id
        for _, record, _, _ in chain(_find_ids(source, traces), *between)
        if record.event in _FIRST_OF_A_RUN
        and record.run_id
        and record.data.parent
        and record.data.parent.start_id in starts
    }


def _limited(steps: Iterable[LoggedRecord]) -> list[LoggedRecord]:
    found = list(islice(steps, MAX_RECORDS + 1))
    if len(found) > MAX_RECORDS:
        raise TooLong
    return found


def _gather(source: Source, matches: list[LoggedRecord], *, inner_calls: bool = False) -> Story:
    # Keyed by content too, since a forked sink has two records at one index.
    wanted = {(step.position, step.body) for step in matches}
    known = {(step.position, step.body): step for step in matches}
    run_ids = {step.record.run_id for step in matches if step.record.event.startswith("run.")}
    asked: set[str] = set()
    while True:
        calls, outer = [], set[str | None]()
        for call in whole_calls(known.values()):  # in order, so a call comes before those made inside it
            if any((step.position, step.body) in wanted for step in call.steps) or call.inside in outer:
                calls.append(call)
                outer.update(step.record.id for step in call.steps if inner_calls)
        leads = {*filter(None, run_ids), *(lead for call in calls for lead in _leads(call))} - asked
        if not leads:
            break
        asked |= leads
        for step in _find_ids(source, sorted(leads)):
            known[step.position, step.body] = step
            if len(known) > 4 * MAX_RECORDS:
                raise TooLong

    runs: dict[str, LoggedRun] = {}
    agents: dict[str, str] = {}
    for key in sorted(known):
        record = known[key].record
        agent = record.data.agent
        name = agent and (agent.name or agent.id)
        if record.run_id and name:
            agents[record.run_id] = name
        if record.run_id and record.run_id in run_ids and record.event.startswith("run."):
            runs.setdefault(record.run_id, LoggedRun(record.run_id)).steps.append(known[key])
    others = [step for step in matches if not is_of_a_call(step.record) and step.record.run_id not in runs]
    return Story(matches, calls, list(runs.values()), others, agents)


def _leads(call: LoggedCall) -> Iterator[str]:
    """The IDs under which more of this call may be found. Its call ID is not one: it may be everywhere."""
    held = {step.record.id for step in call.steps}
    for step in call.steps:
        if step.record.run_id:
            yield step.record.run_id
        # Not from a refusal, whose IDs are whatever the caller sent.
        if step.record.data.approval and step.record.event != Event.APPROVAL_REFUSED:
            yield from filter(None, (step.columns.request_id, step.columns.occurrence_id))
        yield from (name for name in references(step.record) if name not in held)


def _find_ids(source: Source, ids: list[str]) -> Iterator[LoggedRecord]:
    for offset in range(0, len(ids), _IDS_PER_QUERY):
        yield from find_records(source, Query(any_id=tuple(ids[offset : offset + _IDS_PER_QUERY])))
