"""What the judge makes of a policy's answer, its lateness and its version."""

import asyncio
import dataclasses
import time

import pytest

from maf_audit import Decision, Rules, RunInput, ToolCall, combine
from maf_audit.evidence.identity import Gap, fingerprint
from maf_audit.gate.recording import Recorder
from maf_audit.policy.judge import Judge
from tests.policy.test_rules import call


async def judged(policy, question, timeout=5):
    """The verdict as it would be recorded, and its gaps."""
    snapshot, gaps = Judge(policy, timeout).snapshot(), {}
    ruling = await snapshot.ask(question)
    return Recorder().verdicts(snapshot.recording, "t", ruling, None, gaps)["decision"], gaps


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
    assert (await during.ask(call())).bound_version not in ("v1", "v2", None)
    after = Judge(reloads, 5).snapshot()
    assert (await after.ask(call())).bound_version == "v2"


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
    verdict = Recorder().verdicts((), "t", await snapshot.ask(call()), None, gaps)["decision"]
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
    assert [Judge(each, 5).snapshot().may_suspend for each in policies] == [False, False, False, True, True]
    for policy in policies[:3]:
        with pytest.raises(StopIteration):
            Judge(policy, 5).snapshot().ask(call()).send(None)
