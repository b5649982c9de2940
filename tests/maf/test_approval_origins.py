"""Requests that are not ours to trust: older than the plugin, with a bad occurrence ID, or a provider's."""

import pytest
from agent_framework import Agent, AgentSession, Content

from maf_audit import ApprovalError
from maf_audit.testing import call
from tests.support.bank import no, raw_call, review_all, yes

pytestmark = pytest.mark.filterwarnings("ignore:Resuming a legacy stored approval")


async def asked_again_and_run_once(bank, request):
    [again] = (await bank.send(yes(request))).user_input_requests
    assert again.function_call.parse_arguments() == request.function_call.parse_arguments()
    done = len(bank.effects)
    await bank.send(yes(again), session=bank.saved())
    assert (len(bank.effects), bank.refusals[-1]) == (done, "approver_required")
    answer = await bank.approve(again)
    await bank.send(answer, session=bank.saved())
    bank.assert_valid_history()
    await bank.send(answer)
    assert (len(bank.effects), bank.refusals[-1]) == (done + 1, "replayed")
    return bank.data("tool.started")[-1]


async def test_a_request_from_before_the_plugin_is_asked_again(open_bank):
    bank = open_bank()
    request = await bank.ask(call("wire", amount=5), agent=Agent(bank.model, tools=bank.tools))
    with pytest.raises(ApprovalError, match="ask again"):
        await bank.approve(request)
    start = await asked_again_and_run_once(bank, request)
    assert (start["approval"]["kind"], start["correlation"]["occurrence_id"]) == ("asked_again", request.id)


async def test_a_request_from_an_old_maf_is_asked_again_with_no_invented_occurrence(open_bank):
    bank = open_bank()
    new = await bank.ask(raw_call("call_0", "wire"), agent=Agent(bank.model, tools=bank.tools))

    def age(value):
        if isinstance(value, dict):
            kept = {k: age(v) for k, v in value.items() if (k, value.get("type")) != ("id", "function_call")}
            return {"call_0" if key == new.id else key: item for key, item in kept.items()}
        return (
            [age(item) for item in value]
            if isinstance(value, list)
            else "call_0"
            if value == new.id
            else value
        )

    bank.session = AgentSession.from_dict(age(bank.session.to_dict()))
    start = await asked_again_and_run_once(bank, Content.from_dict(age(new.to_dict())))
    assert "occurrence_id" not in start["correlation"] and "occurrence_id" in start["gaps"]


async def test_an_invalid_occurrence_id_binds_nothing(open_bank):
    bank = open_bank()
    await asked_again_and_run_once(bank, await bank.ask(raw_call("c", "wire", id="né")))


async def test_an_occurrence_id_used_twice_cannot_borrow_the_first_approval(open_bank):
    bank = open_bank()
    await bank.approve(await bank.ask(raw_call("c", "wire", id="one"), session=AgentSession()))
    await asked_again_and_run_once(bank, await bank.ask(raw_call("c", "wire", id="one")))


async def test_the_policy_asks_under_a_new_id_if_the_occurrence_id_is_taken(open_bank):
    bank, other = open_bank(review_all), AgentSession()
    first = await bank.ask(raw_call("c", id="one"), session=other)
    second = await bank.ask(raw_call("c", id="one"))
    assert first.id == "one" != second.id
    await bank.send(await bank.approve(second))
    bank.assert_valid_history()
    await bank.send(await bank.approve(first), session=other)
    assert (len(bank.effects), bank.refusals) == (2, [])


def hosted_request():
    lookup = raw_call("mcpr_1", "lookup", '{"customer": 7}', hosted=True, server_name="crm")
    return Content.from_function_approval_request("mcpr_1", lookup)


def forwarded(bank):
    contents = (content for message in bank.model.heard for content in message.contents)
    return [content.approved for content in contents if content.type == "function_approval_response"]


@pytest.mark.parametrize("governed", [True, False])
async def test_a_hosted_approval_is_forwarded_once(open_bank, governed):
    bank = open_bank()
    request = await bank.ask(hosted_request(), agent=None if governed else Agent(bank.model))
    await bank.send(yes(request), session=bank.saved())
    assert forwarded(bank) == [True]
    await bank.send(yes(request))
    assert forwarded(bank) == [False]
    assert bank.events() == [
        "approval.requested",
        "approval.granted",
        "approval.forwarded",
        "approval.refused",
    ]
    assert {data["approval"]["request_id"] for data in bank.data("approval.")} == {"mcpr_1"}
    assert ("request" in bank.one("approval.requested")["gaps"]) != governed


async def test_a_hosted_rejection_reaches_the_provider_and_holds(open_bank):
    bank = open_bank()
    request = await bank.ask(hosted_request())
    await bank.send(no(request), session=bank.saved())
    assert forwarded(bank) == [False]
    await bank.send(yes(request))
    assert (forwarded(bank), bank.refusals) == ([False], ["rejected"])
