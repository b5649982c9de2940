"""What the host asserts is evidence. Its tenant also fences approvals."""

import asyncio

import pytest

from maf_audit import ApprovalError, Decision, Rules
from maf_audit.testing import call
from tests.support.bank import review_all, yes


async def test_scopes_nest_over_the_resolver_and_reach_the_policy(open_bank):
    async def resolver(context):
        return {"tenant": "from-resolver", "request_id": context.session.session_id, "user": None}

    bank = open_bank(lambda call: Decision.allow(rule=f"{call.tenant}/{call.user}"), resolver=resolver)
    with bank.governance.scope(tenant="acme"), bank.governance.scope(user="u1", workflow_id="bad\n"):
        await bank.run(call("pay", amount=5))
    start = bank.one("tool.started")
    assert start["host"] == {"asserted_by": "host", "tenant": "acme", "user": "u1", "request_id": "session-1"}
    assert (list(start["gaps"]), start["decision"]["rule"]) == (["host.workflow_id"], "acme/u1")


@pytest.mark.parametrize(("mine", "other"), [("a", "b"), ("a", None), (None, "b"), ("Müller", "Möller")])
async def test_an_approval_works_only_for_its_tenant(open_bank, mine, other):
    bank = open_bank()
    with bank.governance.scope(tenant=mine, checkpoint_id="1"):
        request = await bank.ask(call("wire", amount=5))
    with bank.governance.scope(tenant=other):
        for approved in (False, True):
            await bank.send(request.to_function_approval_response(approved), session=bank.saved())
    assert (bank.effects, bank.refusals) == ([], ["wrong_tenant"] * 2)
    with bank.governance.scope(tenant=mine, checkpoint_id="2", user="someone else"):
        await bank.send(yes(request))
    assert bank.effects == [("wire", 5)]


async def test_another_tenant_cannot_approve(open_bank):
    bank = open_bank()
    with bank.governance.scope(tenant="a"):
        request = await bank.ask(call("wire", amount=5))
    with bank.governance.scope(tenant="b"), pytest.raises(ApprovalError, match="another tenant"):
        await bank.approve(request)


@pytest.mark.parametrize(
    "resolver",
    [
        lambda _: 1 / 0,
        lambda _: "acme",
        lambda _: {"tennant": "acme"},
        lambda _: {"tenant": 7},
        lambda _: asyncio.sleep(9),
    ],
)
async def test_a_resolver_that_fails_leaves_a_gap_and_is_no_tenant(open_bank, resolver):
    bank = open_bank(resolver=resolver, policy_timeout=0.1)
    await bank.run(call("pay", amount=1))
    assert [field[:4] for field in bank.one("tool.started")["gaps"]] == ["host"]

    untenanted = open_bank()
    await bank.send(yes(await untenanted.ask(call("wire", amount=5))), session=untenanted.saved())
    assert (bank.effects, bank.refusals) == ([("pay", 1)], ["unknown_tenant"])


async def test_a_request_that_no_tenant_could_answer_is_a_denial(open_bank):
    bank = open_bank(review_all, resolver=lambda _: 1 / 0)
    await bank.run(call("pay", amount=5))
    assert "tenant" in bank.one("tool.denied")["decision"]["reason"]


@pytest.mark.parametrize("name", ["jürgen", "山田\u3000太郎", "Anne\u00a0Marie", "مهدی\u200cپور"])
async def test_users_tenants_and_approvers_have_names_in_any_script(open_bank, name):
    bank = open_bank(lambda asked: Decision.deny("no") if asked.user == name else Decision.allow())
    with bank.governance.scope(user=name):
        await bank.run(call("pay", amount=5))
    with bank.governance.scope(tenant=name):
        await bank.send(await bank.approve(await bank.ask(call("wire", amount=5)), name))
    assert (bank.effects, bank.one("tool.denied")["host"]["user"]) == ([("wire", 5)], name)
    start = bank.one("tool.started")
    assert (start["host"]["tenant"], start["approval"]["approver"], start["gaps"]) == (name, name, {})


NOT_MALLORY = "default: allow\nrules: [{id: r, tools: pay, when: identity.user == 'mallory', decision: deny}]"


@pytest.mark.parametrize("policy", [Rules(NOT_MALLORY), lambda asked: Decision.allow(rule=asked.user)])
@pytest.mark.parametrize(
    "resolver", [lambda _: {"user": "mallory\n"}, lambda _: {"user": 7}, lambda _: 1 / 0]
)
async def test_a_user_that_we_must_drop_does_not_slip_past_a_rule_that_reads_it(open_bank, policy, resolver):
    bank = open_bank(policy, resolver=resolver)
    await bank.run(call("pay", amount=5))
    assert (bank.effects, bank.one("tool.denied")["decision"]["source"]) == ([], "policy_error")
