"""What operators do by accident. In none may a tool run with no start record, or an approval run twice."""

import multiprocessing
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from maf_audit import AuditError, AuditLog
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.site import untraced
from maf_audit.log.change import Change
from maf_audit.log.sqlite import SQLite
from maf_audit.log.store import read_store
from tests.faults import rounds, workers
from tests.faults.ledger import check_promises, orders
from tests.faults.shop import Shop, refused
from tests.support.cli import COMMAND, maf_audit
from tests.support.logs import Log
from tests.support.process import wait_for
from tests.support.stores import records, verified

LOG = "logs/audit.db"
WAL = Path(LOG + "-wal")

linux_only = pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux has the locks that outlast a copy"
)


def write_much(audit, commits):
    """About ten pages a commit, so that a hundred bring a checkpoint."""
    for _ in range(commits):
        audit._journal.write_blocking(Change([untraced("app.note", Facts(reason="x" * 40_000, gaps={}))]))


def abandon(shop):
    with pytest.raises(AuditError):
        shop.audit.close()


@linux_only
@pytest.mark.parametrize("touch", ["copy", "sqlite3"])
def test_a_worker_that_opened_its_own_files_is_still_seen_to_use_them(touch):
    with AuditLog(LOG) as audit:
        audit.log("before")
        if touch == "copy":
            shutil.copytree("logs", "copy")
        else:
            with closing(sqlite3.connect(LOG)) as database:
                database.execute("SELECT * FROM maf_audit_head").fetchall()
        # Whoever takes itself for the last user deletes the side files as it closes.
        another = f"import apsw; db = apsw.Connection({LOG!r}); db.pragma('schema_version'); db.close()"
        subprocess.run([sys.executable, "-c", another], check=True)
        assert WAL.exists()
        audit.log("after")
    assert verified(LOG).signed == 2
    assert not WAL.exists()


@linux_only
def test_workers_that_keep_copying_their_folder_lose_nothing(start, rng):
    fleet = [start(workers.trade_and_copy, LOG, rng.random()) for _ in range(2)]
    wait_for(lambda: orders("sold"))
    for _ in range(rounds(10, 500)):
        with AuditLog(LOG, timeout=30) as visitor:
            visitor.log("app.note")
    wait_for(lambda: orders("sold").total() > 5 and orders("copied").total() > 20)
    Path("stop").touch()
    for worker in fleet:
        worker.join(60)
    assert [worker.exitcode for worker in fleet] == [0, 0]
    check_promises(LOG)


@pytest.mark.parametrize("noticed_at_once", [True, False])
@pytest.mark.parametrize("others_write", [20, 200])
async def test_a_worker_stays_stopped_after_a_restore(any_store, isolated, noticed_at_once, others_write):
    log, shop = Log(any_store, isolated), Shop(any_store)
    order = await shop.ask()
    backup = log.backup()
    await shop.resume(order)
    log.restore(backup)
    if noticed_at_once:
        await refused(shop.resume(order), match="has lost records")
    log.add([untraced("app.note", Facts(gaps={})) for _ in range(others_write)])
    await refused(shop.resume(order), shop.sell(), match="has lost records.*until it is restarted")
    abandon(shop)
    assert (orders("refund"), orders("charge")) == ({order: 1}, {})


async def test_a_worker_stays_stopped_even_if_the_records_come_back(isolated):
    log, shop = Log(LOG, isolated), Shop(LOG)
    old = log.backup()
    await shop.sell()
    shop.audit.checkpoint()
    new = log.backup()
    for state in (old, new):
        log.restore(state)
        await refused(shop.sell(), match="has lost records")
    abandon(shop)


@pytest.mark.parametrize("commits", [0, 130], ids=["small", "checkpointed"])
@pytest.mark.parametrize("accident", [f"cp backup.db {LOG}", f": > {LOG}", f"mv backup.db {LOG}"])
async def test_no_tool_starts_after_the_file_is_overwritten(accident, commits):
    shop = Shop(LOG)
    order = await shop.ask()
    assert maf_audit("backup", "backup.db", "--log", LOG).code == 0
    write_much(shop.audit, commits)
    await shop.resume(order)
    subprocess.run(accident, shell=True, check=True)
    left = Path(LOG).read_bytes()
    for _ in range(2):
        await refused(shop.sell(), shop.resume(order), match="overwritten|replaced|malformed|not a maf-audit")
    abandon(shop)
    assert (orders("refund"), orders("charge")) == ({order: 1}, {})
    assert Path(LOG).read_bytes() == left and WAL.stat().st_size


