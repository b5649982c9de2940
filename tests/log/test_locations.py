"""Naming a log, and what is particular to each database."""

import traceback
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest

from maf_audit import AuditError, AuditLog
from tests.support.process import HOST, free_port
from tests.support.stores import bodies, verified

pytestmark = pytest.mark.usefixtures("isolated")


def refusal_of(location):
    """All that Python would print for the error, without this file's own lines."""
    with pytest.raises(AuditError) as refusal:
        AuditLog(location, timeout=1)
    return "".join(traceback.format_exception(refusal.value))


def setting(log, sql):
    with log._journal._writer._store.database.writing((sql, ())) as [rows]:
        return rows[0][0]


@pytest.mark.parametrize("name", ["new/folder/audit.db", "a b?mode=ro#%41.db", "журнал.db", "x/host=a/log"])
def test_any_file_name_means_that_file(isolated, monkeypatch, name):
    monkeypatch.setenv("MAF_AUDIT_LOG", name + "\n")
    with AuditLog() as log:
        monkeypatch.chdir("/")
        log.log("app.note")
    assert len(bodies(isolated / name)) == 1


def test_a_folder_is_no_log(isolated):
    assert "is a folder" in refusal_of(isolated)


def test_sqlite_flushes_each_commit():
    with AuditLog() as log:
        assert (setting(log, "PRAGMA synchronous"), setting(log, "PRAGMA journal_mode")) == (2, "wal")


@pytest.mark.parametrize(
    "location",
    [
        "postgresql+psycopg://audit:hunter2@{at}/db",
        '"postgresql://audit:hunter2@{at}/db"',
        "postgresql:/audit:hunter2@{at}/db",
        Path("postgresql://audit:hunter2@127.0.0.1/db"),
        "host=127.0.0.1 password = hunter2",
        "host=127.0.0.1 dbname=audit",
        ":memory:",
    ],
    ids=str,
)
def test_a_mistyped_url_does_not_start_a_local_log(isolated, location):
    message = refusal_of(location.format(at=HOST) if isinstance(location, str) else location)
    assert "a file's path or a postgresql:// URL" in message
    assert "hunter2" not in message
    assert list(isolated.iterdir()) == []


@pytest.mark.parametrize(
    "password", ["hunter2", "x@hunter2", "hunter2/x", "12/hunter2", "hunter2%", "%zzhunter2", "%ffhunter2"]
)
def test_no_message_quotes_a_password(postgres, password):
    for port in (postgres.start().port, free_port()):
        assert "hunter2" not in refusal_of(f"postgresql://audit:{password}@{HOST}:{port}/postgres")


def test_a_message_names_the_server_and_the_cause(postgres):
    at = f"{HOST}:{postgres.start().port}"
    wrong = refusal_of(f"postgresql://audit@{at}/postgres?password=hunter2")
    missing = refusal_of(postgres.url("nowhere"))
    assert f"postgresql://{at}/postgres: " in wrong
    assert "password authentication failed" in wrong
    assert 'database "nowhere" does not exist' in missing
    assert "hunter2" not in wrong
    assert postgres.password not in missing


def test_schemas_hold_separate_logs_beside_an_applications_tables(postgres_url):
    with psycopg.connect(postgres_url) as admin:
        admin.execute("CREATE SCHEMA a; CREATE SCHEMA b; CREATE TABLE a.orders (id int)")
    urls = [f"{postgres_url}?options={quote(f'-csearch_path={schema}')}" for schema in "ab"]
    with AuditLog(urls[0]) as one, AuditLog(urls[1]) as other:
        one.log("app.note"), one.log("app.note"), other.log("app.note")
    assert [verified(url).signed for url in urls] == [2, 1]


def test_the_servers_defaults_weaken_nothing(postgres_url):
    options = quote("-csynchronous_commit=off -cdefault_transaction_isolation=serializable")
    with AuditLog(f"{postgres_url}?options={options}") as log:
        assert setting(log, "SHOW synchronous_commit") == "on"
        assert setting(log, "SHOW transaction_isolation") == "read committed"
        with psycopg.connect(postgres_url) as admin:  # a commit in one trip has no BEGIN to set it after
            admin.execute(
                "CREATE FUNCTION flushed() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
                " ASSERT current_setting('synchronous_commit') = 'on'; RETURN NULL; END $$;"
                "CREATE CONSTRAINT TRIGGER flushed AFTER INSERT ON maf_audit_records"
                " INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION flushed()"
            )
        log.log("app.note")
