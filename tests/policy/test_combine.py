"""Several policies as one."""

import asyncio
import itertools

import pytest
from agent_framework import Agent, tool

from maf_audit import Decision, Rules, RunInput, combine, testing
from maf_audit.policy.judge import Judge
from tests.policy.test_judge import judged
from tests.policy.test_rules import call


def rules(*lines):
    return Rules("default: allow\nrules:\n" + "".join(f"- {{{line}}}\n" for line in lines))


CAP = rules("id: cap, tools: pay, when: arguments.amount > 50, decision: transform, set: {amount: 50}")
OVER_100 = rules("id: big, tools: pay, when: arguments.amount > 100, decision: deny, reason: Over 100")
NO_X = rules("id: no-x, stage: input, when: input == 'x', decision: deny")


def answering(outcome):
    return lambda _: Decision(outcome, rule=outcome)


def changing(**changes):
    return lambda question: Decision.transform({**question.arguments, **changes}, rule="change")


def fee(question):
    return Decision.transform({**question.arguments, "amount": question.arguments["amount"] + 1}, rule="fee")


async def review(_):
    await asyncio.sleep(0)
    return Decision.require_approval("A person looks", rule="review")


def test_the_strictest_answer_wins_in_any_order():
    order = ["allow", "require_approval", "deny"]
    for outcomes in itertools.product(order, repeat=3):
        decision = combine(*map(answering, outcomes))(call())
        assert decision.outcome == decision.rule == max(outcomes, key=order.index)


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("policies", "amount", "outcome", "rule", "arguments"),
    [
        ((CAP, OVER_100), 20, "allow", "default", None),
        ((CAP, OVER_100), 70, "allow", "cap", {"amount": 50}),
        ((CAP, OVER_100), 500, "deny", "big", None),
        ((changing(amount=500), OVER_100), 20, "deny", "big", None),
        ((fee, OVER_100), 99, "allow", "fee", {"amount": 100}),
        ((fee, OVER_100), 100, "deny", "big", None),
        ((fee, fee), 1, "allow", "fee", {"amount": 2}),
        ((CAP, review), 70, "require_approval", "review", {"amount": 50}),
        ((combine(OVER_100, combine(review)), CAP), 70, "require_approval", "review", {"amount": 50}),
    ],
)
async def test_what_runs_was_accepted_by_every_member(policies, step, amount, outcome, rule, arguments):
    ruling = await Judge(combine(*policies[::step]), 5).snapshot().ask(call("pay", amount=amount))
    assert (ruling.decision.outcome, ruling.decision.rule) == (outcome, rule)
    assert ruling.decision.arguments == arguments


def test_two_transforms_both_apply():
    for policies in itertools.permutations([CAP, changing(notify=True), OVER_100]):
        assert combine(*policies)(call("pay", amount=70)).arguments == {"amount": 50, "notify": True}


@pytest.mark.parametrize("policies", [(changing(amount=1), changing(amount=2)), (fee, changing(notify=True))])
async def test_transforms_that_do_not_settle_deny(policies):
    verdict, _ = await judged(combine(*policies), call("pay", amount=70))
    assert (verdict.outcome, verdict.source) == ("deny", "policy_error")
    assert "do not agree" in verdict.reason


async def test_a_member_cannot_change_what_the_next_one_judges():
    def edits(question):
        question.arguments["amount"] = 1
        return Decision.allow()

    assert (await judged(combine(edits, OVER_100), call("pay", amount=500)))[0].rule == "big"


@pytest.mark.parametrize(
    ("member", "reason"),
    [
        (lambda _: 1 / 0, "The policy raised ZeroDivisionError"),
        (lambda _: True, "The policy returned bool, not a Decision"),
        (CAP, "Rule cap could not be evaluated"),
    ],
)
async def test_a_member_that_fails_denies(member, reason):
    verdict, _ = await judged(combine(Rules("default: allow"), member), call("pay"))
    assert (verdict.outcome, verdict.source, verdict.reason) == ("deny", "policy_error", reason)


async def test_a_reason_from_a_file_is_kept_and_a_functions_quote_is_not():
    question = call("pay", amount=500, limit=100)
    assert (await judged(combine(review, OVER_100), question))[0].reason == "Over 100"
    assert (await judged(combine(lambda _: Decision.deny("Not 500"), OVER_100), question))[0].reason is None


class Stateful:
    version = "7"

    def __init__(self):
        self.finished = []

    async def __call__(self, _):
        return Decision.allow()

    async def judge_input(self, run):
        return Decision.deny("No y", rule="no-y") if run.text == "y" else Decision.allow()

    def run_finished(self, run_id):
        self.finished.append(run_id)
        raise RuntimeError


async def test_each_members_input_rules_and_end_of_run_are_kept():
    one, two = Stateful(), Stateful()
    policy = combine(combine(one, CAP), NO_X, two)
    assert [(await judged(policy, RunInput(text=text)))[0].rule for text in "xyz"] == ["no-x", "no-y", None]
    assert (await policy.judge_input(RunInput(text="y"))).rule == "no-y"
    Judge(policy, 5).run_finished("r1")
    assert one.finished == two.finished == ["r1"]
    assert not Judge(combine(CAP, review), 5).judges_input


def test_the_version_follows_each_members():
    policy = combine(CAP, member := Stateful(), review)
    member.version = "8"
    assert policy.version == f"{CAP.version}+8+unversioned"
    assert (combine(CAP).version, combine(review).version) == (CAP.version, None)
    many = [Rules(f"default: allow # {n}") for n in range(5)]
    assert len(combine(*many).version) == 71 and combine(*many).version != combine(*many[:4]).version
    assert Judge(combine(CAP, OVER_100), 5).rule_ids == ("cap", "default", "big")


def test_what_is_no_policy_is_refused():
    with pytest.raises(ValueError, match="at least one"):
        combine()
    with pytest.raises(TypeError, match=r"Rules\.load"):
        combine(CAP, "policy.yaml")


async def test_an_agent_runs_under_all_and_the_log_keeps_each_text():
    paid = []

    @tool
    def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    policy = combine(CAP, OVER_100, Stateful())
    with testing.capture(policy) as seen:
        client = testing.ScriptedClient([testing.call("pay", amount=n) for n in (500, 70)])
        await Agent(client=client, tools=[pay], middleware=[seen.governance]).run("hi")
    assert paid == [50]
    assert [each["data"]["policy"]["text"] for each in seen.records("policy.")] == [CAP.text, OVER_100.text]
    assert seen.records("tool.denied")[0]["data"]["decision"]["policy_version"] == policy.version
