import os
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.export.logs import Log, bodies, ship
from tests.export.receiver import Receiver
from tests.support.servers import Collector


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    """No setting of the caller may send a test's traffic elsewhere."""
    for name in list(os.environ):
        if name.startswith(("OTEL_", "MAF_AUDIT_", "AWS_", "AZURE_", "GOOGLE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def log(tmp_path):
    made = Log(tmp_path / "log" / "audit.db")
    yield made
    if not made.edited:
        made.close()


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


class Sample(NamedTuple):
    log: Path
    lines: list
    """Three requests, each with two calls and a checkpoint."""
    export: str


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    with Log(tmp_path_factory.mktemp("sample") / "audit.db") as log, Collector() as collector:
        for _ in range(3):
            assert ship(log.calls(2).location, f"http://{collector.http}").code == 0
        lines = (collector.sink / "audit.jsonl").read_bytes().splitlines(keepends=True)
    return Sample(log.location, lines, b"".join(body + b"\n" for body in bodies(log.location)).decode())
