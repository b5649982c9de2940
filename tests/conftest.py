import gc
import os
import signal

import pytest
from opentelemetry import trace

pytest_plugins = [f"tests.support.{name}" for name in ("fixtures", "marking", "stores", "bank", "logs")]

if os.name != "posix":
    collect_ignore = ["faults"]  # they strike with signals, forks and resource limits


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would each command that a test stops with it."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that the tests have imported


@pytest.fixture(autouse=True)
def no_certificates_are_loaded(request, monkeypatch):
    """Each new HTTP client would spend 0.1 s on the system's, which only a test with the network can use."""
    if not request.node.get_closest_marker("server"):
        monkeypatch.delenv("SSL_CERT_FILE", raising=False)
        monkeypatch.setenv("SSL_CERT_DIR", str(request.config.rootpath / "tests"))


@pytest.fixture(autouse=True, scope="session")
def no_width_is_inherited():
    """Tables wrap to COLUMNS, which readline sets in the process that starts the workers."""
    os.environ.pop("COLUMNS", None)
    os.unsetenv("COLUMNS")  # in this process, readline goes round os.environ


@pytest.fixture(autouse=True)
def no_global_tracer_provider_is_left():
    """It would add MAF's own spans to every later test."""
    before = trace.get_tracer_provider()
    yield
    assert trace.get_tracer_provider() is before
