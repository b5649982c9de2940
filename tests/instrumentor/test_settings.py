"""Enabling by the environment, in this process."""

import asyncio
from pathlib import Path

import pytest
from agent_framework import Agent, AgentSession, Message, agent_middleware

from maf_audit import AuditError, Governance, MafAuditError, Rules
from maf_audit.testing import ScriptedClient, call, capture
from tests.support.stores import records, verified

LOG = Path(".maf-audit/audit.db")


@pytest.fixture
def paid():
    return []


@pytest.fixture
def payer(paid):
    def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    return lambda **options: Agent(client=ScriptedClient([call("pay", amount=5)]), tools=[pay], **options)


@pytest.fixture
def policy(isolated, monkeypatch):
    def configure(text):
        Path("policy.yaml").write_text(text)
        monkeypatch.setenv("MAF_AUDIT_POLICY", "policy.yaml")

    return configure


def events(log=LOG):
    return [record.event for record in records(log) if record.event != "policy.loaded"]


@pytest.mark.parametrize("stream", [False, True])
async def test_agents_are_governed_between_instrument_and_uninstrument(
    instrumentor, payer, paid, policy, stream
):
    policy("default: deny")
    built_before = payer()
    instrumentor.instrument()
    run = built_before.run("go", stream=stream)
    await (run.get_final_response() if stream else run)
    assert paid == []

    instrumentor.uninstrument()
    await payer().run("go")
    assert paid == [5]
    assert events() == ["run.started", "tool.denied", "run.finished"]
    assert verified(LOG).signed == 4


async def test_settings_that_are_loaded_after_start_count(instrumentor, payer, paid, policy, monkeypatch):
    instrumentor.instrument()
    policy("default: deny")
    monkeypatch.setenv("MAF_AUDIT_LOG", "elsewhere.db")
    monkeypatch.setenv("MAF_AUDIT_MODE", " Observe")
    await payer().run("go")
    [decision] = [each.data.decision for each in records("elsewhere.db") if each.event == "tool.started"]
    assert (paid, decision.outcome, decision.enforced) == ([5], "deny", False)


def test_a_process_that_runs_no_agent_makes_no_log(instrumentor, isolated):
    instrumentor.instrument()
    instrumentor.uninstrument()
    assert list(isolated.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("POLICY", "missing.yaml", "missing.yaml"),
        ("POLICY", "policy.yaml", "defualt"),
        ("POLICY", "", "MAF_AUDIT_POLICY is empty"),
        ("MODE", "enforcing", "enforce or observe"),
        ("WATCH", "always", "true or false"),
    ],
)
async def test_a_bad_setting_refuses_every_run(
    instrumentor, payer, paid, monkeypatch, caplog, name, value, cause
):
    Path("policy.yaml").write_text("defualt: deny")
    monkeypatch.setenv(f"MAF_AUDIT_{name}", value)
    instrumentor.instrument()
    assert cause in caplog.text
    with pytest.raises(MafAuditError, match=cause):
        await payer().run("go")
    with pytest.raises(MafAuditError, match=cause):
        await payer().run("go", stream=True).get_final_response()
    assert paid == []


async def test_a_log_that_cannot_be_opened_refuses_runs_until_it_can(instrumentor, payer, paid):
    LOG.parent.write_text("a file where the folder should be")
    instrumentor.instrument()
    with pytest.raises(AuditError):
        await payer().run("go")
    LOG.parent.unlink()
    await payer().run("go")
    assert paid == [5]


async def test_first_runs_that_race_share_one_governance(instrumentor, payer, paid):
    instrumentor.instrument()
    await asyncio.gather(*(payer().run("go") for _ in range(8)))
    instrumentor.uninstrument()
    assert len(paid) == 8
    assert verified(LOG).signed == 8 * 4


@pytest.mark.parametrize("place", ["agent", "run", "wrapped"])
async def test_a_governance_of_the_agents_own_governs_alone(instrumentor, payer, paid, policy, caplog, place):
    policy("default: deny")
    instrumentor.instrument()
    with capture() as own:

        @agent_middleware
        async def wrapped(context, call_next):
            await own.governance.process(context, call_next)

        middleware = {"agent": [own.governance], "wrapped": [wrapped]}.get(place)
        for _ in range(2):
            await payer(middleware=middleware).run("go", middleware=None if middleware else [own.governance])
    assert own.decisions == [("pay", "allow")] * 2
    assert not LOG.exists()
    assert caplog.text.count("MAF_AUDIT_POLICY does not apply") == 1


async def test_any_governance_on_the_same_log_can_approve(instrumentor, payer, paid, policy):
    policy("default: require_approval")
    instrumentor.instrument()
    agent, session = payer(), AgentSession()
    [request] = (await agent.run("go", session=session)).user_input_requests
    with Governance() as desk:
        answer = await desk.approve(request, approver="alice")
    await agent.run(Message("user", [answer]), session=session)
    [start] = [record for record in records(LOG) if record.event == "tool.started"]
    assert (paid, start.data.approval.approver) == ([5], "alice")


async def test_the_policys_file_is_watched_when_that_is_asked_for(
    instrumentor, payer, paid, policy, monkeypatch
):
    monkeypatch.setitem(Rules.watch.__kwdefaults__, "interval", 0.01)
    monkeypatch.setenv("MAF_AUDIT_WATCH", "true")
    policy("default: deny")
    instrumentor.instrument()
    await payer().run("go")
    assert paid == []
    policy("default: allow")
    async with asyncio.timeout(20):
        while not paid:
            await asyncio.sleep(0.02)
            await payer().run("go")
    texts = [each.data.policy.text for each in records(LOG) if each.event == "policy.loaded"]
    assert texts == ["default: deny", "default: allow"]
