"""Real servers for tests, each on free loopback ports."""

from tests.support.process import free_address, wait_for
from tests.support.servers.azurite import Azurite
from tests.support.servers.collector import Collector
from tests.support.servers.jaeger import Jaeger
from tests.support.servers.postgres import Postgres
from tests.support.servers.prometheus import Prometheus
from tests.support.servers.s3 import S3
from tests.support.servers.witness import LiteWitness

__all__ = [
    "S3",
    "Azurite",
    "Collector",
    "Jaeger",
    "LiteWitness",
    "Postgres",
    "Prometheus",
    "free_address",
    "wait_for",
]
