"""Pytest fixtures for the test servers. A test that stops a shared server starts it again."""

import os

import pytest

from tests.support.servers import S3, Azurite, Collector, Jaeger, Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """An empty database on the shared server."""
    return postgres.start().new_database()


@pytest.fixture(scope="session")
def jaeger():
    with Jaeger() as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    with S3() as server:
        yield server


@pytest.fixture
def s3_env(s3, monkeypatch):
    """The shared S3 server, with this process's AWS settings pointing at it."""
    for name in ("AWS_SESSION_TOKEN", "AWS_ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    return s3.start()


@pytest.fixture(scope="session")
def azurite():
    with Azurite() as server:
        yield server


@pytest.fixture
def azurite_env(azurite, monkeypatch):
    """The shared Azurite, with this process's Azure settings pointing at it."""
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        monkeypatch.delenv(name)
    for name, value in azurite.env.items():
        monkeypatch.setenv(name, value)
    return azurite.start()


@pytest.fixture
def collector():
    """The default route with an empty sink and no viewer."""
    with Collector() as server:
        yield server


@pytest.fixture
def collector_to_jaeger(jaeger):
    """The default route with an empty sink, and the shared Jaeger as its viewer."""
    with Collector(viewer=jaeger.otlp) as server:
        yield server
