"""Runs the command through its real entry point."""

import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

from maf_audit.cli import main

COMMAND = (sys.executable, "-c", "from maf_audit.cli import main; main()")
"""Starts it in a process of its own."""


class Output(NamedTuple):
    code: int
    out: str
    err: str


def maf_audit(*arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True), io.StringIO()
    argv = ["maf-audit", *map(str, arguments)]
    with mock.patch.object(sys, "argv", argv), redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as stop:
            return Output(
                stop.code or 0, out.buffer.getvalue().decode(errors="surrogateescape"), err.getvalue()
            )
    raise AssertionError("the command returned without an exit code")


def demo(*arguments, env=None):
    """In a process of its own, since it sets the global tracer provider, which nothing can unset."""
    done = subprocess.run(
        [*COMMAND, "demo", *arguments], env=env, capture_output=True, text=True, timeout=120
    )
    return Output(done.returncode, done.stdout, done.stderr)
