"""What a pause keeps, and what a refusal closes."""

import datetime
from datetime import timedelta

import pytest
from agent_framework import AgentSession, Content, InMemoryHistoryProvider, Message

from maf_audit import ApprovalError, Decision, Rules
from maf_audit.testing import call
from tests.support.bank import raw_call, review_all, yes
from tests.support.cli import maf_audit


def review_large(asked):
    return review_all(asked) if asked.arguments["amount"] > 100 else Decision.allow()


@pytest.mark.parametrize("ids", [("a", "b", "c"), ("call_0", "call_0", "call_1")])
async def test_an_allowed_calls_result_survives_the_pause_where_history_is_saved_after_each_call(
    open_bank, ids
):
    bank = open_bank(review_large)
    agent = bank.agent(
        context_providers=[InMemoryHistoryProvider()], require_per_service_call_history_persistence=True
    )
    early, small, large = (
        raw_call(i, arguments=f'{{"amount": {n}}}') for i, n in zip(ids, (1, 5, 500), strict=True)
    )
    request = await bank.ask(early, [small, large], agent=agent)
    bank.session = bank.saved()
    await bank.send(await bank.approve(request), agent=agent)
    for _ in range(2):  # and it is saved for later turns
        assert bank.told == ["paid"] * 3
        bank.assert_valid_history()
        await bank.run(agent=agent)


async def test_a_run_that_only_answers_has_no_input_to_judge(open_bank):
    rule = "{id: empty, stage: input, when: input == '', decision: deny}"
    bank = open_bank(Rules(f"default: require_approval\nrules: [{rule}]"))
    await bank.send(await bank.approve(await bank.ask(call("pay", amount=5))))
    assert bank.effects == [("pay", 5)]
    assert ["decision" in start for start in bank.data("run.started")] == [True, False]
    await bank.run(message="")
    await bank.run(
        message=Message("user", [Content.from_uri("https://example.com/a.png", media_type="image/png")])
    )
    assert len(bank.data("run.denied")) == 2


def failing(times):
    """Asks, then fails `times` times, then asks again."""
    answers = iter([True, *[False] * times])
    return lambda asked: review_all(asked) if next(answers, True) else 1 / 0


@pytest.mark.parametrize("same_session", [True, False])
async def test_a_policy_that_fails_on_resume_leaves_the_grant_usable(open_bank, same_session):
    bank = open_bank(failing(1))
    request = await bank.ask(call("pay", amount=5))
    answer, stored = await bank.approve(request), bank.saved()
    [again] = (await bank.send(answer)).user_input_requests
    assert (bank.effects, again.id) == ([], request.id)
    assert bank.one("tool.denied")["decision"]["source"] == "policy_error"
    await bank.send(answer, session=bank.saved() if same_session else stored)
    assert (bank.effects, bank.refusals) == ([("pay", 5)], [])
    bank.assert_valid_history()


async def test_a_policy_that_keeps_failing_does_not_pause_for_ever(open_bank):
    bank = open_bank(failing(9))
    answer = await bank.approve(await bank.ask(call("pay", amount=5)))
    paused = [bool((await bank.send(answer)).user_input_requests) for _ in range(3)]
    assert (paused, bank.effects) == ([True, True, False], [])


async def test_a_resumed_run_is_for_the_user_who_asked(open_bank):
    users = []
    bank = open_bank(lambda asked: users.append(asked.user) or review_large(asked))
    with bank.governance.scope(user="anna"):
        request = await bank.ask(call("pay", amount=500))
    bank.model.turns.append(call("pay", amount=5))
    await bank.send(await bank.approve(request))
    assert users == ["anna"] * 3
    assert {each["host"]["user"] for each in bank.data("run.", "tool.")} == {"anna"}


async def test_an_old_or_foreign_answer_lends_nobody_its_user(open_bank):
    users = []
    bank = open_bank(lambda asked: users.append(asked.user) or review_large(asked))
    with bank.governance.scope(user="anna"):
        answer = await bank.approve(await bank.ask(call("pay", amount=500)))
    await bank.run(call("pay", amount=1), message=Message("user", [answer, "pay"]), session=AgentSession())
    await bank.send(answer)
    await bank.run(call("pay", amount=2), message=Message("user", [answer, "pay"]))
    assert users == ["anna", None, "anna", None]


async def test_a_request_that_a_new_policy_voided_stays_closed_to_an_old_worker(open_bank):
    old, new = (open_bank(Rules(f"default: require_approval # {n}")) for n in (1, 2))
    request = await old.ask(call("pay", amount=100))
    answer = await old.approve(request)
    await new.send(answer, session=old.saved())
    await old.send(answer)
    assert (old.effects, old.events()[2:]) == ([], ["approval.voided"] + ["approval.refused"] * 2)
    assert old.refusals == ["policy_changed"] * 2
    assert "pay: voided by a new policy" in maf_audit("explain", request.id, "--log", "audit.db").out


@pytest.mark.parametrize("by", ["resume", "approve", "reject", "revoke"])
async def test_an_expired_request_stays_closed_when_the_clock_steps_back(open_bank, monkeypatch, by):
    bank = open_bank(review_all)
    request = await bank.ask(call("pay", amount=100))
    await bank.approve(request)
    with monkeypatch.context() as clock:
        later = datetime.datetime.now(datetime.UTC) + timedelta(days=2)
        clock.setattr("maf_audit.state.approvals.request.now", later.isoformat)
        if by == "resume":
            await bank.send(yes(request), session=bank.saved())
        elif by == "approve":
            with pytest.raises(ApprovalError, match="expired"):
                await bank.approve(request, "bob")
        elif by == "reject":
            await bank.governance.reject(request, approver="bob")
        else:
            assert maf_audit("approvals", "revoke", "--all", "--actor", "ops", "--log", "audit.db").code == 0
    await bank.send(yes(request))
    closed = "revoked" if by == "revoke" else "expired"
    assert (bank.effects, bank.refusals[-1], len(bank.data(f"approval.{closed}"))) == ([], closed, 1)
