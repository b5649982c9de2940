"""All that follows from a request or a call goes on for its user, tenant, facts and conversation."""

import pytest
from agent_framework import Agent, AgentSession, Message, tool

from maf_audit import ApprovalError, Decision, Rules
from maf_audit.testing import ScriptedClient, call
from tests.support.bank import no, yes
from tests.support.cli import maf_audit

REVIEWED = """
default: allow
rules:
  - {id: frozen, tools: pay, when: has(facts.frozen), decision: deny}
  - {id: large, tools: pay, when: arguments.amount == 1000, decision: require_approval}
"""
CAPPED = Rules(
    REVIEWED
    + """
limits: [{id: cap, tools: pay, sum: arguments.amount, per: identity.user, window: 1h, max: 1000}]
record: [{tools: pay, sealed: amount}]
"""
)


def add_child(bank, *turns, governed=True):
    middleware = [bank.governance] if governed else []
    child = Agent(client=ScriptedClient(turns), name="child", tools=bank.tools[:1], middleware=middleware)
    bank.tools = [*bank.tools, child.as_tool()]


async def ask_as(bank, **scope):
    with bank.governance.scope(**scope):
        return await bank.ask(call("pay", amount=1000))


def users(bank, *events):
    return [data.get("host", {}).get("user") for data in bank.data(*events)]


@pytest.mark.parametrize("governed", [True, False])
@pytest.mark.parametrize("resumer", [None, "mia"])
async def test_a_sub_agent_after_a_resume_works_for_who_asked(open_bank, governed, resumer):
    bank = open_bank(CAPPED)
    add_child(bank, call("pay", amount=999), governed=governed)
    answer = await bank.approve(await ask_as(bank, user="anna"))
    bank.model.turns.append(call("child", task="pay"))
    with bank.governance.scope(user=resumer):
        await bank.send(answer)
    assert (bank.effects, bank.one("tool.denied")["decision"]["rule"]) == ([("pay", 1000)], "cap")
    assert set(users(bank, "run.", "tool.")) == {"anna"}
    assert bank.data("tool.started")[0]["host"].get("resumed_by") == resumer
    assert "Erased 6 " in maf_audit("forget", "--user", "anna", "--actor", "ops", "--log", "audit.db").out


@pytest.mark.parametrize("retry", ["the answer", "no input", "new text"])
async def test_a_resume_that_is_retried_after_a_timeout_keeps_its_user(open_bank, retry):
    bank = open_bank(CAPPED)
    answer = await bank.approve(await ask_as(bank, user="anna"))
    bank.model.turns.append(TimeoutError())
    with pytest.raises(TimeoutError):
        await bank.send(answer)
    message = {"the answer": Message("user", [answer]), "no input": None, "new text": "go on"}[retry]
    await bank.run(call("pay", amount=999), message=message, session=bank.saved())
    assert (bank.effects, users(bank, "tool.denied")) == ([("pay", 1000)], ["anna"])


@pytest.mark.parametrize("how", ["rejected", "plain no", "revoked"])
async def test_a_run_goes_on_for_who_asked_however_it_was_answered(open_bank, how):
    bank = open_bank(CAPPED)
    request = await ask_as(bank, user="anna")
    if how == "rejected":
        await bank.governance.reject(request, approver="mia")
    if how == "revoked":
        maf_audit("approvals", "revoke", "--all", "--actor", "ops", "--log", "audit.db")
    bank.model.turns.append(call("pay", amount=5))
    with bank.governance.scope(user="mia"):
        await bank.send(no(request))
    assert users(bank, "tool.started") == ["anna"]


async def test_who_asked_cannot_approve_the_next_call_of_a_run_that_the_approver_resumed(open_bank):
    rule = "{id: r, tools: pay, decision: require_approval, approvers: {not_requester: true}}"
    bank = open_bank(Rules(f"default: allow\nrules: [{rule}]"))
    answer = await bank.approve(await ask_as(bank, user="anna"), "mia")
    bank.model.turns.append(call("pay", amount=2))
    with bank.governance.scope(user="mia"):
        [second] = (await bank.send(answer)).user_input_requests
    with pytest.raises(ApprovalError, match="whoever made the request"):
        await bank.approve(second, "anna")


async def test_a_user_who_says_something_new_has_the_later_calls_but_not_the_approved_one(open_bank):
    bank = open_bank(CAPPED)
    answer = await bank.approve(await ask_as(bank, user="anna"))
    bank.model.turns.append(call("pay", amount=5))
    with bank.governance.scope(user="mia"):
        await bank.send(answer, "and pay me 5")
    assert users(bank, "tool.started") == ["anna", "mia"]


async def test_a_resume_without_its_tenant_takes_the_tenant_for_dropped(open_bank):
    rule = "  - {id: n, tools: pay, when: arguments.amount < 9 && identity.tenant != null, decision: deny}"
    bank = open_bank(Rules(REVIEWED.replace("has(facts.frozen)", "'false'") + rule))
    answer = await bank.approve(await ask_as(bank, tenant="north", user="anna"))
    bank.model.turns.append(call("pay", amount=5))
    await bank.send(answer)
    assert (bank.effects, bank.refusals) == ([], ["wrong_tenant"])
    assert bank.one("tool.denied")["gaps"]["host"] == {"reason": "lost"}


