"""An approver changes a call: what then runs, what the model is told, and what the evidence says."""

import asyncio
import json
import uuid
from contextlib import ExitStack
from datetime import timedelta
from decimal import Decimal
from typing import Annotated

import pytest
from agent_framework import tool
from msgspec.structs import replace
from pydantic import AfterValidator, BaseModel, Field

from maf_audit import ApprovalError, Decision, PolicyError, Rules, ToolCall, combine
from maf_audit.testing import call, capture
from tests.gate.test_waiting import in_code, in_sub_agent, pending, with_no_session
from tests.support.bank import Bank, review_all, yes
from tests.support.logs import Log
from tests.support.stores import verified

RULES = """
default: allow
record: [{tools: pay, clear: [amount]}]
rules:
  - {id: never, tools: pay, when: arguments.amount > 100000, decision: deny}
  - {id: two, tools: pay, when: arguments.amount > 1000, decision: require_approval,
     approvers: {role: manager, count: 2}, editable: [amount]}
  - {id: one, tools: pay, when: arguments.amount > 2, decision: require_approval, editable: amount}
"""
MANAGER = {"roles": ["manager"]}


def review_editable(asked):
    return Decision.require_approval("A person reviews it", editable=["amount", "payee"])


@pytest.fixture
def open_bank(isolated):
    with ExitStack() as stack:

        def open_bank(policy=None, audit="audit.db", streamed=False, **settings):
            evidence = capture(policy or Rules(RULES), audit, **{"inbox": True} | settings)
            stack.callback(lambda: verified(audit))
            return Bank(stack.enter_context(evidence), streamed)

        yield open_bank


async def resume(bank):
    return await bank.run(message=await bank.governance.answers(bank.session))


async def refusal(answer):
    with pytest.raises(ApprovalError) as raised:
        await answer
    return raised.value.reason


async def test_the_changed_call_runs_once_and_the_evidence_has_both(open_bank, any_store, streamed, isolated):
    bank = open_bank(audit=any_store, streamed=streamed)
    request = await bank.ask(call("pay", amount=900))
    await bank.governance.approve(request.id, approver="mia", arguments={"amount": 500})
    copy, answers = bank.saved(), await bank.governance.answers(bank.session)
    await bank.run(message=answers)
    assert bank.told == [
        'An approver changed this call. In place of your values, it had: {"amount": 500}\npaid'
    ]
    bank.assert_valid_history()
    await bank.run(message=answers, session=copy)
    assert bank.effects == [("pay", 500)]

    events = ("approval.requested", "approval.changed", "approval.granted", "tool.started")
    asked, changed, granted, started = map(bank.one, events)
    assert [each["recorded"]["amount"] for each in (asked, changed, granted, started)] == [900, 500, 500, 500]
    digests = [each["correlation"]["enforced_identity"] for each in (asked, changed, granted, started)]
    assert digests[0] != digests[1] and len(set(digests[1:])) == 1
    assert started["approval"]["changed"] == {"names": ["amount"], "by": ["mia"], "number": 1}

    log = Log(any_store, isolated)
    told = log.run("explain", request.id, "--unseal").out
    assert "approved by mia, as changed by mia" in told
    assert '{"from": {"amount": 900}, "to": {"amount": 500}}' in told
    bank.governance.audit.checkpoint()
    [start] = bank.evidence.records("tool.started")
    assert log.run("export", "--since", start["time"], "--output", "period.jsonl").code == 0
    assert verified("period.jsonl")
    assert verified(log.save("proof.json", "prove", request.id, "--arguments", '{"amount": 500}'))


async def test_it_works_on_the_request_itself_with_no_inbox(open_bank):
    bank = open_bank(inbox=False)
    request = await bank.ask(call("pay", amount=5000))
    change = {"arguments": {"amount": 4000}, **MANAGER}
    await bank.governance.approve(request, approver="mia", **change)
    await bank.send(await bank.governance.approve(request, approver="omar", **change))
    assert bank.effects == [("pay", 4000)]


@pytest.mark.parametrize("start", [with_no_session, in_sub_agent, in_code])
async def test_it_works_while_waiting_in_place(open_bank, start):
    bank = open_bank(approval_wait=timedelta(minutes=1))
    run = asyncio.create_task(start(bank))
    [request] = await pending(bank.governance)
    await bank.governance.approve(request.id, approver="mia", arguments={"amount": 3})
    await run
    assert bank.effects == [("pay", 3)]
    assert start is in_sub_agent or '{"amount": 3}' in bank.told[0]


