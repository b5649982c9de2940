"""The README and the docs: their code runs, and their links lead somewhere."""

import contextlib
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from maf_audit import AuditLog, Governance
from tests.support.cli import demo

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL = [ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [README, *MANUAL]
WALKTHROUGH = ROOT / "docs/walkthrough.md"
"""It needs servers, and has a test of its own."""
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def code(page):
    blocks = FENCE.findall(page.read_text(encoding="utf-8"))
    return [(language, text) for language, text in blocks if language in ("python", "sh")]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def after_the_demo(tmp_path_factory):
    """A folder in which `maf-audit demo` has run."""
    folder = tmp_path_factory.mktemp("demo")
    env = {name: value for name, value in os.environ.items() if not name.startswith("MAF_AUDIT_")}
    with contextlib.chdir(folder):
        assert demo(env=env).code == 0
    return folder


@pytest.mark.parametrize(
    "page",
    [
        README,
        *(
            pytest.param(page, marks=pytest.mark.slow)
            for page in MANUAL
            if code(page) and page != WALKTHROUGH
        ),
    ],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_the_code_runs_in_order_after_the_demo(page, after_the_demo, isolated, monkeypatch):
    """A `console` block needs a server or a checkout, and has its test elsewhere."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    shutil.copytree(after_the_demo, isolated, dirs_exist_ok=True)
    program = [
        text
        if language == "python"
        else f"import subprocess; subprocess.run(['bash', '-euo', 'pipefail', '-c', {text!r}], check=True)"
        for language, text in code(page)
    ]
    Path("page.py").write_text("\n".join(program), encoding="utf-8")
    done = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_each_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_leads_to_every_page():
    readme = prose(README)
    assert [page.name for page in MANUAL if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("kind", [Governance, AuditLog])
def test_the_settings_page_has_every_argument_and_its_default(kind):
    table = prose(ROOT / "docs/reference/settings.md").split(f"## {kind.__name__}\n")[1].split("\n\n|")[1]
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", table, re.MULTILINE)
    listed = {name: default for names, default in rows for name in re.findall(r"`(\w+)`", names)}
    parameters = inspect.signature(kind).parameters

    assert listed.keys() == parameters.keys()
    for name, parameter in parameters.items():
        if isinstance(parameter.default, str | int):
            assert listed[name] == f"`{parameter.default!r}`".replace("'", '"')
