"""What becomes of recorded values: `explain`, `prove`, `forget` and `prune`, on both stores."""

import json
import random
import shutil
import subprocess
from contextlib import closing
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import apsw
import psycopg
import pytest
from agent_framework import Agent, AgentSession, Message, tool

from maf_audit import ApprovalError, Governance, Rules
from maf_audit.admin import prune as pruner
from maf_audit.cli import admin
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, Host
from maf_audit.evidence.site import untraced
from maf_audit.log import sealed
from maf_audit.log.change import Change, Erase
from maf_audit.log.journal import Journal
from maf_audit.log.store import read_store
from maf_audit.testing import ScriptedClient, call
from tests.support.cli import maf_audit
from tests.support.stores import new_schema, verified, write_lock

ANNA, BEN, MIA = "anna@example.com", "ben@example.com", "mia@example.com"
POLICY = Rules("""
default: allow
record: [{tools: pay, clear: [amount], sealed: [iban, name]}]
rules:
  - {id: review, tools: pay, when: arguments.name == "Review", decision: require_approval}
  - id: cap
    tools: pay
    when: arguments.name == "cap"
    decision: transform
    set: {amount: 1, name: "'CAP'"}
""")


class Desk:
    def __init__(self, log, **settings):
        self.log, self.paid, self.governance = log, [], Governance(POLICY, log, **settings)

    async def run(self, user, session, *turns, message="go"):
        @tool
        def pay(amount: Decimal, iban: str, name: str) -> str:
            self.paid.append(amount)
            return "paid"

        agent = Agent(client=ScriptedClient(turns), tools=[pay], middleware=[self.governance])
        with self.governance.scope(user=user):
            return await agent.run(message, session=session)

    async def pay(self, user, session, amount="12000.10", name="Zoë"):
        """Returns the call's ID."""
        made = call("pay", amount=amount, iban=f"IBAN-{session}", name=name)
        await self.run(user, AgentSession(session_id=session), made)
        return made.call_id

    def command(self, *arguments):
        return maf_audit(*arguments, "--log", self.log)

    def rows(self, sql):
        with read_store(self.log) as store:
            return store.database.execute(sql)


@pytest.fixture
def desk(any_store):
    desk = Desk(any_store)
    with desk.governance:
        yield desk
    verified(any_store)


def files(log):
    """The bytes of the store's files. Of PostgreSQL's, those of the sealed values."""
    if not log.startswith("postgres"):
        # In another process, since closing a file would drop this one's locks on it.
        return subprocess.run(["cat", *Path().glob("audit.db*")], capture_output=True, check=True).stdout
    with psycopg.connect(log, autocommit=True) as server:
        server.execute("CHECKPOINT")
        return server.execute(
            "SELECT pg_read_binary_file(pg_relation_filepath('maf_audit_sealed'))"
        ).fetchone()[0]


async def test_explain_shows_clear_values_and_unseals_the_others(desk):
    call_id = await desk.pay(ANNA, "s1", name="cap")
    assert (
        "amount = 1 (asked: 12000.10), iban = (sealed), name = (sealed) (asked: sealed)\n"
        in desk.command("explain", call_id).out
    )
    shown = desk.command("explain", call_id, "--unseal").out
    assert shown.count('amount = 1 (asked: 12000.10), iban = "IBAN-s1", name = "CAP" (asked: "cap")') == 1
    [told] = json.loads(desk.command("explain", call_id, "--unseal", "--json").out)["calls"]
    assert told["unsealed"][:3] == [
        {"index": 2, "name": "recorded.iban", "value": "IBAN-s1"},
        {"index": 2, "name": "recorded.name", "value": "CAP"},
        {"index": 2, "name": "asked.name", "value": "cap"},
    ]
    assert "ran on     tools " in desk.command("explain", "s1").out


