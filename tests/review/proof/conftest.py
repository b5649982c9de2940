import pytest

from tests.review.proof.logs import Log


@pytest.fixture(autouse=True)
def _no_ambient_settings(monkeypatch, tmp_path):
    for name in ("MAF_AUDIT_LOG", "MAF_AUDIT_KEYS", "MAF_AUDIT_KEY_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sqlite_log(tmp_path):
    return Log(tmp_path / "audit.db", tmp_path)


@pytest.fixture(params=["sqlite", "postgres"])
def log(request, tmp_path):
    """An empty log in each store."""
    if request.param == "sqlite":
        return Log(tmp_path / "audit.db", tmp_path)
    return Log(request.getfixturevalue("postgres_url"), tmp_path)
