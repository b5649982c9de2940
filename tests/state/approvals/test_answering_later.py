"""Listing requests, answering them by ID, and resuming from the log alone."""

import asyncio
import json
import time
from datetime import timedelta
from itertools import product
from pathlib import Path

import pytest
from agent_framework import InMemoryCheckpointStorage, ToolApprovalMiddleware, WorkflowBuilder

from maf_audit import Decision, Governance
from maf_audit.admin.revocation import revoke
from maf_audit.review.verify import verify_log
from maf_audit.state.approvals.request import Request
from maf_audit.testing import call
from tests.state.approvals.test_votes import TWO_MANAGERS, ask, refusal, vote
from tests.support.bank import halve, review_all, yes
from tests.support.cli import maf_audit
from tests.support.stores import bodies, write_lock

KEPT_WHILE_OPEN = {"inbox": True, "inbox_history": timedelta(0)}
REJECTED = "Not run: the approver rejected the call, and gave this reason: "


def sealed_rows(bank):
    """But for the policy's reasons, which stay."""
    reasons = {data.get("sealed", {}).get("decision.reason") for data in bank.data("")}
    with write_lock(bank.evidence.log) as database:
        return sum(key not in reasons for (key,) in database.execute("SELECT key FROM maf_audit_sealed"))


async def resume(bank, **options):
    bank.session = bank.saved()
    return await bank.run(message=await bank.governance.answers(bank.session), **options)


async def test_another_process_lists_and_approves_and_the_session_goes_on(open_bank):
    bank = open_bank(TWO_MANAGERS, **KEPT_WHILE_OPEN)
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
    assert bank.told[0] == REJECTED + "No invoice"
    bank.assert_valid_history()
    assert await bank.governance.requests(state="answered") == []
    await bank.run("And then?")
    assert "No invoice" in bank.told[0]


