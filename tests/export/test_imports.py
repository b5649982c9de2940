"""An auditor's commands start fast, and need none of what an agent needs."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys
from maf_audit.cli import main
try:
    main()
finally:
    heavy = "agent_framework", "cel", "cel_expr_python", "opentelemetry.sdk", "grpc"
    print("loaded:", *(name for name in heavy if name in sys.modules), file=sys.stderr)
"""


@pytest.mark.parametrize("kind", ["log", "export", "sink"])
def test_reading_and_exporting_load_neither_maf_nor_cel_nor_the_sdk(sample, tmp_path, kind):
    (tmp_path / "export").write_text(sample.export)
    (tmp_path / "sink").write_bytes(b"".join(sample.lines))
    arguments = "export", "--format", "csv", "--log", sample.log if kind == "log" else tmp_path / kind

    result = subprocess.run([sys.executable, "-c", PROGRAM, *arguments], capture_output=True, text=True)

    assert (result.returncode, result.stderr, len(result.stdout.splitlines())) == (0, "loaded:\n", 13)
