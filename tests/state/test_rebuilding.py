"""No key covers the tables of state, so `verify` makes each again from the records and compares."""

import asyncio

import pytest
from agent_framework import AgentSession

from maf_audit import Decision, Rules
from maf_audit.testing import call, capture
from tests.support.bank import Bank
from tests.support.cli import maf_audit
from tests.support.stores import verified, write_lock

POLICY = """
default: allow
rules: [{id: large, tools: pay, when: arguments.amount > 100, decision: require_approval}]
limits: [{id: cap, tools: pay, sum: arguments.amount, window: 1h, max: 9000}]
"""


@pytest.fixture
def store(any_store):
    """It has shares, a halt, a spent request and two that are open."""

    async def work(bank):
        await bank.run(call("pay", amount=1), call("pay", amount=2))
        await bank.send(await bank.approve(await bank.ask(call("pay", amount=500))))
        for amount in (600, 700):
            await bank.ask(call("pay", amount=amount), session=AgentSession())
        await bank.governance.halt(tools="wire", actor="ops", reason="drill")

    with capture(Rules(POLICY), any_store) as evidence:
        asyncio.run(work(Bank(evidence, streamed=False)))
    verified(any_store)
    return any_store


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        ("DELETE FROM maf_audit_shares", "shares lacks"),
        ("DELETE FROM maf_audit_shares WHERE closing = '3'", "shares lacks"),
        ("UPDATE maf_audit_shares SET closing = '4' WHERE closing = '503'", "another share"),
        ("UPDATE maf_audit_shares SET opening = '0', closing = '500' WHERE closing = '503'", "another share"),
        ("UPDATE maf_audit_shares SET taken = taken - 4000000000", "another share"),
        ("UPDATE maf_audit_shares SET lasts = 1", "another share"),
        ("UPDATE maf_audit_shares SET closing = 'many'", "another share"),
        ("DELETE FROM maf_audit_approvals", "approvals lacks"),
        ("DELETE FROM maf_audit_approvals WHERE state = 'spent'", "approvals lacks"),
        ("DELETE FROM maf_audit_requests", "index of requests"),
        ("UPDATE maf_audit_requests SET due = NULL", "index of requests"),
        ("DELETE FROM maf_audit_halts", "table of halts"),
        ("DELETE FROM maf_audit_policy_versions", "table of policies"),
        ("INSERT INTO maf_audit_passkeys SELECT * FROM maf_audit_halts", "table of passkeys"),
    ],
)
def test_an_edited_table_fails(store, edit, problem):
    with write_lock(store) as database:
        database.execute(edit)
    result = maf_audit("verify", "--log", store)
    assert result.code == 1 and problem in result.out


def test_a_damaged_row_is_named_and_the_commands_do_the_rest(store):
    with write_lock(store) as database:
        key = database.execute("SELECT min(key) FROM maf_audit_approvals WHERE state = 'pending'")[0][0]
        database.execute("UPDATE maf_audit_approvals SET body = ? WHERE key = ?", (b"{", key))
    listed = maf_audit("approvals", "--json", "--log", store)
    assert (listed.code, len(listed.out.splitlines()), key in listed.err) == (2, 1, True)
    revoked = maf_audit("approvals", "revoke", "--all", "--actor", "ops", "--log", store)
    assert (revoked.code, revoked.out, key in revoked.err) == (2, "Revoked 1 request.\n", True)


@pytest.mark.parametrize(
    ("true", "false"),
    [(b'"alice"', b'"mallory"'), (b'"session-1"', b'"other"'), (b'"tenant":null', b'"tenant":"north"')],
)
def test_a_closed_row_that_tells_another_story_fails(store, true, false):
    with write_lock(store) as database:
        [(body,)] = database.execute("SELECT body FROM maf_audit_approvals WHERE state = 'spent'")
        edited = bytes(body).replace(true, false)
        database.execute("UPDATE maf_audit_approvals SET body = ? WHERE state = 'spent'", (edited,))
    result = maf_audit("verify", "--log", store)
    assert result.code == 1 and "tells otherwise of the request" in result.out


@pytest.mark.parametrize("streamed", [False])
async def test_a_grant_that_outlived_a_policy_error_verifies_after_pruning(open_bank):
    answers = [Decision.require_approval("large"), None, Decision.allow()]
    bank = open_bank(lambda _: answers.pop(0))
    answer = await bank.approve(await bank.ask(call("pay", amount=5)))
    await bank.send(answer)
    pruning = ("prune", "--before", "2999-01-01", "--force", "--actor", "ops")
    assert [maf_audit(*each, "--log", "audit.db").code for each in (pruning, ["verify"])] == [0, 0]
    await bank.send(answer)
    assert bank.effects == [("pay", 5)]
