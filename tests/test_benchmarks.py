"""The benchmarks still run. Each checks that it did its work; their figures are no test."""

import subprocess
import sys

import pytest

from benchmarks.__main__ import PARTS


@pytest.mark.slow
def test_each_part_prints_a_table(pytestconfig):
    command = [sys.executable, "-m", "benchmarks", "--tiny", "--alone"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ["| --- |" in part for part in done.stdout.split("\n## ")[1:]] == [True] * len(PARTS)
