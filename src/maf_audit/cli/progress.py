"""A progress bar for long commands. It shows on standard error, and only on a terminal."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """`items`, counted as they pass. The bar is wiped at the end."""
    return _shown(items, label, total) if sys.stderr.isatty() else iter(items)


def _shown(items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    count = "{task.completed:,.0f}" + (f" of {total:,}" if total else "")
    columns = "{task.description}", BarColumn(), count, TimeElapsedColumn()
    # Standard output is left alone: it may be carrying the records.
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, total=total, description=label)
