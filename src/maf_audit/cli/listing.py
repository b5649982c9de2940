"""`maf-audit list`: one line for each record that passes the filters."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Annotated

import typer

from maf_audit.cli.app import CHECK_FAILED, LogOption, app, fail, plain
from maf_audit.cli.reading import SessionOption, SinceOption, UntilOption, end_on_problems, painter, query
from maf_audit.review.phrases import clock, record_text, record_tone
from maf_audit.review.steps import Step, find_steps

_OUTCOMES = ("allow", "deny", "require_approval", "transform")
_HEADINGS = ("TIME (UTC)", "RECORD", "SESSION", "CALL", "TOOL", "EVENT", "")
_MEASURED_ROWS = 500
_MAX_WIDTH = 41


@app.command("list")
def list_records(
    log: LogOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    session: SessionOption = None,
    tool: Annotated[str | None, typer.Option(metavar="NAME", help="Only calls of this tool.")] = None,
    outcome: Annotated[
        str | None, typer.Option(metavar="DECISION", help=f"One of: {', '.join(_OUTCOMES)}.")
    ] = None,
    event: Annotated[str | None, typer.Option(metavar="NAME", help="Such as approval.refused.")] = None,
    last: Annotated[
        int | None, typer.Option(min=1, max=10**6, metavar="COUNT", help="Only the newest.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON Lines: each record, with its index.")
    ] = False,
) -> None:
    """List records, oldest first."""
    from maf_audit.review.sources import open_source

    if outcome not in (None, *_OUTCOMES):
        fail(f"--outcome takes one of: {', '.join(_OUTCOMES)}. For failures, use --event tool.failed.")
    transformed = outcome == "transform"
    wanted = query(since, until, session, tool=tool, event=event, outcome=None if transformed else outcome)
    with open_source(log) as source:
        steps = find_steps(source, wanted)
        if transformed:
            steps = (
                step for step in steps if step.record.data.decision and step.record.data.decision.transformed
            )
        if last:
            steps = iter(deque(steps, last))
        first = list(islice(steps, _MEASURED_ROWS))
        if not first:
            fail("\n".join([*source.problems, f"No record in {source.name} matches."]), CHECK_FAILED)
        for line in _json(chain(first, steps)) if as_json else _table(first, steps):
            print(line)
    end_on_problems(source)


def _json(steps: Iterable[Step]) -> Iterator[str]:
    return (json.dumps({"index": step.position, **json.loads(step.body)}) for step in steps)


def _table(first: list[Step], rest: Iterator[Step]) -> Iterator[str]:
    """The first rows set the widths, so that the rest can stream. A longer cell is never cut."""
    paint = painter()
    widths = [
        min(max(map(len, column)), _MAX_WIDTH) for column in zip(_HEADINGS, *map(_cells, first), strict=True)
    ]
    yield paint("  ".join(map(str.ljust, _HEADINGS, widths)).rstrip(), "bold")
    for step in chain(first, rest):
        time, record, session, call, tool, event, text = map(str.ljust, _cells(step), widths)
        place, event = paint(f"{time}  {record}", "dim"), paint(event, record_tone(step.record))
        yield f"{place}  {session}  {call}  {tool}  {event}  {text}".rstrip()


def _cells(step: Step) -> list[str]:
    record = step.record
    call_id = record.data.correlation.call_id if record.data.correlation else None
    names = (clock(record.time), record.id, record.session_id, call_id, record.data.tool, record.event)
    return [*(plain(name or "-") for name in names), plain(record_text(record))]
