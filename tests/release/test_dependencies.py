"""pyproject.toml declares all that the package imports, and the lock is in step with it."""

import ast
import re
import sys
import tomllib
from importlib import metadata
from importlib.util import find_spec
from itertools import accumulate, chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = SETTINGS["project"]
RUNTIME = [*map(Requirement, chain(PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()))]
DECLARED = [*RUNTIME, *map(Requirement, SETTINGS["dependency-groups"]["dev"])]
LOCK = (ROOT / "requirements-dev.txt").read_text()
PIN = re.compile(r"^([\w.-]+)==(\S+).*((?:\n +#.*)*)", re.MULTILINE)
"""A name, its version, and the comments that say who asked for it."""


def third_party_imports():
    """Each module, with a name that is taken from it or None. Imports inside functions count too."""
    found = set()
    for path in ROOT.glob("src/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                found |= {(alias.name, None) for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found |= {(node.module, alias.name) for alias in node.names}
    ours = {"maf_audit", *sys.stdlib_module_names}
    return {(module, name) for module, name in found if module.split(".")[0] not in ours}


def spec_of(module, name):
    """The outermost package that has a file. Many distributions share a namespace such as `opentelemetry`."""
    paths = accumulate(f"{module}.{name}".split("."), "{}.{}".format)
    return next(spec for spec in map(find_spec, paths) if spec.origin)


def test_each_module_that_the_package_imports_is_declared():
    files = {str(file.locate()) for each in RUNTIME for file in metadata.files(each.name)}
    specs = [spec_of(module, name) for module, name in third_party_imports()]
    assert "agent_framework" in [spec.name for spec in specs]
    assert sorted({spec.name for spec in specs if spec.origin not in files}) == []


def test_the_lock_is_in_step_with_pyproject():
    pins = [(name, version) for name, version, via in PIN.findall(LOCK) if "(pyproject.toml" in via]
    assert {name for name, _ in pins} == {canonicalize_name(each.name) for each in DECLARED}, "run: make lock"
    outdated = [
        f"{name}=={version}"
        for name, version in pins
        for each in DECLARED
        if canonicalize_name(each.name) == name and not each.specifier.contains(version, prereleases=True)
    ]
    assert outdated == [], "run: make lock"


def test_the_lock_holds_the_packages_of_each_chosen_extra():
    locked = {name for name, _, _ in PIN.findall(LOCK)}
    brought = {
        canonicalize_name(needed.name)
        for each in DECLARED
        for needed in map(Requirement, metadata.requires(each.name) or ())
        if needed.marker and any(needed.marker.evaluate({"extra": extra}) for extra in each.extras)
    }
    assert brought and brought <= locked, "run: make lock"


def test_the_lock_names_no_registry():
    assert re.findall(r".*://.*|^-.*", LOCK, re.MULTILINE) == []
