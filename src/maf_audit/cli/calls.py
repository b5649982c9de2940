"""`maf-audit calls`: one row for each call, and what makes the list complete or does not."""

import difflib
import re
from collections.abc import Iterator
from enum import StrEnum
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from maf_audit.cli.app import (
    CHECK_FAILED,
    AgentOption,
    KeyFileOption,
    LogOption,
    SessionOption,
    SinceOption,
    TenantOption,
    ToolOption,
    UntilOption,
    UserOption,
    app,
    fail,
    failing_on_contradiction,
    progress,
    query,
    warn,
    whose,
)
from maf_audit.cli.output import OutputOption, printing_to, require_replaceable, write_lines
from maf_audit.cli.table import MEASURED_ROWS, TextRow, TextTable
from maf_audit.cli.verify import CheckpointsOption, KeyOption, WitnessesOption
from maf_audit.evidence.words import clock, count_text
from maf_audit.review.calls import OUTCOMES
from maf_audit.review.check.proof import Proof
from maf_audit.review.check.verification import Verification, control_caveats, records_text
from maf_audit.review.listing.call_formats import csv_lines, json_lines
from maf_audit.review.listing.call_list import CallList, WantedCalls, vouched_for
from maf_audit.review.listing.call_rows import CallRow
from maf_audit.review.sources import (
    open_source,
    read_checkpoints,
    read_key,
    read_witnesses,
    unsealer,
    within_period,
)
from maf_audit.review.verify import verify

if TYPE_CHECKING:
    from maf_audit.policy.call_filter import CallFilter

_MOVABLE = ("RECORD", "SERVICE", "POLICY", "TENANT", "AGENT", "SESSION", "RULE", "APPROVERS", "USER", "RAN")
_HEADINGS = (
    *("ASKED (UTC)", "RAN", "SESSION", "USER", "TENANT", "SERVICE", "AGENT", "TOOL"),
    *("RULE", "POLICY", "APPROVERS", "OUTCOME", "RECORD", "ARGUMENTS"),
)


