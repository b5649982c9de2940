"""Each released commit, installed apart, for what must work beside it or is measured against it."""

import shutil
import sys
from pathlib import Path

from tests.support import programs

COMMITS = {1: "dfd5797", 2: "0c9bda8"}
"""By the format that each writes."""
_ROOT = Path(__file__).parents[2]


def python(form):
    """An interpreter of this one's version that has the release and its own dependencies."""
    commit = COMMITS[form]

    def fill(folder):
        uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
        source = folder / "source"
        source.mkdir()
        programs.install("git", "archive", "--output", folder / "source.tar", commit, cwd=_ROOT)
        programs.install("tar", "xf", folder / "source.tar", cwd=source)
        programs.install(uv, "venv", "--python", Path(sys.executable).resolve(), folder / "env")
        target = ["--python", folder / "env/bin/python"]
        programs.install(uv, "pip", "install", *target, f"{source}[postgres]", cwd=folder)

    return programs.cached(f"release-{commit}-{sys.implementation.cache_tag}", fill) / "env/bin/python"
