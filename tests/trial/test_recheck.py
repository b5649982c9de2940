"""`policy replay` with no file: is each recorded decision what its policy gives?"""

import asyncio
import datetime
import random
from decimal import Decimal
from pathlib import Path

import pytest
from agent_framework import Agent, AgentSession, Message
from pydantic import BaseModel

from maf_audit import Rules, combine
from maf_audit.testing import ScriptedClient, call
from tests.support.bank import review_all
from tests.support.cli import maf_audit
from tests.trial.commands import ALL, CLEAR, causes, counts, replay, rows

CONDITIONS = [
    "arguments.amount > 100",
    "arguments.amount / 2.0 < 20.0",
    "arguments.count / 2 == 1",
    "has(arguments.note)",
    'arguments.?note.orValue("") == "rush"',
    'arguments.due < timestamp("2026-06-01T00:00:00Z")',
    'arguments.payee.country in ["DE", "FR"]',
    "counters.calls >= 2",
    "counters.denials > 0 || counters.by_tool.send > 1",
    "now.getMilliseconds() % 2 == 0",
    "facts.tier > 1",
    "has(facts.tier) && facts.tier == 1",
    'identity.user == "anna"',
    "seen.looked",
    "arguments.payee.country in seen.countries",
]
DECISIONS = ["allow", "allow", "deny", "require_approval", "transform, set: {count: 1}"]
SEEDS = [3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 15))]
"""Most are left to the slow half of the tests."""
FIXED = """
remember:
  - {id: looked, tools: look, when: arguments.count > 0}
  - {id: countries, tools: look, values: result}
limits:
  - {id: cap, tools: send, sum: arguments.amount, per: identity.user, window: 24h, max: 900}
  - {id: often, tools: look, window: day, max: 9, decision: require_approval}
"""


class Payee(BaseModel):
    country: str


def send(amount: Decimal, count: int, due: datetime.datetime, payee: Payee, note: str | None = None) -> str:
    return "sent"


async def look(
    amount: float, count: int, due: datetime.datetime, payee: dict, note: str | None = ""
) -> list[str]:
    await asyncio.sleep(0)
    return [payee["country"]]


def random_policy(rng):
    rules = (
        f"  - {{id: r{n}, tools: {rng.choice(['send', 'look', '[send, look]'])}, when: '{when}', "
        f"decision: {rng.choice(DECISIONS)}}}\n"
        for n, when in enumerate(rng.sample(CONDITIONS, 5))
    )
    return f"default: {rng.choice(DECISIONS[:2] * 2 + DECISIONS[2:4])}\n{ALL}{FIXED}rules:\n{''.join(rules)}"


def random_call(rng):
    optional = rng.choice([{}, {"note": None}, {"note": "rush"}])
    return call(
        rng.choice(["send", "look"]),
        amount=rng.choice([5, "30", 99.5, 250]),
        count=rng.choice([0, 2, 3, 3]),
        due=rng.choice(["2026-01-01T00:00:00Z", "2026-12-01T09:00:00+01:00", "2026-01-01T00:00:00"]),
        payee={"country": rng.choice(["DE", "US"])},
        **optional,
    )


async def work(governance, rng, *, width):
    """One conversation of a few turns, whose requests get random answers."""
    session = AgentSession()
    facts = rng.choice([{}, {"tier": 1}, {"tier": 2}])
    with governance.scope(user=rng.choice(["anna", "ben"]), facts=facts):
        turns = [[random_call(rng) for _ in range(rng.randint(1, width))] for _ in range(4)]
        agent = Agent(client=ScriptedClient(turns), tools=[send, look], middleware=[governance])
        result = await agent.run("go", session=session)
        said = {}  # a request comes back if the policy fails on it
        while requests := result.user_input_requests:
            for each in requests:
                said.setdefault(each.id, rng.choice([governance.approve] * 3 + [governance.reject]))
            answers = [await said[each.id](each, approver="mia") for each in requests]
            result = await agent.run(Message("user", answers), session=session)


@pytest.mark.parametrize("seed", SEEDS)
async def test_an_honest_log_replays_without_a_difference(open_bank, seed):
    rng = random.Random(seed)
    for mode in ("enforce", "enforce", "observe"):
        governance = open_bank(Rules(random_policy(rng)), mode=mode).governance
        await asyncio.gather(*(work(governance, random.Random(rng.random()), width=3) for _ in range(2)))

    calls, changed, undecided = counts(result := replay(None, "--unseal"))
    assert (calls > 25, changed, undecided) == (True, 0, 0), causes(result)
    assert replay()["changed"] == 0  # with less to go on


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
async def test_the_rules_in_force_change_nothing_and_nor_does_a_draft(open_bank, seed):
    rng = random.Random(seed)
    text = random_policy(rng).replace("getMilliseconds", "getFullYear")  # so that the seed alone decides
    governance = open_bank(Rules(text)).governance
    for _ in range(4):
        await work(governance, rng, width=1)

    assert counts(result := replay(text, "--unseal"))[1:] == (0, 0), (rows(result), causes(result), text)
    draft = maf_audit("policy", "draft", "--unseal", "--log", "audit.db").out
    assert rows(replay(draft, "--unseal")) == [], draft


