"""What the judge makes of a policy's answer, its lateness and its version."""

import asyncio
import dataclasses
import enum
import time
from decimal import Decimal

import pytest
from pydantic import SecretBytes, SecretStr

from maf_audit import Decision, Rules, RunInput, ToolCall, combine
from maf_audit.evidence.identity import Gap, fingerprint
from maf_audit.policy.judge import Judge
from tests.policy.test_rules import call


async def judged(policy, question, timeout=5):
    snapshot, gaps = Judge(policy, timeout).snapshot(), {}
    return snapshot.verdict(await snapshot.ask(question), gaps, enforced=True), gaps


class Plan(enum.Enum):
    A = "gold card"


@pytest.mark.parametrize(
    ("value", "quoted"),
    [
        (7654321, "7,654,321"),
        (7654321, "EUR7.654.321,00"),
        (7654321.0, "7\u202f654\u202f321"),
        (1234.5, "1,234.50"),
        (1234.567, "about 1,235"),
        (Decimal("1234.50"), "1'234.5"),
        ("Jane Roe", "JANE ROE"),
        ("Jane  Roe", "jane_roe"),
        ("Jürgen Weiß", "JURGEN WEISS"),
        ("DE89 3704 0044", "de8937040044"),
        ("DE8937040044", "DE89 3704 0044"),
        ("line\nbreak", "'line\\nbreak'"),
        ([{"to": {"Jane Roe"}}], "Jane roe"),
        (Plan.A, "Gold Card"),
        (SecretStr("hunter2"), "hunter2"),
        ({"key": SecretBytes(b"hunter2")}, "b'hunter2'"),
        ({"key": SecretBytes(b"hunter2")}, "hunter2"),
    ],
)
async def test_a_reason_that_quotes_an_argument_in_another_form_is_left_out(value, quoted):
    verdict, gaps = await judged(lambda _: Decision.deny(f"Not for {quoted}."), call(x=value))
    assert (verdict.reason, gaps) == (None, {"reason": Gap("quotes_payload")})


@pytest.mark.parametrize("value", [500, "EUR", "no", 5.25, True, None, 10**5000], ids=lambda each: type(each))
async def test_a_reason_that_quotes_nothing_is_kept(value):
    reason = "An amateur may not pay over 5,000"
    assert (await judged(lambda _: Decision.deny(reason), call(x=value)))[0].reason == reason


@pytest.mark.parametrize(("kind", "kept"), [("sealed", False), ("clear", True)])
async def test_a_reason_may_not_quote_what_its_transform_sets_if_that_is_sealed(kind, kept):
    rules = Rules(f"default: allow\nrecord: [{{tools: '*', {kind}: [payee.iban]}}]")
    answer = Decision.transform({"payee": {"iban": "DE8937040044"}}, reason="Now DE8937040044", rule="swap")
    verdict, _ = await judged(combine(lambda _: answer, rules), call(payee={"iban": "old"}))
    assert (verdict.rule, verdict.reason) == ("swap", answer.reason if kept else None)


async def test_looking_for_quotes_in_huge_arguments_is_quick():
    question = call(text="ü" * 16_000_000, names=[f"name {n}" for n in range(50_000)], n=list(range(50_000)))
    began = time.process_time()
    verdict, _ = await judged(lambda _: Decision.deny("Too much"), question)
    assert verdict.reason == "Too much" and time.process_time() - began < 1


def at_once(_):
    return Decision.allow()


async def at_once_async(_):
    return Decision.allow()


async def after_a_few_awaits(_):
    for _ in range(5):
        await asyncio.sleep(0.001)
    return Decision.allow()


def slow(_):
    time.sleep(0.3)
    return Decision.allow()


async def blocks_the_loop(question):
    return slow(question)


async def slow_async(_):
    await asyncio.sleep(30)


async def blocks_and_waits(_):
    time.sleep(0.15)
    await asyncio.sleep(0.15)
    return Decision.allow()


@pytest.mark.parametrize("turns", [0, 2])
@pytest.mark.parametrize(
    ("policy", "source"),
    [
        (at_once, "policy"),
        (at_once_async, "policy"),
        (after_a_few_awaits, "policy"),
        (combine(after_a_few_awaits, at_once), "policy"),
        (slow, "policy_error"),
        (blocks_the_loop, "policy_error"),
        (slow_async, "policy_error"),
        (combine(at_once_async, slow), "policy_error"),
    ],
)
async def test_only_the_policys_own_time_counts_when_another_task_blocks_the_loop(policy, source, turns):
    async def block():
        for _ in range(turns):
            await asyncio.sleep(0)
        time.sleep(0.35)

    (verdict, _), _ = await asyncio.gather(judged(policy, call(), timeout=0.2), block())
    assert verdict.source == source


