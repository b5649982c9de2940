"""Any order of asking, answering, revoking and replaying, against a model of what may run."""

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from agent_framework import AgentSession, Content
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule

from maf_audit import ApprovalError, Decision
from maf_audit.admin.revocation import revoke
from maf_audit.testing import call, capture
from tests.support.bank import Bank
from tests.support.stores import verified


@dataclass
class Asked:
    tool: str
    amount: int
    request: Content
    stored: Bank
    state: str = "pending"
    answer: bool | None = None
    approver: str | None = None


class Approvals(RuleBasedStateMachine):
    """The policy asks about `pay`, and `wire` asks for itself."""

    requests = Bundle("requests")

    def __init__(self):
        super().__init__()
        self.stack, self.denying, self.count, self.expected = ExitStack(), False, 0, []
        self.bank = Bank(self.stack.enter_context(capture(self.policy)), streamed=False)
        self.wait = self.stack.enter_context(asyncio.Runner()).run

    def policy(self, question):
        if self.denying:
            return Decision.deny("Closed")
        return Decision.require_approval("Review") if question.tool == "pay" else Decision.allow()

    @rule(target=requests, tool=st.sampled_from(["pay", "wire"]), streamed=st.booleans())
    def ask(self, tool, streamed):
        self.count, self.denying = self.count + 1, False
        amount, stored = self.count, Bank(self.bank.evidence, streamed)
        return Asked(tool, amount, self.wait(stored.ask(call(tool, amount=amount))), stored)

    @rule(asked=requests, approved=st.booleans(), approver=st.sampled_from(["alice", "bob"]))
    def answer(self, asked, approved, approver):
        governance = self.bank.governance
        answer = (governance.approve if approved else governance.reject)(asked.request, approver=approver)
        if asked.state == "pending":
            self.wait(answer)
            asked.state = "granted" if approved else "rejected"
            asked.answer, asked.approver = approved, approver
        elif approved == (False if asked.state == "closed" else asked.answer):  # a no, or the same again
            self.wait(answer)
        else:
            with pytest.raises(ApprovalError):
                self.wait(answer)

    @rule(asked=requests)
    def revoke(self, asked):
        self.bank.evidence.records()  # waits for what is queued
        was_open = asked.state in ("pending", "granted")
        assert revoke(self.bank.evidence.log, asked.request.id, "ops").closed == was_open
        if was_open:
            asked.state = "closed"

    @rule(
        asked=requests,
        how=st.sampled_from(["yes", "yes", "yes", "no", "edited", "other tenant", "denied"]),
        copies=st.integers(1, 3),
        streamed=st.booleans(),
    )
    def resume(self, asked, how, copies, streamed):
        self.bank.streamed, self.denying = streamed, how == "denied"
        response = asked.request.to_function_approval_response(how != "no")

        def copy() -> AgentSession:
            old = f'amount\\": {asked.amount}'
            return asked.stored.saved(lambda text: text.replace(old, old + "0") if how == "edited" else text)

        async def race():
            with self.bank.governance.scope(tenant="other" if how == "other tenant" else None):
                await asyncio.gather(*(self.bank.send(response, session=copy()) for _ in range(copies)))

        self.wait(race())
        if how == "yes" and (asked.state, asked.tool) == ("pending", "wire"):
            asked.state, asked.answer = "granted", True
        if how == "yes" and asked.state == "granted":
            asked.state = "spent"
            self.expected.append(asked)
        elif how == "no" and asked.state == "pending":
            asked.state, asked.answer = "rejected", False
        elif how == "denied" and asked.state in ("pending", "granted"):
            asked.state = "closed"

    @invariant()
    def only_what_was_approved_has_run(self):
        assert self.bank.effects == [(asked.tool, asked.amount) for asked in self.expected]

    def teardown(self):
        with self.stack:
            used = [data["approval"] for data in self.bank.data("tool.started")]
            assert [(each["request_id"], each.get("approver")) for each in used] == [
                (asked.request.id, asked.approver) for asked in self.expected
            ]
            self.bank.governance.close()
            assert verified(self.bank.evidence.log).unfinished == []


TestApprovals = Approvals.TestCase
TestApprovals.settings = settings(
    max_examples=40, stateful_step_count=25, derandomize=True, database=None, deadline=None
)