async def test_earlier_votes_lapse_and_a_yes_to_the_old_call_is_refused(open_bank):
    bank = open_bank()
    request, approve = await bank.ask(call("pay", amount=5000)), bank.governance.approve
    await approve(request.id, approver="omar", **MANAGER)
    await approve(request.id, approver="mia", arguments={"amount": 90000}, **MANAGER)
    changed = await bank.governance.request(request.id)
    assert (changed.state, [vote.approver for vote in changed.votes]) == ("pending", ["mia"])
    assert (changed.arguments, changed.changed_from) == ({"amount": 90000}, {"amount": 5000})
    for seen in (request, request.id):
        assert await refusal(approve(seen, approver="omar", **MANAGER)) == "changed"
    with bank.governance.scope(approver="olga", **MANAGER):  # a host's page shows the old call too
        await bank.send(yes(request))
    assert (bank.effects, bank.refusals) == ([], ["changed"] * 3)

    await approve(changed.id, approver="omar", arguments={"amount": 80000}, **MANAGER)
    assert await refusal(approve(changed.id, approver="mia", **MANAGER)) == "stale"
    await approve((await bank.governance.request(request.id)).id, approver="mia", **MANAGER)
    await resume(bank)
    assert bank.effects == [("pay", 80000)]
    assert bank.one("tool.started")["approval"]["changed"]["by"] == ["mia", "omar"]


async def test_a_change_never_lowers_the_terms(open_bank):
    bank = open_bank()
    request = await bank.ask(call("pay", amount=5000))
    await bank.governance.approve(request.id, approver="mia", arguments={"amount": 1}, **MANAGER)
    await bank.send(yes(request))  # the policy would allow 1 with no approval at all
    assert bank.effects == [] and (await bank.governance.request(request.id)).missing[0].count == 1


async def test_a_new_policy_asks_again_and_no_less(open_bank):
    bank = open_bank(on_policy_change="rejudge")
    request = await bank.ask(call("pay", amount=5000))
    for approver in ("mia", "omar"):
        await bank.governance.approve(request.id, approver=approver, arguments={"amount": 1}, **MANAGER)
    bank.governance.use(Rules("default: allow"))
    await resume(bank)
    [again] = await bank.governance.requests()
    assert (bank.effects, again.arguments, again.missing[0].count) == ([], {"amount": 1}, 2)


@pytest.mark.parametrize("in_place", [False, True])
async def test_a_change_that_needs_more_is_asked_again(open_bank, in_place):
    bank = open_bank(approval_wait=timedelta(minutes=1))
    run = asyncio.create_task(with_no_session(bank) if in_place else bank.ask(call("pay", amount=5)))
    [request] = await pending(bank.governance)
    await bank.governance.approve(request.id, approver="carl", arguments={"amount": 5000})
    if not in_place:
        await run
        await resume(bank)
    [again] = await pending(bank.governance)
    assert (again.arguments, again.changed_by, again.votes) == ({"amount": 5000}, ("carl",), ())
    assert bank.effects == []
    for approver in ("mia", "omar"):
        await bank.governance.approve(again.id, approver=approver, **MANAGER)
    await (run if in_place else resume(bank))
    assert bank.effects == [("pay", 5000)] and '{"amount": 5000}' in bank.told[0]


@pytest.mark.parametrize(("amount", "told"), [(200000, "rule never"), ("lots", "not valid for the tool")])
async def test_a_change_that_is_denied_or_invalid_runs_neither_version(open_bank, amount, told):
    bank = open_bank()
    request = await bank.ask(call("pay", amount=5))
    await bank.governance.approve(request.id, approver="mia", arguments={"amount": amount})
    await resume(bank)
    assert bank.effects == [] and told in bank.told[0] and "An approver changed" in bank.told[0]
    assert (await bank.governance.request(request.id)).state == "denied"


async def test_a_change_is_invalid_even_if_its_error_is_falsy(open_bank):
    class Problems(Exception):
        def __len__(self):
            return 0

    def in_tens(amount):
        if amount % 10:
            raise Problems
        return amount

    def pay(amount: Annotated[int, AfterValidator(in_tens)]) -> None:
        bank.effects.append(amount)

    bank = open_bank()
    bank.tools = [tool(pay)]
    request = await bank.ask(call("pay", amount=50))
    await bank.governance.approve(request.id, approver="mia", arguments={"amount": 55})
    await resume(bank)
    assert bank.effects == []
    assert (await bank.governance.request(request.id)).state == "denied"


