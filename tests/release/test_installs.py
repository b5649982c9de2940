"""The package as users get it: in an environment of its own, on each Python, MAF and SDK that we claim."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support import programs
from tests.support.stores import records

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OLDEST = [
    each.replace(">=", "==")
    for each in PROJECT["dependencies"]
    if each.startswith(("agent-framework-core>=", "opentelemetry-sdk>="))
]
UV = shutil.which("uv", path=Path(sys.executable).parent) or "uv"

# The Python, how maf-audit is installed, and what is installed with it.
INSTALLS = {
    "oldest": ("3.11", "wheel", OLDEST),
    "newest": ("3.13", "git", []),
    "meta": ("3.11", "wheel", ["agent-framework"]),
}

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    programs.install(UV, "build", "--out-dir", folder, ROOT)
    [wheel], [sdist] = folder.glob("*.whl"), folder.glob("*.tar.gz")
    programs.install("tar", "xf", sdist, cwd=folder)
    clone = folder / sdist.name.removesuffix(".tar.gz")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Release"]):
        programs.install(*git, *step, cwd=clone)
    return {"wheel": wheel, "git": f"git+{clone.as_uri()}"}


class Environment:
    def __init__(self, folder, version):
        self.bin = folder / "bin"
        programs.install(UV, "venv", "--python", programs.python(version), folder)

    def install(self, *requirements):
        programs.install(UV, "pip", "install", "--python", self.bin / "python", *requirements, cwd="/")

    def run(self, program, *arguments, code=0):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run([self.bin / program, *arguments], capture_output=True, text=True, env=env)
        assert done.returncode == code, done.stdout[-8000:] + done.stderr[-8000:]
        return done.stdout + done.stderr


@pytest.fixture(scope="module", params=INSTALLS)
def installed(request, sources, tmp_path_factory):
    version, source, others = INSTALLS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    environment = Environment(folder, version)
    environment.install(sources[source], *others)
    yield environment
    shutil.rmtree(folder)


def test_the_command_works_outside_the_checkout(installed, isolated):
    assert installed.run("maf-audit", "--version") == f"maf-audit {PROJECT['version']}\n"
    assert "Verified" in installed.run("maf-audit", "demo")
    config = installed.run("maf-audit", "collector-config", "collector")
    assert config == (ROOT / "collector-config/collector.yaml").read_text()
    package = Path(installed.run("python", "-c", "import maf_audit; print(*maf_audit.__path__)").strip())
    assert (package / "py.typed").exists() and not package.is_relative_to(ROOT)


def test_a_missing_extra_prints_its_install_command(sources, isolated):
    installed = Environment(isolated / "bare", "3.11")  # other tests add packages to the shared ones
    installed.install(sources["wheel"], *OLDEST)
    installed.run("maf-audit", "demo")
    for extra, arguments in {
        "report": ["report", "--output", "report.html"],
        "inbox": ["inbox", "--demo"],
        "postgres": ["verify", "--log", "postgresql://127.0.0.1:1/audit"],
        "s3": ["reconcile", "s3://audit/spans"],
    }.items():
        assert f'pip install ".[{extra}]"' in installed.run("maf-audit", *arguments, code=2)
    for extra, module in {"acs": "policy.acs", "agt": "export.agt"}.items():
        assert f'pip install ".[{extra}]"' in installed.run(
            "python", "-c", f"import maf_audit.{module}", code=1
        )


@pytest.mark.parametrize("installed", ["oldest"], indirect=True)
def test_spans_reach_the_providers_that_maf_configures(installed, isolated):
    """MAF's `configure_otel_providers` fails on SDK 1.46, so only an older one can show this."""
    python, app = installed.bin / "python", ROOT / "tests/instrumentor/app.py"
    printed = installed.run("opentelemetry-instrument", python, app, "--configure-otel-providers")
    spans = json.loads(re.search(r"^\{.*", printed, re.MULTILINE)[0])
    log = records(".maf-audit/audit.db")[1:]
    assert [record.event for record in log].count("tool.completed") == 4
    assert {record.span_id: record.span.name for record in log}.items() <= spans.items()
    assert {record.service for record in log} == {"shop"}


MIDDLEWARE_TESTS = (
    *(f"gate/test_{name}.py" for name in ("caller", "decisions", "host", "recording", "resuming", "secrecy")),
    *(f"maf/test_{name}.py" for name in ("approval_batches", "approval_origins", "arguments", "endings")),
    *(f"maf/test_{name}.py" for name in ("every_call", "fides", "ids", "routes")),
    *("gate/test_waiting.py", "maf/test_named_answers.py", "maf/test_result_marks.py"),
    *(f"state/approvals/test_{name}.py" for name in ("answering_later", "approvals", "votes")),
)
"""Those that meet MAF's own loop, and need none of its optional packages."""


@pytest.mark.parametrize("installed", ["oldest", "newest"], indirect=True)
def test_the_middleware_keeps_its_promises_there(installed, isolated):
    installed.install(
        "hypothesis", "obstore", "psycopg[binary]", "pytest", "pytest-asyncio", "pytest-timeout"
    )
    tests = [ROOT / "tests" / path for path in MIDDLEWARE_TESTS]
    summary = installed.run("pytest", "-q", "-p", "no:cacheprovider", "-m", "not server", *tests)
    assert re.search(r"^\d+ passed", summary, re.MULTILINE)
