"""`maf-audit halt` and `halts`: stopping tools on every worker, and letting them go again."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
import typer

from maf_audit.admin import halting
from maf_audit.cli.app import CHECK_FAILED, ActorOption, LogOption, app, fail, plain, warn
from maf_audit.evidence.facts import Halt
from maf_audit.evidence.record import Record
from maf_audit.evidence.words import clock, count_text, halt_text
from maf_audit.log.store import read_store
from maf_audit.state.halts import NotInForce, checked_halt, checked_reason, in_force

halts = typer.Typer(rich_markup_mode=None)
app.add_typer(halts, name="halts")


@app.command()
def halt(
    actor: ActorOption,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why. The log records it.")],
    tool: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this tool, or glob. Repeatable.")
    ] = None,
    agent: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this agent, by name or ID.")
    ] = None,
    tenant: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this tenant.")] = None,
    log: LogOption = None,
) -> None:
    """Stop tools on every worker, until the halt is lifted."""
    try:
        terms = checked_halt(tool or None, _one("--agent", agent), _one("--tenant", tenant))
        reason = checked_reason(reason)
    except ValueError as error:
        fail(f"Nothing was halted: {error}.")
    halt_id = halting.halt(log, terms, actor, reason)
    print(plain(f"Halted {halt_text(terms)}. The halt's ID is {halt_id}"), flush=True)
    with read_store(log) as store:
        running, warnings = halting.survey(store, terms)
    if running:
        print(f"{count_text(len(running), 'call')} started before it, with no end on record:")
        print(*_table(["RECORD", "TOOL", "SESSION", "STARTED (UTC)"], list(map(_start, running))), sep="\n")
    else:
        print("No call that it covers is running.")
    for warning in warnings:
        warn(f"Warning: {warning}")


@halts.callback(invoke_without_command=True)
def list_in_force(
    context: typer.Context,
    log: LogOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """List the halts that are in force."""
    context.obj = log
    if context.invoked_subcommand:
        return
    with read_store(log) as store:
        found = in_force(store).records
    if not found:
        fail("No halt is in force.", CHECK_FAILED)
    if as_json:
        print(*(json.dumps(msgspec.to_builtins(record)) for record in found), sep="\n")
    else:
        print(*_table(["HALT", "STOPS", "ACTOR", "SINCE (UTC)", "REASON"], list(map(_halt, found))), sep="\n")


@halts.command()
def lift(
    context: typer.Context,
    halt_id: Annotated[str, typer.Argument(metavar="ID", show_default=False)],
    actor: ActorOption,
    log: LogOption = None,
) -> None:
    """End a halt."""
    try:
        left = len(halting.lift(log or context.obj, halt_id.strip(), actor).records)
    except NotInForce as error:
        fail(error, CHECK_FAILED)
    print(f"Lifted. Still in force: {count_text(left, 'halt')}." if left else "Lifted. No halt is in force.")


def _one(option: str, names: list[str] | None) -> str | None:
    """Left to itself, the parser keeps the last, and the others would go on running."""
    if names and len(names) > 1:
        raise ValueError(f"{option} takes one name. Make a halt for each")
    return names[0] if names else None


def _start(record: Record) -> list[str | None]:
    return [record.id, record.data.tool, record.session_id, clock(record.time)]


def _halt(record: Record) -> list[str | None]:
    facts = record.data
    return [record.id, halt_text(facts.halt or Halt()), facts.actor, clock(record.time), facts.reason]


def _table(headings: list[str], cells: Sequence[list[str | None]]) -> Iterator[str]:
    rows = [headings, *([plain(cell or "-") for cell in row] for row in cells)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
