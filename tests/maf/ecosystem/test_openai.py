"""MAF's OpenAI clients over HTTP. The provider refuses any history in which calls and results do not pair."""

import base64
import hashlib

import pytest
from agent_framework import Message
from agent_framework.exceptions import ChatClientException

from maf_audit import Decision
from tests.maf.ecosystem.wire import call
from tests.support.bank import halve, raw_call, review_all
from tests.support.cli import maf_audit

pytestmark = pytest.mark.filterwarnings("ignore:An actionable function_call had an empty call_id")

GEMINI = "call_x__thought__" + base64.b64encode(bytes(range(256)) * 9).decode()
REAL_IDS = {
    "openai": "call_Ab3dEf6hIj9kLm2nOp5qRs8t",
    "kimi": "functions.pay:0",
    "bedrock": "call_0",
    "mistral": "D681PevKs",
    "null": "null",
    "ollama": "pay",
}


def up_to_100(question):
    return Decision.allow() if question.arguments["amount"] <= 100 else Decision.deny("Too much")


def ids(bank, event, field):
    return [data["correlation"].get(field) for data in bank.data(event)]


async def test_the_provider_refuses_a_call_with_no_result(open_bank, provider):
    bank = open_bank()
    with pytest.raises(ChatClientException):
        await bank.run(message=[Message("assistant", [raw_call("c")]), Message("user", ["go"])])
    assert provider.errors.pop() == "A tool call has no result"
    assert bank.one("run.finished")["status"] == "failed"


async def test_policy_span_record_and_provider_see_the_same_call_id(open_bank, provider):
    seen, sent = [], list(REAL_IDS.values())
    bank = open_bank(lambda question: seen.append(question.call_id) or Decision.allow())
    await bank.run(*(call("pay", call_id, amount=5) for call_id in sent))
    spans = [
        span.attributes["gen_ai.tool.call.id"] for span in bank.evidence.spans if span.name == "allow pay"
    ]
    assert seen == spans == ids(bank, "tool.completed", "call_id") == sent
    assert provider.told == [(call_id, "paid") for call_id in sent]


async def test_a_call_id_with_a_thought_signature_is_a_gap_that_can_be_found(open_bank, provider):
    bank = open_bank(review_all)
    await bank.send(await bank.approve(await bank.ask(call("pay", GEMINI, amount=5))))
    gap = {"reason": "too_long", "sha256": hashlib.sha256(GEMINI.encode()).hexdigest()}
    assert (bank.one("tool.completed")["gaps"], provider.told) == ({"call_id": gap}, [(GEMINI, "paid")])
    found = maf_audit("explain", GEMINI, "--log", bank.evidence.log)
    assert found.code == 0 and "alice" in found.out


@pytest.mark.parametrize("api", ["completions"])
async def test_an_empty_call_id_is_not_passed_off_as_the_providers(open_bank):
    bank = open_bank()
    await bank.run([call("pay", "", amount=1), call("pay", "", amount=2)])
    assert sorted(bank.effects) == [("pay", 1), ("pay", 2)]
    assert ids(bank, "tool.completed", "call_id") == [None, None]
    assert [end["gaps"] for end in bank.data("tool.completed")] == [
        {"call_id": {"reason": "substituted"}}
    ] * 2


async def test_parallel_calls_are_judged_apart_and_a_denial_is_a_result(open_bank, provider):
    bank = open_bank(up_to_100)
    result = await bank.run([call("pay", f"c{amount}", amount=amount) for amount in (5, 500, 7)])
    assert (sorted(bank.effects), result.text) == ([("pay", 5), ("pay", 7)], "done")
    assert ids(bank, "tool.denied", "call_id") == ["c500"]
    await bank.run()
    assert dict(provider.told) == {
        "c5": "paid",
        "c500": "Denied by policy, and not run: Too much",
        "c7": "paid",
    }


@pytest.mark.parametrize("api", ["completions"])
async def test_parallel_calls_with_one_call_id_are_two_occurrences(open_bank):
    bank = open_bank(up_to_100)
    await bank.run([call("pay", "pay", amount=5), call("pay", "pay", amount=500)])
    assert bank.effects == [("pay", 5)]
    assert ids(bank, "tool.denied", "occurrence_id") != ids(bank, "tool.completed", "occurrence_id")
    assert sorted(bank.events()) == ["tool.completed", "tool.denied", "tool.started"]


@pytest.mark.parametrize(("name", "policy"), [("wire", None), ("pay", review_all)])
async def test_an_approval_runs_once_however_often_it_is_sent(open_bank, name, policy):
    bank = open_bank(policy)
    answer = await bank.approve(await bank.ask(call(name, amount=5)))
    copy = bank.saved()
    await bank.send(answer)
    await bank.send(answer, session=copy)
    assert (bank.effects, bank.refusals) == ([(name, 5)], ["replayed"])
    assert bank.told == ["Not run: its approval has already been used."]
    assert bank.one("tool.completed")["approval"]["approver"] == "alice"