POLICY = f"""
default: deny
{CLEAR}
limits: [{{id: cap, tools: pay, sum: arguments.amount, window: day, max: 1000}}]
rules: [{{id: small, tools: pay, when: arguments.amount <= 100, decision: allow}}]
"""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", []),
        ('"amount":40', '"amount":400', [(1, "small", "allow", "default", "deny")]),
        ('"amount":500', '"amount":50', [(1, "default", "deny", "cap", "deny")]),
        ('"rule":"small"', '"rule":"other"', [(1, "other", "allow", "small", "allow")]),
        ('"amount":"40"', '"amount":"4"', [(1, "small", "allow", "cap", "deny")]),
    ],
)
async def test_an_auditor_finds_a_false_decision_in_an_export(open_bank, old, new, expected):
    await open_bank(Rules(POLICY)).run(call("pay", amount=40), call("pay", amount=500))
    Path("log.jsonl").write_text(maf_audit("export", "--log", "audit.db").out.replace(old, new))
    result = replay(log="log.jsonl", code=1 if expected else 0)
    assert (result["calls"], result["undecided"], rows(result)) == (2, 0, expected)


async def test_a_text_that_is_not_its_versions_is_a_failure(open_bank):
    await open_bank(Rules(POLICY)).run(call("pay", amount=40))
    Path("log.jsonl").write_text(maf_audit("export", "--log", "audit.db").out.replace("<= 100", "<= 999"))
    assert "another's" in replay(log="log.jsonl", code=1)["problems"][0]


async def test_combined_rules_are_checked_and_code_is_undecided(open_bank):
    await open_bank(combine(Rules("default: allow"), Rules(POLICY))).run(call("pay", amount=500))
    await open_bank(combine(Rules(POLICY), review_all)).run(call("pay", amount=5))
    result = replay()
    assert (counts(result), "is code" in causes(result)) == ((2, 0, 1), True)


async def test_invalid_arguments_are_not_judged_as_their_types_would_make_them(open_bank):
    bank = open_bank(Rules(POLICY.replace("pay", "send")))
    bank.tools = [send]
    await bank.run(call("send", amount="40"))
    assert bank.one("tool.denied")["decision"]["source"] == "policy_error"
    assert counts(replay()) == (1, 0, 1)


@pytest.mark.parametrize("form", [1, 2])
def test_the_log_of_an_earlier_release_replays_without_a_difference(isolated, form):
    export = Path(__file__).parents[1] / f"release/format-{form}/audit.jsonl"
    calls, changed, undecided = counts(replay(log=export))
    assert (changed, calls > undecided) == (0, True)
    draft = maf_audit("policy", "draft", "--log", export).out
    # A refund ran freely, and a later policy asked about each. No rule can do both, and the draft says so.
    assert [row[3:] for row in rows(replay(draft, log=export))] == [("other-refund", "require_approval")]
    assert "earlier calls may now be" in " ".join(draft.replace("#", "").split())


@pytest.mark.slow
async def test_on_either_store_with_an_approvers_change_and_a_sub_agent(open_bank, any_store):
    text = POLICY.replace("rules: [", "rules: [{id: ask, tools: pay, when: arguments.amount > 100, ")
    text = text.replace("{id: small", "decision: require_approval, editable: amount}, {id: small")
    bank = open_bank(Rules(text.replace("default: deny", "default: allow")), any_store, inbox=True)
    request = await bank.ask(call("pay", amount=500))
    await bank.send(await bank.governance.approve(request, approver="mia", arguments={"amount": 300}))
    child = Agent(client=ScriptedClient([call("pay", amount=200)]), name="child", tools=bank.tools[:1])
    bank.tools = [child.as_tool()]
    await bank.run(call("child", task="pay"))

    assert bank.effects == [("pay", 300)]
    assert counts(replay(log=any_store)) == (3, 0, 0)
    draft = maf_audit("policy", "draft", "--log", any_store).out
    assert counts(replay(draft, log=any_store)) == (3, 0, 0), draft
