"""`maf-audit collector-config`: the Collector's configs, which come with the package."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from maf_audit.cli.app import app, fail


def _folder() -> Path:
    """A wheel has it inside the package, and a checkout at its top."""
    package = Path(__file__).resolve().parents[1]
    packed = package / "collector-config"
    return packed if packed.is_dir() else package.parents[1] / "collector-config"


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
    folder = _folder()
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*.*") if file.is_file()}
    names = "\n".join(sorted(files, key=lambda name: ("/" in name, name)))
    if name is None:
        print(folder if path else names)
    elif not (file := files.get(name) or files.get(f"{name}.yaml")):
        fail(f"There is no config named {name}. These are:\n{names}")
    elif path:
        print(file)
    else:
        sys.stdout.write(file.read_text(encoding="utf-8"))
