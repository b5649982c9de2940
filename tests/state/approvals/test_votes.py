"""Requests with terms, in the real tool loop."""

from datetime import timedelta

import pytest
from agent_framework import ToolApprovalMiddleware

from maf_audit import ApprovalError, Decision, Rules, combine
from maf_audit.testing import call
from tests.support.bank import no, review_all, yes

TWO_MANAGERS = Rules("""
default: allow
rules:
  - id: two-managers
    tools: "*"
    when: arguments.amount > 100
    decision: require_approval
    approvers: {role: manager, count: 2, not_requester: true}
    expires: 4h
""")


async def ask(bank, *turns, user="anna", **options):
    with bank.governance.scope(user=user):
        return await bank.ask(*(turns or [call("pay", amount=900)]), **options)


async def vote(bank, request, name, roles=("manager",)):
    return await bank.governance.approve(request, approver=name, roles=roles)


async def refusal(answering):
    with pytest.raises(ApprovalError) as raised:
        await answering
    return raised.value.reason


async def test_an_early_answer_pauses_again_and_the_last_vote_grants(open_bank):
    bank = open_bank(TWO_MANAGERS, plain_approvals="all")
    request = await ask(bank)
    for answer in [yes(request), await vote(bank, request, "mia", ["manager", "union"])] * 2:
        [again] = (await bank.send(answer)).user_input_requests
        assert (again.id, bank.effects) == (request.id, [])

    await bank.send(await vote(bank, again, "max"))
    assert bank.effects == [("pay", 900)]
    bank.assert_valid_history()
    assert bank.events() == [
        *("approval.requested", "approval.voted", *["approval.deferred"] * 4),
        *("approval.voted", "approval.granted", "tool.started", "tool.completed"),
    ]
    assert bank.one("approval.requested")["approval"]["approvers"] == [
        {"role": "manager", "count": 2, "not_requester": True}
    ]
    assert [each["approval"]["roles"] for each in bank.data("approval.voted")] == [["manager"]] * 2
    assert bank.one("tool.started")["approval"]["voters"] == ["mia", "max"]
    assert [span.name for span in bank.evidence.spans].count("approval.voted pay") == 2


async def test_a_vote_that_does_not_count_raises_and_is_on_record(open_bank):
    bank = open_bank(TWO_MANAGERS)
    request = await ask(bank)
    await vote(bank, request, "Zoë")
    reasons = [
        await refusal(vote(bank, request, "ANNA")),
        await refusal(vote(bank, request, "carl", ["clerk"])),
        await refusal(vote(bank, request, "ZOE\u0308")),
        await refusal(bank.governance.reject(request, approver="carl")),
    ]
    await vote(bank, request, "max")
    reasons += [await refusal(vote(bank, request, name)) for name in ("max", "moe")]
    expected = ["own_request", "role_required", "already_voted", "role_required"]
    expected += ["already_voted", "duplicate"]
    assert reasons == bank.refusals == expected


async def test_an_invisible_name_is_nobodys(open_bank):
    bank = open_bank(TWO_MANAGERS)
    with pytest.raises(ValueError, match="must name someone"):
        await vote(bank, await ask(bank), "\u3164")


@pytest.mark.parametrize("named", [True, False])
async def test_one_no_ends_it(open_bank, named):
    bank = open_bank(TWO_MANAGERS)
    request = await ask(bank)
    answer, copy = await vote(bank, request, "mia"), bank.saved()
    await bank.send(
        await bank.governance.reject(request, approver="max", roles=["manager"]) if named else no(request)
    )
    assert await refusal(vote(bank, request, "moe")) == "conflict"
    await bank.send(answer, session=copy)
    assert (bank.effects, bank.refusals[-1]) == ([], "rejected")


@pytest.mark.parametrize("user", [None, " ", "a\nb"])
async def test_not_requester_denies_if_nobody_is_known_to_ask(open_bank, user):
    bank = open_bank(TWO_MANAGERS)
    with bank.governance.scope(user=user):
        await bank.run(call("pay", amount=900))
    assert (bank.effects, bank.events()) == ([], ["tool.denied"])
    assert "names no user" in bank.told[0]


async def test_a_tools_own_request_and_a_hold_are_no_way_round_the_terms(open_bank):
    bank = open_bank(TWO_MANAGERS, plain_approvals="all")
    first = await ask(bank, [call("wire", amount=900), call("pay", amount=800)])
    with bank.governance.scope(user="a-worker"):
        requests = (await bank.send(await vote(bank, first, "mia"))).user_input_requests
    assert (len(requests), bank.effects) == (2, [])

    answers = []
    for request in requests:
        assert await refusal(vote(bank, request, "anna")) == "own_request"
        await vote(bank, request, "mia")
        answers.append(await vote(bank, request, "max"))
    await bank.send(*answers)
    assert sorted(bank.effects) == [("pay", 800), ("wire", 900)]


async def test_terms_stay_when_the_policy_asks_less_and_grow_when_it_asks_more(open_bank):
    decisions = [
        Decision.require_approval("Review", approvers={"count": 2}),
        Decision.allow(),
        *[Decision.require_approval("Review", approvers={"role": "legal"})] * 2,
    ]
    bank = open_bank(lambda _: decisions.pop(0))
    request = await ask(bank)
    [request] = (await bank.send(await vote(bank, request, "mia"))).user_input_requests
    [request] = (await bank.send(await vote(bank, request, "max"))).user_input_requests
    assert bank.data("approval.requested")[1]["approval"]["approvers"] == [{"count": 2}, {"role": "legal"}]
    await vote(bank, request, "lee", ["legal"])
    await bank.send(await vote(bank, request, "max"))
    assert bank.effects == [("pay", 900)]


async def test_a_tools_own_request_is_no_way_round_a_rules_expiry(open_bank):
    bank = open_bank(lambda _: Decision.require_approval("Review", expires=timedelta(microseconds=1)))
    request = await ask(bank, call("wire", amount=9))
    assert (await bank.send(await bank.approve(request))).user_input_requests
    assert bank.effects == []


async def test_every_combined_policy_gets_its_approvers(open_bank):
    def legal(_):
        return Decision.require_approval("Legal", approvers={"role": "legal"}, expires="1h")

    bank = open_bank(combine(review_all, TWO_MANAGERS, legal))
    request = await ask(bank)
    await vote(bank, request, "mia")
    await vote(bank, request, "max")
    assert await refusal(vote(bank, request, "moe")) == "not_needed"
    assert bank.data("approval.granted") == []
    await bank.send(await vote(bank, request, "lee", ["legal"]))
    assert bank.effects == [("pay", 900)]


@pytest.mark.parametrize("side", ["before", "after"])
async def test_middleware_that_approves_everything_neither_runs_it_nor_loops(open_bank, side):
    bank = open_bank(TWO_MANAGERS, plain_approvals="all")
    agent = bank.agent(**{side: [ToolApprovalMiddleware(auto_approval_rules=[lambda _: True])]})
    with bank.governance.scope(user="anna"):
        await bank.run(call("pay", amount=900), agent=agent)
    assert bank.events() == ["approval.requested", "approval.deferred", "approval.refused", "approval.voided"]
    assert (bank.effects, bank.refusals) == ([], ["votes_missing"])