class CallFormat(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSONL = "jsonl"


@app.command()
def calls(
    log: LogOption = None,
    tool: ToolOption = None,
    ran: Annotated[bool, typer.Option("--ran", help="Only calls that ran, or may have.")] = False,
    where: Annotated[
        str | None, typer.Option(metavar="CEL", help="A condition, such as 'arguments.amount > 10000'.")
    ] = None,
    undecided: Annotated[
        bool, typer.Option("--undecided", help="List the calls for which --where has no answer.")
    ] = False,
    since: SinceOption = None,
    until: UntilOption = None,
    session: SessionOption = None,
    user: UserOption = None,
    agent: AgentOption = None,
    tenant: TenantOption = None,
    unseal: Annotated[
        bool, typer.Option("--unseal", help="Also the sealed values. Needs the database and the secret keys.")
    ] = False,
    form: Annotated[CallFormat, typer.Option("--format", case_sensitive=False)] = CallFormat.TABLE,
    checkpoint: CheckpointsOption = None,
    key: KeyOption = None,
    witnesses: WitnessesOption = None,
    key_file: KeyFileOption = None,
    output: OutputOption = None,
) -> None:
    """List calls with their recorded arguments, and say whether the list is complete."""
    if undecided and where is None:
        fail("--undecided needs --where.")
    require_replaceable(output, log)
    period = query(since, until, session)
    names = whose(user, agent, tenant)
    condition = _filter(where)
    checkpoints = [one for location in checkpoint or () for one in read_checkpoints(location)]
    verifier = read_key(key) if key else None
    policy = read_witnesses(witnesses) if witnesses else None
    # Rows are printed only once the log is let go, since a pager would hold its snapshot open.
    with failing_on_contradiction(), open_source(log) as source:
        if isinstance(source, Proof):
            fail(f"{source.name} is a proof of one call. Read it with `maf-audit verify`.")
        opener = unsealer(source, key_file) if unseal else None
        period = within_period(source, period)
        session_id = period.equal.get("session_id")
        wanted = WantedCalls(tool, session_id, period.since, period.until, ran, condition, undecided, names)
        found = CallList(wanted, opener)
        verification = verify(
            source,
            checkpoints=checkpoints,
            key=verifier,
            witnesses=policy,
            watch=lambda entries: progress(entries, "Reading"),
            reader=found.read,
            unseal=opener,
        )
        found.finish()

    statement = list(_statement(found, verification))
    if verification.ok and tool is not None and tool not in found.tools:
        if not (verification.pruned or verification.period):  # else the name may be right, and its calls gone
            gaps = [f"{label:<11} {text}" for label, text in found.gaps(verification)]
            fail("\n".join([_never_seen("The log has no call", tool, found.tools), *gaps]), CHECK_FAILED)
        statement.append(("note", _never_seen("No record that is here names a call", tool, found.tools)))
    _print(found, form, output)
    for label, text in statement:
        warn(f"{label:<11} {text}")
    if not verification.ok:
        raise typer.Exit(CHECK_FAILED)


def _filter(source: str | None) -> "CallFilter | None":
    if source is None:
        return None
    from maf_audit.policy.call_filter import CallFilter

    try:
        return CallFilter(source)
    except ValueError as error:
        fail(f"--where: {error}")


def _print(found: CallList, form: CallFormat, output: Path | None) -> None:
    if form is CallFormat.CSV:
        write_lines(csv_lines(found.rows(), sorted(found.argument_names)), output)
    elif form is CallFormat.JSONL:
        write_lines(json_lines(found.rows()), output)
    else:
        with printing_to(output):
            _print_table(found)


def _print_table(found: CallList) -> None:
    rows = map(_row, found.rows())
    first = list(islice(rows, MEASURED_ROWS))
    if first:
        table = TextTable(_HEADINGS, first, movable=_MOVABLE)
        for line in chain(table.heading(), chain.from_iterable(map(table.lines, chain(first, rows)))):
            print(line)


def _row(row: CallRow) -> TextRow:
    version = row.policy_version and re.sub(r"(sha256:\w{8})\w+", r"\1", row.policy_version)
    rule = row.rule and row.rule + " (not enforced)" * (row.decision or "").startswith("would_")
    cells = (
        *(clock(row.asked), clock(row.ran or ""), row.session, row.user, row.tenant, row.service),
        *(row.agent, row.tool),
        *(rule, version, ", ".join(row.approvers), row.outcome, row.record, " ".join(row.arguments.texts())),
    )
    return TextRow(cells, {0: "dim", _HEADINGS.index("OUTCOME"): OUTCOMES[row.outcome][1]})


_COVERS = (
    "That covers governed runs: agents with this log's Governance, its govern blocks, and its instrumentor's "
    "agents and workflows. It does not cover what ran outside them, or as plain Python."
)


def _statement(found: CallList, verification: Verification) -> Iterator[tuple[str, str]]:
    gaps = list(found.gaps(verification))
    listed = f"{count_text(found.count, 'call')} from {count_text(verification.records, 'record')}"
    if not verification.ok:
        yield "FAILED", f"{listed}. {verification.log} does not verify, so the list cannot be relied on."
    elif gaps:
        yield "UNPROVEN", f"{listed}. The list may be incomplete:"
    else:
        yield "COMPLETE", f"{listed}. Every call on record that matches is listed. {_COVERS}"
    yield from gaps
    size = vouched_for(verification)
    if verification.ok and verification.period:
        yield from verification.period.statement()
    elif verification.ok and verification.key_from == "given" and size:
        yield (
            "verified",
            f"{records_text(0, size)} are those that the given key signed, with none missing. "
            "Later calls take a later checkpoint.",
        )
    for note in found.notes(verification):
        yield "note", note
    for caveat in control_caveats(verification):
        yield "note", f"From `verify`: {caveat}"


def _never_seen(what: str, tool: str, known: set[str]) -> str:
    nearest = difflib.get_close_matches(tool.casefold(), {name.casefold() for name in known}, 1, cutoff=0)
    names = sorted(name for name in known if name.casefold() in nearest)
    return f"{what} of {tool[:300]}." + (f" The nearest is {names[0]}." if names else "")
