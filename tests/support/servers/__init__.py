"""Real servers for tests, each on free loopback ports."""

from tests.support.servers.postgres import Postgres
from tests.support.servers.process import free_address, wait_for

__all__ = ["Postgres", "free_address", "wait_for"]
