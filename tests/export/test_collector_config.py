"""`maf-audit collector-config`, from a checkout and from a wheel."""

import os
import subprocess
import zipfile

from hatchling.builders.wheel import WheelBuilder

from tests.support.cli import COMMAND, maf_audit
from tests.support.programs import CONFIGS


def test_every_config_is_listed_and_printed():
    names = maf_audit("collector-config").out.split()

    assert {CONFIGS / name for name in names} == {path for path in CONFIGS.rglob("*") if path.is_file()}
    for name in names:
        assert maf_audit("collector-config", name).out == (CONFIGS / name).read_text()
    assert maf_audit("collector-config", "s3", "--path").out == f"{CONFIGS / 's3.yaml'}\n"


def test_an_unknown_name_gets_the_list():
    result = maf_audit("collector-config", "../pyproject.toml")

    assert (result.code, result.out, "collector.yaml" in result.err) == (2, "", True)


def test_a_wheel_has_its_own_copy(tmp_path):
    (wheel,) = WheelBuilder(str(CONFIGS.parent)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")

    def run(*arguments):
        command = [*COMMAND, "collector-config"]
        env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output([*command, *arguments], env=env, cwd=tmp_path, text=True, timeout=60)

    assert run("--path") == f"{(tmp_path / 'site/maf_audit/collector-config').resolve()}\n"
    assert run() == maf_audit("collector-config").out