@pytest.mark.parametrize("commits", [0, 130], ids=["small", "recycled"])
@pytest.mark.parametrize("accident", [f": > {WAL}", f"cp older-wal {WAL}"])
async def test_no_tool_starts_after_the_wal_is_overwritten(accident, commits):
    AuditLog(LOG).close()
    shop = Shop(LOG, checkpoint_interval=3600)
    write_much(shop.audit, commits)
    order = await shop.ask()
    shutil.copy(WAL, "older-wal")
    await shop.resume(order)
    subprocess.run(accident, shell=True, check=True)
    for _ in range(2):
        await refused(shop.sell(), shop.resume(order), match="audit.db")
    await refused(shop.sell(), match="until it is restarted|malformed|not a maf-audit")
    abandon(shop)
    assert (orders("refund"), orders("charge")) == ({order: 1}, {})


@pytest.mark.parametrize(
    ("moment", "message"),
    [("_take_turn", "was emptied while in use"), ("_count_pages", "has lost records")],
    ids=["before its writes", "after them"],
)
def test_a_commit_does_not_count_if_the_wal_is_emptied_during_it(monkeypatch, moment, message):
    with AuditLog(LOG) as audit:
        audit.log("in the file")
    step, armed = getattr(SQLite, moment), []

    def step_and_empty(*arguments):
        result = step(*arguments)
        if armed:
            os.truncate(armed.pop(), 0)
        return result

    monkeypatch.setattr(SQLite, moment, step_and_empty)
    audit = AuditLog(LOG)
    for _ in range(2):
        audit.log("in the WAL")
    armed.append(WAL)
    for act in (lambda: audit.log("next"), audit.close):
        with pytest.raises(AuditError, match=message):
            act()
    for suffix in ("-wal", "-shm"):
        Path(LOG + suffix).unlink(missing_ok=True)
    assert verified(LOG).records == 1


def test_a_deleted_wal_is_not_saved_into_a_backup_that_took_the_files_place():
    with AuditLog(LOG) as audit:
        write_much(audit, 10)
    assert maf_audit("backup", "backup.db", "--log", LOG).code == 0
    with AuditLog(LOG) as audit:
        write_much(audit, 1)
    audit = AuditLog(LOG)
    audit.log("in the WAL")
    subprocess.run(f"rm {LOG}-*; cp backup.db {LOG}", shell=True, check=True)
    for act in (lambda: audit.log("next"), audit.close):
        with pytest.raises(AuditError, match="has lost records"):
            act()
    assert verified(LOG).records == 10


def test_an_older_copy_of_the_file_is_noticed_too():
    with AuditLog(LOG) as audit:
        audit.log("first")
    shutil.copy(LOG, "older.db")
    audit = AuditLog(LOG)
    write_much(audit, 130)
    shutil.copy("older.db", LOG)
    for act in (lambda: audit.log("next"), audit.close):
        with pytest.raises(AuditError, match=r"does not fit its WAL|malformed"):
            act()


@pytest.mark.parametrize(
    "sql", ["PRAGMA wal_checkpoint(PASSIVE)", "PRAGMA wal_checkpoint(TRUNCATE)", "VACUUM"]
)
def test_another_programs_upkeep_stops_nobody(sql):
    upkeep = f"import apsw; apsw.Connection({LOG!r}).execute('{sql}; PRAGMA wal_checkpoint').fetchall()"
    with AuditLog(LOG) as audit:
        write_much(audit, 3)
        subprocess.run([sys.executable, "-c", upkeep], check=True)
        audit.log("after")
        os.utime(LOG)
        audit.log("after")
    assert verified(LOG).signed == 5


