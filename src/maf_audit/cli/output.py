"""`--output`: what a command would print, as a file in UTF-8 that is written whole or not at all."""

import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from maf_audit.cli.app import fail, plain
from maf_audit.log.database import resolve
from maf_audit.log.files import replacing
from maf_audit.log.text import read_text

OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: standard output.")
]

_IRREPLACEABLE = ("SQLite format 3", "maf-audit-keys")
_SIDE_FILES = (".key", "-wal", "-shm", "-lock")


def require_replaceable(output: Path | None, log: str | None) -> None:
    """A slip must not overwrite a log or its keys."""
    if output is None or not output.exists():
        return
    if not output.is_file():
        fail(f"--output takes the name of a file, and {output} is none.")
    source = Path(resolve(log)).expanduser().resolve()
    is_the_logs = str(output.resolve()) in (f"{source}{suffix}" for suffix in ("", *_SIDE_FILES))
    if is_the_logs or read_text(output, 32).startswith(_IRREPLACEABLE):
        fail(f"{output} holds a log or its keys, so it is left as it is. Name another file.")


@contextmanager
def printing_to(output: Path | None) -> Iterator[None]:
    if output is None:
        yield
        sys.stdout.flush()  # a full disk must be an error of ours, not a note at exit
        return
    with replacing(output) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="\n")
        with redirect_stdout(text):
            yield
        text.detach()


def write_lines(lines: Iterable[bytes], output: Path | None) -> None:
    """Exactly these bytes, except to a terminal, where they are made safe to show."""
    with printing_to(output):
        if sys.stdout.isatty():
            for line in lines:
                print(plain(line.decode("utf-8-sig", "backslashreplace").rstrip("\r\n")))
        else:
            sys.stdout.buffer.writelines(lines)