async def test_working_and_waiting_add_up():
    verdict, _ = await judged(blocks_and_waits, call(), timeout=0.2)
    assert (verdict.outcome, verdict.reason) == ("deny", "The policy gave no answer within 0.2 s")


async def test_cancelling_the_question_cancels_the_policy():
    started, cancelled = asyncio.Event(), asyncio.Event()

    async def policy(_):
        started.set()
        try:
            await asyncio.sleep(30)
        finally:
            cancelled.set()

    task = asyncio.create_task(judged(policy, call()))
    await started.wait()
    task.cancel()
    await asyncio.wait_for(cancelled.wait(), 5)
    assert task.cancelled()


async def test_a_version_that_changes_meanwhile_is_named_beside_the_one_that_was_asked():
    async def policy(_):
        asked, policy.version = policy.version, "v2"
        return Decision.allow(rule=asked)

    policy.version = "v1"
    verdict, gaps = await judged(policy, call())
    assert (verdict.rule, verdict.policy_version) == ("v1", "v1")
    assert gaps == {"policy_version": Gap("changed_while_deciding", fingerprint("v2"))}
    verdict, gaps = await judged(policy, call())
    assert (verdict.rule, verdict.policy_version, gaps) == ("v2", "v2", {})


async def test_an_approval_binds_to_neither_version_if_either_may_have_decided():
    def reloads(_):
        reloads.version = "v2"
        return Decision.require_approval("Ask")

    reloads.version = "v1"
    during = Judge(reloads, 5).snapshot()
    assert during.version_of(await during.ask(call())) not in ("v1", "v2", None)
    after = Judge(reloads, 5).snapshot()
    assert after.version_of(await after.ask(call())) == "v2"


async def test_a_policy_that_reloads_in_its_version_property_is_recorded_exactly():
    class Reloading:
        loaded = saved = "v1"

        @property
        def version(self):
            self.loaded = self.saved
            return self.loaded

        def __call__(self, _):
            return Decision.allow(rule=self.loaded)

    judge = Judge(policy := Reloading(), 5)
    policy.saved = "v2"
    snapshot, gaps = judge.snapshot(), {}
    verdict = snapshot.verdict(await snapshot.ask(call()), gaps, enforced=True)
    assert (verdict.rule, verdict.policy_version, gaps) == ("v2", "v2", {})


def swallows(question):
    try:
        return Decision.deny("Not her") if question.user == "eve" else Decision.allow()
    except Exception:
        return Decision.allow()


@pytest.mark.parametrize(
    "policy",
    [
        lambda question: Decision.deny("Not her") if question.user == "eve" else Decision.allow(),
        lambda question: Decision.allow(getattr(question, "user", None)),
        lambda question: Decision.allow(str(len(dataclasses.asdict(question)))),
        swallows,
        combine(Rules("default: allow"), at_once, swallows),
    ],
)
async def test_a_function_that_reads_a_dropped_name_denies(policy):
    verdict, _ = await judged(policy, ToolCall(tool="t", arguments={}, dropped=frozenset({"user"})))
    assert (verdict.outcome, verdict.source) == ("deny", "policy_error")
    assert verdict.reason == "The policy read the user, which was dropped"


async def test_a_function_that_reads_no_dropped_name_is_unaffected():
    def policy(question):
        assert isinstance(question, ToolCall) and "tool='t'" in repr(question)
        assert (question.tenant, question.call_id, "user" in question.dropped) == ("acme", None, True)
        return Decision.allow()

    question = ToolCall(tool="t", arguments={}, tenant="acme", dropped=frozenset({"user", "call_id"}))
    assert (await judged(policy, question))[0].outcome == "allow"


async def test_a_subclass_of_rules_may_judge_input_itself():
    class Closed(Rules):
        def judge_input(self, run):
            return Decision.deny("Closed")

    assert (await judged(Closed("default: allow"), RunInput(text="hi")))[0].outcome == "deny"


def test_only_rules_never_wait():
    rules = Rules("default: allow")
    policies = [None, rules, combine(rules, Rules("default: deny")), at_once, combine(rules, at_once)]
    assert [Judge(each, 5).snapshot().may_wait for each in policies] == [False, False, False, True, True]
    for policy in policies[:3]:
        with pytest.raises(StopIteration):
            Judge(policy, 5).snapshot().ask(call()).send(None)
