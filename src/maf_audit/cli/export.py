"""The commands that get a log out: `ship`, `reconcile`, `export` and `collector-config`."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from maf_audit.cli.app import (
    CHECK_FAILED,
    LogOption,
    SinceOption,
    UntilOption,
    app,
    fail,
    failing_on_contradiction,
    plain,
    progress,
    query,
    warn,
)
from maf_audit.cli.output import OutputOption, require_replaceable, write_lines
from maf_audit.evidence.words import count_text
from maf_audit.log.source import Query, Report, Source

if TYPE_CHECKING:
    from maf_audit.export.destinations import Destination
    from maf_audit.export.reconcile import Reconciliation

EndpointOption = Annotated[
    str | None, typer.Option(metavar="URL", help="Where to send. Default: OTEL_EXPORTER_OTLP_ENDPOINT.")
]
ToOption = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Write straight to a folder, or an s3://, az:// or gs:// prefix."),
]
RetryOption = Annotated[
    int, typer.Option(min=0, metavar="SECONDS", help="How long to retry a request before giving up.")
]


@app.command()
def ship(
    log: LogOption = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Go on as the log grows, and wait out any outage.")
    ] = False,
    endpoint: EndpointOption = None,
    to: ToOption = None,
    cursor: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where progress is kept. Default: a file beside the log."),
    ] = None,
    retry_for: RetryOption = 15,
) -> None:
    """Send the log to an OTLP endpoint or to storage, from where the last acknowledgement left off."""
    from maf_audit.export.gauges import sending_gauges
    from maf_audit.export.ship import Shipper, add_gauges

    destination = _destination(endpoint, to, math.inf if follow else retry_for)
    shipper = Shipper(log, destination, cursor)
    name, first = destination.name, shipper.cursor.size
    with failing_on_contradiction():
        if follow:
            add = partial(add_gauges, shipper=shipper)
            with suppress(KeyboardInterrupt), sending_gauges(add, warn, endpoint, has_collector=to is None):
                warn(f"Shipping to {name}, from record {first}.")
                shipper.follow()
        else:
            size = shipper.size()
            for _ in progress(shipper.ship(), "Shipping", size - first):
                pass
    size = shipper.cursor.size
    print(plain(f"Shipped {count_text(shipper.shipped, 'record')} to {name}; {size:,} in all."))


@app.command()
def reconcile(
    sink: Annotated[
        str, typer.Argument(metavar="SINK", help="A file, a folder, or an s3://, az:// or gs:// prefix.")
    ],
    log: LogOption = None,
    resend: Annotated[
        bool, typer.Option("--resend", help="Send what the sink lacks, then compare again.")
    ] = False,
    shared: Annotated[
        bool, typer.Option("--shared", help="Other logs use this sink too: pass over their spans.")
    ] = False,
    endpoint: EndpointOption = None,
    to: ToOption = None,
    retry_for: RetryOption = 15,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Compare the log with a sink, and name what is missing, altered or foreign."""
    from maf_audit.export.objects import open_objects
    from maf_audit.export.reconcile import Reconciler
    from maf_audit.export.sink import read_sink
    from maf_audit.log.store import read_store

    destination = None
    if resend:
        destination = _destination(endpoint, to, retry_for)
    with read_store(log):  # a mistyped log should not cost the reading of a large sink
        pass
    read = partial(
        read_sink, open_objects(sink), keep_spans=True, watch=partial(progress, label="Reading the sink")
    )
    with read() as held, read_store(log) as store:
        reconciler = Reconciler(store, held, shared=shared, watch=partial(progress, label="Comparing"))
        sent = 0
        if destination:
            sent = destination.deliver(progress(reconciler.absent(), "Sending"))
    if destination and sent:  # an acknowledgement does not show that the sink kept them
        warn(f"Sent {count_text(sent, 'span')} to {destination.name}.")
        with read() as held, read_store(log) as store:
            reconciler = Reconciler(store, held, shared=shared, watch=partial(progress, label="Comparing"))

    result = reconciler.result
    if as_json:
        print(json.dumps({"ok": result.ok, **asdict(result)}, indent=2))
    else:
        _show(result, resent=bool(sent))
    raise typer.Exit(0 if result.ok else CHECK_FAILED)


