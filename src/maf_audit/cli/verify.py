"""`verify`, `report` and `prove`: checking the evidence, and handing it to an auditor."""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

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
    plain,
    progress,
    query,
    warn,
    whose,
)
from maf_audit.cli.output import OutputOption
from maf_audit.evidence.facts import RECORDED
from maf_audit.evidence.words import count_text, restore_text
from maf_audit.log.files import write_file
from maf_audit.log.source import Source, StoreSource
from maf_audit.log.text import read_text
from maf_audit.review.check.passkeys import read_approvers
from maf_audit.review.check.proof import Proof, is_proof
from maf_audit.review.check.verification import Proven, Verification, records_text
from maf_audit.review.phrases import record_text
from maf_audit.review.sources import open_source, read_checkpoints, read_key, read_witnesses, within_period
from maf_audit.review.tell import prove as prover
from maf_audit.review.tell.recorded import values_text
from maf_audit.review.tell.report import load_template, render
from maf_audit.review.tell.story import TooLong, tell_with_subagents
from maf_audit.review.verify import verify as verify_source
from maf_audit.review.verify import verify_log

_SHOWN = 10
_ROLES = {
    "ran": "the tool ran with these arguments",
    "released": "these arguments were let through; the proof does not show that the tool ran with them",
    "proposed": "these arguments were asked for; the proof does not show that they were let through",
}
CheckpointsOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE_OR_FOLDER",
        help="A checkpoint kept away from the log, or the folder or URL that they are published to. "
        "Repeatable.",
    ),
]
KeyOption = Annotated[
    Path | None, typer.Option("--key", metavar="FILE", help="The public key, as `maf-audit key` prints it.")
]
WitnessesOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A C2SP tlog-policy file, whose quorum must have cosigned the log."),
]
_ApproversOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="The passkeys that may sign votes, as `maf-audit key approvers` prints."
    ),
]


@app.command()
def verify(
    log: LogOption = None,
    checkpoint: CheckpointsOption = None,
    key: KeyOption = None,
    witnesses: WitnessesOption = None,
    approvers: _ApproversOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    unseal: Annotated[
        bool,
        typer.Option("--unseal", help="Also add up sealed amounts. Needs the database and the secret keys."),
    ] = False,
    key_file: KeyFileOption = None,
) -> None:
    """Check a database, an export file, a period, a sink or a proof. It needs no secret."""
    result = verify_log(
        log,
        checkpoints=checkpoint or (),
        key=key,
        witnesses=witnesses,
        approvers=approvers,
        unseal=unseal,
        key_file=key_file,
        watch=lambda entries: progress(entries, "Verifying"),
    )
    if as_json:
        print(json.dumps(result.as_json(), indent=2))
    else:
        for label, text in _lines(result):
            print(f"{label:<11} {plain(text)}")
    if not result.ok:
        raise typer.Exit(CHECK_FAILED)


def require_verified(source: Source, checkpoint: list[str] | None, key: Path | None) -> None:
    """For a command that shows records: say on standard error what is proven, and end if a check fails."""
    result = verify_source(
        source,
        checkpoints=[one for location in checkpoint or () for one in read_checkpoints(location)],
        key=read_key(key) if key else None,
        watch=lambda entries: progress(entries, "Verifying"),
    )
    for label, text in _lines(result):
        warn(f"{label:<11} {text}")
    if not result.ok:
        raise typer.Exit(CHECK_FAILED)


def _lines(result: Verification) -> Iterator[tuple[str, str]]:
    yield result.verdict.upper(), f"{result.log}: {_summary(result)}"
    for finding in result.findings:
        yield "problem", finding.message
    yield from _more(result.finding_count - len(result.findings))
    if result.ok and result.period:
        yield from result.period.statement()
    if result.key:
        yield "key", result.key
    for other in result.keys:
        if other != result.key:
            yield "other key", other
    if result.proof:
        yield from _proof(result.proof)
    elif result.ok and result.signed:
        given = ""
        if result.witnessed:
            given = f"; given checkpoints cover {result.witnessed:,}"
        yield "signed", f"{records_text(0, result.signed)}{given}"
        if result.unsigned:
            yield "unsigned", f"{records_text(result.signed, result.reach)}: no checkpoint covers them yet"
    cosigned = result.cosigned
    if cosigned:
        names = ", ".join(cosigned.witnesses)
        yield "witnessed", f"{records_text(0, cosigned.size)}, as of {cosigned.time}, by {names}"
    if result.ok and result.passkey_votes:
        yield "passkeys", f"{count_text(result.passkey_votes, 'vote')} with a valid signature"
    for pruning in result.prunings[-_SHOWN:]:
        what = f"{count_text(pruning.records, 'record')} before {pruning.before}"
        yield "pruned", f"{what}, by {pruning.actor} at {pruning.time}{' (forced)' * pruning.forced}"
    yield from _more(len(result.prunings) - _SHOWN)
    for restore in result.restores[-_SHOWN:]:
        if restore.index is None:
            when = "not on record until a worker starts"
        else:
            when = f"record {restore.index}"
        yield "restored", f"{when}{f', {restore.time}' if restore.time else ''}: {restore_text(restore.seen)}"
    yield from _more(len(result.restores) - _SHOWN)
    no_end = "has no end: still running, or its process died"
    if result.proof:
        no_end = "has no end in this proof"
    elif result.period:
        no_end = "has no end in this file: it was still running, its process died, or its end was left out"
    for start in result.unfinished[:_SHOWN]:
        yield "unfinished", f"record {start.index} ({start.event} {start.id}) {no_end}"
    yield from _more(result.unfinished_count - _SHOWN)
    for caveat in result.caveats:
        yield "note", caveat


