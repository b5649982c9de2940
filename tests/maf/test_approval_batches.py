"""Requests that come with others: calls that MAF holds back, partial answers, and automatic ones."""

import pytest
from agent_framework import ToolApprovalMiddleware

from maf_audit import ApprovalError, Decision
from maf_audit.testing import call
from tests.support.bank import halve, no, review_all, yes

BATCH = [call("pay", amount=10), call("wire", amount=100)]


@pytest.mark.parametrize(("answer", "effects"), [(yes, [("pay", 10), ("wire", 100)]), (no, [("pay", 10)])])
async def test_a_held_call_runs_once_and_nobody_approved_it(open_bank, answer, effects):
    bank = open_bank()
    request = await bank.ask(BATCH)
    for _ in range(3):
        await bank.send(answer(request), session=bank.saved())
    assert sorted(bank.effects) == effects
    [held] = [start["approval"] for start in bank.data("tool.started") if start["tool"] == "pay"]
    assert (held["kind"], "grant_record" in held) == ("held", False)
    assert [data["tool"] for data in bank.data("approval.granted", "approval.rejected")] == ["wire"]


async def test_an_edited_held_call_does_not_run(open_bank):
    bank = open_bank()
    request = await bank.ask(BATCH)
    await bank.send(yes(request), session=bank.saved(lambda text: text.replace("10}", "9999}")))
    assert (bank.effects, bank.refusals) == ([("wire", 100)], ["altered"])


async def test_a_held_call_is_transformed_without_asking_anybody(open_bank):
    bank = open_bank(lambda question: halve(question) if question.tool == "pay" else Decision.allow())
    result = await bank.send(yes(await bank.ask(BATCH)))
    assert (sorted(bank.effects), result.user_input_requests) == ([("pay", 5), ("wire", 100)], [])


async def test_a_held_call_that_the_policy_gates_gets_its_own_approval(open_bank):
    bank = open_bank(review_all)
    first = await bank.approve(await bank.ask(BATCH))
    before = [bank.saved(), bank.saved()]
    [second] = (await bank.send(first)).user_input_requests
    assert (bank.effects, second.function_call.name) == ([("wire", 100)], "pay")

    answer = await bank.approve(second, "bob")
    await bank.send(first, session=before[0])
    await bank.send(answer, session=bank.saved())
    bank.assert_valid_history()
    await bank.send(first, session=before[1])
    await bank.send(answer)
    assert bank.effects == [("wire", 100), ("pay", 10)]
    assert [start["approval"]["approver"] for start in bank.data("tool.started")] == ["alice", "bob"]


async def test_a_plain_yes_to_the_tools_request_does_not_satisfy_the_policy(open_bank):
    bank = open_bank(review_all)
    await bank.send(yes(await bank.ask(call("wire", amount=100))))
    assert (bank.effects, bank.refusals) == ([], ["approver_required"])


async def test_an_early_answer_takes_effect_when_its_batch_is_complete(open_bank):
    bank = open_bank()
    first, second = (await bank.run([call("wire", amount=1), call("wire", amount=2)])).user_input_requests
    await bank.send(await bank.approve(first))
    assert (bank.effects, bank.events()[-1]) == ([], "approval.deferred")
    await bank.send(yes(second))
    assert sorted(bank.effects) == [("wire", 1), ("wire", 2)]
    assert (len(bank.data("approval.requested")), bank.refusals) == (2, [])


async def test_an_approval_for_a_tool_that_is_gone_is_recorded(open_bank):
    bank = open_bank()
    request = await bank.ask(call("wire", amount=1))
    del bank.tools[1]
    await bank.send(yes(request))
    assert bank.refusals == ["not_resumed"]


@pytest.mark.parametrize("order", ["before", "after"])
class TestAutomaticApprovals:
    def agent(self, bank, order):
        return bank.agent(**{order: [ToolApprovalMiddleware(auto_approval_rules=[lambda _: True])]})

    async def test_they_satisfy_the_tool_and_name_nobody(self, open_bank, order):
        bank = open_bank()
        await bank.run(BATCH, agent=self.agent(bank, order))
        assert sorted(bank.effects) == [("pay", 10), ("wire", 100)]
        assert bank.one("approval.granted")["gaps"] == {"approver": {"reason": "plain_response"}}

    async def test_they_do_not_satisfy_the_policy_and_do_not_loop(self, open_bank, order):
        bank = open_bank(review_all)
        await bank.run(call("pay", amount=5), agent=self.agent(bank, order))
        assert (bank.effects, bank.refusals) == ([], ["approver_required"] * 2)
        assert bank.events()[-1] == "approval.voided"
        with pytest.raises(ApprovalError, match="went on"):  # no session could run the grant
            await bank.approve(bank.one("approval.requested")["approval"]["request_id"])