async def test_a_request_expires_though_nobody_comes_back(open_bank):
    bank = open_bank(
        lambda _: Decision.require_approval("Soon", expires=timedelta(milliseconds=100)), **KEPT_WHILE_OPEN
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
    bank = open_bank(review_all, **KEPT_WHILE_OPEN)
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
    request, other = await bank.governance.requests()
    assert request.arguments is None and why in request.not_shown
    assert request.refuses("mia") == await refusal(bank.approve(request.id)) == "not_shown"
    await bank.governance.reject(request.id, approver="mia")
    assert bank.one("approval.rejected")["approval"]["approver"] == "mia"
    await bank.governance.reject(other.id, approver="mia")  # or `verify` would find its edited row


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


async def test_the_requester_cannot_approve_the_call_after_one_that_was_asked_again(open_bank):
    bank = open_bank(TWO_MANAGERS, inbox=True)
    await vote(bank, await ask(bank, call("wire", amount=900)), "mia")
    with bank.governance.scope(user="mia"):
        [again] = (await resume(bank)).user_input_requests
    for name in ("mia", "max"):
        await vote(bank, again, name)
    bank.model.turns.append(call("pay", amount=800))
    [following] = (await resume(bank)).user_input_requests
    assert await refusal(vote(bank, following, "anna")) == "own_request"


async def test_an_answer_stays_its_tenants_in_a_scope_that_names_none(open_bank):
    bank = open_bank(TWO_MANAGERS)
    with bank.governance.scope(tenant="north"):
        request = await ask(bank)
    for name in ("mia", "max"):
        with bank.governance.scope(user=name):
            await vote(bank, request, name)
    assert [data["host"].get("tenant") for data in bank.data("approval.")] == ["north"] * 4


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


async def test_a_workflow_pauses_again_for_votes_and_its_checkpoint_pays_once(open_bank):
    bank, storage = open_bank(TWO_MANAGERS, inbox=True), InMemoryCheckpointStorage()

    async def run(*message, **options):
        agent = bank.agent(name="clerk")
        workflow = WorkflowBuilder(name="claims", start_executor=agent, checkpoint_storage=storage).build()
        with bank.governance.scope(user="anna"):
            running = workflow.run(*message, stream=bank.streamed, **options)
            result = await (running.get_final_response() if bank.streamed else running)
        return result.get_request_info_events(), await storage.get_latest(workflow_name="claims")

    bank.model.turns.append(call("pay", amount=900))
    [event], checkpoint = await run("Pay it")
    await vote(bank, event.request_id, "mia")
    assert await bank.governance.answers(checkpoint) is None
    _, checkpoint = await run(
        responses={event.request_id: yes(event.data)}, checkpoint_id=checkpoint.checkpoint_id
    )
    assert (list(checkpoint.pending_request_info_events), bank.effects) == ([event.request_id], [])
    await vote(bank, event.request_id, "max")
    for _ in range(2):
        await run(responses=await bank.governance.answers(checkpoint), checkpoint_id=checkpoint.checkpoint_id)
    assert (bank.effects, bank.refusals) == ([("pay", 900)], ["replayed"])


async def test_the_answers_get_through_mafs_own_approval_middleware(open_bank):
    bank = open_bank(review_all, inbox=True)
    agent = bank.agent(before=[ToolApprovalMiddleware()])
    await bank.run([call("pay", amount=1), call("pay", amount=2)], agent=agent)
    for request in await bank.governance.requests():
        await bank.approve(request.id)
    for _ in range(2):  # it shows the requests of a batch one run at a time
        await resume(bank, agent=agent)
    assert sorted(bank.effects) == [("pay", 1), ("pay", 2)]


@pytest.mark.parametrize("streamed", [False])
async def test_the_command_shows_and_answers_and_a_proof_carries_the_votes(open_bank):
    def note(text: str, amount: int) -> str:
        return "noted"

    async def command(*arguments):
        return await asyncio.to_thread(maf_audit, *arguments, "--log", "audit.db")

    bank = open_bank(TWO_MANAGERS, inbox=True)
    bank.tools.append(note)
    request = await ask(bank, call("note", text="\x1b[2J\u202eé\nstate", amount=900))
    approve = ("approvals", "approve", request.id, "--role", "manager", "--approver")
    first = await command(*approve, "mia", "--reason", "Checked")
    assert (first.code, "still needs 1 person with the role manager" in first.out) == (0, True)
    shown = (await command("approvals", "show", request.id)).out
    assert r'"text": "\u001b[2J\u202eé\nstate"' in shown and "UTC: Checked" in shown
    fields = json.loads((await command("approvals", "show", request.id, "--json")).out)
    assert (fields["arguments"]["amount"], fields["votes"][0]["approver"]) == (900, "mia")
    assert "with a yes from mia" in (await command("approvals")).out

    refused = [
        await command(*approve, "Mia"),
        await command(*approve, " "),
        await command("approvals", "show", "x"),
    ]
    assert [each.code for each in refused] == [1, 2, 1] and "already approved" in refused[0].err
    assert (await command(*approve, "max")).out == "The request is granted.\n"
    await resume(bank)

    assert "approved by mia and max" in (await command("explain", request.id)).out
    assert (await command("prove", request.id, "--output", "proof.json")).code == 0
    proof = json.loads(Path("proof.json").read_text())
    votes = [each for each in proof["records"] if json.loads(each["record"])["event"] == "approval.voted"]
    assert len(votes) == 2 and verify_log("proof.json").ok
    proof["records"].remove(votes[0])
    Path("proof.json").write_text(json.dumps(proof))
    assert "without the votes" in verify_log("proof.json").findings[0].message

    second = await ask(bank, call("pay", amount=901))
    rejected = await command(
        "approvals", "reject", second.id, "--actor", "mia", "--role", "manager", "--reason", "No"
    )
    await resume(bank)
    assert (rejected.out, bank.told[-1][-4:]) == ("The request is rejected.\n", ": No")


@pytest.mark.parametrize("streamed", [False])
@pytest.mark.parametrize("closer", ["command", "list"])
async def test_what_expired_after_its_worker_left_gets_one_record(open_bank, any_store, closer, monkeypatch):
    bank = open_bank(review_all, any_store, approval_ttl=timedelta(milliseconds=50))
    bank.governance._services.expiry.stop()
    with monkeypatch.context() as patch:  # or a slow run would close them itself
        patch.setattr(Request, "is_overdue", False)
        await bank.run([call("pay", amount=1), call("wire", amount=2), call("wire", amount=3)])
    await asyncio.sleep(0.06)
    assert bank.data("approval.expired") == []
    if closer == "command":
        assert maf_audit("approvals", "expire", "--log", any_store).out == "Closed 2 overdue requests.\n"
    else:
        with Governance(audit=any_store) as one, Governance(audit=any_store) as other:
            assert await asyncio.gather(one.requests(), other.requests()) == [[], []]
    assert len(bank.data("approval.expired")) == 2


@pytest.mark.parametrize("streamed", [False])
@pytest.mark.parametrize(
    "wrong", [{"reason": "x" * 2001}, {"reason": 7}, {"roles": "manager"}, {"roles": None}]
)
async def test_a_bad_answer_is_named_and_changes_nothing(open_bank, wrong):
    bank = open_bank(review_all, inbox=True)
    request = await bank.ask(call("pay", amount=1))
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        await bank.governance.approve(request.id, approver="mia", **wrong)
    assert bank.events() == ["approval.requested"]


async def test_a_batch_that_is_answered_early_pauses_whole_and_a_reason_outlasts_the_pause(open_bank):
    bank = open_bank(TWO_MANAGERS, inbox=True)
    with bank.governance.scope(user="anna"):
        first, *others = (
            await bank.run([call("pay", amount=n) for n in (101, 102, 103)])
        ).user_input_requests
    rejection = await bank.governance.reject(first, approver="mia", roles=["manager"], reason="No invoice")
    again = (await bank.send(rejection, *map(yes, others))).user_input_requests
    assert [each.id for each in again] == [each.id for each in others]
    for request, name in product(again, ("mia", "max")):
        await vote(bank, request.id, name)
    await resume(bank)
    assert sorted(bank.effects) == [("pay", 102), ("pay", 103)]
    assert [told for told in bank.told if told != "paid"] == [REJECTED + "No invoice"]
    bank.assert_valid_history()


@pytest.mark.parametrize("streamed", [False])
async def test_forgetting_the_requester_erases_the_call_and_the_reasons(open_bank):
    bank = open_bank(TWO_MANAGERS, inbox=True)
    await bank.approve(await ask(bank, call("wire", amount=900)))
    with bank.governance.scope(user="a-worker"):
        [again] = (await resume(bank)).user_input_requests
    await bank.governance.approve(again.id, approver="mia", roles=["manager"], reason="Anna is right")
    assert maf_audit("forget", "--user", "anna", "--actor", "ops", "--log", "audit.db").code == 0
    [request] = await bank.governance.requests(user="anna")
    assert (request.arguments, request.votes[0].reason, sealed_rows(bank)) == (None, None, 0)