FROZEN_LATER = """
default: require_approval
rules: [{id: frozen, tools: pay, when: has(facts.frozen), decision: deny}]
"""


@pytest.mark.parametrize(
    ("asked", "resumed", "runs"),
    [
        ({"frozen": True}, None, False),
        ({"frozen": True}, {"other": 1}, False),
        ({"other": 1}, None, True),
        (None, None, True),
    ],
)
async def test_a_fact_that_a_resume_lost_is_dropped_and_not_absent(open_bank, asked, resumed, runs):
    bank = open_bank(Rules(FROZEN_LATER))
    bank.tools[1].name = "pay"
    bank.tools = bank.tools[1:]  # MAF asks about it before the policy is asked
    with bank.governance.scope(facts=asked):
        request = await bank.ask(call("pay", amount=5))
    with bank.governance.scope(facts=resumed):
        await bank.send(await bank.approve(request))
    assert bool(bank.effects) == runs
    assert "frozen" not in str(bank.data("approval.requested"))


@pytest.mark.parametrize("governed", [True, False])
@pytest.mark.parametrize("per", ["identity.session_id", "identity.run_id"])
async def test_a_sub_agents_calls_count_against_its_conversation(open_bank, governed, per):
    bank = open_bank(
        Rules(f"default: allow\nlimits: [{{id: cap, tools: pay, per: {per}, window: 1h, max: 2}}]")
    )
    add_child(bank, call("pay", amount=2), "done", call("pay", amount=3), governed=governed)
    await bank.run(call("pay", amount=1), call("child", task="a"), call("child", task="b"))
    await bank.run(call("pay", amount=4), session=AgentSession())
    assert [amount for _, amount in bank.effects] == [1, 2, 4]


async def test_a_sub_agent_for_another_user_is_theirs(open_bank):
    def resolver(context):
        return {"user": "ben"} if context.agent.name == "child" else {"user": "anna", "tenant": "north"}

    bank = open_bank(resolver=resolver)
    add_child(bank, call("pay", amount=2))
    await bank.run(call("child", task="a"))
    assert bank.data("tool.started")[-1]["host"] == {"asserted_by": "host", "tenant": "north", "user": "ben"}


@pytest.mark.parametrize("streamed", [False])
@pytest.mark.parametrize(
    ("stops", "runs"),
    [
        (lambda facts: facts.get("frozen"), False),
        (lambda facts: "frozen" in facts, False),
        (lambda facts: dict(facts).get("frozen"), False),
        (lambda facts: facts["plan"] != "gold" or facts.get("never_given"), True),
    ],
)
async def test_a_function_may_read_only_the_facts_that_a_resume_has_not_lost(open_bank, stops, runs):
    bank = open_bank(lambda call: Decision.deny("no") if stops(call.facts) else Decision.allow())
    with bank.governance.scope(facts={"frozen": True, "plan": "gold"}):
        request = await bank.ask(call("wire", amount=5))
    with bank.governance.scope(facts={"plan": "gold"}):
        await bank.send(await bank.approve(request))
    assert bool(bank.effects) == runs


@pytest.mark.parametrize("streamed", [False])
@pytest.mark.parametrize(
    ("asked", "when"),
    [({"facts": {"frozen": True}}, "has(facts.frozen)"), ({"tenant": "north"}, "identity.tenant == 'north'")],
)
async def test_what_a_resume_lost_is_dropped_in_a_sub_agent_for_another_user(open_bank, asked, when):
    bank = open_bank(Rules(f'default: allow\nrules: [{{id: r, tools: pay, when: "{when}", decision: deny}}]'))
    child = Agent(ScriptedClient([call("pay", amount=2)]), tools=bank.tools[:1], middleware=[bank.governance])

    async def for_ben() -> None:
        with bank.governance.scope(user="ben"):
            await child.run("go")

    bank.tools = [*bank.tools, tool(for_ben)]
    with bank.governance.scope(user="anna", **asked):
        answer = await bank.approve(await bank.ask(call("wire", amount=5)))
    bank.model.turns.append(call("for_ben"))
    await bank.send(answer)
    assert ("pay", 2) not in bank.effects
    assert bank.one("tool.denied")["decision"]["source"] == "policy_error"


async def test_a_policy_error_closes_the_requests_that_no_pause_brings_back(open_bank):
    bank = open_bank(
        Rules("default: allow\nrules: [{id: r, tools: '*', when: has(facts.frozen), decision: deny}]")
    )
    with bank.governance.scope(facts={"frozen": False}):
        request = await bank.ask([call("wire", amount=5), call("pay", amount=6)])
    assert (await bank.send(yes(request))).user_input_requests == []
    assert sorted(each["tool"] for each in bank.data("approval.voided")) == ["pay", "wire"]
    with pytest.raises(ApprovalError, match="went on"):
        await bank.approve(request)
