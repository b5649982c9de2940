"""What the commands that sign or check signatures share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from maf_audit.cli.app import CHECK_FAILED, fail
from maf_audit.evidence.identity import require_name


def _someone(name: str) -> str:
    try:
        return require_name("it", name)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


ActorOption = Annotated[
    str, typer.Option("--actor", metavar="NAME", callback=_someone, help="Who asks. The log records it.")
]
KeyFileOption = Annotated[
    Path | None,
    typer.Option(
        "--key-file",
        metavar="FILE",
        help="The secret keys. Default: MAF_AUDIT_KEYS, MAF_AUDIT_KEY_FILE, else beside the log.",
    ),
]


@contextmanager
def failing_on_contradiction() -> Iterator[None]:
    """A log that cannot bear out what is asked of it is a failed check, not a bad call."""
    from maf_audit.log.signing import Contradiction

    try:
        yield
    except Contradiction as error:
        fail(error, CHECK_FAILED)