def _show(result: "Reconciliation", *, resent: bool) -> None:
    held = f"{count_text(result.records, 'record')} and {count_text(result.checkpoints, 'checkpoint')}"
    print(plain(f"{result.sink} {'matches' if result.ok else 'DIFFERS from'} {result.log} ({held})."))
    for kind in ("missing", "altered", "foreign"):
        findings = getattr(result, kind)
        print(f"{kind}: {findings.count:,}")
        for finding in findings.listed + [f"and {findings.unlisted:,} more"] * bool(findings.unlisted):
            print(f"  {plain(finding)}")
    for problem in result.unreadable:
        print(f"skipped: {plain(problem)}")
    if result.missing.count and resent:
        print("What was sent is not there yet. Behind a queue, as with S3, try again in a moment.")
    elif result.missing.count:
        print("`maf-audit ship` sends new records, and --resend whatever the sink lacks.")


def _destination(endpoint: str | None, to: str | None, retry_for: float) -> "Destination":
    from maf_audit.export.destinations import Endpoint, Storage
    from maf_audit.export.otlp import read_settings

    if to is None:
        return Endpoint(read_settings("traces", endpoint), retry_for, warn)
    if endpoint is not None:
        fail("Give --to or --endpoint, not both. To ship to both, run the command for each.")
    return Storage(to, retry_for, warn)


class ExportFormat(StrEnum):
    JSONL = "jsonl"
    CLOUDEVENTS = "cloudevents"
    CSV = "csv"


@app.command()
def export(
    log: LogOption = None,
    form: Annotated[
        ExportFormat, typer.Option("--format", case_sensitive=False, help="Only jsonl can be verified.")
    ] = ExportFormat.JSONL,
    since: SinceOption = None,
    until: UntilOption = None,
    checkpoint: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE_OR_FOLDER", help="For a period: checkpoints that its verifier will give."),
    ] = None,
    output: OutputOption = None,
) -> None:
    """Print every record, or one period's, in index order and by default as its exact bytes."""
    from maf_audit.export.period_file import PeriodFile
    from maf_audit.log import restores
    from maf_audit.log.source import StoreSource, note_problem
    from maf_audit.review.period import export_period
    from maf_audit.review.sources import open_source, read_checkpoints

    require_replaceable(output, log)
    period = query(since, until, None)
    is_period = form is ExportFormat.JSONL and bool(period.since or period.until)
    if checkpoint and not is_period:
        fail("--checkpoint goes with the JSON Lines of a period: give --since or --until.")
    given = [one for location in checkpoint or () for one in read_checkpoints(location)]
    problems: list[str] = []
    with failing_on_contradiction(), open_source(log, snapshot=is_period) as source:
        if isinstance(source, PeriodFile) and form is ExportFormat.JSONL:
            fail(f"{source.name} is one period already. Copy it, or export another from the whole log.")
        if is_period:
            watch = partial(progress, label="Reading")
            write_lines(export_period(source, period.since, period.until, given, watch), output)
        else:
            lines = _lines(source, form, period, partial(note_problem, problems))
            write_lines(progress(lines, "Exporting") if output or not sys.stdout.isatty() else lines, output)
        problems += source.problems
        if isinstance(source, StoreSource):
            restore = restores.unrecorded(source.store)
            if restore and restore.seen:
                problems.append(restore.text)
            elif restore:
                warn(restore.text)
    if problems:
        fail("\n".join([*problems, "The export may be incomplete. Run `maf-audit verify`."]), CHECK_FAILED)


def _lines(source: Source, form: ExportFormat, period: Query, report: Report) -> Iterator[bytes]:
    from maf_audit.export.formats import cloud_events, csv_rows, in_sequence, json_lines
    from maf_audit.review.sources import within_period

    period = within_period(source, period)
    if period.since or period.until:
        entries = source.find(period)
    else:
        entries = in_sequence(source.entries(), report)
    if form is ExportFormat.CLOUDEVENTS:
        key = source.key()
        return cloud_events(entries, report, key.name if key else "maf-audit")
    return (csv_rows if form is ExportFormat.CSV else json_lines)(entries, report)


def _config_folder() -> Path:
    """A wheel has it inside the package, and a checkout at its top."""
    package = Path(__file__).resolve().parents[1]
    packed = package / "collector-config"
    if packed.is_dir():
        return packed
    return package.parents[1] / "collector-config"


@app.command()
def collector_config(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="The config to print, such as collector.yaml.")
    ] = None,
    path: Annotated[
        bool, typer.Option("--path", help="Print where the config is or, with no NAME, their folder.")
    ] = False,
) -> None:
    """List the configs for the OpenTelemetry Collector, or print one."""
    folder = _config_folder()
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*.*") if file.is_file()}
    names = "\n".join(sorted(files, key=lambda name: ("/" in name, name)))
    if name is None:
        print(folder if path else names)
        return
    file = files.get(name) or files.get(f"{name}.yaml")
    if file is None:
        fail(f"There is no config named {name}. These are:\n{names}")
    if path:
        print(file)
    else:
        sys.stdout.write(file.read_text(encoding="utf-8"))
