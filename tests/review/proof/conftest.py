import pytest

from tests.review.proof.logs import Log
from tests.support.stores import new_schema


@pytest.fixture(autouse=True)
def _no_ambient_settings(isolated):
    pass


@pytest.fixture
def sqlite_log(tmp_path):
    return Log(tmp_path / "audit.db", tmp_path)


@pytest.fixture(params=["sqlite", "postgres"])
def log(request, tmp_path):
    """An empty log in each store."""
    if request.param == "sqlite":
        return Log(tmp_path / "audit.db", tmp_path)
    return Log(new_schema(request.getfixturevalue("postgres")), tmp_path)
