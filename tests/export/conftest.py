import os

import pytest

from tests.export.logs import Log
from tests.export.receiver import Receiver


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    """No setting of the caller may send a test's traffic elsewhere."""
    for name in list(os.environ):
        if name.startswith(("OTEL_", "MAF_AUDIT_")):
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
