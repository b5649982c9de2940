"""`maf-audit prove`: a small file that shows one call to an outsider."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from maf_audit.cli.app import LogOption, app, fail
from maf_audit.cli.signed import KeyFileOption, failing_on_contradiction


@app.command()
def prove(
    wanted: Annotated[str, typer.Argument(metavar="ID", help="A call, occurrence, request or record ID.")],
    log: LogOption = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: standard output.")
    ] = None,
    arguments: Annotated[
        str | None,
        typer.Option(
            metavar="JSON", help="Disclose the call's arguments; @FILE reads them. Needs the secret keys."
        ),
    ] = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="FILE_OR_FOLDER", help="Prove against a checkpoint that the verifier has."),
    ] = None,
    key_file: KeyFileOption = None,
) -> None:
    """Write a proof of one call's records that reveals no others. `verify --log FILE` checks it."""
    from maf_audit.export.objects import write_file
    from maf_audit.log.store_source import StoreSource
    from maf_audit.review import prove as prover
    from maf_audit.review.proof_file import is_proof
    from maf_audit.review.published import read_checkpoints
    from maf_audit.review.sources import open_source

    if output and output.exists() and not (output.is_file() and is_proof(output)):
        fail(f"{output} exists and is no proof, so it is left as it is. Name another file.")
    disclosed = None if arguments is None else _arguments(arguments)
    checkpoints = [] if checkpoint is None else read_checkpoints(checkpoint)
    with failing_on_contradiction(), open_source(log) as source:
        if not isinstance(source, StoreSource):
            fail(f"A proof is made from the log's database, and {source.name} is not one.")
        proof = prover.prove(source, wanted, checkpoints=checkpoints, arguments=disclosed, key_file=key_file)
    if output:
        write_file(output, proof.dumps())
    else:
        sys.stdout.buffer.write(proof.dumps())


def _arguments(given: str) -> dict[str, Any]:
    try:
        value = json.loads(Path(given[1:]).expanduser().read_bytes() if given.startswith("@") else given)
    except (ValueError, RecursionError) as error:
        fail(f"--arguments is not JSON: {error}")
    if not isinstance(value, dict):
        fail('--arguments must be a JSON object, such as {"amount": 5}.')
    return value
