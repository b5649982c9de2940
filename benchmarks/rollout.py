"""`policy draft` and `policy replay` beside `calls --where`: records read each second, and peak memory."""

from functools import partial
from statistics import median

from benchmarks.calls import WHERE, command_output
from benchmarks.measure import MIB, apart, interleaved, peak_memory, require, table

RULES = """\
default: deny
limits: [{id: cap, tools: refund, sum: arguments.amount, window: 24h, max: 1000000000}]
rules:
  - {id: tiny, tools: refund, when: arguments.amount <= 1 && counters.calls < 3, decision: allow}
  - {id: other, tools: refund, when: arguments.amount <= 100, decision: allow}
"""


def run(folder, *, tiny, alone):
    from benchmarks.logs import RUN, log_of  # not above, or the measured processes would hold MAF too

    size = 2000 if tiny else 1_000_000
    path, calls = log_of(folder, size, recording=True)[0], size // RUN
    (rules := folder / "rollout.yaml").write_text(RULES)
    listing = ["calls", "--where", WHERE["every call"], "--format", "csv"]
    commands = {
        "`calls --where`, matching every call": (listing, "refund"),
        "`policy draft`": (["policy", "draft"], f"refund: {calls:,} calls ran"),
        "`policy replay FILE`": (["policy", "replay", rules], f"{calls:,} calls: 0 changed, 0 undecided"),
        "`policy replay`": (
            ["policy", "replay"],
            f"{calls:,} calls: 0 with another decision than the policy gives, 0 ",
        ),
    }
    contenders = {
        name: partial(apart, _measured, [*command, "--log", path], expected)
        for name, (command, expected) in commands.items()
    }
    results = {}
    for name, samples in interleaved(contenders, 1 if tiny else 3).items():
        times, peaks = zip(*samples, strict=True)
        results[name] = median(times), max(peaks)
    baseline = next(iter(results.values()))[0]
    rows = [
        [name, f"{size / time:,.0f}", f"{baseline / time:.2f}", peak // MIB]
        for name, (time, peak) in results.items()
    ]
    table(["Command", "Records a second", "Share of `calls`' rate", "Peak MiB"], rows)


def _measured(arguments, expected):
    taken, start, _, errors = command_output(arguments)
    require(expected in start, f"it printed {start} {errors}")
    return taken, peak_memory()