def _summary(result: Verification) -> str:
    records = count_text(result.records, "record") + (f", {result.pruned:,} pruned" if result.pruned else "")
    if not result.ok:
        return f"{count_text(result.finding_count, 'problem')} in {records}"
    if result.proof:
        return f"{records} of the {result.proof.size:,} in {result.proof.origin}"
    if result.period:
        records += " for one period"
    if result.restores:
        records += f", and {count_text(len(result.restores), 'restore')} in which others may be lost"
    if result.signed:
        return records
    return f"{records}, consistent, but no signature covers them"


def _proof(proof: Proven) -> Iterator[tuple[str, str]]:
    values = ""
    for index, record in proof.records.items():
        yield (
            f"record {index}",
            "  ".join(filter(None, (record.time, record.event, record.data.tool, record_text(record)))),
        )
        text = values_text(record.data)
        if text and text != values:
            values = text
            yield "", text
    for opened in proof.unsealed:
        where = f"{'record' if len(opened.indexes) == 1 else 'records'} {', '.join(map(str, opened.indexes))}"
        yield "unsealed", f"{opened.name.removeprefix(RECORDED)} = {opened.json}, as in {where}"
    shown = proof.disclosed
    if shown:
        yield "arguments", f"{shown.tool} {json.dumps(shown.arguments, ensure_ascii=False)}"
        yield "", _ROLES[shown.role]


def _more(count: int) -> Iterator[tuple[str, str]]:
    if count > 0:
        yield "", f"and {count:,} more"


@app.command()
def report(
    log: LogOption = None,
    session: SessionOption = None,
    tool: ToolOption = None,
    user: UserOption = None,
    agent: AgentOption = None,
    tenant: TenantOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path(
        "report.html"
    ),
    checkpoint: CheckpointsOption = None,
    key: KeyOption = None,
    witnesses: WitnessesOption = None,
    approvers: _ApproversOption = None,
) -> None:
    """Write an HTML page about a session, a tool, a user, an agent, a tenant or a time range."""
    if output.suffix.lower() not in (".html", ".htm"):  # so that a slip cannot overwrite a log or a key
        fail("--output must end in .html.")
    template, wanted = load_template(), query(since, until, session, tool=tool)
    wanted = replace(wanted, whose=whose(user, agent, tenant))
    checkpoints = [one for location in checkpoint or () for one in read_checkpoints(location)]
    verifier = read_key(key) if key else None
    policy = read_witnesses(witnesses) if witnesses else None
    with open_source(log) as source:
        if isinstance(source, Proof):
            fail(f"{source.name} is a proof of one call. Read it with `maf-audit verify`.")
        wanted = within_period(source, wanted)
        try:
            story = tell_with_subagents(source, wanted)
        except TooLong as error:
            fail(f"{error} Narrow them with --session, --tool, --since or --until.")
        verification = verify_source(
            source,
            checkpoints=checkpoints,
            key=verifier,
            witnesses=policy,
            approvers=read_approvers(approvers) if approvers else None,
            watch=lambda entries: progress(entries, "Verifying"),
        )
        # If the log fails, what is missing may be just what was asked for.
        if not story.matches and verification.ok:
            fail(f"No record in {source.name} matches. See `maf-audit list`.", CHECK_FAILED)
        page = render(template, source, wanted, story, verification)
    write_file(output, page.encode())
    print(f"Wrote {plain(output)}. Calls: {len(story.calls):,}. Verification: {verification.verdict}.")
    if not verification.ok:
        raise typer.Exit(CHECK_FAILED)


@app.command()
def prove(
    wanted: Annotated[str, typer.Argument(metavar="ID", help="A call, occurrence, request or record ID.")],
    log: LogOption = None,
    output: OutputOption = None,
    arguments: Annotated[
        str | None,
        typer.Option(
            metavar="JSON", help="Disclose the call's arguments; @FILE reads them. Needs the secret keys."
        ),
    ] = None,
    unseal: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Disclose this sealed value. Repeatable. Needs the secret keys."),
    ] = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="FILE_OR_FOLDER", help="Prove against a checkpoint that the verifier has."),
    ] = None,
    key_file: KeyFileOption = None,
) -> None:
    """Write a proof of one call's records that reveals no others. `verify --log FILE` checks it."""
    if output and output.exists() and not (output.is_file() and is_proof(output)):
        fail(f"{output} exists and is no proof, so it is left as it is. Name another file.")
    disclosed = None
    if arguments is not None:
        disclosed = _arguments(arguments)
    checkpoints = []
    if checkpoint is not None:
        checkpoints = read_checkpoints(checkpoint)
    with failing_on_contradiction(), open_source(log) as source:
        if not isinstance(source, StoreSource):
            fail(f"A proof is made from the log's database, and {source.name} is not one.")
        proof = prover.prove(
            source,
            wanted,
            checkpoints=checkpoints,
            arguments=disclosed,
            unseal=unseal or (),
            key_file=key_file,
        )
    if output:
        write_file(output, proof.dumps())
    else:
        sys.stdout.buffer.write(proof.dumps())


def _arguments(given: str) -> dict[str, Any]:
    try:
        value = json.loads(
            read_text(Path(given[1:]).expanduser(), errors="strict") if given.startswith("@") else given
        )
    except (ValueError, RecursionError) as error:
        fail(f"--arguments is not JSON: {error}")
    if not isinstance(value, dict):
        fail('--arguments must be a JSON object, such as {"amount": 5}.')
    return value
