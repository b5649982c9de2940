"""Choosing calls while the log is verified, and saying whether the list is complete."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from maf_audit.evidence.events import EVENTS, Event
from maf_audit.evidence.facts import python_value
from maf_audit.evidence.record import Record, lookup
from maf_audit.evidence.words import clock, count_text, restore_text
from maf_audit.log.scratch import SpillMap
from maf_audit.log.sealed import Unsealed
from maf_audit.log.source import Entry
from maf_audit.policy.values import ABSENT, Unjudgeable
from maf_audit.review.calls import LoggedCall, is_of_a_call
from maf_audit.review.check.verification import Verification, control_caveats, gone, records_text
from maf_audit.review.joining import IN_MEMORY, WITHOUT_EFFECT, CallJoiner
from maf_audit.review.listing.call_rows import CallRow, RecordedArguments
from maf_audit.review.phrases import record_text
from maf_audit.review.sources import LoggedRecord
from maf_audit.review.whose import Whose, is_of, may_be_of
from maf_audit.tlog.ranges import Ranges

if TYPE_CHECKING:
    from maf_audit.policy.call_filter import CallFilter

MAY_HAVE_RUN = ("ran", "failed", "unknown", "forwarded", "observed")

_LOSSES = (Event.LOG_DROPPED, Event.LOG_OVERFLOWED)
_NAMED = 5
_MOST_NAMES = 1000
"""Of tools and of causes. A model can invent any number."""


@dataclass(frozen=True)
class WantedCalls:
    tool: str | None = None
    session: str | None = None
    since: str | None = None
    until: str | None = None
    ran: bool = False
    where: "CallFilter | None" = None
    undecided: bool = False
    """List the calls that `where` cannot decide, in place of those that it matches."""
    whose: Whose = field(default_factory=dict)

    def overlaps(self, start: str, end: str) -> bool:
        return (self.since is None or end >= self.since) and (self.until is None or start < self.until)

    def may_be_hidden_by(self, record: Record) -> bool:
        """Whether `record` says that calls which belong in the list may have gone unrecorded."""
        event = record.event
        if event == Event.RUN_OBSERVED or (event == Event.RUN_STARTED and "tools" in record.data.gaps):
            return self.until is None or record.time < self.until  # no record says when such a run ends
        if event not in _LOSSES or (self.since and record.time < self.since):  # they follow the loss
            return False
        if event == Event.LOG_OVERFLOWED:
            return not self.ran
        return any(lost in (record.data.reason or "") for lost in ("tool.", "approval.", Event.RUN_OBSERVED))

    def covers(self, call: LoggedCall) -> bool:
        """A call has one time, so that adjoining periods share none."""
        if not (self.since or self.until):
            return True
        time = call.released_at or call.steps[0].record.time
        return (self.since is None or time >= self.since) and (self.until is None or time < self.until)


@dataclass
class _Occurrences:
    """How many records of a kind there were, and the first few."""

    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, position: int, record: Record) -> None:
        self.count += 1
        if len(self.first) < _NAMED:
            self.first.append(f"record {position}, {clock(record.time)}: {record_text(record)}")

    def lines(self) -> Iterator[str]:
        yield from self.first
        if self.count > len(self.first):
            yield f"and {self.count - len(self.first):,} more like that"


class CallList:
    """Give `read` to the verifier, so that the list is made of the very bytes that it checks."""

    def __init__(self, wanted: WantedCalls, unseal: Callable[[Record], Unsealed] | None = None) -> None:
        self.wanted = wanted
        self.count = 0
        self.argument_names: dict[str, None] = {}
        self.tools: set[str] = set()
        """Those that the log has seen."""
        self._unseal = unseal
        self._joiner = CallJoiner()
        self._rows = SpillMap(CallRow, IN_MEMORY)
        self._undecided = Counter[str]()
        self._ungoverned = 0
        self._unattributed = 0
        self._open_runs = 0
        self._best_effort_runs = 0
        self._restores = _Occurrences()
        self._latest = ""
        """The date of the last record of a run. Commands may write between a restore and its record."""
        self._signs_of_loss = {
            event: _Occurrences() for event in (Event.RUN_OBSERVED, Event.LOG_DROPPED, Event.LOG_OVERFLOWED)
        }

    def read(self, entry: Entry, record: Record | None) -> None:
        position, body, _, _ = entry
        if record is None or body is None:
            return
        wanted, event, tool = self.wanted, record.event, record.data.tool
        if record.run_id:
            self._latest = record.time
        if is_of_a_call(record):
            if tool and (len(self.tools) < _MOST_NAMES or tool == wanted.tool):
                self.tools.add(tool)
            if wanted.tool in (None, tool) and event not in WITHOUT_EFFECT:
                call = self._joiner.add(LoggedRecord(position, record, lookup(record), body))
                if call:
                    self._consider(call)
        elif event == Event.RUN_STARTED:
            self._open_runs += 1
            self._best_effort_runs += record.data.best_effort
            if wanted.may_be_hidden_by(record):
                self._signs_of_loss[Event.RUN_OBSERVED].add(position, record)
        elif event == Event.RUN_FINISHED:
            self._open_runs = max(0, self._open_runs - 1)
        elif event == Event.LOG_RESTORED and wanted.overlaps(self._latest, record.time):
            self._restores.add(position, record)
        elif wanted.may_be_hidden_by(record):
            self._signs_of_loss[EVENTS[event]].add(position, record)

    def finish(self) -> None:
        """Take in the calls that are still open at the log's end."""
        for call in self._joiner.unfinished():
            self._consider(call)

    def rows(self) -> Iterator[CallRow]:
        """In the order in which the calls were asked for."""
        return self._rows.sorted_values()

    def _consider(self, call: LoggedCall) -> None:
        wanted, proposal = self.wanted, call.proposal
        if (
            (wanted.ran and call.outcome not in MAY_HAVE_RUN)
            or not wanted.covers(call)
            or (wanted.session and all(step.columns.session_id != wanted.session for step in call.steps))
        ):
            return
        asked = call.steps[0].record.data  # an answer's record may name another user
        if not is_of(asked, wanted.whose):
            self._unattributed += may_be_of(asked, wanted.whose)
            return
        arguments = RecordedArguments.of(proposal, self._unseal(proposal) if self._unseal else None)
        if wanted.where and not self._passes(wanted.where, call, arguments):
            return
        self.count += 1
        self._ungoverned += call.outcome in ("observed", "forwarded")
        self.argument_names.update(dict.fromkeys((*arguments.values, *arguments.missing)))
        self._rows.put(f"{call.steps[0].position:020} {self.count}", CallRow.of(call, arguments))

    def _passes(self, where: "CallFilter", call: LoggedCall, arguments: RecordedArguments) -> bool:
        try:
            return where.matches(_known(call, arguments, where)) and not self.wanted.undecided
        except Unjudgeable as error:
            cause = f"of {call.tool or 'a tool with no name on record'}: {error}"
            has_room = cause in self._undecided or len(self._undecided) < _MOST_NAMES
            self._undecided[cause if has_room else "of other tools"] += 1
            return self.wanted.undecided

    def gaps(self, verification: Verification) -> Iterator[tuple[str, str]]:
        """Why a call that belongs in the list may be missing from it, each with a label."""
        for finding in verification.findings:
            yield "problem", finding.message
        more = verification.finding_count - len(verification.findings)
        if more > 0:
            yield "problem", f"and {more:,} more"
        for caveat in _caveats_of_trust(verification):
            yield "trust", caveat
        if verification.ok:
            yield from _tail(verification)
        pruned = gone(verification).since(self.wanted.since)
        if pruned:
            yield "pruned", _pruned_text(pruned)
        yield from (("restored", line) for line in self._restores.lines())
        for restore in verification.restores:
            if restore.index is None:
                yield "restored", restore_text(restore.seen)
        period = verification.period
        if period and not period.includes(self.wanted.since, self.wanted.until):
            yield "beyond", f"the file has all the calls {period.dates}, and few of other times"
        for label, sightings in zip(
            ("unseen", "dropped", "refused"), self._signs_of_loss.values(), strict=True
        ):
            yield from ((label, line) for line in sightings.lines())
        if self._unattributed:
            calls = count_text(self._unattributed, "more call")
            yield "unnamed", f"{calls} had a user or a tenant that is not on record, and may belong here"
        if self._undecided and not self.wanted.undecided:
            yield from _undecided_lines(self._undecided)

    def notes(self, verification: Verification) -> Iterator[str]:
        """What even a complete list leaves open."""
        earlier = verification.pruned - len(gone(verification).since(self.wanted.since))
        if earlier:
            yield f"{count_text(earlier, 'pruned record')} came before the period."
        if self._ungoverned:
            calls = count_text(self._ungoverned, "listed call")
            yield f"{calls} ran at the provider or with no Governance, so how they ended is not on record."
        if self._best_effort_runs:
            yield (
                f'{count_text(self._best_effort_runs, "run")} had on_log_failure="continue": if such a '
                "worker ended while the log was down, the calls that it had queued were never written."
            )
        if self._open_runs:
            yield (
                f"{count_text(self._open_runs, 'run')} with no end: if a process died, its last denials and "
                "hosted calls were never written. A governed tool starts only once its call is on record."
            )