async def test_a_limit_counts_the_changed_amount(open_bank):
    bank = open_bank(
        Rules(RULES + "limits: [{id: day, tools: pay, sum: arguments.amount, window: 1d, max: 600}]")
    )
    for amount in (500, 200):
        request = await bank.ask(call("pay", amount=5))
        await bank.governance.approve(request.id, approver="mia", arguments={"amount": amount})
        await resume(bank)
    assert bank.effects == [("pay", 500)] and "Over the limit" in bank.told[-1]


async def test_a_change_that_was_erased_runs_neither_version(open_bank, isolated):
    bank = open_bank()
    request = await bank.ask(call("pay", amount=900))
    await bank.governance.approve(request.id, approver="mia", arguments={"amount": 500})
    assert Log("audit.db", isolated).run("forget", "--session", "session-1", "--actor", "ops").code == 0
    await resume(bank)
    assert bank.effects == [] and "was erased" in bank.told[0]


async def test_what_may_not_be_changed_is_refused_and_changes_nothing(open_bank):
    bank = open_bank()
    request = await bank.ask(call("pay", amount=5000))

    def change(roles=("manager",), **arguments):
        return bank.governance.approve(request.id, approver="mia", roles=roles, arguments=arguments)

    assert await refusal(change(payee="x")) == "not_editable"
    assert await refusal(change(roles=["clerk"], amount=5)) == "role_required"
    for value in (float("nan"), object(), "x" * 70000):
        with pytest.raises(ValueError, match="arguments m"):
            await change(amount=value)
    await change(amount=5000)  # as it is: a plain vote
    await bank.governance.approve(request.id, approver="omar", **MANAGER)
    assert await refusal(change(amount=5)) == "conflict"
    await resume(bank)
    assert bank.effects == [("pay", 5000)] and bank.told == ["paid"] and bank.data("approval.changed") == []


async def test_of_two_changes_at_once_one_lands(open_bank, any_store):
    bank, other = open_bank(audit=any_store), open_bank(audit=any_store)
    request = await bank.ask(call("pay", amount=900))
    changes = (
        worker.governance.approve(request.id, approver=name, arguments={"amount": amount})
        for worker, name, amount in [(bank, "mia", 500), (other, "omar", 600)]
    )
    results = await asyncio.gather(*changes, return_exceptions=True)
    await resume(bank)
    assert [result is None for result in results] == [bank.effects == [("pay", n)] for n in (500, 600)]
    assert len(bank.effects) == 1


class Payment(BaseModel):
    amount: Decimal
    payee: Annotated[str, AfterValidator(str.upper)]
    key: str = Field(default_factory=lambda: uuid.uuid4().hex)


@pytest.mark.parametrize("in_place", [False, True])
async def test_a_tool_gets_its_own_types_and_what_its_factories_had_made(open_bank, in_place):
    bank = open_bank(review_editable, approval_wait=timedelta(minutes=1))
    bank.tools = [tool(lambda **sent: bank.effects.append(sent), name="pay", schema=Payment)]
    session = {"session": None} if in_place else {}
    run = asyncio.create_task(bank.run(call("pay", amount="9999.90", payee="ann"), **session))
    [request] = await pending(bank.governance)
    await bank.governance.approve(request.id, approver="mia", arguments={"amount": 500})
    await run
    if not in_place:
        await resume(bank)
    assert bank.effects == [{"amount": Decimal(500), "payee": "ANN", "key": request.arguments["key"]}]


async def test_a_value_that_the_tool_makes_another_of_is_shown_again(open_bank):
    bank = open_bank(review_editable)
    bank.tools = [tool(lambda **sent: bank.effects.append(sent["payee"]), name="pay", schema=Payment)]
    request = await bank.ask(call("pay", amount=5, payee="ann"))
    await bank.governance.approve(request.id, approver="mia", arguments={"payee": "bob"})
    await resume(bank)
    [again] = await bank.governance.requests()
    assert (bank.effects, again.arguments["payee"]) == ([], "BOB")
    await bank.governance.approve(again.id, approver="mia")
    await resume(bank)
    assert bank.effects == ["BOB"]


