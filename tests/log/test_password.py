"""A password that comes from a function, on a server that demands one."""

import secrets

import psycopg
import pytest

from maf_audit import AuditError, AuditLog
from tests.support.cli import maf_audit
from tests.support.stores import records


class Role:
    """A login of its own, whose URL has no password."""

    def __init__(self, postgres, owner_url):
        self.name, self._owner_url = f"worker_{secrets.token_hex(4)}", owner_url
        self.url = owner_url.replace(f"audit:{postgres.password}@", f"{self.name}@")
        self._execute(f"CREATE ROLE {self.name} LOGIN SUPERUSER")
        self.renew()

    def renew(self):
        """The old password stops working, and its connections end."""
        self.password = f"{secrets.token_urlsafe(1500)} '@\\"  # as long as an Entra ID token
        self._execute(f"ALTER ROLE {self.name} PASSWORD $${self.password}$$")
        self._execute(
            f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = '{self.name}'"
        )

    def _execute(self, sql):
        with psycopg.connect(self._owner_url, autocommit=True) as connection:
            connection.execute(sql)


@pytest.fixture
def role(postgres, postgres_url, isolated, monkeypatch):
    monkeypatch.delenv("PGPASSWORD", raising=False)
    return Role(postgres, postgres_url)


def test_each_new_connection_asks_again_and_outlasts_a_failure(role, postgres_url):
    given, faults = [], []

    def password():
        if faults:
            raise faults.pop()
        given.append(role.password)
        return role.password

    with AuditLog(role.url, password=password) as log:
        log.log("first")
        log.log("second")
        assert len(given) == 1
        role.renew()
        faults.append(ConnectionError("the token service is away"))
        log.log("third")

    assert (len(set(given)), faults) == (2, [])
    assert [record.event for record in records(postgres_url)] == ["first", "second", "third"]


def refuse():
    raise PermissionError("hunter2")


@pytest.mark.parametrize(
    ("password", "cause"),
    [
        (None, "no password supplied"),
        (lambda: "hunter2", "password authentication failed"),
        (refuse, "the password function raised PermissionError"),
        (lambda: ("hunter2", 0), "returned tuple, not str"),
    ],
)
def test_a_failure_is_named_and_no_secret_is_shown(role, password, cause):
    with pytest.raises(AuditError, match=cause) as caught:
        AuditLog(role.url, password=password, timeout=1)

    assert "hunter2" not in str(caught.value)


def test_a_command_reads_the_password_file_anew(role, isolated, monkeypatch):
    AuditLog(role.url, password=lambda: role.password).close()
    (file := isolated / "pgpass").touch(0o600)
    monkeypatch.setenv("PGPASSFILE", str(file))
    for _ in range(2):
        role.renew()
        assert maf_audit("export", "--log", role.url).code == 2
        file.write_text("*:*:*:*:" + role.password.replace("\\", "\\\\"))
        assert maf_audit("export", "--log", role.url).code == 0


def test_a_password_that_would_go_unused_is_refused(isolated):
    with pytest.raises(AuditError, match="postgresql://"):
        AuditLog("audit.db", password=lambda: "token")
    with pytest.raises(TypeError, match="must be a function"):
        AuditLog("audit.db", password="token")

    assert list(isolated.iterdir()) == []
