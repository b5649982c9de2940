"""`forget` on PostgreSQL: what keeps old bytes is named, and workers do not wait for others' values."""

import os
from contextlib import closing

import psycopg
import pytest

from maf_audit.cli import admin
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, Host
from maf_audit.evidence.site import untraced
from maf_audit.log import postgres_scrub, sealed
from maf_audit.log.change import Change, Erase
from maf_audit.log.journal import Journal
from maf_audit.log.postgres_scrub import Scrubber
from maf_audit.log.store import read_store
from tests.support.cli import maf_audit
from tests.support.servers import Postgres, wait_for
from tests.support.servers.pgbouncer import PgBouncer
from tests.support.servers.postgres import Standby

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def primary():
    """One of its own, since a standby's reader holds back every database."""
    with Postgres("--max_prepared_transactions=1") as server:
        yield server


class Vault:
    def __init__(self, url, journal):
        self.url, self.journal = url, journal

    def add(self, user, count=1, size=100):
        rows = []
        for _ in range(count):
            record = untraced(Event.TOOL_DENIED, Facts(host=Host("host", user=user), gaps={}))
            record, made = sealed.seal(self.journal.keys, record, {"x": b"1" * size})
            self.journal.queue(Change([record], made))
            rows += made
        self.journal.flush()
        return rows

    def forget(self, url=None):
        return maf_audit("forget", "--user", "anna", "--actor", "ops", "--log", url or self.url)

    def sql(self, statement):
        with psycopg.connect(self.url, autocommit=True) as server:
            cursor = server.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def values(self):
        return dict(self.sql("SELECT key, body FROM maf_audit_sealed"))

    def on_disk(self, rows):
        """Which of `rows` are in any file of the database."""
        self.sql("CHECKPOINT")
        files = self.sql(
            "SELECT pg_read_binary_file(folder || name, 0, 1e9::int, true) FROM pg_database,"
            " concat('base/', oid, '/') AS folder, pg_ls_dir(folder) AS name"
            " WHERE datname = current_database()"
        )
        stored = b"".join(content or b"" for (content,) in files)
        return [row.body[100:116] in stored for row in rows]


@pytest.fixture
def vault(primary, isolated):
    with closing(Journal(url := primary.new_database())) as journal:
        yield Vault(url, journal)


@pytest.fixture
def large(vault, monkeypatch):
    monkeypatch.setattr(postgres_scrub, "SMALL_TABLE", 0)
    monkeypatch.setattr(postgres_scrub, "STEP", 30_000)
    return vault


def refused_then_finished(vault, rows, cause, release, monkeypatch):
    with monkeypatch.context() as impatient:
        impatient.setattr(admin, "_SCRUB_SECONDS", 1)
        first = vault.forget()
    assert (first.code, cause in first.err, vault.on_disk(rows)) == (2, True, [True])
    release()
    assert (vault.forget().code, vault.on_disk(rows)) == (0, [False])


@pytest.mark.parametrize("slot", ["", "replica"])
def test_a_reader_on_a_standby_is_named(vault, primary, slot, monkeypatch):
    rows = vault.add("anna")
    if slot:
        vault.sql(f"SELECT pg_create_physical_replication_slot('{slot}')")
    held = "SELECT backend_xmin FROM pg_stat_replication UNION ALL SELECT xmin FROM pg_replication_slots"
    with Standby(primary, "--max_prepared_transactions=1", f"--primary_slot_name={slot}") as standby:
        reader = psycopg.connect(vault.url.replace(f":{primary.port}/", f":{standby.port}/"))
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        reader.execute("SELECT 1")
        wait_for(lambda: any(xmin for (xmin,) in vault.sql(held)))
        refused_then_finished(vault, rows, "standby", reader.close, monkeypatch)
    if slot:
        wait_for(lambda: vault.sql("SELECT active FROM pg_replication_slots") == [(False,)])
        vault.sql(f"SELECT pg_drop_replication_slot('{slot}')")


def test_a_prepared_transaction_is_named(vault, monkeypatch):
    rows = vault.add("anna")
    vault.sql("BEGIN; CREATE TABLE other (); PREPARE TRANSACTION 'half'")
    refused_then_finished(
        vault, rows, "prepared transaction half", lambda: vault.sql("ROLLBACK PREPARED 'half'"), monkeypatch
    )


def test_a_writer_in_another_database_is_named(vault, primary, monkeypatch):
    rows = vault.add("anna")
    writer = psycopg.connect(primary.url("postgres"))
    writer.execute("SELECT pg_current_xact_id()")
    refused_then_finished(vault, rows, f"process {writer.info.backend_pid}", writer.close, monkeypatch)


def before_the_rewrite(monkeypatch, action):
    rewrite = Scrubber._rewrite
    monkeypatch.setattr(Scrubber, "_rewrite", lambda self: (action(), rewrite(self)))


def test_others_values_are_out_of_the_locked_rewrite_and_in_use_throughout(large, monkeypatch):
    annas = large.add("anna", 3) + large.add("anna", 3, 9000)
    bens = large.add("ben", 30) + large.add("ben", 20, 9000) + large.add("ben", 1, 90_000)

    def work():
        assert large.sql("SELECT count(*) FROM ONLY maf_audit_sealed") == [(0,)]
        with read_store(large.url) as store:
            assert store.row("maf_audit_sealed", bens[0].key) == bens[0].body
        large.journal.write_blocking(Change(effects=[Erase(bens.pop().key)]))
        bens.extend(large.add("ben"))
        assert "another `forget`" in large.forget().err

    before_the_rewrite(monkeypatch, work)

    assert large.forget().code == 0
    assert large.values() == {row.key: row.body for row in bens}
    assert large.on_disk([*annas, bens[0], bens[40]]) == [False] * 6 + [True] * 2
    assert large.sql("SELECT to_regclass('maf_audit_sealed_aside')") == [(None,)]


def test_an_interrupted_rewrite_loses_nothing_and_the_next_finishes_it(large, primary, monkeypatch):
    bens, annas = large.add("ben", 5, 9000), large.add("anna")
    with monkeypatch.context() as interrupted:
        before_the_rewrite(interrupted, lambda: os.close(-1))
        assert large.forget().code == 2
    assert large.values() == {row.key: row.body for row in bens}
    large.sql("CREATE ROLE worker; GRANT SELECT, DELETE ON maf_audit_sealed TO worker")
    with psycopg.connect(large.url, options="-c role=worker") as worker:
        assert worker.execute("DELETE FROM maf_audit_sealed WHERE key = %s", [bens.pop().key]).rowcount == 1

    with PgBouncer(primary) as pooler:
        assert large.forget(pooler.route(large.url)).code == 0

    assert (large.values(), large.on_disk(annas)) == ({row.key: row.body for row in bens}, [False])
    assert large.sql("SELECT to_regclass('maf_audit_sealed_aside')") == [(None,)]
