"""`calls --where` beside `verify`: records read each second, and the peak memory of the process."""

import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from io import StringIO
from statistics import median
from tempfile import TemporaryFile

from benchmarks.measure import MIB, apart, interleaved, peak_memory, require, seconds, table

WHERE = {"no call": "arguments.amount > 10000", "every call": "arguments.amount > 10"}


def run(folder, *, tiny, alone):
    from benchmarks.logs import RUN, log_of  # not above, or the measured processes would hold MAF too

    size = 2000 if tiny else 1_000_000
    path = log_of(folder, size, recording=True)[0]
    contenders = {"`verify`": partial(apart, _command, ["verify", "--log", path], None)}
    for (name, where), rows in zip(WHERE.items(), (0, size // RUN), strict=True):
        command = ["calls", "--log", path, "--where", where, "--format", "csv"]
        contenders[f"`calls --where`, matching {name}"] = partial(apart, _command, command, rows)
    results = interleaved(contenders, 1 if tiny else 3)
    rates = {name: size / median(time for time, _ in samples) for name, samples in results.items()}
    peaks = {name: max(peak for _, peak in samples) // MIB for name, samples in results.items()}
    rows = [
        [name, f"{rate:,.0f}", f"{rate / rates['`verify`']:.2f}", peaks[name]] for name, rate in rates.items()
    ]
    table(["Command", "Records a second", "Share of `verify`'s rate", "Peak MiB"], rows)


def command_output(arguments):
    """The seconds that it takes, the start of its output, how many lines that has, and its errors."""
    from maf_audit.cli import main

    def command():
        with suppress(SystemExit):
            main()

    sys.argv = ["maf-audit", *map(str, arguments)]
    with (
        TemporaryFile("w+", encoding="utf-8") as out,
        redirect_stdout(out),
        redirect_stderr(StringIO()) as err,
    ):
        taken = seconds(command)
        out.seek(0)
        start = out.read(4096)
        lines = start.count("\n") + sum(line.endswith("\n") for line in out)
    return taken, start, lines, err.getvalue()


def _command(arguments, rows):
    taken, first, lines, errors = command_output(arguments)
    if rows is None:
        require(first.startswith("VERIFIED"), "the log does not verify")
    else:
        decided = errors.startswith("UNPROVEN") and "undecided" not in errors
        require(decided and lines - 1 == rows, f"it listed {lines - 1:,} calls: {errors}")
    return taken, peak_memory()