def _pruned_text(pruned: Ranges) -> str:
    ranges = [records_text(*each) for each in itertools.islice(pruned, _NAMED + 1)]
    if len(ranges) > _NAMED:
        ranges[_NAMED] = "and more"
    return f"{count_text(len(pruned), 'record')}, whose calls are not listed: {', '.join(ranges)}"


def _undecided_lines(causes: Counter[str]) -> Iterator[tuple[str, str]]:
    rest = causes.total()
    yield "undecided", f"--where has no answer for {count_text(rest, 'call')}. --undecided lists them"
    for cause, count in causes.most_common(2 * _NAMED):
        yield "", f"{count:,} {cause}"
        rest -= count
    if rest:
        yield "", f"{rest:,} for other causes"


def vouched_for(verification: Verification) -> int:
    """How many records, from the first, a checkpoint from outside the log covers."""
    return max(verification.witnessed, verification.cosigned.size if verification.cosigned else 0)


def _caveats_of_trust(verification: Verification) -> list[str]:
    return [caveat for caveat in verification.caveats if caveat not in control_caveats(verification)]


def _tail(verification: Verification) -> Iterator[tuple[str, str]]:
    outside, signed, size = vouched_for(verification), verification.signed, verification.reach
    if outside < signed and not _caveats_of_trust(verification):
        yield "tail", f"{records_text(outside, signed)}: only checkpoints from beside the log cover them"
    if signed < size:
        yield (
            "unsigned",
            f"{records_text(signed, size)}: no checkpoint covers them, so a removal would not show",
        )


