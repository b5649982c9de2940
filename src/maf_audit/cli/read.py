"""`explain`: the story of one ID."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from maf_audit.cli.app import (
    CHECK_FAILED,
    KeyFileOption,
    LogOption,
    SessionOption,
    app,
    end_on_problems,
    fail,
    failing_on_contradiction,
    json_text,
    painter,
    plain,
)
from maf_audit.cli.verify import CheckpointsOption, KeyOption, require_verified
from maf_audit.evidence.events import Event
from maf_audit.evidence.words import clock, count_text
from maf_audit.export.period_file import PeriodFile
from maf_audit.log.schema import ID_COLUMNS
from maf_audit.log.sealed import Unsealed, unseal_all
from maf_audit.log.signing import load_keys
from maf_audit.log.source import Query, Source, StoreSource
from maf_audit.review.calls import LoggedCall
from maf_audit.review.phrases import identifiers, kinds_of_id, record_text, record_tone
from maf_audit.review.sources import LoggedRecord, find_records, lookup_value, open_source
from maf_audit.review.tell.recorded import reasons_text, unsealed_json, values_text
from maf_audit.review.tell.story import LoggedRun, Story, TooLong, tell_of_halt, tell_of_id

_KINDS = {column: column.removesuffix("_id") for column in ID_COLUMNS} | {"id": "record"}
_KINDS_OF_LABELS = {"part of": "conversation"}
_PassedOver = dict[int, dict[str, str] | None]
"""By the index of a call's first record: the conditions that did not hold, by their rules."""


@app.command()
def explain(
    wanted: Annotated[
        str,
        typer.Argument(
            metavar="ID",
            help="Any ID that a story shows: of a call, request, session, run, workflow, halt or record.",
        ),
    ],
    log: LogOption = None,
    session: SessionOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, with the records.")] = False,
    unseal: Annotated[
        bool, typer.Option("--unseal", help="Also the sealed values. Needs the database and the secret keys.")
    ] = False,
    key_file: KeyFileOption = None,
    checkpoint: CheckpointsOption = None,
    public_key: KeyOption = None,
) -> None:
    """Tell which decision and whose approval allowed an action."""
    key = lookup_value(wanted)
    within = {}
    if session is not None:
        within = {"session_id": lookup_value(session)}
    with failing_on_contradiction(), open_source(log) as source:
        if checkpoint or public_key or isinstance(source, PeriodFile):
            require_verified(source, checkpoint, public_key)
        try:
            # A run's own record stands for the run, as a call's does for the call.
            first = next(find_records(source, Query(equal={"id": key})), None)
            run_id = None
            if first and first.record.event.startswith("run."):
                run_id = first.record.run_id
            ids = (key, run_id or wanted)
            if first and first.record.event == Event.LOG_HALTED:
                story = tell_of_halt(source, key, within.get("session_id"))
            else:
                story = tell_of_id(source, ids, within)
        except TooLong as error:
            fail(f"{error} Narrow them with --session, or take a run's or record's ID from `maf-audit list`.")
        unsealed = {}
        if unseal:
            unsealed = _unsealed(source, story, key_file)
        why_not = _why_not(source, story)
    if not story.matches:
        absent = f"No record in {source.name} has the ID {plain(wanted[:300])}. See `maf-audit list`."
        fail("\n".join([*source.problems, absent]), CHECK_FAILED)
    kinds = [
        kind
        for column, kind in _KINDS.items()
        if any(getattr(s.columns, column) == key for s in story.matches)
    ]
    if first and first.record.event == Event.LOG_HALTED:
        kinds = ["halt"]
    elif not kinds:
        shown = (kind for step in story.matches for each in (key, wanted) for kind in kinds_of_id(step, each))
        kinds = [_KINDS_OF_LABELS.get(label, label) for label in dict.fromkeys(shown)]
    if as_json:
        print(
            json_text(
                {"id": key, "kinds": kinds, **_json(story, unsealed, why_not), "problems": source.problems},
                indent=2,
            )
        )
    else:
        title = f"{' and '.join(kinds).capitalize()} {plain(key)}"
        for line in _StoryPrinter(story, unsealed, why_not).lines(title):
            print(line)
    end_on_problems(source)


def _unsealed(source: Source, story: Story, key_file: Path | None) -> dict[int, Unsealed]:
    """By the index of each record of a call."""
    if not isinstance(source, StoreSource):
        fail(f"Only the log's database has the sealed values, and {source.name} is not one.")
    steps = [step for call in story.calls for step in call.steps]
    values = unseal_all(load_keys(source.store, key_file), source.store, [step.record for step in steps])
    return {step.position: each for step, each in zip(steps, values, strict=True)}


def _why_not(source: Source, story: Story) -> _PassedOver:
    fallen = [call for call in story.calls if call.decision and call.decision.rule == "default"]
    if not fallen:
        return {}
    from maf_audit.trial.why_not import WhyNot

    why_not = WhyNot(source)
    return {call.steps[0].position: why_not.of(call.decided) for call in fallen}


