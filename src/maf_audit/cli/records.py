"""`list`: records as a table or as JSON Lines, once or as a feed."""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from maf_audit.cli.app import (
    CHECK_FAILED,
    AgentOption,
    LogOption,
    SessionOption,
    SinceOption,
    TenantOption,
    ToolOption,
    UntilOption,
    UserOption,
    app,
    end_on_problems,
    fail,
    failing_on_contradiction,
    json_text,
    query,
    warn,
    whose,
)
from maf_audit.cli.table import MEASURED_ROWS, TextRow, TextTable
from maf_audit.evidence.events import TERMINALS, Event
from maf_audit.evidence.words import clock
from maf_audit.log.follow import keep_up
from maf_audit.log.source import Query, StoreSource
from maf_audit.review.listing.feed import Feed
from maf_audit.review.phrases import record_text, record_tone
from maf_audit.review.sources import LoggedRecord, find_records, open_source

_OUTCOMES = ("allow", "deny", "require_approval", "transform")
_HEADINGS = ("TIME (UTC)", "RECORD", "SESSION", "CALL", "TOOL", "EVENT", "")
_LONGEST_EVENT = TextRow([None] * 5 + [max(Event, key=len), None], {})


@app.command("list")
def list_records(
    log: LogOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    session: SessionOption = None,
    tool: ToolOption = None,
    user: UserOption = None,
    agent: AgentOption = None,
    tenant: TenantOption = None,
    outcome: Annotated[
        str | None, typer.Option(metavar="DECISION", help=f"One of: {', '.join(_OUTCOMES)}.")
    ] = None,
    event: Annotated[str | None, typer.Option(metavar="NAME", help="Such as approval.refused.")] = None,
    last: Annotated[
        int | None, typer.Option(min=1, max=10**6, metavar="COUNT", help="Only the newest.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Go on as the log grows.")] = False,
    cursor: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the place here, and go on from it next time.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON Lines: each record, with its index.")
    ] = False,
) -> None:
    """List records, oldest first."""
    if outcome not in (None, *_OUTCOMES):
        fail(f"--outcome takes one of: {', '.join(_OUTCOMES)}. For failures, use --event tool.failed.")
    transformed = outcome == "transform"
    wanted = query(since, until, session, tool=tool, event=event, outcome=None if transformed else outcome)
    wanted = replace(wanted, whose=whose(user, agent, tenant))
    printer = _ListPrinter(as_json=as_json, growing=follow)
    if follow or cursor:
        if last or until:
            fail("--last and --until do not go with --follow or --cursor. --since says where a feed begins.")
        return _feed(log, wanted, cursor, printer, follow=follow, transformed=transformed)

    with open_source(log, snapshot=False) as source:
        steps = find_records(source, wanted if transformed or wanted.whose else replace(wanted, last=last))
        if transformed:
            steps = _transformed(steps)
        if last:
            steps = iter(deque(steps, last))
        first = list(islice(steps, MEASURED_ROWS))
        if not first:
            fail("\n".join([*source.problems, f"No record in {source.name} matches."]), CHECK_FAILED)
        printer.show(first)
        printer.show(steps)
    return end_on_problems(source)


def _feed(
    log: str | None,
    wanted: Query,
    cursor: Path | None,
    printer: "_ListPrinter",
    *,
    follow: bool,
    transformed: bool,
) -> None:
    with open_source(log) as source:
        if not isinstance(source, StoreSource):
            fail(f"--follow and --cursor need the log's database, and {source.name} is not one.")

    by_decision = (transformed or "outcome" in wanted.equal) and "event" not in wanted.equal

    def catch_up() -> None:
        for page in feed.pages():
            steps = _decisions(page) if by_decision else page
            printer.show(_transformed(steps) if transformed else steps)
            sys.stdout.flush()
            with suppress(OSError):  # a file must be on disk before the cursor is. A pipe cannot be
                os.fsync(sys.stdout.fileno())

    with failing_on_contradiction():
        feed = Feed(log, wanted, cursor, "list", warn)
        if follow:
            with suppress(KeyboardInterrupt):
                keep_up(catch_up, warn)
        else:
            catch_up()
    if feed.met_damage:
        raise typer.Exit(CHECK_FAILED)


def _decisions(steps: Iterable[LoggedRecord]) -> Iterator[LoggedRecord]:
    """An end repeats its start's decision, which whoever counts a feed's lines would take for a second."""
    return (step for step in steps if step.record.event not in TERMINALS)


def _transformed(steps: Iterable[LoggedRecord]) -> Iterator[LoggedRecord]:
    return (step for step in steps if step.record.data.decision and step.record.data.decision.transformed)


class _ListPrinter:
    def __init__(self, *, as_json: bool, growing: bool) -> None:
        self._as_json = as_json
        self._room_for = [_LONGEST_EVENT] if growing else []
        self._table: TextTable | None = None

    def show(self, steps: Iterable[LoggedRecord]) -> None:
        """The first records that it gets set the table's widths."""
        if self._as_json:
            for step in steps:
                print(json_text(step.as_json()))
            return
        rows: Iterable[TextRow] = map(_row, steps)
        if self._table is None:
            rows = list(rows)
            if not rows:
                return
            self._table = TextTable(
                _HEADINGS, [*rows, *self._room_for], spare=("CALL", "SESSION"), movable=["RECORD"]
            )
            print(*self._table.heading(), sep="\n")
        for row in rows:
            print(*self._table.lines(row), sep="\n")


def _row(step: LoggedRecord) -> TextRow:
    record = step.record
    call_id = None
    if record.data.correlation:
        call_id = record.data.correlation.call_id
    names = (clock(record.time), record.id, record.session_id, call_id, record.data.tool, record.event)
    return TextRow([*names, record_text(record)], {0: "dim", 1: "dim", 5: record_tone(record)})
