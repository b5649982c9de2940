"""Each released format still opens, verifies and takes appends."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import apsw
import psycopg
import pytest
from agent_framework import AgentSession, Content, Message

from maf_audit import Governance, Rules
from maf_audit.log.schema import FORMAT
from maf_audit.review.verify import verify_log
from tests.release.stored import POLICY, refunding
from tests.support.cli import maf_audit
from tests.support.stores import records

TRUSTED = {"checkpoints": "audit.checkpoint", "key": "audit.pub"}


@pytest.fixture(params=range(1, FORMAT + 1), ids="format-{}".format)
def stored(request, isolated, monkeypatch):
    shutil.copytree(Path(__file__).with_name(f"format-{request.param}"), isolated, dirs_exist_ok=True)
    monkeypatch.setenv("MAF_AUDIT_KEY_FILE", "audit.db.key")


@pytest.fixture
def log(stored, any_store):
    """The stored log, or the same tables and rows in PostgreSQL."""
    if any_store.startswith("postgresql"):
        with closing(apsw.Connection("audit.db")) as source, psycopg.connect(any_store) as target:
            for kind, name, sql in source.execute("SELECT type, name, sql FROM sqlite_schema WHERE sql > ''"):
                target.execute(
                    sql.replace("BLOB", "BYTEA").replace("INTEGER", "BIGINT").removesuffix("WITHOUT ROWID")
                )
                for row in source.execute(f"SELECT * FROM {name}") if kind == "table" else ():
                    target.execute(f"INSERT INTO {name} VALUES ({', '.join(['%s'] * len(row))})", row)
    return any_store


def test_the_export_verifies(stored):
    assert verify_log("audit.jsonl", **TRUSTED).verdict == "verified"


def test_the_proof_verifies_with_the_key_that_followed(stored):
    Path("rotated.pub").write_text(maf_audit("key", "--log", "audit.db").out)
    assert verify_log("proof.json", checkpoints="audit.checkpoint", key="rotated.pub").verdict == "verified"


def test_the_log_verifies_and_reads_whole(log):
    export = Path("audit.jsonl").read_text()
    result = verify_log(log, **TRUSTED)
    assert (result.verdict, result.witnessed) == ("verified", export.count("\n"))
    assert maf_audit("export", "--log", log).out == export
    assert "demo-approver" in maf_audit("explain", "demo-session", "--log", log).out


@pytest.mark.parametrize(("state", "refunds"), [("pending", [1]), ("granted", [2]), ("spent", [])])
async def test_an_approval_goes_on_from_where_it_was(log, state, refunds):
    paused, paid = json.loads(Path("paused.json").read_text())[state], []
    with Governance(Rules(POLICY), log) as governance:
        request = Content.from_dict(paused["request"])
        if state == "pending":
            await governance.approve(request, approver="reviewer@example.com")
        answer = Message("user", [request.to_function_approval_response(True)])
        await refunding(governance, paid).run(answer, session=AgentSession.from_dict(paused["session"]))
    assert paid == refunds
    assert records(log)[-2].data.reason == (None if refunds else "replayed")
    result = verify_log(log, **TRUSTED)
    assert result.ok and result.signed == result.records > result.witnessed


async def test_its_requests_are_listed(log):
    paused = json.loads(Path("paused.json").read_text())
    with Governance(Rules(POLICY), log) as governance:
        listed = {each.id: each.state for each in await governance.requests(state=None)}
        [waiting] = await governance.requests(role="anyone")
    assert [listed[each["request"]["id"]] for each in paused.values()] == list(paused)
    assert (waiting.id, waiting.arguments) == (paused["pending"]["request"]["id"], None)
