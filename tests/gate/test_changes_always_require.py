"""A rule's `editable` on a tool that asks by itself. The tool still never runs without a yes."""

import pytest
from agent_framework import Content, FunctionTool, Message

from maf_audit import Rules
from maf_audit.testing import call
from tests.support.bank import no, yes

RULES = Rules("""
default: allow
rules:
  - {id: never, tools: wire, when: arguments.amount > 100000, decision: deny}
  - {id: large, tools: wire, when: arguments.amount > 1000, decision: require_approval,
     approvers: {count: 2}, editable: [amount]}
""")


async def test_the_first_request_can_be_changed_and_has_the_rules_terms(open_bank):
    bank = open_bank(RULES, inbox=True)
    request = await bank.ask(call("wire", amount=5000))
    await bank.governance.approve(request.id, approver="mia", arguments={"amount": 5})
    changed = await bank.governance.request(request.id)
    assert changed.missing[0].count == 1
    await bank.governance.approve(changed.id, approver="omar")
    await bank.run(message=await bank.governance.answers(bank.session))
    assert bank.effects == [("wire", 5)] and '{"amount": 5}' in bank.told[0]
    assert bank.one("approval.requested")["approval"]["kind"] == "policy"
    bank.assert_valid_history()


@pytest.mark.parametrize(("answer", "effects"), [(yes, [("wire", 5)]), (no, [])])
async def test_a_call_that_the_policy_allows_still_waits_for_a_plain_answer(open_bank, answer, effects):
    bank = open_bank(RULES)
    request = await bank.ask(call("wire", amount=5))
    assert bank.effects == [] and bank.one("approval.requested")["approval"]["kind"] == "always_require"
    await bank.send(answer(request))
    assert bank.effects == effects


@pytest.mark.parametrize("in_order", [False, True])
async def test_each_call_of_a_turn_gets_a_request_of_its_own(open_bank, in_order):
    bank = open_bank(RULES)
    bank.model.function_invocation_configuration["allow_concurrent_invocation"] = not in_order
    paused = await bank.run([call("wire", amount=amount) for amount in (1, 2, 200000, 3)])
    first, second, third = paused.user_input_requests
    assert bank.effects == []
    await bank.send(yes(first), no(second), yes(third))
    assert sorted(bank.effects) == [("wire", 1), ("wire", 3)]
    bank.assert_valid_history()


async def test_in_observe_mode_the_tool_asks_as_it_would_without_us(open_bank):
    bank = open_bank(RULES, mode="observe")
    request = await bank.ask(call("wire", amount=5000))
    assert bank.effects == []
    await bank.send(yes(request))
    assert bank.effects == [("wire", 5000)]


async def test_it_does_not_slip_through_beside_a_call_that_the_application_runs(open_bank):
    bank = open_bank(RULES)
    bank.tools.append(FunctionTool(name="locate", func=None))
    outside = call("locate")
    paused = await bank.run([call("wire", amount=5), outside])
    assert bank.effects == []
    result = Message("tool", [Content.from_function_result(outside.call_id, result="here")])
    resumed = await bank.run(message=result)
    assert bank.effects == []
    asked = [*paused.user_input_requests, *resumed.user_input_requests]
    [request] = [each for each in asked if each.type == "function_approval_request"]
    await bank.send(yes(request))
    assert bank.effects == [("wire", 5)]
