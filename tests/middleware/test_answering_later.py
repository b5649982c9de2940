"""Listing requests, answering them by ID, and resuming from the log alone."""

import asyncio
import time
from datetime import timedelta

import pytest

from maf_audit import Decision, Governance
from maf_audit.admin.revocation import revoke
from maf_audit.testing import call
from tests.middleware.bank import halve, review_all
from tests.middleware.test_votes import TWO_MANAGERS, ask, refusal
from tests.support.stores import bodies, write_lock


def sealed_rows(bank):
    with write_lock(bank.evidence.log) as database:
        return database.execute("SELECT count(*) FROM maf_audit_sealed")[0][0]


async def resume(bank, **options):
    bank.session = bank.saved()
    return await bank.run(message=await bank.governance.answers(bank.session), **options)


async def test_another_process_lists_and_approves_and_the_session_goes_on(open_bank):
    bank = open_bank(TWO_MANAGERS, inbox=True)
    asked = await ask(bank, call("pay", amount=987654321))
    with Governance(audit=bank.evidence.log) as desk:
        [request] = await desk.requests(role="manager")
        assert (request.id, request.tool, request.arguments) == (asked.id, "pay", {"amount": 987654321})
        assert (request.session_id, request.user, request.rule) == ("session-1", "anna", "two-managers")
        assert abs(request.expires_at - request.asked_at - timedelta(hours=4)) < timedelta(seconds=5)
        assert request.trace_id == bank.evidence.records("approval.requested")[0]["trace_id"]

        await desk.approve(request.id, approver="mia", roles=["manager"], reason="invoice checked")
        request = await desk.request(request.id)
        assert [(each.approver, each.reason) for each in request.votes] == [("mia", "invoice checked")]
        assert [each.count for each in request.missing] == [1]
        people = [("MIA", ["manager"]), ("anna", ["manager"]), ("max", []), ("max", ["manager"])]
        assert [request.refuses(*each) for each in people] == [
            "already_voted",
            "own_request",
            "role_required",
            None,
        ]
        assert await desk.answers(bank.session) is None

        await desk.approve(request.id, approver="max", roles=["manager"])
        assert [each.state for each in await desk.requests(state="answered")] == ["granted"]
        await resume(bank)
        assert bank.effects == [("pay", 987654321)]
        assert await desk.answers(bank.session) is None
        assert await desk.requests(state="answered") == await desk.requests() == []
        [closed] = await desk.requests(state="closed")
    assert (closed.state, closed.arguments, len(closed.votes)) == ("spent", None, 2)
    assert sealed_rows(bank) == 1  # the reason
    assert not any(b"987654321" in body or b"invoice" in body for body in bodies(bank.evidence.log))


@pytest.mark.parametrize("tool", ["pay", "wire"])
async def test_a_rejections_reason_reaches_the_model(open_bank, tool):
    bank = open_bank(review_all, inbox=True)
    first, second = (await bank.run([call(tool, amount=1), call(tool, amount=2)])).user_input_requests
    await bank.governance.reject(first.id, approver="mia", reason="No invoice")
    assert await bank.governance.answers(bank.session) is None
    await bank.governance.approve(second.id, approver="mia")
    assert len(await bank.governance.requests(state="answered")) == 2

    await resume(bank)
    assert bank.effects == [(tool, 2)]
    assert bank.told[0] == "Not run: the approver rejected the call, and gave this reason: No invoice"
    bank.assert_valid_history()
    assert await bank.governance.requests(state="answered") == []
    await bank.run("And then?")
    assert "No invoice" in bank.told[0]


async def test_a_request_expires_though_nobody_comes_back(open_bank):
    bank = open_bank(
        lambda _: Decision.require_approval("Soon", expires=timedelta(milliseconds=100)), inbox=True
    )
    await bank.ask(call("pay", amount=1))
    deadline = time.monotonic() + 10
    while not bank.data("approval.expired") and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    assert (bank.events(), sealed_rows(bank)) == (["approval.requested", "approval.expired"], 0)
    for state in ("expired", "answered"):
        assert [each.state for each in await bank.governance.requests(state=state)] == ["expired"]
    await resume(bank)
    assert (bank.effects, bank.told) == ([], ["Not run: the request has expired."])
    assert await bank.governance.requests(state="answered") == []


async def test_a_revoked_request_loses_its_arguments_and_lets_its_session_go_on(open_bank):
    bank = open_bank(review_all, inbox=True)
    revoke(bank.evidence.log, (await bank.ask(call("pay", amount=1))).id, "ops")
    assert (sealed_rows(bank), len(await bank.governance.requests(state="answered"))) == (0, 1)
    await resume(bank)
    assert bank.told == ["Not run: the request was revoked."]


@pytest.mark.parametrize(
    ("inbox", "damage", "why"),
    [
        (False, "SELECT 1", "inbox=True"),
        (True, "DELETE FROM maf_audit_sealed", "erased"),
        (True, "UPDATE maf_audit_sealed SET body = x'00'", "not those of the request"),
        (
            True,
            "UPDATE maf_audit_approvals"
            """ SET body = CAST(replace(body, '"binding":"', '"binding":"0') AS BLOB)""",
            "not those of the request",
        ),
    ],
)
@pytest.mark.parametrize("streamed", [False])
async def test_what_cannot_be_shown_can_be_rejected_by_id_and_not_approved(open_bank, inbox, damage, why):
    bank = open_bank(review_all, inbox=inbox)
    await bank.run([call("pay", amount=1), call("pay", amount=2)])
    with write_lock(bank.evidence.log) as database:
        database.execute(damage)
    request, _ = await bank.governance.requests()
    assert request.arguments is None and why in request.not_shown
    assert request.refuses("mia") == await refusal(bank.approve(request.id)) == "not_shown"
    await bank.governance.reject(request.id, approver="mia")
    assert bank.one("approval.rejected")["approval"]["approver"] == "mia"


async def test_a_request_that_is_asked_again_shows_the_new_arguments_under_a_new_id(open_bank):
    bank = open_bank(halve, inbox=True)
    first = await bank.ask(call("wire", amount=8))
    await bank.approve(first.id)
    await resume(bank)
    [again] = await bank.governance.requests(state=None)
    assert (again.arguments, again.votes, sealed_rows(bank)) == ({"amount": 4}, (), 1)
    assert await refusal(bank.approve(first.id)) == "stale"
    await bank.approve(again.id)
    await resume(bank)
    assert bank.effects == [("wire", 4)]


async def test_answers_waits_for_as_long_as_it_is_told(open_bank):
    bank = open_bank(review_all, inbox=True)
    request = await bank.ask(call("pay", amount=1))
    assert await bank.governance.answers(bank.session, wait=0.01) is None
    waiting = asyncio.create_task(bank.governance.answers(bank.session, wait=30))
    await bank.approve(request.id)
    await bank.run(message=await waiting)
    assert bank.effects == [("pay", 1)]


async def test_answers_makes_up_no_yes_for_another_log_or_tenant(open_bank):
    bank = open_bank()
    with bank.governance.scope(tenant="north"):
        await bank.ask(call("wire", amount=1))
    with Governance(audit="other.db") as other:
        assert await refusal(other.answers(bank.session)) == "unknown"
    with bank.governance.scope(tenant="south"):
        assert await refusal(bank.governance.answers(bank.session)) == "wrong_tenant"