async def test_an_approval_does_not_pass_to_the_next_call_with_its_call_id(open_bank):
    bank = open_bank(review_all)
    first = await bank.approve(await bank.ask(call("pay", "call_0", amount=5)))
    bank.provider.script(call("pay", "call_0", amount=9))
    [second] = (await bank.send(first)).user_input_requests
    await bank.send(first, await bank.governance.reject(second, approver="bob"))
    assert (bank.effects, bank.refusals) == ([("pay", 5)], ["replayed"])
    assert bank.one("approval.rejected")["approval"]["request_id"] == second.id


async def test_a_transformed_call_is_approved_and_run_as_transformed(open_bank):
    bank = open_bank(halve)
    again = await bank.send(await bank.approve(await bank.ask(call("wire", amount=8))))
    [request] = again.user_input_requests
    await bank.send(await bank.approve(request))
    assert (request.function_call.parse_arguments(), bank.effects) == ({"amount": 4}, [("wire", 4)])
    assert bank.told == ["wired"]


@pytest.mark.parametrize("asking", ["wire", "pay"])
async def test_a_batch_of_an_allowed_a_denied_and_a_paused_call(open_bank, asking):
    bank = open_bank(lambda q: review_all(q) if q.arguments["amount"] == 50 else up_to_100(q))
    request = await bank.ask([call("pay", amount=5), call(asking, amount=50), call("pay", amount=500)])
    await bank.send(await bank.approve(request))
    assert sorted(amount for _, amount in bank.effects) == [5, 50]
    assert (len(bank.told), len(bank.data("tool.denied")), bank.refusals) == (3, 1, [])


@pytest.mark.parametrize("api", ["stored"])
async def test_a_stored_conversation_gets_only_the_denial(open_bank, provider):
    bank = open_bank(up_to_100)
    await bank.run(call("pay", amount=500))
    assert [item["type"] for item in provider.requests[-1]["input"]] == ["function_call_output"]
    assert provider.requests[-1]["previous_response_id"] and bank.session.service_session_id
    assert ids(bank, "tool.denied", "session_id") == ["session-1"]


async def test_results_beside_two_pauses_reach_the_model_once(open_bank):
    """The tool asks first. The policy then asks about a call that was held back, while the others run."""
    bank = open_bank(lambda q: review_all(q) if q.arguments["amount"] == 50 else Decision.allow())
    first = await bank.ask([call("pay", amount=5), call("wire", amount=1), call("pay", amount=50)])
    [second] = (await bank.send(await bank.approve(first))).user_input_requests
    bank.session = bank.saved()
    await bank.send(await bank.approve(second))
    await bank.run()
    assert sorted(bank.told) == ["paid", "paid", "wired"]
    assert len(bank.effects) == 3 and "maf_audit.unsent" not in bank.session.state


async def test_results_of_an_earlier_turn_are_not_sent_again_after_a_pause(open_bank):
    bank = open_bank(lambda q: review_all(q) if q.arguments["amount"] == 50 else Decision.allow())
    request = await bank.ask(call("pay", amount=1), [call("pay", amount=50), call("pay", amount=2)])
    await bank.send(await bank.governance.reject(request, approver="bob"))
    assert (bank.effects, len(bank.told)) == ([("pay", 1), ("pay", 2)], 3)


async def test_the_policys_requests_may_be_answered_one_at_a_time(open_bank):
    bank = open_bank(review_all)
    first, second, third = (await bank.run([call("pay", amount=n) for n in (1, 2, 3)])).user_input_requests
    await bank.send(await bank.approve(first))
    bank.session = bank.saved()
    waiting = await bank.send(await bank.governance.reject(second, approver="bob"))
    assert (bank.effects, [each.id for each in waiting.user_input_requests]) == ([], [third.id])
    await bank.send(await bank.approve(third, "carol"))
    assert (sorted(bank.effects), len(bank.told), bank.refusals) == ([("pay", 1), ("pay", 3)], 3, [])
    assert sorted(start["approval"]["approver"] for start in bank.data("tool.started")) == ["alice", "carol"]


async def test_a_rejections_reason_reaches_the_provider_after_another_pause(open_bank, provider):
    bank = open_bank(lambda _: Decision.require_approval("Two", approvers={"count": 2}))
    first, second = (await bank.run([call("pay", amount=1), call("pay", amount=2)])).user_input_requests
    rejection = await bank.governance.reject(first, approver="mia", reason="No invoice")
    [again] = (await bank.send(rejection, await bank.approve(second))).user_input_requests
    await bank.send(await bank.approve(again, "max"))
    assert (bank.effects, str(provider.requests[-1]).count("No invoice")) == ([("pay", 2)], 1)
