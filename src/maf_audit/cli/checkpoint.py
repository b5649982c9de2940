"""`maf-audit checkpoint`: the log's signed head, to keep where its writers cannot reach."""

from typing import Annotated

import typer

from maf_audit.cli.app import LogOption, app
from maf_audit.cli.signed import KeyFileOption, failing_on_contradiction


@app.command()
def checkpoint(
    log: LogOption = None,
    publish: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Also add it to this folder or s3://BUCKET/PREFIX.")
    ] = None,
    key_file: KeyFileOption = None,
) -> None:
    """Print a signed note for the current head. The log is not changed."""
    from maf_audit.log.signing import head_checkpoint
    from maf_audit.log.store import read_store
    from maf_audit.review import published

    with failing_on_contradiction():
        if publish is not None:
            note = published.publish(log, key_file, publish)
        else:
            with read_store(log) as store:
                note = head_checkpoint(store, key_file)
    print(note, end="")
