"""`maf-audit export`: the log on standard output."""

import sys
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from maf_audit.cli.app import CHECK_FAILED, LogOption, app, fail, plain, progress

if TYPE_CHECKING:
    from maf_audit.log.source import Entry


class Format(StrEnum):
    JSONL = "jsonl"
    CLOUDEVENTS = "cloudevents"
    CSV = "csv"


@app.command()
def export(
    log: LogOption = None,
    form: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help="Only jsonl can be verified.")
    ] = Format.JSONL,
) -> None:
    """Print every record in index order, by default as its exact bytes."""
    from maf_audit.export.formats import cloud_events, csv_rows, json_lines
    from maf_audit.log.source import note_problem
    from maf_audit.review.sources import open_source

    problems: list[str] = []
    report = partial(note_problem, problems)
    with open_source(log) as source:
        entries = _in_sequence(source.entries(), report)
        if form is Format.CLOUDEVENTS:
            key = source.key()
            lines = cloud_events(entries, report, key.name if key else "maf-audit")
        else:
            lines = (csv_rows if form is Format.CSV else json_lines)(entries, report)
        if sys.stdout.isatty():
            for line in lines:
                print(plain(line.decode(errors="backslashreplace").rstrip("\r\n")))
        else:
            sys.stdout.buffer.writelines(progress(lines, "Exporting"))
        sys.stdout.flush()  # a full disk must be an error of ours, not a note at exit
        problems += source.problems
    if problems:
        fail("\n".join([*problems, "The export may be incomplete. Run `maf-audit verify`."]), CHECK_FAILED)


def _in_sequence(entries: Iterable["Entry"], report: Callable[[str], None]) -> Iterator["Entry"]:
    """In an export a record's index is its line, so a hole would renumber the rest unseen."""
    expected = 0
    for entry in entries:
        if entry.position != expected:
            report(f"expected record {expected}, and found record {entry.position}")
        expected = entry.position + 1
        yield entry
