"""`--user`, `--agent` and `--tenant`, on `list`, `calls` and `report`."""

import json
import re
from pathlib import Path

import pytest
from agent_framework import Agent, AgentSession, Message
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

from maf_audit import ApprovalError, Governance, Rules
from maf_audit.testing import ScriptedClient, call
from tests.support.cli import maf_audit

POLICY = """
default: allow
record: [{tools: pay, clear: [amount]}]
rules: [{id: big, tools: pay, when: arguments.amount > 2000, decision: require_approval}]
"""


def pay(amount: int) -> None:
    pass


async def pays(governance, name, amount, **options):
    agent = Agent(
        ScriptedClient([call("pay", amount=amount)]), name=name, tools=[pay], middleware=[governance]
    )
    return agent, await agent.run("go", **options)


@pytest.fixture
async def log(isolated):
    provider = TracerProvider(resource=Resource({"service.name": "shop"}))
    with Governance(Rules(POLICY), tracer_provider=provider) as governance:
        with governance.scope(user="anna", tenant="north"):
            await pays(governance, "clerk", 1111)
            agent, paused = await pays(governance, "desk", 2222, session=(session := AgentSession()))
        with governance.scope(user="Zoë", tenant="south"):
            await pays(governance, "clerk", 1333)
            with pytest.raises(ApprovalError):
                await governance.approve(paused.user_input_requests[0], approver="Zoë")
        with governance.scope(user="mia", tenant="north"):
            yes = await governance.approve(paused.user_input_requests[0], approver="mia")
            await agent.run(Message("user", [yes]), session=session)


def rows(*options):
    return [json.loads(line) for line in maf_audit("calls", "--format", "jsonl", *options).out.splitlines()]


@pytest.mark.parametrize(
    ("options", "amounts"),
    [
        (["--user", "ANNA"], [1111, 2222]),
        (["--user", "mia"], []),
        (["--user", "Zoë"], [1333]),
        (["--agent", "clerk"], [1111, 1333]),
        (["--tenant", "south"], [1333]),
        (["--tenant", "north", "--agent", "desk"], [2222]),
    ],
)
def test_calls_and_report_have_those_that_they_asked_for(log, options, amounts):
    assert [row["arguments"]["amount"] for row in rows(*options)] == amounts
    assert maf_audit("report", *options).code == (0 if amounts else 1)
    page = Path("report.html").read_text(encoding="utf-8") if amounts else ""
    shown = re.findall(r"amount=(\d+)", re.sub(r"<[^>]*>", "", page))
    assert set(map(int, shown)) == set(amounts)
    assert not amounts or f"{options[0][2:]} {options[1]}" in page


def test_calls_has_the_agent_and_the_service(log):
    assert [(row["agent"], row["service"]) for row in rows("--user", "anna")] == [
        ("clerk", "shop"),
        ("desk", "shop"),
    ]
    heading, row = maf_audit("calls", "--agent", "desk").out.splitlines()
    assert row[heading.index("SERVICE") :].split()[:2] == ["shop", "desk"]


@pytest.mark.parametrize("how", [["--last", "2"], ["--cursor", "place"]])
def test_list_has_the_records_that_name_them(log, how):
    listed = maf_audit("list", "--json", "--tenant", "north", "--agent", "clerk", *how).out.splitlines()
    events = ["run.started", "tool.started", "tool.completed", "run.finished"]
    assert [json.loads(line)["event"] for line in listed] == (events[-2:] if "--last" in how else events)


async def test_a_call_whose_user_is_not_known_is_not_taken_for_someone_elses(log):
    with Governance(resolver=lambda _: 1 / 0) as governance:
        await pays(governance, "clerk", 4)
    assert "unnamed     1 more call had" in maf_audit("calls", "--user", "anna").err
    assert "unnamed" not in maf_audit("calls", "--user", "anna", "--agent", "desk").err


def test_an_empty_name_is_refused(log):
    assert maf_audit("calls", "--user", "") == (2, "", "--user is empty.\n")
