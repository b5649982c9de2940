"""IDs reach the policy and the record verbatim, or are named as gaps."""

import hashlib
import json

import pytest
from agent_framework import AgentSession

from maf_audit import Decision
from tests.support.bank import raw_call
from tests.support.cli import maf_audit

pytestmark = pytest.mark.filterwarnings("ignore:An actionable function_call had an empty call_id")


@pytest.fixture
def questions():
    return []


@pytest.fixture
def policy(questions):
    return lambda question: questions.append(question) or Decision.allow()


@pytest.mark.parametrize("call_id", ["call_0", "functions.pay:0", "null", "pay", " a b ", "x" * 256])
async def test_a_valid_id_is_verbatim_and_each_use_has_its_own_occurrence(
    open_bank, policy, questions, call_id
):
    bank = open_bank(policy)
    await bank.run(raw_call(call_id), raw_call(call_id))
    asked = [(each.call_id, each.occurrence_id, each.session_id) for each in questions]
    recorded = [start["correlation"] for start in bank.data("tool.started")]
    assert asked == [(call_id, each["occurrence_id"], "session-1") for each in recorded]
    assert [each["call_id"] for each in recorded] == [call_id] * 2
    assert asked[0] != asked[1]


GAPS = [
    ("x" * 257, "too_long", True),
    ("", "substituted", True),
    ("a\nb", "not_printable_ascii", False),
    ("café", "not_printable_ascii", False),
    ("x" * 70_000, "oversized", False),
]


@pytest.mark.parametrize(("call_id", "reason", "runs"), GAPS, ids=[gap[1] for gap in GAPS])
@pytest.mark.parametrize("setting", ["default", "deny", "allow"])
async def test_an_invalid_call_id_is_a_gap(open_bank, policy, questions, call_id, reason, runs, setting):
    bank = open_bank(policy, on_call_id_gap=setting)
    await bank.run(raw_call(call_id))
    runs = {"default": runs, "deny": False, "allow": True}[setting]
    assert len(bank.effects) == runs
    assert [each.call_id for each in questions] == [None] * runs
    data = bank.one("tool.started" if runs else "tool.denied")
    assert "call_id" not in data["correlation"]
    digest = {"sha256": hashlib.sha256(call_id.encode()).hexdigest()} if call_id else {}
    assert data["gaps"] == {"call_id": {"reason": reason, **digest}}
    assert data["decision"]["source"] == ("policy" if runs else "identity")


async def test_observe_mode_only_records_what_the_id_rule_would_do(open_bank):
    bank = open_bank(mode="observe")
    await bank.run(raw_call("a\nb"))
    assert bank.effects == [("pay", 5)]
    assert bank.one("tool.started")["decision"]["outcome"] == "deny"


@pytest.mark.parametrize(("session_id", "reason"), [(None, "absent"), ("a\x1b[2J", "not_printable_ascii")])
async def test_a_missing_session_id_never_blocks(open_bank, policy, questions, session_id, reason):
    bank = open_bank(policy)
    await bank.run(raw_call("c"), session=session_id and AgentSession(session_id=session_id))
    assert (bank.effects, questions[0].session_id) == ([("pay", 5)], None)
    for record in bank.evidence.records("run.", "tool."):
        assert (record["session_id"], record["data"]["gaps"]["session_id"]["reason"]) == (None, reason)


@pytest.mark.parametrize("streamed", [False])  # MAF cannot merge a stream in which one ID names two calls
async def test_an_occurrence_id_from_the_client_is_checked_too(open_bank, policy, questions):
    bank = open_bank(policy)
    await bank.run(raw_call("a", id="one"), raw_call("b", id="one"), raw_call("c", id="\x00"))
    assert [each.occurrence_id for each in questions] == ["one", None, None]
    gaps = [start["gaps"].get("occurrence_id", {}).get("reason") for start in bank.data("tool.started")]
    assert gaps == [None, "reused", "not_printable_ascii"]


async def test_requests_that_share_an_id_are_told_as_ambiguous_and_not_as_open(open_bank):
    bank = open_bank()
    for call_id in "ab":
        await bank.ask(raw_call(call_id, "wire", id="one"), session=AgentSession(session_id=call_id))
    for session_id in "ab":
        [told] = json.loads(maf_audit("explain", session_id, "--json", "--log", "audit.db").out)["calls"]
        assert told["outcome"] == "ambiguous"
    assert "second call took its ID" in maf_audit("explain", "a", "--log", "audit.db").out
