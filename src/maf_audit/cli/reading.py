"""What `explain`, `list` and `report` share: their filters, their colours and their last word."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from maf_audit.cli.app import CHECK_FAILED, fail, plain
from maf_audit.evidence.record import timestamp
from maf_audit.log.source import Query, Source
from maf_audit.review.steps import lookup_value

SessionOption = Annotated[str | None, typer.Option(metavar="ID", help="Only this session.")]
SinceOption = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="From this time: 2026-03-01, 2026-03-01T09:30 (UTC), or 2h or 7d ago."),
]
UntilOption = Annotated[str | None, typer.Option(metavar="TIME", help="Up to, not including, this time.")]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_STYLES = {"good": "green", "bad": "red", "warning": "yellow", "neutral": "none"}


def query(since: str | None, until: str | None, session: str | None, **equal: str | None) -> Query:
    start, end = _time("--since", since), _time("--until", until)
    if start and end and start >= end:
        fail("--until must be later than --since. A date alone means the start of that day.")
    columns = {"session_id": None if session is None else lookup_value(session), **equal}
    return Query(
        equal={k: value for k, value in columns.items() if value is not None}, since=start, until=end
    )


def _time(option: str, text: str | None) -> str | None:
    if text is None:
        return None
    try:
        if ago := re.fullmatch(r"(\d+)([smhdw])", text.strip()):
            return timestamp(datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: int(ago[1])}))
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


def end_on_problems(source: Source) -> None:
    if source.problems:
        fail("\n".join(["This may be incomplete or untrue:", *source.problems]), CHECK_FAILED)
