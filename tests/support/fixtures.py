"""Pytest fixtures for the test servers. A test that stops a shared server starts it again."""

import pytest

from tests.support.servers import Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """An empty database on the shared server."""
    return postgres.start().new_database()
