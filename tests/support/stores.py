"""Running one test against both stores."""

import secrets
from contextlib import contextmanager

import psycopg
import pytest

from maf_audit.evidence.record import decode
from maf_audit.log.drivers import open_database
from maf_audit.log.store import read_store
from maf_audit.review.sources import open_source
from maf_audit.review.verify import verify


@pytest.fixture
def isolated(tmp_path, monkeypatch):
    """An empty working folder, which is where PostgreSQL's keys go, and no settings of the caller's."""
    monkeypatch.chdir(tmp_path)
    for name in ("LOG", "KEYS", "KEY_FILE", "CREATE", "POLICY", "MODE"):
        monkeypatch.delenv(f"MAF_AUDIT_{name}", raising=False)
    return tmp_path


@pytest.fixture(params=["sqlite", "postgres"])
def any_store(request, isolated):
    """The location of a log that does not exist yet."""
    if request.param == "postgres":
        return new_schema(request.getfixturevalue("postgres"))
    return str(isolated / "audit.db")


def new_schema(postgres):
    """The URL of an empty schema, which is much quicker to make and to delete than a database."""
    name, url = f"test_{secrets.token_hex(6)}", postgres.start().url("postgres")
    with psycopg.connect(url) as admin:
        admin.execute(f"CREATE SCHEMA {name}")
    return f"{url}?options=-csearch_path%3D{name}"


def bodies(location):
    with read_store(location) as store:
        return [body for _, body in store.rows("body")]


def records(location):
    return [decode(body) for body in bodies(location)]


def verified(location):
    with open_source(location) as source:
        result = verify(source)
    assert result.findings == []
    return result


@contextmanager
def write_lock(location):
    """Hold the log's write lock, and yield the database, as an operator's own SQL session would."""
    database = open_database(location, "write", 10)
    try:
        with database.writing():
            yield database
    finally:
        database.disconnect()
