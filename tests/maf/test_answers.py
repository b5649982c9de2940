"""What MAF passes over in silence: an answer that was edited, and a request that a newer one pushed out."""

import copy

import pytest
from agent_framework import Content, ToolApprovalMiddleware, WorkflowBuilder

from maf_audit import ApprovalError, Decision
from maf_audit.testing import call
from tests.support.bank import review_all, yes
from tests.support.cli import maf_audit

ASKERS = pytest.mark.parametrize(("policy", "name"), [(review_all, "pay"), (None, "wire")])


def edited(answer, arguments):
    answer = copy.deepcopy(answer)
    answer.function_call.arguments = arguments
    return answer


@ASKERS
@pytest.mark.parametrize("arguments", ['{"amount": 500}', {"amount": 500}, {"amount": 900, "to": "eve"}])
async def test_an_edited_answer_is_refused_and_spends_nothing(open_bank, policy, name, arguments):
    bank = open_bank(policy)
    answer = await bank.approve(await bank.ask(call(name, amount=900)))
    await bank.send(edited(answer, arguments), session=bank.saved())
    assert (bank.effects, bank.refusals) == ([], ["altered"])
    assert "differ from those in the request" in bank.told[0]
    await bank.send(answer)
    assert bank.effects == [(name, 900)]


async def test_so_is_one_that_is_edited_in_place_or_names_no_approver(open_bank):
    bank = open_bank()
    answer = yes(await bank.ask(call("wire", amount=900)))
    answer.function_call.arguments = '{"amount": 500}'
    await bank.send(answer)
    assert (bank.effects, bank.events()) == ([], ["approval.requested", "approval.refused"])


@pytest.mark.parametrize("arguments", [None, "", '{ "amount" : 900.0 }', {"amount": 900}])
async def test_an_answer_may_leave_the_arguments_out_or_spell_them_otherwise(open_bank, arguments):
    bank = open_bank(review_all)
    await bank.send(edited(await bank.approve(await bank.ask(call("pay", amount=900))), arguments))
    assert bank.effects == [("pay", 900)]


async def test_an_edited_answer_that_waits_for_its_batch_is_still_refused(open_bank):
    bank = open_bank()
    first, second = (await bank.run([call("wire", amount=900), call("wire", amount=1)])).user_input_requests
    await bank.send(edited(yes(first), {"amount": 500}))
    await bank.send(yes(second), session=bank.saved())
    assert (bank.effects, bank.refusals) == ([("wire", 1)], ["altered"])


async def test_an_edited_answer_that_waits_behind_a_pause_is_still_refused(open_bank):
    bank = open_bank(lambda asked: review_all(asked) if asked.tool == "pay" else Decision.allow())
    bank.model.function_invocation_configuration["allow_concurrent_invocation"] = False
    first = await bank.ask([call("pay", amount=1), call("wire", amount=900)])
    [second] = (await bank.send(edited(yes(first), {"amount": 500}))).user_input_requests
    await bank.send(await bank.approve(second), session=bank.saved())
    assert (bank.effects, bank.refusals) == ([("pay", 1)], ["altered"])


async def test_an_edited_answer_to_a_workflow_is_refused(open_bank):
    bank = open_bank(review_all)
    bank.model.turns.append(call("pay", amount=900))
    workflow = WorkflowBuilder(start_executor=bank.agent(name="clerk")).build()
    [event] = (await workflow.run("go")).get_request_info_events()
    await workflow.run(responses={event.request_id: edited(await bank.approve(event.data), {"amount": 500})})
    assert (bank.effects, bank.refusals) == ([], ["altered"])


async def test_an_edited_answer_about_a_hosted_tool_is_not_passed_on(open_bank):
    bank = open_bank()
    asked = Content.from_function_call(
        "mcpr_1", "pay", arguments='{"amount": 900}', hosted=True, server_name="bank"
    )
    request = await bank.ask(Content.from_function_approval_request("mcpr_1", asked))
    await bank.send(edited(await bank.approve(request), {"amount": 500}))
    sent = [each for message in bank.model.heard for each in message.contents]
    assert [each.approved for each in sent if each.type == "function_approval_response"] == [False]
    assert (bank.refusals, bank.data("approval.forwarded")) == (["altered"], [])


@ASKERS
async def test_a_request_that_a_newer_one_has_pushed_out_is_closed(open_bank, policy, name):
    bank = open_bank(policy)
    first = await bank.ask(call(name, amount=900))
    second = await bank.ask(call(name, amount=90), message="my mistake: 90")
    assert [request.id for request in await bank.governance.requests()] == [second.id]
    voided = bank.one("approval.voided")
    assert (voided["approval"]["request_id"], voided["reason"]) == (first.id, "dropped")
    with pytest.raises(ApprovalError, match="went on without an answer"):
        await bank.approve(first)

    await bank.send(await bank.approve(second))
    assert bank.effects == [(name, 90)]
    story = maf_audit("explain", "session-1", "--log", "audit.db").out
    assert "went on to other requests" in " ".join(story.split()) and "new policy" not in story


async def test_its_grant_and_its_held_calls_close_with_it_for_every_copy_of_the_session(open_bank):
    bank = open_bank()
    answer = await bank.approve(await bank.ask([call("wire", amount=900), call("pay", amount=9)]))
    before = bank.saved()
    await bank.ask(call("wire", amount=90), message="my mistake: 90")
    assert sorted(each["tool"] for each in bank.data("approval.voided")) == ["pay", "wire"]
    await bank.send(answer, session=before)
    assert (bank.effects, bank.refusals) == ([], ["dropped"] * 2)


@pytest.mark.parametrize("streamed", [True])
async def test_it_is_closed_before_the_caller_sees_the_newer_one(open_bank):
    bank = open_bank(review_all)
    await bank.ask(call("pay", amount=900))
    bank.model.turns.append(call("pay", amount=90))
    async with bank.agent().run("my mistake: 90", session=bank.session, stream=True) as stream:
        async for update in stream:
            if update.user_input_requests:
                break
        assert len(await bank.governance.requests()) == 1


async def test_a_request_that_the_session_still_holds_stays_open(open_bank):
    bank = open_bank(review_all)
    request = await bank.ask(call("pay", amount=900))
    await bank.run("It waits for a manager", message="what is taking so long?")
    await bank.send(await bank.approve(request))
    assert (bank.effects, bank.data("approval.voided")) == ([("pay", 900)], [])


@pytest.mark.parametrize("whose", ["session", "tenant"])
async def test_somebody_elses_copy_of_the_session_closes_nothing(open_bank, whose):
    bank = open_bank(review_all)
    await bank.ask(call("pay", amount=900))
    other = bank.saved(lambda text: text.replace("session-1", "session-2") if whose == "session" else text)
    with bank.governance.scope(tenant="other" if whose == "tenant" else None):
        await bank.ask(call("pay", amount=90), session=other)
    assert len(await bank.governance.requests()) == 2


@pytest.mark.parametrize("order", ["before", "after"])
async def test_requests_that_middleware_shows_one_by_one_stay_open(open_bank, order):
    bank = open_bank()
    agent = bank.agent(**{order: [ToolApprovalMiddleware()]})
    result = await bank.run([call("wire", amount=n) for n in (1, 2, 3)], agent=agent)
    for _ in range(3):
        result = await bank.send(yes(result.user_input_requests[0]), agent=agent)
    assert (len(bank.effects), bank.data("approval.voided")) == (3, [])
