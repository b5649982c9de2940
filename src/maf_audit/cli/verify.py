"""`maf-audit verify`: check a log or a proof, and say how much that shows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from maf_audit.cli.app import CHECK_FAILED, LogOption, app, plain
from maf_audit.cli.progress import progress
from maf_audit.review.phrases import record_text
from maf_audit.review.verification import Proven, Verification, records_text

_SHOWN = 10
_ROLES = {
    "ran": "the tool ran with these arguments",
    "released": "these arguments were let through; the proof does not show that the tool ran with them",
    "proposed": "these arguments were asked for; the proof does not show that they were let through",
}


@app.command()
def verify(
    log: LogOption = None,
    checkpoint: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE_OR_FOLDER",
            help="A checkpoint kept away from the log, or the folder or s3:// prefix that they are "
            "published to. Repeatable.",
        ),
    ] = None,
    key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The public key, as `maf-audit key` prints it.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Check a database, an export file, a sink or a proof. It needs no secret."""
    from maf_audit.review.verify import verify_log

    result = verify_log(
        log, checkpoints=checkpoint or (), key=key, watch=lambda entries: progress(entries, "Verifying")
    )
    if as_json:
        print(json.dumps(result.as_json(), indent=2))
    else:
        for label, text in _lines(result):
            print(f"{label:<11} {plain(text)}")
    if not result.ok:
        raise typer.Exit(CHECK_FAILED)


def _lines(result: Verification) -> Iterator[tuple[str, str]]:
    yield result.verdict.upper(), f"{result.log}: {_summary(result)}"
    for finding in result.findings:
        yield "problem", finding.message
    yield from _more(result.finding_count - len(result.findings))
    if result.key:
        yield "key", result.key
    for other in result.keys:
        if other != result.key:
            yield "other key", other
    if result.proof:
        yield from _proof(result.proof)
    elif result.ok and result.signed:
        given = f"; given checkpoints cover {result.witnessed:,}" if result.witnessed else ""
        yield "signed", f"{records_text(0, result.signed)}{given}"
        if result.unsigned:
            yield "unsigned", f"{records_text(result.signed, result.records)}: no checkpoint covers them yet"
    for pruning in result.prunings[-_SHOWN:]:
        what = f"{_count(pruning.records, 'record')} before {pruning.before}"
        yield "pruned", f"{what}, by {pruning.actor} at {pruning.time}{' (forced)' * pruning.forced}"
    yield from _more(len(result.prunings) - _SHOWN)
    no_end = "has no end in this proof" if result.proof else "has no end: still running, or its process died"
    for start in result.unfinished[:_SHOWN]:
        yield "unfinished", f"record {start.index} ({start.event} {start.id}) {no_end}"
    yield from _more(result.unfinished_count - _SHOWN)
    for caveat in result.caveats:
        yield "note", caveat


def _summary(result: Verification) -> str:
    records = _count(result.records, "record") + (f", {result.pruned:,} pruned" if result.pruned else "")
    if not result.ok:
        return f"{_count(result.finding_count, 'problem')} in {records}"
    if result.proof:
        return f"{records} of the {result.proof.size:,} in {result.proof.origin}"
    return records if result.signed else f"{records}, consistent, but no signature covers them"


def _proof(proof: Proven) -> Iterator[tuple[str, str]]:
    for index, record in proof.records.items():
        yield (
            f"record {index}",
            "  ".join(filter(None, (record.time, record.event, record.data.tool, record_text(record)))),
        )
    if shown := proof.disclosed:
        yield "arguments", f"{shown.tool} {json.dumps(shown.arguments, ensure_ascii=False)}"
        yield "", _ROLES[shown.role]


def _more(count: int) -> Iterator[tuple[str, str]]:
    if count > 0:
        yield "", f"and {count:,} more"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