async def test_a_value_stays_text_on_a_terminal_and_exact_in_json(isolated):
    with (desk := Desk("audit.db")).governance:
        call_id = await desk.pay(ANNA, "s1", amount="0.1000000000000000000001", name="\x1b[2J\u202e\x9b")
    assert r'name = "\u001b[2J\u202e\x9b"' in desk.command("explain", call_id, "--unseal").out
    start = json.loads(desk.command("list", "--event", "tool.started", "--json").out, parse_float=Decimal)
    assert start["data"]["recorded"] == {"amount": Decimal("0.1000000000000000000001")}


async def test_unsealing_takes_the_database_and_its_keys_and_notices_a_swap(desk):
    call_id = await desk.pay(ANNA, "s1")
    Path("export.jsonl").write_text(export := desk.command("export").out)
    assert "IBAN-s1" not in export
    assert "Only the log's database" in maf_audit("explain", call_id, "--unseal", "--log", "export.jsonl").err
    maf_audit("key", "new", "other.key")
    assert (
        "not the current keys" in desk.command("explain", call_id, "--unseal", "--key-file", "other.key").err
    )
    [(body,), _] = desk.rows("SELECT body FROM maf_audit_sealed")
    with write_lock(desk.log) as database:
        database.execute("UPDATE maf_audit_sealed SET body = ?", (body,))
    shown = desk.command("explain", call_id, "--unseal")
    assert (shown.code, shown.out, "is not what record" in shown.err) == (1, "", True)


async def test_a_proof_discloses_one_sealed_value_and_fails_if_it_is_edited(desk):
    call_id = await desk.pay(ANNA, "s1")
    proof = desk.command("prove", call_id, "--unseal", "iban").out
    assert "Zo" not in json.dumps(json.loads(proof)["unsealed"][0] | {"salt": ""})

    def check(text, *options):
        Path("proof.json").write_text(text)
        return maf_audit("verify", "--log", "proof.json", *options)

    shown = check(proof)
    assert (
        shown.code == 0
        and 'iban = "IBAN-s1", as in records 2, 3' in shown.out
        and "amount = 12000.10" in shown.out
    )
    assert json.loads(check(proof, "--json").out)["proof"]["unsealed"] == [
        {"name": "recorded.iban", "json": '"IBAN-s1"', "indexes": [2, 3]}
    ]
    for old, new in (("IBAN-s1", "IBAN-s2"), ('"name": "recorded.iban"', '"name": "recorded.name"')):
        shown = check(proof.replace(old, new))
        assert shown.code == 1 and "no proven record commits to" in shown.out and "IBAN" not in shown.out
    assert "It has: iban, name." in desk.command("prove", call_id, "--unseal", "amount").err
    desk.command("forget", "--user", ANNA, "--actor", "ops")
    assert "has been erased" in desk.command("prove", call_id, "--unseal", "iban").err


@pytest.mark.parametrize(
    ("subject", "left"), [(("--user", ANNA), ["s3"]), (("--session", "s1"), ["s2", "s3"])]
)
async def test_forget_erases_one_subject_while_workers_go_on(desk, subject, left):
    calls = {
        session: await desk.pay(user, session) for user, session in ((ANNA, "s1"), (ANNA, "s2"), (BEN, "s3"))
    }
    before = desk.rows("SELECT body FROM maf_audit_sealed")
    erased = 2 * (3 - len(left))
    assert desk.command("forget", *subject, "--actor", "ops")[:2] == (
        0,
        f"Erased {erased} sealed values. Clear values, IDs and backups stay.\n",
    )
    stored = files(desk.log)
    assert sum(body[-16:] in stored for (body,) in before) == 2 * len(left)
    for session, call_id in calls.items():
        iban = f'"IBAN-{session}"' if session in left else "(erased)"
        assert f"amount = 12000.10, iban = {iban}" in desk.command("explain", call_id, "--unseal").out
    line = desk.command("list", "--event", "log.forgotten", "--json").out
    assert subject[1] not in line and json.loads(line)["data"]["count"] == erased
    assert (
        f"ops erased {erased} sealed values of one {subject[0][2:]}"
        in desk.command("explain", json.loads(line)["id"]).out
    )
    assert '"IBAN-s4"' in desk.command("explain", await desk.pay(BEN, "s4"), "--unseal").out


