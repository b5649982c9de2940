"""What a rule sees beside the call: the time, the application's facts, and the latest message."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from agent_framework import Agent, Message, tool

from maf_audit import Decision, PolicyError, Rules, ToolCall, combine
from maf_audit.testing import ScriptedClient, call, capture
from tests.policy.test_combine import rules
from tests.support.cli import maf_audit

LATE = "id: late, tools: pay, when: \"now.getHours('Europe/Berlin') >= 18\", decision: deny"
BLOCKED = rules("id: blocked, tools: pay, when: has(facts.blocked), decision: deny")


@tool
def pay(amount: int) -> str:
    return "paid"


async def run(evidence, message="go", amount=5):
    model = ScriptedClient([call("pay", amount=amount)])
    await Agent(client=model, tools=[pay], middleware=[evidence.governance]).run(message)


@pytest.mark.parametrize(("month", "outcome"), [(1, "allow"), (7, "deny")])
def test_office_hours_follow_daylight_saving(month, outcome):
    now = datetime(2026, month, 5, 16, 30, tzinfo=UTC)
    assert rules(LATE)(ToolCall(tool="pay", arguments={}, now=now)).outcome == outcome


def test_a_field_of_now_is_refused_at_load():
    with pytest.raises(PolicyError, match=r":3: when: now has no field 'hour'"):
        rules("id: a, tools: pay, when: now.hour > 1, decision: deny")


async def test_facts_merge_by_name_and_reach_no_record_or_span():
    seen = []

    def policy(question):
        seen.append((json.dumps(question.facts), question.now))
        question.facts["tags"].append("edited")
        return Decision.allow(f"In {question.facts['region']}")

    given = {"facts": {"region": "resolved", "tier": "resolved", "tags": []}}
    with capture(policy, resolver=lambda _: given) as evidence:
        scope = evidence.governance.scope
        with scope(facts={"region": "outer", "tier": "platinum"}), scope(facts={"region": "atlantis"}):
            await run(evidence)
        await run(evidence)
    assert json.loads(seen[0][0]) == {"region": "atlantis", "tier": "platinum", "tags": []}
    assert json.loads(seen[1][0]) == {"region": "resolved", "tier": "resolved", "tags": []}
    assert timedelta(0) < datetime.now(UTC) - seen[0][1] < timedelta(minutes=1)
    kept = json.dumps(evidence.records()) + "".join(span.to_json() for span in evidence.spans)
    assert "atlantis" not in kept and "platinum" not in kept


def reads_facts(question):
    return Decision.deny("Blocked") if "blocked" in question.facts else Decision.allow()


@pytest.mark.parametrize("policy", [BLOCKED, reads_facts, combine(Rules("default: allow"), reads_facts)])
@pytest.mark.parametrize(
    "resolver", [lambda _: 1 / 0, lambda _: {"fact": {"blocked": 1}}, lambda _: {"facts": ["blocked"]}]
)
async def test_facts_that_a_resolver_lost_do_not_pass_for_absent(policy, resolver):
    with capture(policy, resolver=resolver) as evidence, evidence.governance.scope(user="u", tenant="t"):
        await run(evidence)
    [denied] = evidence.records("tool.")
    assert denied["data"]["decision"]["source"] == "policy_error"


async def test_a_fact_from_a_scope_outlives_a_failed_resolver():
    policy = rules("id: eu, tools: pay, when: facts.region == 'eu', decision: allow")
    with capture(policy, resolver=lambda _: 1 / 0) as evidence:
        with evidence.governance.scope(facts={"region": "eu"}):
            await run(evidence)
        with pytest.raises(TypeError, match="facts must be a mapping"), evidence.governance.scope(facts="eu"):
            pass
    assert evidence.records("tool.started")[0]["data"]["decision"]["rule"] == "eu"


async def test_an_input_rule_sees_the_latest_message_apart_from_the_history():
    policy = rules("id: rude, stage: input, when: user_message.contains('rude'), decision: deny")
    history = [Message("user", ["rude"]), Message("assistant", ["No"])]
    with capture(policy) as evidence:
        await run(evidence, [*history, Message("user", ["sorry"])])
        await run(evidence, history)
    assert [each["event"] for each in evidence.records("run.started", "run.denied")] == [
        "run.started",
        "run.denied",
    ]


def test_policy_check_takes_a_time_and_facts(tmp_path):
    (path := tmp_path / "policy.yaml").write_text(rules(LATE).text + BLOCKED.text.splitlines()[-1])
    assert len(Rules.load(path).rule_ids) == 3

    def check(*options):
        return maf_audit("policy", "check", path, "--tool", "pay", *options)

    assert "rule       late" in check("--now", "2026-03-02T18:00+01:00")[1]
    assert "rule       default" in check("--now", "2026-03-02 16:59")[1]
    assert "rule       blocked" in check("--now", "2026-03-02", "--facts", '{"blocked": 1}')[1]
    assert [check(*bad)[0] for bad in (("--now", "noon"), ("--facts", "[]"))] == [2, 2]
