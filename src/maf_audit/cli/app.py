"""What the commands share: the application, common options, exit codes, colours and progress bars."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, NoReturn, TypeVar

import msgspec
import typer

from maf_audit.evidence.durations import duration
from maf_audit.evidence.identity import require_name
from maf_audit.evidence.stamps import timestamp
from maf_audit.evidence.words import plain as plain
from maf_audit.log.signing import Contradiction
from maf_audit.log.source import Query, Source
from maf_audit.review.sources import lookup_value

T = TypeVar("T")

CHECK_FAILED = 1
"""The evidence fails a check, or nothing was found."""
BAD_CALL = 2
CLOSED_PIPE = 141
"""What a shell reports of a program that SIGPIPE ended."""

app = typer.Typer(
    name="maf-audit",
    help="Read, check and export the audit log of agents governed by maf-audit.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they would print local variables, keys among them
)

LogOption = Annotated[
    str | None,
    typer.Option(
        "--log",
        metavar="PATH_OR_URL",
        help="The audit log. Default: MAF_AUDIT_LOG, else .maf-audit/audit.db.",
        show_default=False,
    ),
]
SessionOption = Annotated[str | None, typer.Option(metavar="ID", help="Only this session.")]
ToolOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only calls of this tool.")]
UserOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's.")]
AgentOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent's, by name or ID.")]
TenantOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant's.")]
SinceOption = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="From this time: 2026-03-01, 2026-03-01T09:30 (UTC), or 2h or 7d ago."),
]
UntilOption = Annotated[str | None, typer.Option(metavar="TIME", help="Up to, not including, this time.")]

_STYLES = {"good": "green", "bad": "red", "warning": "yellow", "neutral": "none"}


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


def warn(message: str) -> None:
    print(plain(message), file=sys.stderr)


def fail(message: object, code: int = BAD_CALL) -> NoReturn:
    for line in str(message).split("\n"):
        warn(line)
    raise SystemExit(code)


@contextmanager
def failing_on_contradiction() -> Iterator[None]:
    """A log that cannot bear out what is asked of it is a failed check, not a bad call."""
    try:
        yield
    except Contradiction as error:
        fail(error, CHECK_FAILED)


def query(since: str | None, until: str | None, session: str | None, **equal: str | None) -> Query:
    start, end = _time("--since", since), _time("--until", until)
    if start and end and start >= end:
        fail("--until must be later than --since. A date alone means the start of that day.")
    columns = {"session_id": None if session is None else lookup_value(session), **equal}
    return Query(
        equal={k: value for k, value in columns.items() if value is not None}, since=start, until=end
    )


def whose(user: str | None, agent: str | None, tenant: str | None) -> dict[str, str]:
    given = {"user": user, "agent": agent, "tenant": tenant}
    for field, name in given.items():
        if name is not None and not name.strip():  # likely a variable that a script did not fill
            fail(f"--{field} is empty.")
    return {field: name for field, name in given.items() if name is not None}


def _time(option: str, text: str | None) -> str | None:
    if text is None:
        return None
    try:
        ago = duration(text)
        if ago is not None:
            return timestamp(datetime.now(UTC) - ago)
        moment = datetime.fromisoformat(text.strip())
        return timestamp(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
    except (ValueError, OverflowError):
        fail(f"{option} takes a time such as 2026-03-01, 2026-03-01T09:30+01:00 or 2h, not {text[:60]!r}.")


def painter() -> Callable[[str, str], str]:
    """Makes text safe to print, and on a terminal gives it a tone's colour, or `bold` or `dim`."""
    from rich.console import Console
    from rich.style import Style

    console = Console()
    if console.color_system is None or console.no_color or console.legacy_windows:
        return lambda text, _: plain(text)
    return lambda text, tone: Style.parse(_STYLES.get(tone, tone)).render(plain(text))


def json_text(value: object, indent: int = 0) -> str:
    """JSON in ASCII, which is safe on a terminal. A `msgspec.Raw` keeps the digits of its numbers."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=indent).decode(errors="replace")
    return re.sub(r"[^\x00-\x7e]+", lambda match: json.dumps(match[0])[1:-1], text)


def end_on_problems(source: Source) -> None:
    if source.problems:
        fail("\n".join(["This may be incomplete or untrue:", *source.problems]), CHECK_FAILED)


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """`items`, counted as they pass in a bar on standard error, if that is a terminal."""
    if sys.stderr.isatty():
        return _shown(items, label, total)
    return iter(items)


def _shown(items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    count = "{task.completed:,.0f}" + (f" of {total:,}" if total else "")
    columns = "{task.description}", BarColumn(), count, TimeElapsedColumn()
    # Standard output is left alone: it may be carrying the records.
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, total=total, description=label)
