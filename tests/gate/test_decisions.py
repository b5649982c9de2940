"""What a policy's answer does to a call and to a run."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from agent_framework import Agent, AgentLoopMiddleware, AgentSession

from maf_audit import Decision, Governance, MafAuditError, Rules
from maf_audit.testing import ScriptedClient, call
from tests.support.bank import review_all


async def test_with_no_policy_a_call_runs_between_two_records(open_bank):
    bank = open_bank()
    await bank.run(call("pay", amount=5))
    assert bank.effects == [("pay", 5)]
    assert bank.events("run.", "tool.") == ["run.started", "tool.started", "tool.completed", "run.finished"]
    start, end = bank.evidence.records("tool.")
    assert start["data"]["decision"]["source"] == "no_policy"
    assert end["data"] == start["data"] | {"start_id": start["id"], "ran": "yes"}


async def test_the_span_carries_what_its_records_say(open_bank):
    bank = open_bank(lambda _: Decision.allow(rule="fine"))
    await bank.run(asked := call("pay", amount=5))
    start, end = bank.evidence.records("tool.")
    spans = {span.name: span for span in bank.evidence.spans}
    span, correlation = spans["allow pay"], start["data"]["correlation"]
    assert span.parent.span_id == spans["run"].context.span_id
    assert (f"{span.context.trace_id:032x}", f"{span.context.span_id:016x}") == (
        end["trace_id"],
        end["span_id"],
    )
    assert {
        "gen_ai.tool.call.id": asked.call_id,
        "maf_audit.session.id": "session-1",
        "maf_audit.occurrence.id": correlation["occurrence_id"],
        "maf_audit.input_identity": correlation["input_identity"],
        "maf_audit.enforced_identity": correlation["input_identity"],
        "maf_audit.decision.rule": "fine",
        "maf_audit.record.0.id": start["id"],
        "maf_audit.record.1.id": end["id"],
    }.items() <= span.attributes.items()


async def test_the_model_is_told_of_a_denial_and_the_run_goes_on(open_bank):
    bank = open_bank(lambda _: Decision.deny("Not today"))
    result = await bank.run(call("pay", amount=5), "sorry")
    assert (bank.effects, bank.events(), result.text) == ([], ["tool.denied"], "sorry")
    assert "Not today" in bank.told[0]
    bank.assert_valid_history()
    correlation = bank.one("tool.denied")["correlation"]
    assert correlation["input_identity"] == correlation["enforced_identity"]
    assert all(span.status.is_ok for span in bank.evidence.spans)


async def test_a_transform_changes_what_runs_and_the_enforced_identity(open_bank):
    bank = open_bank(lambda _: Decision.transform({"amount": "100"}))
    await bank.run([call("pay", amount=900), call("pay", amount=100)])
    assert bank.effects == [("pay", 100)] * 2
    ends = bank.data("tool.completed")
    changed = [
        end["correlation"]["input_identity"] != end["correlation"]["enforced_identity"] for end in ends
    ]
    assert sorted(changed) == [False, True]
    assert [end["decision"]["transformed"] for end in ends] == changed
    assert [end["gaps"] for end in ends] == [{}, {}]


async def test_a_policy_cannot_change_the_arguments_unrecorded(open_bank):
    def policy(question):
        question.arguments["amount"] = 9999
        return Decision.allow()

    bank = open_bank(policy)
    await bank.run(call("pay", amount=5))
    assert bank.effects == [("pay", 5)]


def raises(_):
    raise RuntimeError("no")


def exits(_):
    raise SystemExit


async def cancels_itself(_):
    raise asyncio.CancelledError


async def hangs(_):
    await asyncio.sleep(30)


async def allows_when_cancelled(_):
    try:
        await asyncio.sleep(30)
    except asyncio.CancelledError:
        return Decision.allow()


@pytest.mark.parametrize(
    "policy",
    [
        raises,
        exits,
        cancels_itself,
        hangs,
        allows_when_cancelled,
        lambda _: threading.Event().wait(2),
        lambda _: None,
        lambda _: True,
        lambda _: "allow",
        lambda _: Decision.transform({"amount": object()}),
        Rules("default: allow\nrules: [{id: r, tools: pay, when: arguments.missing > 1, decision: allow}]"),
    ],
)
async def test_a_policy_that_fails_denies(open_bank, policy):
    bank = open_bank(policy, policy_timeout=0.2)
    await bank.run(call("pay", amount=5))
    assert bank.effects == []
    assert bank.one("tool.denied")["decision"]["source"] == "policy_error"


@pytest.mark.parametrize(
    ("policy", "span"),
    [
        (lambda _: Decision.deny("no"), "would_deny pay"),
        (lambda _: Decision.transform({"amount": 1}), "would_transform pay"),
        (review_all, "would_require_approval pay"),
        (raises, "would_deny pay"),
    ],
)
async def test_observe_mode_records_the_decision_and_runs_the_call_as_asked(open_bank, policy, span):
    bank = open_bank(policy, mode="observe")
    await bank.run(call("pay", amount=5))
    assert bank.effects == [("pay", 5)]
    start = bank.one("tool.started")
    assert start["decision"]["enforced"] is False
    assert start["correlation"]["input_identity"] == start["correlation"]["enforced_identity"]
    assert span in [span.name for span in bank.evidence.spans]


NO_INJECTION = Rules("default: allow\nrules: [{id: r, stage: input, when: input == 'bad', decision: deny}]")


async def test_a_denied_input_never_reaches_the_model(open_bank):
    bank = open_bank(NO_INJECTION)
    result = await bank.run(call("pay", amount=5), message="bad")
    assert result.text == "Denied by policy: Denied by rule r"
    assert (bank.model.heard, bank.events("run.", "tool.")) == ((), ["run.denied"])
    assert bank.one("run.denied")["decision"]["policy_version"] == NO_INJECTION.version


async def test_observe_mode_lets_a_denied_input_through(open_bank):
    bank = open_bank(NO_INJECTION, mode="observe")
    await bank.run(call("pay", amount=5), message="bad")
    assert bank.effects == [("pay", 5)]
    assert bank.one("run.started")["decision"]["outcome"] == "deny"


class Budget:
    """Three calls a run. It yields between reading the counters and answering, as a remote policy does."""

    def __init__(self):
        self.inputs, self.calls, self.finished = [], [], []
        self.run_finished = self.finished.append

    def judge_input(self, run):
        self.inputs.append(run)
        return Decision.allow()

    async def __call__(self, question):
        self.calls.append(question)
        await asyncio.sleep(0.001)
        return Decision.allow() if question.counters.calls < 3 else Decision.deny("spent")


async def test_parallel_calls_cannot_overspend(open_bank):
    bank = open_bank(Budget())
    await bank.run([call("pay", amount=n) for n in range(20)])
    assert len(bank.effects) == 3
    assert bank.one("run.finished")["counters"] == {"calls": 3, "denials": 17, "by_tool": {"pay": 3}}


@pytest.mark.parametrize("session_id", ["shared", None])
async def test_concurrent_runs_share_nothing(open_bank, session_id):
    bank = open_bank(policy := Budget())

    def run():
        model = ScriptedClient([call("pay", amount=n) for n in range(4)])
        agent = Agent(client=model, tools=bank.tools, middleware=[bank.governance])
        return bank.run(agent=agent, session=session_id and AgentSession(session_id=session_id))

    await asyncio.gather(*(run() for _ in range(8)))
    run_ids = [run.run_id for run in policy.inputs]
    assert sorted(set(run_ids)) == sorted(policy.finished) and len(run_ids) == 8
    for run_id in run_ids:
        assert [each.counters.calls for each in policy.calls if each.run_id == run_id] == [0, 1, 2, 3]
    assert {each.session_id for each in policy.inputs + policy.calls} == {session_id}


def test_one_governance_serves_many_threads_and_loops(open_bank):
    bank = open_bank(Budget())

    def work(_):
        model = ScriptedClient([[call("pay", amount=n) for n in range(5)]])
        agent = Agent(client=model, tools=bank.tools, middleware=[bank.governance])
        asyncio.run(bank.run(agent=agent, session=None))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))
    assert len(bank.effects) == len(bank.data("tool.completed")) == 36


async def test_the_same_governance_twice_governs_once(open_bank):
    bank = open_bank()
    await bank.run(call("pay", amount=5), middleware=[bank.governance])
    assert bank.events("run.", "tool.") == ["run.started", "tool.started", "tool.completed", "run.finished"]


async def test_two_different_ones_are_refused(open_bank):
    bank, other = open_bank(), open_bank(audit="other.db")
    with pytest.raises(MafAuditError, match=r"two Governance.*combine"):
        await bank.run(call("pay", amount=5), middleware=[other.governance])
    assert bank.effects == []


@pytest.mark.parametrize(
    "setting",
    [
        {"mode": "Observe"},
        {"plain_approvals": True},
        {"on_call_id_gap": "warn"},
        {"approval_ttl": 60},
        {"policy_timeout": 0},
        {"policy": "policy.yaml"},
        {"resolver": {"tenant": "a"}},
    ],
)
def test_a_bad_setting_is_named_before_a_log_is_made(isolated, setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        Governance(**setting)
    assert list(isolated.iterdir()) == []


async def test_the_iterations_of_a_loop_in_front_of_us_share_one_budget(open_bank):
    bank = open_bank(
        Rules("default: deny\nrules: [{id: r, tools: pay, when: counters.calls < 2, decision: allow}]")
    )
    loop = AgentLoopMiddleware(should_continue=lambda **_: True, max_iterations=4)
    await bank.run(*[call("pay", amount=1), "again"] * 4, agent=bank.agent(before=[loop]))
    assert (len(bank.effects), len(bank.data("tool.denied"))) == (2, 2)


async def test_parallel_calls_are_judged_side_by_side_unless_the_policy_reads_the_counters(open_bank):
    async def meets_the_others(question):
        await together.wait()
        return Decision.allow()

    together = asyncio.Barrier(10)
    bank = open_bank(meets_the_others)
    await bank.run([call("pay", amount=n) for n in range(10)])
    assert len(bank.effects) == bank.one("run.finished")["counters"]["calls"] == 10