async def test_postgres_keeps_no_sample_of_a_sealed_value_in_its_statistics(isolated, postgres):
    with (desk := Desk(new_schema(postgres))).governance:
        await desk.pay(ANNA, "s1")
    with write_lock(desk.log) as database:
        database.execute("ANALYZE maf_audit_sealed")
    sampled = desk.rows(
        "SELECT attname FROM pg_stats WHERE schemaname = current_schema() AND tablename = 'maf_audit_sealed'"
    )
    assert ("key",) in sampled and ("body",) not in sampled


async def test_forget_leaves_no_copy_in_a_free_page_or_where_a_row_once_was(isolated):
    chance, rows = random.Random(1), {ANNA: [], BEN: []}
    with closing(Journal("audit.db")) as journal:
        for user in chance.choices(list(rows), k=1500):
            record = untraced(Event.TOOL_DENIED, Facts(host=Host("host", user=user), gaps={}))
            record, made = sealed.seal(journal.keys, record, {"x": b"1" * chance.randrange(1, 400)})
            journal.queue(Change([record], made))
            rows[user] += made
        await journal.write(
            Change(effects=[Erase(row.key) for row in rows[BEN][1:]])
        )  # so that the others move
        assert maf_audit("forget", "--user", ANNA, "--actor", "ops", "--log", "audit.db").code == 0
        stored = files("audit.db")
    assert [row.body[-16:] in stored for row in (rows[BEN][0], *rows[ANNA])] == [True] + [False] * len(
        rows[ANNA]
    )


async def test_forget_says_when_a_reader_keeps_the_old_bytes_and_finishes_on_a_second_try(desk, monkeypatch):
    await desk.pay(ANNA, "s1")
    monkeypatch.setattr(admin, "_SCRUB_SECONDS", 0.3)
    with read_store(desk.log) as reader:
        [(body,), _] = reader.database.execute("SELECT body FROM maf_audit_sealed")
        first = desk.command("forget", "--user", ANNA, "--actor", "ops")
        assert (first.code, "run this again" in first.err, body[-16:] in files(desk.log)) == (2, True, True)
    monkeypatch.setattr(admin, "_SCRUB_SECONDS", 30)
    second = desk.command("forget", "--user", ANNA, "--actor", "ops")
    assert (second.code, "has none of this user" in second.err, body[-16:] in files(desk.log)) == (
        0,
        True,
        False,
    )


def test_a_log_of_format_1_has_nothing_to_forget_and_its_requests_can_be_pruned(isolated):
    shutil.copytree(Path(__file__).parents[2] / "release/format-1", isolated, dirs_exist_ok=True)
    desk = SimpleNamespace(log="audit.db", command=lambda *words: maf_audit(*words, "--log", "audit.db"))
    assert desk.command("forget", "--user", ANNA, "--actor", "ops").out.startswith("Erased 0 ")
    assert "demo-approver" in every_row(desk)
    prune_all(desk)
    assert "demo-approver" not in every_row(desk)
    verified("audit.db")


@pytest.mark.parametrize("subject", [(), ("--user", ""), ("--user", ANNA, "--session", "s1")])
def test_forget_takes_exactly_one_subject(isolated, subject):
    assert "either --user NAME or --session ID" in maf_audit("forget", *subject, "--actor", "ops").err


def prune_all(desk):
    assert desk.command("prune", "--before", "2999-01-01", "--force", "--actor", "ops").code == 0


def every_row(desk):
    with read_store(desk.log) as store:
        return repr([store.database.execute(f"SELECT * FROM {table}") for table in store.database.tables()])


async def ask(desk, session):
    made = call("pay", amount=5, iban="IBAN", name="Review")
    [request] = (await desk.run(ANNA, session, made)).user_input_requests
    return request


