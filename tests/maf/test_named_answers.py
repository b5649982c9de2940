"""`scope(approver=)` and the resolver name whose plain answers a run's input holds."""

import pytest
from agent_framework import AgentSession, Message, ToolApprovalMiddleware, WorkflowBuilder, agent_middleware

from maf_audit import Decision, Governance
from maf_audit.testing import call
from tests.support.bank import halve, no, review_all, yes


def two_managers(_):
    return Decision.require_approval("Big", approvers={"role": "manager", "count": 2, "not_requester": True})


async def send_as(bank, name, *answers, roles=("manager",), **options):
    with bank.governance.scope(user=name, approver=name, roles=roles):
        return await bank.send(*answers, **options)


async def ask_as_anna(bank, *calls):
    with bank.governance.scope(user="anna"):
        return (await bank.run(list(calls))).user_input_requests


def voters(bank):
    return [each["approval"]["approver"] for each in bank.data("approval.voted")]


@pytest.mark.parametrize(("name", "policy"), [("pay", review_all), ("wire", None)])
async def test_a_plain_yes_is_the_approvers_and_runs_the_call_once(open_bank, name, policy):
    bank = open_bank(policy)
    [request] = await ask_as_anna(bank, call(name, amount=5))
    for copy in (bank.saved(), bank.saved()):
        await send_as(bank, "mia", yes(request), session=copy)
    assert (bank.effects, bank.refusals) == ([(name, 5)], ["replayed"])
    start = bank.one("tool.started")
    assert (start["approval"]["approver"], start["host"]["user"], start["gaps"]) == ("mia", "anna", {})


async def test_the_resolver_can_name_them_and_a_no_is_theirs_too(open_bank):
    bank = open_bank(review_all, resolver=lambda _: {"approver": "mia", "roles": ["manager"]})
    await bank.send(no(await bank.ask(call("pay", amount=5))))
    assert bank.one("approval.rejected")["approval"]["approver"] == "mia"
    assert (bank.effects, bank.refusals) == ([], [])


async def test_each_yes_is_one_vote_under_the_terms(open_bank):
    bank = open_bank(two_managers)
    [request] = await ask_as_anna(bank, call("pay", amount=5))
    for name, roles in [("anna", ["manager"]), ("tom", []), ("mia", ["manager"]), ("mia", ["manager"])]:
        [request] = (await send_as(bank, name, yes(request), roles=roles)).user_input_requests
    assert (bank.effects, bank.refusals) == ([], ["own_request", "role_required", "already_voted"])
    await send_as(bank, "max", yes(request))
    assert bank.one("tool.started")["approval"]["voters"] == ["mia", "max"]


async def test_one_account_has_one_vote_under_any_name(open_bank):
    bank = open_bank(two_managers)
    [request] = await ask_as_anna(bank, call("pay", amount=5))
    await bank.governance.approve(request, approver="Mia Lund", roles=["manager"], account="oid-1")
    with bank.governance.scope(approver="mia", roles=["manager"], account="oid-1"):
        await bank.send(yes(request))
    assert (bank.effects, bank.refusals) == ([], ["already_voted"])


async def test_an_earlier_yes_in_the_transcript_is_not_the_next_senders(open_bank):
    bank = open_bank(two_managers)
    [request] = await ask_as_anna(bank, call("pay", amount=5))
    await send_as(bank, "mia", yes(request))
    transcript = [Message("user", [yes(request)]), Message("assistant", [request]), Message("user", ["Why?"])]
    with bank.governance.scope(approver="max", roles=["manager"]):
        await bank.run(message=transcript)
    assert (bank.effects, voters(bank)) == ([], ["mia"])


async def test_nor_is_one_that_waits_for_its_batch(open_bank):
    bank = open_bank(two_managers)
    first, second = await ask_as_anna(bank, call("pay", amount=1), call("pay", amount=2))
    await send_as(bank, "mia", yes(first))
    await send_as(bank, "max", yes(first), yes(second))
    assert (bank.effects, voters(bank)) == ([], ["mia", "max"])


@pytest.mark.parametrize("place", ["before", "after"])
async def test_an_answer_that_middleware_makes_up_is_nobodys(open_bank, place):
    bank = open_bank(review_all)
    agent = bank.agent(**{place: [ToolApprovalMiddleware(auto_approval_rules=[lambda _: True])]})
    with bank.governance.scope(approver="mia"):
        await bank.run(call("pay", amount=5), agent=agent)
    assert (bank.effects, bank.events("approval.granted")) == ([], [])
    assert "approver_required" in bank.refusals


async def test_nor_is_one_that_it_turns_round_or_sends_in_a_run_of_its_own(open_bank):
    @agent_middleware
    async def turn_round(context, call_next):
        context.messages = [Message("user", [yes(request)])]
        await call_next()

    @agent_middleware
    async def run_again(context, call_next):
        await bank.agent().run(Message("user", [yes(request)]), session=bank.saved())
        await call_next()

    bank = open_bank(review_all, resolver=lambda _: {"approver": "mia"})
    request = await bank.ask(call("pay", amount=5))
    await bank.send(no(request), agent=bank.agent(before=[turn_round]), session=bank.saved())
    await bank.run(agent=bank.agent(before=[run_again]), session=AgentSession())
    assert (bank.effects, bank.refusals) == ([], ["approver_required"] * 2)


async def test_a_yes_to_other_arguments_or_in_another_session_is_no_vote(open_bank):
    bank = open_bank(review_all)
    request = await bank.ask(call("pay", amount=5))
    await send_as(bank, "mia", yes(request), session=AgentSession())
    copy, edited = bank.saved(), yes(request)
    edited.function_call.arguments = {"amount": 900}
    await send_as(bank, "mia", edited, session=copy)
    assert (bank.effects, bank.events("approval.granted")) == ([], [])


async def test_a_call_that_is_asked_again_needs_their_yes_again(open_bank):
    bank = open_bank(halve)
    first = await bank.ask(call("wire", amount=8))
    [second] = (await send_as(bank, "mia", yes(first))).user_input_requests
    assert bank.effects == []
    await send_as(bank, "max", yes(second))
    assert (bank.effects, bank.one("tool.started")["approval"]["approver"]) == ([("wire", 4)], "max")


async def test_a_workflows_responses_count_too(open_bank):
    bank = open_bank(review_all)
    bank.model.turns.append(call("pay", amount=5))
    workflow = WorkflowBuilder(start_executor=bank.agent(name="clerk")).build()
    [event] = (await workflow.run("go")).get_request_info_events()
    with bank.governance.scope(approver="mia"):
        await workflow.run(responses={event.request_id: yes(event.data)})
    assert bank.one("tool.started")["approval"]["approver"] == "mia"


async def test_an_inner_approver_does_not_get_the_outer_ones_roles(open_bank):
    bank = open_bank(two_managers)
    [request] = await ask_as_anna(bank, call("pay", amount=5))
    with bank.governance.scope(approver="mia", roles=["manager"]), bank.governance.scope(approver="tom"):
        await bank.send(yes(request))
    assert bank.refusals == ["role_required"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"roles": ["manager"]}, "an approver's"),
        ({"approver": ""}, "approver"),
        ({"approver": "a", "roles": "x"}, "list"),
    ],
)
def test_a_scope_that_names_nobody_is_refused(isolated, fields, message):
    with (
        Governance() as governance,
        pytest.raises((TypeError, ValueError), match=message),
        governance.scope(**fields),
    ):
        pass
