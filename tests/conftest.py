import pytest
from opentelemetry import trace

pytest_plugins = ["tests.support.fixtures", "tests.support.stores"]


@pytest.fixture(autouse=True)
def no_global_tracer_provider_is_left():
    """It would add MAF's own spans to every later test."""
    before = trace.get_tracer_provider()
    yield
    assert trace.get_tracer_provider() is before