async def test_a_log_that_was_moved_without_its_wal_is_not_started_afresh(start):
    with Shop(LOG) as shop:
        order = await shop.ask()
    worker = start(workers.die_in_an_approved_tool, LOG, order)
    worker.join(60)
    Path(LOG).rename("old.db")
    wal = WAL.read_bytes()
    for empty_file in (False, True):
        if empty_file:
            Path(LOG).touch()
        with pytest.raises(AuditError, match=r"audit\.db-wal holds the newest records.*rename the -wal file"):
            AuditLog(LOG)
        assert maf_audit("verify", "--log", LOG).code == 2
        assert WAL.read_bytes() == wal
    WAL.rename("old.db-wal")
    shutil.copy(LOG + ".key", "old.db.key")
    assert orders("refund") == {order: 1}
    check_promises("old.db")


async def test_a_log_that_was_renamed_without_its_wal_does_not_go_on_under_its_new_name(start):
    with Shop(LOG) as shop:
        order = await shop.ask()
    AuditLog("logs/other.db").close()
    Path("logs/other.db-lock").unlink()
    start(workers.die_in_an_approved_tool, LOG, order).join(60)
    for suffix in ("", ".key"):
        Path(LOG + suffix).rename("logs/new.db" + suffix)
    with pytest.raises(AuditError, match=r"audit\.db-wal holds its newest records.*to \S+new\.db-wal"):
        AuditLog("logs/new.db")
    assert maf_audit("verify", "--log", "logs/new.db").code == 2
    AuditLog("logs/other.db").close()
    WAL.rename("logs/new.db-wal")
    with Shop("logs/new.db") as shop:
        await shop.resume(order)
    assert orders("refund") == {order: 1}
    check_promises("logs/new.db")


def test_a_worker_leaves_the_wal_of_a_moved_log_alone():
    audit = AuditLog(LOG, timeout=1)
    audit.log("in the WAL")
    Path(LOG).rename("old.db")
    for act in (audit.close, lambda: AuditLog(LOG)):
        with pytest.raises(AuditError, match="holds the newest records"):
            act()
    WAL.rename("old.db-wal")
    assert [record.event for record in records("old.db")] == ["in the WAL"]


def test_a_backup_is_not_mixed_with_a_killed_workers_wal(start):
    with AuditLog(LOG) as audit:
        audit.log("first")
    assert maf_audit("backup", "backup.db", "--log", LOG).code == 0
    worker = start(workers.write_much_and_die, LOG)
    worker.join(60)
    assert worker.exitcode == -signal.SIGKILL
    shutil.copy("backup.db", LOG)
    wal = WAL.read_bytes()
    with pytest.raises(AuditError, match="move the -wal and -shm files away"):
        AuditLog(LOG)
    assert (Path(LOG).read_bytes(), WAL.read_bytes()) == (Path("backup.db").read_bytes(), wal)


@pytest.mark.parametrize(("method", "inherited"), [("fork", True), ("fork", False), ("forkserver", False)])
def test_the_children_of_a_pool_sign_as_they_exit(start, method, inherited):
    if inherited:
        workers.log_in_a_pool(LOG)
    with multiprocessing.get_context(method).Pool(2) as pool:
        pool.map(workers.log_in_a_pool, [LOG] * 6, chunksize=1)
        pool.close()
        pool.join()
    result = verified(LOG)
    if inherited:
        workers.POOL_LOGS.pop(LOG).close()
    assert result.signed == result.records == 6 + inherited


@pytest.mark.parametrize("command", ["list", "export"])
def test_a_reader_that_waits_on_a_pager_does_not_make_the_wal_grow(command):
    with AuditLog(LOG) as audit:
        audit._journal.write_blocking(Change([untraced("app.note", Facts(gaps={})) for _ in range(3000)]))
        with subprocess.Popen([*COMMAND, command, "--log", LOG], stdout=subprocess.PIPE) as reader:
            assert reader.stdout.readline()
            write_much(audit, 300)
            assert (reader.poll(), WAL.stat().st_size < 6 * 2**20) == (None, True)
            assert sum(1 for _ in reader.stdout) >= 2999
        assert reader.returncode == 0


def test_the_wal_shrinks_again_after_a_long_snapshot():
    with AuditLog(LOG) as audit:
        audit.log("first")
        with read_store(LOG):
            write_much(audit, 300)
        assert WAL.stat().st_size > 10 * 2**20
        write_much(audit, 3)
        assert WAL.stat().st_size < 6 * 2**20
