"""The `maf-audit` command. Each module in this package adds its own subcommands to `app`."""

import io
import pkgutil
import sys
from importlib import import_module, metadata
from typing import Annotated, NoReturn

import typer

from maf_audit.cli.app import CLOSED_PIPE, app, fail
from maf_audit.evidence.errors import MafAuditError

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"maf-audit {metadata.version('maf-audit')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")  # signed notes must survive a redirect
    try:
        _run()
    except BrokenPipeError:
        _end_on_closed_pipe()
    except SystemExit as stop:
        if isinstance(stop.__context__, BrokenPipeError):  # Typer gives it 1, which here means tampering
            _end_on_closed_pipe()
        raise


def _run() -> None:
    try:
        try:
            app()
        finally:
            sys.stdout.flush()  # or its failure would come at exit, as a traceback
    except BrokenPipeError:
        raise
    except (MafAuditError, OSError) as error:
        fail(error)


def _end_on_closed_pipe() -> NoReturn:
    sys.stdout = sys.stderr = io.StringIO()  # Python flushes both at exit, and would fail again
    raise SystemExit(CLOSED_PIPE)