class _StoryPrinter:
    def __init__(self, story: Story, unsealed: dict[int, Unsealed], why_not: _PassedOver) -> None:
        self.why_not = why_not
        self.story = story
        self.unsealed = unsealed
        self.paint = painter()
        self.runs = {run.id: run for run in story.runs}

    def lines(self, title: str) -> Iterator[str]:
        story = self.story
        counts = {"run": len(story.runs), "call": len(story.calls), "other record": len(story.others)}
        summary = ", ".join(count_text(count, noun) for noun, count in counts.items() if count)
        yield self.paint(title, "bold") + f": {summary}. Times are UTC."

        inside: dict[str | None, list[LoggedCall]] = {}
        for call in story.calls:
            for run_id in self.runs_of(call) or [None]:
                inside.setdefault(run_id, []).append(call)
        blocks = [
            *((run.steps[0].position, self.run(run, inside.get(run.id, []))) for run in story.runs),
            *((call.steps[0].position, self.call(call)) for call in inside.get(None, [])),
            *((step.position, self.other(step)) for step in story.others),
        ]
        for _, block in sorted(blocks, key=lambda block: block[0]):
            yield ""
            yield from block

    def runs_of(self, call: LoggedCall) -> Sequence[str | None]:
        return [*dict.fromkeys(step.record.run_id for step in call.steps if step.record.run_id in self.runs)]

    def run(self, run: LoggedRun, calls: list[LoggedCall]) -> Iterator[str]:
        yield f"{self.paint('Run ' + run.id, 'bold')}: {self.paint(run.status_text, run.tone)}"
        shown = identifiers(run.steps, self.story.agents) | {"run": [run.id]}
        yield from self.steps(run.steps)
        yield from self.id_lines({label: values for label, values in shown.items() if label != "run"})
        for call in calls:
            yield ""
            if self.runs_of(call)[0] == run.id:
                yield from ("  " + line for line in self.call(call, shown))
            else:
                here = (f"#{s.position} {s.record.event}" for s in call.steps if s.record.run_id == run.id)
                tool = self.paint(call.tool or "The call", "bold")
                yield f"  {tool}, told above, went on in this run: {plain(', '.join(here))}"

    def call(self, call: LoggedCall, shown: dict[str, list[str]] | None = None) -> Iterator[str]:
        tool = self.paint(call.tool or "(no tool on record)", "bold")
        yield f"{tool}: {self.paint(call.outcome_text, call.tone)}"
        refusals = None
        if call.refusals:
            refusals = f"{count_text(call.refusals, 'answer')} refused"
        if call.approval_text:  # otherwise the first record says it all
            chain = (call.decision_text, call.asker_text, call.approval_text, refusals)
            yield "  " + plain("; ".join(filter(None, chain)))
        if call.origin_text:
            yield "  " + plain(call.origin_text)
        yield from self.steps(call.steps)
        passed_over = self.why_not.get(call.steps[0].position)
        if passed_over is not None:
            from maf_audit.trial.why_not import lines_for

            yield from (f"  It fell to the default: {plain(line)}" for line in lines_for(passed_over))
        for note in call.notes:
            yield "  " + self.paint(note, "warning")
        yield from ("  " + plain(line) for line in self.story.began(call))
        own = identifiers(call.steps, self.story.agents)
        yield from self.id_lines({k: values for k, values in own.items() if values != (shown or {}).get(k)})

    def other(self, step: LoggedRecord) -> Iterator[str]:
        yield self.paint(step.record.event, "bold")
        yield from self.steps([step])
        shown = {"record": [step.record.id], **identifiers([step], {})}
        if not step.record.is_ours:
            data = msgspec.json.decode(step.body, type=dict[str, msgspec.Raw]).get("data", b"")
            shown["data"] = [bytes(data).decode(errors="replace")]
        yield from self.id_lines(shown)

    def steps(self, steps: Sequence[LoggedRecord]) -> Iterator[str]:
        width = max(len(step.record.event) for step in steps)
        digits = len(str(steps[-1].position)) + 1
        shown = ""
        for step in steps:
            record = step.record
            place = self.paint(f"{clock(record.time)}  {f'#{step.position}':>{digits}}", "dim")
            event = self.paint(record.event.ljust(width), record_tone(record))
            yield f"  {place}  {event}  {plain(record_text(record))}".rstrip()
            unsealed = self.unsealed.get(step.position)
            values = values_text(record.data, unsealed)
            if values and values != shown:
                yield "    " + plain(values)
                shown = values
            reason = reasons_text(record.data, unsealed)
            if reason and not record.data.start_id:  # an end repeats its start
                yield "    " + plain(reason)

    def id_lines(self, found: dict[str, list[str]]) -> Iterator[str]:
        for label, values in found.items():
            yield "  " + self.paint(f"{label:<11}{', '.join(values)}", "dim")


def _json(story: Story, unsealed: dict[int, Unsealed], why_not: _PassedOver) -> dict[str, Any]:
    return {
        "calls": [
            {
                "tool": call.tool,
                "outcome": call.outcome,
                "decision": msgspec.to_builtins(call.decision),
                "session_id": call.steps[0].record.session_id,
                "user": call.user,
                "ran_at": call.ran_at,
                "approver": call.approver,
                "approvers": call.approvers,
                "approval": call.approval_text,
                "notes": call.notes,
                "did_not_hold": why_not.get(call.steps[0].position),
                "records": list(map(LoggedRecord.as_json, call.steps)),
                **unsealed_json(call.steps, unsealed),
            }
            for call in story.calls
        ],
        "runs": [
            {
                "run_id": run.id,
                "status": run.status,
                "inside": run.inside,
                "records": list(map(LoggedRecord.as_json, run.steps)),
            }
            for run in story.runs
        ],
        "others": list(map(LoggedRecord.as_json, story.others)),
    }
