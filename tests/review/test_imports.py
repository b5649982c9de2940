"""A command that only reads a log starts quickly, and works where the framework is broken."""

import subprocess
import sys

import pytest

from tests.support.logs import Log
from tests.support.records import calls

HEAVY = ("agent_framework", "cel", "cel_expr_python", "opentelemetry.sdk")
# One process runs every command, and names the first after which a heavy module is loaded.
SCRIPT = """
import sys
from maf_audit.cli import main

for command in {commands!r}:
    sys.argv = ["maf-audit", *command]
    try:
        main()
    except SystemExit as stop:
        assert stop.code == (command[0] == "approvals"), (command, stop.code)  # none is pending
    assert not (loaded := [name for name in {heavy!r} if name in sys.modules]), (command, loaded)
"""
ANYWHERE = [["verify"], ["list"], ["explain", "call_0"], ["export"]]
REPORT = ["report", "-o", "page.html"]


@pytest.mark.parametrize(
    ("form", "commands"),
    [
        ("database", [REPORT, ["key"], ["approvals"], ["checkpoint"], ["prove", "call_0"]]),
        ("export", [REPORT, ["export", "--format", "csv"], ["export", "--format", "cloudevents"]]),
        ("sink", [REPORT, ["key"]]),
        ("proof", [["key"]]),
    ],
)
def test_reading_loads_neither_the_framework_nor_cel_nor_the_sdk(form, commands, tmp_path, isolated):
    log = Log(tmp_path / "audit.db", tmp_path)
    log.add(calls(2))
    copy = str(log.copy_as(form))
    commands = [[*command, "--log", copy] for command in [*ANYWHERE, *commands]]
    if form != "proof":
        commands.append(["calls", "--log", copy])
    if form == "sink":
        commands.append(["reconcile", copy, "--log", log.location])
    script = SCRIPT.format(commands=commands, heavy=HEAVY)
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_verifier_loads_nothing_that_only_a_policy_or_a_bucket_needs():
    script = "import sys, maf_audit.review.verify; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"yaml", "pydantic.main", "urllib.request"} & set(loaded) == set()