def _known(call: LoggedCall, arguments: RecordedArguments, where: "CallFilter") -> dict[tuple[str, ...], Any]:
    """What `--where` may rely on. A value that a gap stands for is left out."""
    known: dict[tuple[str, ...], Any] = {}
    for name, text in arguments.values.items():
        path = where.path_of(name)
        if path:
            known[path] = python_value(text)
    for name, reason in arguments.missing.items():
        path = where.path_of(name)
        if path and reason == "absent":
            known[path] = ABSENT
    if "tool" in where.variables and call.tool:
        known["tool",] = call.tool
    if "identity" in where.variables:
        record, columns = call.steps[0].record, call.steps[0].columns
        agent, gaps = record.data.agent, record.data.gaps
        for name, value, gap in (
            ("user", call.user, gaps.get("host.user") or gaps.get("host")),
            ("tenant", call.tenant, gaps.get("host.tenant") or gaps.get("host")),
            ("agent", agent and agent.name, gaps.get("agent.name")),
            ("agent_id", agent and agent.id, gaps.get("agent.id")),
            ("run_id", record.run_id, None),
            *(
                (name, getattr(columns, name), gaps.get(name))
                for name in ("session_id", "call_id", "occurrence_id")
            ),
        ):
            if gap is None or gap.reason == "absent":
                known["identity", name] = value
    return known
