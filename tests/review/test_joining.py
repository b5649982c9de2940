"""`explain`, `calls` and `approvals` say the same of a call."""

import asyncio
import random

import pytest
from agent_framework import Agent, AgentSession, Message
from msgspec.structs import replace

from maf_audit import Decision, Governance
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Approval
from maf_audit.review.calls import OUTCOMES
from maf_audit.state.approvals.table import TRANSITIONS, State
from maf_audit.testing import ScriptedClient, call
from tests.review.listing.test_calls import rows
from tests.review.stories import ASK, DENY, History, explained
from tests.support.cli import maf_audit
from tests.support.logs import Log

POLICY_ERROR = replace(DENY, source="policy_error")


class Desk:
    """An agent with one granted payment, and what may get in the way of its resumption."""

    def __init__(self, log):
        self.log, self.obstacle, self.paid = log, None, []
        self.governance = Governance(self.policy, log, inbox=True)
        self.session = AgentSession(session_id="s1")

        def pay(amount: int) -> str:
            self.paid.append(amount)
            return "Paid"

        client = ScriptedClient([call("pay", amount=900)])
        self.agent = Agent(client=client, tools=[pay], middleware=[self.governance])

    def policy(self, _):
        if self.obstacle == "policy":
            raise ConnectionError
        return Decision.require_approval("A person reviews it", rule="large")

    async def ask_and_grant(self):
        [self.request] = (await self.agent.run("Pay", session=self.session)).user_input_requests
        self.answer = await self.governance.approve(self.request, approver="mia")

    async def resume(self):
        await self.agent.run(Message("user", [self.answer]), session=self.session)

    async def command(self, *words):
        assert (await asyncio.to_thread(maf_audit, *words, "--actor", "ops", "--log", self.log)).code == 0

    async def told(self):
        """The request's state, and the outcome, decision and approvers by `explain` and by `calls`."""
        [request] = await self.governance.requests(state=None)
        await asyncio.to_thread(self.governance.audit.checkpoint)
        [story] = explained(self.log, "s1")["calls"]
        row = rows(self.log)[0]
        by_explain = story["outcome"], story["decision"]["outcome"], story["approvers"]
        assert by_explain == (row["outcome"], row["decision"], row["approvers"])
        return request.state, *by_explain


@pytest.fixture
async def desk(isolated):
    desk = Desk(isolated / "audit.db")
    with desk.governance:
        await desk.ask_and_grant()
        yield desk


@pytest.mark.parametrize(
    ("obstacle", "words"),
    [("policy", "denied by a policy error"), ("halt", "stopped by a halt")],
)
async def test_a_resume_that_is_stopped_leaves_the_call_approved(desk, obstacle, words):
    desk.obstacle = obstacle
    if obstacle == "halt":
        await desk.command("halt", "--reason", "Drill")

    await desk.resume()

    assert (await desk.told(), desk.paid) == (("granted", "approved", "require_approval", ["mia"]), [])
    story = maf_audit("explain", "s1", "--log", desk.log).out
    assert "pay: approved, no execution on record" in story
    assert f"a try was {words}" in story


async def test_after_the_policy_has_failed_once_the_grant_runs_the_call(desk):
    desk.obstacle = "policy"
    await desk.resume()
    desk.obstacle = None

    await desk.resume()

    assert (await desk.told(), desk.paid) == (("spent", "ran", "require_approval", ["mia"]), [900])
    assert len(rows(desk.log)) == 1


def test_a_grant_outlives_a_try_that_middleware_blocked(tmp_path):
    history = History()
    history.run()
    request = history.ask(history.call(decision=ASK))
    history.run()
    history.answer(request, approver="mia")
    history.add("tool.skipped", request.data, decision=None, approval=None, reason="blocked")
    story = maf_audit("explain", "call_0", "--log", history.write(tmp_path / "audit.db")).out
    assert "refund: approved, no execution on record: a try was passed over" in story


def test_each_state_that_closes_a_request_has_its_words():
    reached = {state for moves in TRANSITIONS.values() for state in moves.values()}
    assert reached - {*TRANSITIONS, State.SPENT} <= OUTCOMES.keys()


def test_a_policy_error_with_no_request_on_record_is_a_denial(tmp_path):
    history = History()
    history.run()
    gone = Approval(request_record="pruned")
    history.add("tool.denied", history.call(decision=POLICY_ERROR), approval=gone)
    [told] = explained(history.write(tmp_path / "audit.db"), "call_0")["calls"]
    assert told["outcome"] == "denied"


# From each open outcome, the events that may follow, and the outcome after each.
_CLOSING = {"approval.revoked": "revoked", "approval.voided": "voided", "tool.denied": "denied"}
MOVES = {
    "pending": {"approval.granted": "approved", "approval.rejected": "rejected", **_CLOSING},
    "approved": {"tool.started": "ran", **_CLOSING},
}


@pytest.mark.parametrize("seed", range(3))
def test_interleaved_requests_end_the_same_in_both_commands(tmp_path, seed):
    chance, history = random.Random(seed), History()
    history.run()
    requests = [history.ask(history.call(decision=ASK)) for _ in range(30)]
    expected, grants = dict.fromkeys(range(30), "pending"), {}
    for number in chance.choices(range(30), k=120):
        request, moves = requests[number], MOVES.get(expected[number], {})
        history.run()
        event = chance.choice([*moves, Event.APPROVAL_REFUSED, *["failure"] * 3 * bool(moves)])
        if event == "tool.started":
            history.spend(request, grants[number])
        elif event in ("failure", "tool.denied"):
            named = Approval(request.data.approval.request_id, "policy", request.id)
            decision = POLICY_ERROR if event == "failure" else DENY
            history.add("tool.denied", request.data, decision=decision, approval=named)
        else:
            answer = history.answer(request, str(event), "mia", actor="ops")
            if event == "approval.granted":
                grants[number] = answer
        expected[number] = moves.get(event, expected[number])
    history.finish()
    log = Log(tmp_path / "audit.db", tmp_path)
    log.add(history.records)

    told = explained(log.location, "s1")["calls"]

    assert [each["outcome"] for each in told] == list(expected.values())
    assert [row["outcome"] for row in rows(log.location)] == list(expected.values())
