"""docs/production.md and its reference, followed to the letter."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from maf_audit import AuditError, AuditLog, Rules
from maf_audit.testing import call
from tests.faults import workers
from tests.faults.ledger import check_promises, orders
from tests.faults.shop import Shop
from tests.support import programs
from tests.support.cli import maf_audit
from tests.support.process import wait_for
from tests.support.servers.pgbouncer import PgBouncer
from tests.support.stores import records, verified

DOCS = Path(__file__).parents[2] / "docs"
PAGES = "".join(
    (DOCS / name).read_text(encoding="utf-8") for name in ("production.md", "reference/operations.md")
)
LOG = ".maf-audit/audit.db"


def blocks(heading, language):
    section = re.search(rf"^##+ {heading}\n(.*?)(?=^##+ |\Z)", PAGES, re.MULTILINE | re.DOTALL)[1]
    return re.findall(rf"^```{language}\n(.*?)^```", section, re.MULTILINE | re.DOTALL)


def follow(commands, *folders, **variables):
    path = os.pathsep.join(map(str, [Path(sys.executable).parent, *folders, os.environ["PATH"]]))
    script = re.sub(r"^\$ ", "", "".join(commands), flags=re.MULTILINE)
    subprocess.run(["bash", "-euc", script], env=os.environ | variables | {"PATH": path}, check=True)


async def test_a_restore_after_a_crash_lets_no_approval_run_again(start):
    with Shop(LOG) as shop:
        order = await shop.ask()
        follow(blocks("Backups", "sh"))
    start(workers.die_in_an_approved_tool, LOG, order).join(60)
    assert Path(LOG + "-wal").exists()
    follow(blocks("Restoring a backup", "sh"))
    with Shop(LOG) as shop:
        await shop.resume(order)
        await shop.sell()
    assert (orders("refund"), orders("sold").total()) == ({order: 1}, 1)
    verified(LOG)
    [damaged] = Path().glob("damaged-*/audit.db")
    assert "tool.started" in [record.event for record in records(damaged)]


def test_each_restore_goes_through_a_link_and_keeps_what_it_replaces():
    Path("volume").mkdir()
    Path("link.db").symlink_to("volume/audit.db")
    AuditLog("link.db").close()
    follow(blocks("Backups", "sh"), MAF_AUDIT_LOG="link.db")
    for event in ("app.first", "app.second"):
        with AuditLog("link.db") as audit:
            audit.log(event)
        follow(blocks("Restoring a backup", "sh"), MAF_AUDIT_LOG="link.db")
        assert records("volume/audit.db") == []
    kept = [record.event for log in Path().glob("damaged-*/audit.db") for record in records(log)]
    assert sorted(kept) == ["app.first", "app.second", "log.restored"]


async def test_a_restore_of_postgresql_lets_no_approval_run_again(postgres, postgres_url):
    tools, new = programs.postgres_bindir(), postgres.new_database()
    with Shop(postgres_url) as shop:
        order = await shop.ask()
        follow(blocks("Backups", "console"), tools, MAF_AUDIT_LOG=postgres_url)
        await shop.resume(order)
    follow(
        [*blocks("Restoring a backup", "console"), blocks("Restoring a backup", "sh")[-1]],
        tools,
        MAF_AUDIT_LOG=new,
    )
    with Shop(new) as shop:
        await shop.resume(order)
        await shop.sell()
    assert orders("refund") == {order: 1}
    verified(new)


def test_backups_taken_while_workers_run_are_whole(start, rng):
    worker = start(workers.trade, LOG, rng.random())
    for number in range(3):
        sold = orders("sold").total()
        wait_for(lambda: orders("sold").total() > sold)  # noqa: B023
        returned = set(orders("sold"))
        said = maf_audit("backup", f"{number}.db").err
        assert said.startswith(f"Wrote {verified(f'{number}.db').records:,} records")
        assert returned <= {r.session_id for r in records(f"{number}.db") if r.event == "run.finished"}
    Path("stop").touch()
    worker.join(60)
    assert worker.exitcode == 0
    assert sorted(path.name for path in Path().glob("[0-2.]*")) == [".maf-audit", "0.db", "1.db", "2.db"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([LOG], "overwrites nothing"),
        (["left.db"], "left.db-wal exists"),
        (["absent/copy.db"], "There is no folder absent"),
        (["copy.db", "--log", "typo.db"], "There is no audit log"),
        (["copy.db", "--log", "postgresql:///audit"], "use pg_dump"),
    ],
)
def test_a_backup_that_cannot_be_made_says_why_and_leaves_nothing(arguments, message):
    AuditLog().close()
    Path("left.db-wal").touch()
    before = set(Path().rglob("*"))
    code, _, error = maf_audit("backup", *arguments)
    assert code == 2 and message in error
    assert set(Path().rglob("*")) == before


def test_a_damaged_log_does_not_pass_for_backed_up():
    with AuditLog() as audit:
        for _ in range(40):
            audit.log("app.note", data={"text": "x" * 2000})
    with Path(LOG).open("r+b") as file:
        file.seek(-10 * 4096, os.SEEK_END)
        file.write(bytes(4096))
    code, _, error = maf_audit("backup", "copy.db")
    assert code == 2 and "the file is damaged" in error
    assert [path.name for path in Path().iterdir()] == [".maf-audit"]


def test_a_worker_that_may_not_create_starts_no_log(any_store, isolated, monkeypatch):
    with pytest.raises(AuditError, match="There is no audit log at"):
        AuditLog(any_store, create=False)
    for text, message in ((" False\n", "There is no audit log at"), ("never", "must be true or false")):
        monkeypatch.setenv("MAF_AUDIT_CREATE", text)
        with pytest.raises(AuditError, match=message):
            AuditLog(any_store)
    assert list(isolated.iterdir()) == []
    monkeypatch.setenv("MAF_AUDIT_CREATE", "false")
    AuditLog(any_store, create=True).close()
    with AuditLog(any_store) as log:
        log.log("app.note")
    assert verified(any_store).signed == 1


async def test_the_least_privileges_are_enough_and_allow_no_rewrite(postgres_url, monkeypatch):
    with psycopg.connect(postgres_url, autocommit=True) as owner:
        worker, reader = (f"{owner.info.dbname}_{name}" for name in ("worker", "reader"))
        owner.execute(f"CREATE SCHEMA audit; CREATE ROLE {worker}; CREATE ROLE {reader}")
        url = f"{postgres_url}?options=-csearch_path%3Daudit"
        follow(blocks("Requiring an existing log", "sh"), MAF_AUDIT_LOG=url, MAF_AUDIT_CREATE="false")
        [grants] = blocks("Least privileges", "sql")
        owner.execute(re.sub(r"\baudit_(worker|reader)", rf"{owner.info.dbname}_\1", grants))
        monkeypatch.setenv("MAF_AUDIT_CREATE", "false")
        with Shop(f"{url}%20-crole%3D{worker}") as shop:
            await shop.resume(order := await shop.ask())
            await asyncio.gather(*(asyncio.to_thread(shop.audit.log, "app.note") for _ in range(520)))
        limited = Rules("default: allow\nlimits: [{id: once, tools: ship, window: 1h, max: 1}]")
        with Shop(f"{url}%20-crole%3D{worker}", policy=limited) as shop:
            await shop.governance.lift(await shop.governance.halt(actor="ops", reason="a drill"), actor="ops")
            await shop.agent(call("ship"), call("ship", order="1"), call("ship", order="2")).run("Ship it")
        assert (orders("refund"), orders("ship")) == ({order: 1}, {"1": 1})
        result = verified(f"{url}%20-crole%3D{reader}")
        assert result.signed == result.records > 520
        with pytest.raises(AuditError, match="There is no audit log at"):
            AuditLog(f"{postgres_url}?options=-csearch_path%3Dpublic")
        owner.execute(f"SET ROLE {worker}")
        for sql in (
            "UPDATE {}records SET body = NULL",
            "DELETE FROM {}approvals",
            "UPDATE {}head SET verifier = ''",
        ):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                owner.execute(sql.format("audit.maf_audit_"))


async def test_workers_share_a_log_through_pgbouncer(postgres, postgres_url, rng):
    with PgBouncer(postgres) as pooler:
        url = pooler.route(postgres_url)
        with Shop(url) as one, Shop(url) as other:
            await asyncio.gather(
                *(
                    shop.trade(rng, lambda: orders("refund") and orders("sold").total() > 12)
                    for shop in (one, other)
                )
            )
        check_promises(url)
        assert maf_audit("explain", next(iter(orders("refund"))), "--log", url).code == 0


def test_a_database_that_cannot_hold_every_name_is_refused_at_start(postgres):
    with psycopg.connect(postgres.start().url("postgres"), autocommit=True) as admin:
        admin.execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(AuditError, match=r"has the encoding LATIN1.*UTF8"):
        AuditLog(postgres.url("latin"))