async def test_an_approvers_reason_and_an_inboxs_call_go_with_the_user_who_asked(isolated):
    with (desk := Desk("audit.db", inbox=True)).governance:
        request = await ask(desk, AgentSession())
        await desk.governance.approve(request.id, approver=MIA, reason="Geprüft")
        assert 'reason given: "Geprüft"' in desk.command("explain", request.id, "--unseal").out
        assert desk.command("forget", "--user", ANNA, "--actor", "ops").out.startswith("Erased 4 ")
        assert "reason given: (erased)" in desk.command("explain", request.id, "--unseal").out
    assert desk.rows("SELECT * FROM maf_audit_sealed") == []


@pytest.mark.parametrize("resumers", [(MIA, BEN), (None, None)])
async def test_what_others_resume_ask_again_or_replay_is_forgotten_with_the_user_who_asked(
    isolated, resumers
):
    with (desk := Desk("audit.db", inbox=True, on_policy_change="rejudge")).governance:
        request = await ask(desk, session := AgentSession())
        stricter = "approvers: {role: cfo}, decision: require_approval"
        desk.governance.use(Rules(POLICY.text.replace("decision: require_approval", stricter)))
        answer = Message("user", [await desk.governance.approve(request, approver=MIA)])
        [again] = (await desk.run(resumers[0], session, message=answer)).user_input_requests
        approved = await desk.governance.approve(again, approver=MIA, roles=["cfo"], reason="Geprüft")
        for copy in [AgentSession.from_dict(json.loads(json.dumps(session.to_dict()))) for _ in range(2)]:
            await desk.run(resumers[1], copy, message=Message("user", [approved]))
        await desk.pay(BEN, "his-own")
    assert desk.paid == [5, Decimal("12000.10")]
    assert desk.rows("SELECT count(*) FROM maf_audit_records WHERE event = 'approval.refused'") == [(1,)]
    assert desk.command("forget", "--user", ANNA, "--actor", "ops").code == 0
    assert desk.rows("SELECT count(*) FROM maf_audit_sealed") == [(2,)]
    assert "IBAN-his-own" in desk.command("calls", "--unseal", "--format", "jsonl").out


async def test_pruning_leaves_of_an_approval_only_what_keeps_it_spent(desk):
    request = await ask(desk, session := AgentSession(session_id="annas-session"))
    saved = session.to_dict()
    answer = Message("user", [await desk.governance.approve(request, approver=MIA)])
    await desk.run(ANNA, session, message=answer)
    waiting = await ask(desk, other := AgentSession())
    await desk.governance.reject(await ask(desk, AgentSession()), approver=MIA)

    prune_all(desk)
    assert [MIA in every_row(desk), "annas-session" in every_row(desk)] == [False, False]
    assert {record_id for (record_id,) in desk.rows("SELECT record_id FROM maf_audit_sealed")} == {
        record_id
        for (record_id,) in desk.rows("SELECT id FROM maf_audit_records WHERE event = 'approval.requested'")
    }
    await desk.run(ANNA, AgentSession.from_dict(saved), message=answer)
    with pytest.raises(ApprovalError, match="already been used"):
        await desk.governance.approve(request, approver=MIA)
    refusals = desk.command("list", "--event", "approval.refused", "--json").out.splitlines()
    assert ([json.loads(line)["data"]["reason"] for line in refusals], desk.paid) == (["replayed"] * 2, [5])
    assert desk.command("explain", json.loads(refusals[1])["id"]).code == 0
    await desk.run(
        ANNA, other, message=Message("user", [await desk.governance.approve(waiting, approver=MIA)])
    )
    assert desk.paid == [5, 5]


async def test_a_request_that_lapsed_unanswered_leaves_no_name_in_the_file(isolated, monkeypatch):
    monkeypatch.setattr(pruner, "_CLOCK_SKEW", timedelta(0))
    with (desk := Desk("audit.db", approval_ttl=timedelta(microseconds=1))).governance:
        request = await ask(desk, AgentSession())
        prune_all(desk)
        with closing(apsw.Connection("audit.db")) as database:
            database.execute("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        assert ANNA.encode() not in files("audit.db")
        with pytest.raises(ApprovalError, match="expired"):
            await desk.governance.approve(request, approver=MIA)
    verified("audit.db")
