"""Formats 1 and 2 did not see a tool's defaults. Their open requests and their totals go on."""

import json
import subprocess
from contextlib import closing
from pathlib import Path

import apsw
import pytest
from agent_framework import AgentSession, Content, Message

from maf_audit import Governance, Rules
from maf_audit.testing import call
from tests.release import with_defaults
from tests.release.with_defaults import ASKING, CAPPED, agent
from tests.support import released
from tests.support.cli import maf_audit
from tests.support.stores import records, verified

pytestmark = pytest.mark.timeout(900)

PAYEE = {"iban": "A"}


def run_released(form, log, policy, *calls):
    """The session and the request of each call that paused."""
    script = [with_defaults.__file__, log, policy, json.dumps(calls)]
    subprocess.run([released.python(form), "-I", *script], check=True)
    return json.loads(Path("paused.json").read_text())


async def approve_and_resume_twice(governance, paid, session, request):
    answer = await governance.approve(Content.from_dict(request), approver="mia")
    for _ in range(2):
        copy = AgentSession.from_dict(json.loads(json.dumps(session)))
        result = await agent(governance, paid).run(Message("user", [answer]), session=copy)
        assert result.user_input_requests == []


@pytest.mark.parametrize("form", released.COMMITS)
async def test_a_released_request_is_approved_and_runs_once(any_store, form):
    paused = run_released(form, any_store, ASKING, ("pay", {"payee": PAYEE}), ("wire", {"order": {}}))
    paid = []
    with closing(Governance(Rules(ASKING), any_store)) as governance:
        for session, request in paused:
            await approve_and_resume_twice(governance, paid, session, request)
    assert paid == [(PAYEE, 900), (["key"], 900)]
    starts = [each.data for each in records(any_store) if each.event == "tool.started"]
    assert [each.gaps["defaults"].reason for each in starts] == ["not_in_digest"] * 2
    verified(any_store)


async def test_a_rule_sees_the_defaults_of_a_released_request(isolated):
    rule = "{id: large, tools: pay, when: has(arguments.amount) && arguments.amount > 100, decision: deny}"
    policy, paid = f"{ASKING}\nrules: [{rule}]", []
    [(session, request)] = run_released(2, "audit.db", policy, ("pay", {"payee": PAYEE}))
    with closing(Governance(Rules(policy), "audit.db")) as governance:
        await approve_and_resume_twice(governance, paid, session, request)
    assert paid == []


def pay(amount, **payee):
    return call("pay", payee=PAYEE | payee, amount=amount)


async def test_a_total_goes_on_though_a_default_has_changed_its_key(any_store):
    policy, paid = CAPPED % "deny", []
    run_released(2, any_store, policy, *[("pay", {"payee": PAYEE, "amount": n}) for n in (500, 400)])
    with closing(Governance(Rules(policy), any_store)) as governance:
        await agent(governance, paid, pay(200), pay(60), pay(41), pay(40), pay(999, iban="B")).run("go")
    assert [amount for _, amount in paid] == [60, 40, 999]
    shares = [each.data.limits[0] for each in records(any_store) if each.event == "tool.started"]
    assert [share.carried for share in shares] == ["0", "0", "900", "900", "0"]
    verified(any_store)


async def test_a_released_request_to_pass_a_limit_still_does(isolated):
    policy, paid = CAPPED % "require_approval", []
    [(session, request)] = run_released(2, "audit.db", policy, ("pay", {"payee": PAYEE, "amount": 1500}))
    with closing(Governance(Rules(policy), "audit.db")) as governance:
        await approve_and_resume_twice(governance, paid, session, request)
    assert paid == [(PAYEE, 1500)]
    verified("audit.db")


def test_verify_notices_a_former_total_that_was_removed(isolated):
    run_released(2, "audit.db", CAPPED % "deny", ("pay", {"payee": PAYEE, "amount": 900}))
    Governance(Rules(CAPPED % "deny"), "audit.db").close()
    with closing(apsw.Connection("audit.db")) as database:
        database.execute("DELETE FROM maf_audit_former_shares")
    result = maf_audit("verify", "--log", "audit.db")
    assert (result.code, "former shares lacks" in result.out) == (1, True)