async def test_a_transform_of_the_changed_call_is_shown_again(open_bank):
    def cap(asked):
        return Decision.transform({"amount": min(asked.arguments["amount"], 100)})

    bank = open_bank(combine(cap, review_editable))
    for amount in (50, 700):
        request = await bank.ask(call("pay", amount=900))
        await bank.governance.approve(request.id, approver="mia", arguments={"amount": amount})
        await resume(bank)
    [again] = await bank.governance.requests()
    assert (bank.effects, again.arguments) == ([("pay", 50)], {"amount": 100})


async def test_the_model_hears_of_the_change_when_the_tool_fails(open_bank):
    @tool
    def pay(amount: float) -> str:
        raise ConnectionError

    bank = open_bank()
    bank.tools = [pay]
    request = await bank.ask(call("pay", amount=900))
    await bank.governance.approve(request.id, approver="mia", arguments={"amount": 500})
    await resume(bank)
    assert '{"amount": 500}' in bank.told[0] and "Error" in bank.told[0]


async def test_the_command_line_changes_a_call(open_bank, isolated):
    bank, log = open_bank(), Log("audit.db", isolated)
    request = await bank.ask(call("pay", amount=900))

    def approve(change):
        return asyncio.to_thread(
            log.run, "approvals", "approve", request.id, "--approver", "mia", "--set", change
        )

    for change, cause in [
        ("amount=5,00", "must be a number"),
        ("amount", "--set takes"),
        ("x=1", "Editable: amount"),
    ]:
        code, _, error = await approve(change)
        assert code == 2 and cause in error
    assert "The call is changed" in (await approve("amount=500")).out
    shown = json.loads(log.run("approvals", "show", request.id, "--json").out)
    assert (shown["arguments"], shown["changed_by"]) == ({"amount": 500}, ["mia"])
    await resume(bank)
    assert bank.effects == [("pay", 500)]


def test_joined_policies_let_change_only_what_all_who_ask_do():
    asked = ToolCall(tool="pay", arguments={"amount": 5})
    assert combine(review_editable, Rules(RULES), Rules("default: allow"))(asked).editable == ("amount",)
    assert combine(Rules(RULES), review_all)(asked).editable == ()


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("decision: allow, editable: [amount]", "goes only with decision: require_approval"),
        ("decision: require_approval, editable: '*'", "whole arguments"),
        ("decision: require_approval, editable: [order.amount]", "whole arguments"),
    ],
)
def test_an_editable_that_could_not_work_is_refused(rule, cause):
    with pytest.raises(PolicyError, match=cause):
        Rules(f"default: deny\nrules: [{{id: a, tools: pay, {rule}}}]")


async def test_verify_finds_a_change_that_broke_the_rules(isolated):
    with capture(Rules(RULES), "audit.db", inbox=True) as evidence:
        bank = Bank(evidence, False)
        request = await bank.ask(call("pay", amount=5000))
        await bank.governance.approve(request.id, approver="olga", **MANAGER)
        for approver in ("mia", "omar"):
            await bank.governance.approve(
                request.id, approver=approver, arguments={"amount": 4000}, **MANAGER
            )
        await resume(bank)
    log = Log("audit.db", isolated)
    records = log.records()
    asked = next(each for each in records if each.event == "approval.requested")

    def edited(event, correlation=None, **approval):
        def edit(facts):
            facts = replace(facts, approval=replace(facts.approval, **approval))
            return replace(facts, correlation=correlation or facts.correlation)

        return [replace(each, data=edit(each.data)) if each.event == event else each for each in records]

    def without_vote_of(name):
        return [
            each for each in records if each.event != "approval.voted" or each.data.approval.approver != name
        ]

    for forged, finding in [
        (edited("approval.requested", editable=("payee",)), "does not list as editable"),
        (edited("approval.changed", roles=()), "someone who may not answer"),
        (edited("approval.changed", approver="omar"), "misstates who changed"),
        (without_vote_of("omar"), "grants without the votes"),
        (without_vote_of("mia"), "lacks the yes of whoever made it"),
        (edited("tool.started", asked.data.correlation), "is another action"),
        (edited("tool.started", changed=None), "is another action"),
        ([each for each in records if each.event != "approval.changed"], "is a vote for another action"),
    ]:
        log.rewrite(forged)
        assert finding in log.verify().messages
    log.rewrite(records)
    assert log.verify().found == []
