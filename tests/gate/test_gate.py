"""The gate with no agent: values go in, and an outcome and records come out."""

import asyncio
from datetime import timedelta

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from maf_audit import ApprovalError, AuditLog, Decision, Rules
from maf_audit.admin.revocation import revoke
from maf_audit.evidence.facts import FRAMEWORK, Correlation, Facts
from maf_audit.evidence.stamps import new_id, now
from maf_audit.gate import gate
from maf_audit.gate.budget import Budget
from maf_audit.gate.call import Arguments, Call, Denied, Paused, ProposedCall, Refused, Returned
from maf_audit.gate.caller import Caller
from maf_audit.gate.run import Run
from maf_audit.gate.services import Services
from maf_audit.gate.settings import Settings
from maf_audit.policy.judge import Judge
from maf_audit.state.approvals.answering import Answer, record_answer
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.request import Shown
from maf_audit.telemetry.live import Telemetry
from tests.support.stores import records, verified

TELEMETRY = Telemetry(None, None, [])


class Pay:
    """The gate's `Tool`."""

    def __init__(self):
        self.paid = []

    def validate(self, given):
        return Arguments(given, given)

    def show(self, arguments):
        return arguments.final

    describe = show

    async def run(self, arguments, as_call, caller, screen):
        self.paid.append(1 // arguments.final.get("per", 1) * arguments.final["amount"])
        return "paid"

    def ran(self, error):
        return "yes"


class Worker:
    def __init__(self, log, policy=None, **options):
        self.services = Services(Settings(**options), log._journal, Judge(policy, 5), TELEMETRY)
        self.tool = Pay()

    def new_run(self, tenant=None):
        return Run(
            self.services,
            Caller(new_id(), Facts(correlation=Correlation(FRAMEWORK, "s"), gaps={}), tenant),
            Budget(),
        )

    async def propose(self, arguments, *, handle=None, tenant=None, **options):
        handle, run = handle or new_id(), self.new_run(tenant)
        call, shown = (
            Call.of(run.caller, run.keys, "pay", "call_1", handle),
            Shown("pay", "call_1", arguments),
        )
        try:
            return await gate.govern(
                run, ProposedCall(call, Arguments(arguments, arguments), shown, handle, **options), self.tool
            )
        finally:
            await run.flush()

    async def resume(self, paused, arguments=None, **options):
        arguments = arguments or paused.shown.arguments
        return await self.propose(arguments, handle=paused.request_id, answered=True, **options)

    async def answer(self, paused, approved=True):
        answer = Answer(request_id=paused.request_id, shown=paused.shown, approved=approved, approver="mia")
        await record_answer(self.services.log, answer)


@pytest.fixture
def log(isolated):
    with AuditLog("audit.db") as log:
        yield log


def events():
    return [record.event for record in records("audit.db")]


@pytest.mark.parametrize(
    ("decision", "outcome", "paid", "recorded"),
    [
        (Decision.allow(), Returned("paid"), [5], ["tool.started", "tool.completed"]),
        (Decision.transform({"amount": 1}), Returned("paid"), [1], ["tool.started", "tool.completed"]),
        (Decision.deny("no"), Denied("no"), [], ["tool.denied"]),
    ],
)
async def test_a_decision_becomes_an_outcome_and_its_records(log, decision, outcome, paid, recorded):
    worker = Worker(log, lambda _: decision)
    assert (await worker.propose({"amount": 5}), worker.tool.paid, events()) == (outcome, paid, recorded)


async def test_what_the_tool_raises_passes_through_and_is_recorded(log):
    with pytest.raises(ZeroDivisionError):
        await Worker(log).propose({"amount": 5, "per": 0})
    assert records("audit.db")[-1].data.error_type == "ZeroDivisionError"


async def test_a_call_that_cannot_pause_is_denied_with_the_reason(log):
    outcome = await Worker(log, Rules("default: require_approval")).propose(
        {"amount": 5}, cannot_pause="it is late"
    )
    assert outcome == Denied(
        "The call needs an approval, but it is late. "
        "With Governance(inbox=True, approval_wait=...) it would wait in place"
    )


async def test_a_yes_that_the_log_does_not_know_is_asked_about_again(log):
    worker = Worker(log)
    outcome = await worker.propose({"amount": 5}, handle="forged", answered=True)
    assert (type(outcome), worker.tool.paid, events()) == (Paused, [], ["approval.requested"])


class Approvals(RuleBasedStateMachine):
    """Any order of answers, resumes, revocations, deployments and clocks, against a model of the table."""

    requests = Bundle("requests")
    REFUSED_AS = {"spent": "replayed", "voided": "policy_changed"}  # noqa: RUF012

    def __init__(self, folder, clock):
        super().__init__()
        self.path, self.clock, self.runner = folder / f"{new_id()}.db", clock, asyncio.Runner()
        self.log, self.states, self.expected = AuditLog(self.path), {}, []
        policies = (Rules(f"default: require_approval # {n}") for n in (1, 2))
        self.worker, self.newer = (
            Worker(self.log, each, approval_ttl=timedelta(hours=1)) for each in policies
        )

    @rule(target=requests)
    def ask(self):
        self.clock.late = False
        paused = self.runner.run(self.worker.propose({"amount": len(self.states)}))
        self.states[paused.request_id] = "pending"
        return paused

    def state(self, paused, late):
        """What a worker finds, whose clock may be past the request's time."""
        self.clock.late = late
        if late and self.states[paused.request_id] in ("pending", "granted"):
            self.states[paused.request_id] = "expired"
        return self.states[paused.request_id]

    @rule(paused=requests, approved=st.booleans(), late=st.sampled_from([False] * 5 + [True]))
    def answer(self, paused, approved, late):
        state = self.state(paused, late)
        try:
            self.runner.run(self.worker.answer(paused, approved))
        except ApprovalError:
            assert state != "pending"
        if state == "pending":
            self.states[paused.request_id] = "granted" if approved else "rejected"

    @rule(paused=requests)
    def revoke(self, paused):
        is_open = self.states[paused.request_id] in ("pending", "granted")
        assert revoke(self.path, paused.request_id, "ops").closed == is_open
        if is_open:
            self.states[paused.request_id] = "revoked"

    @rule(paused=requests, how=st.sampled_from(["as asked"] * 4 + ["late", "edited", "tenant", "new policy"]))
    def resume_three_times_at_once(self, paused, how):
        state, worker = self.state(paused, how == "late"), self.newer if how == "new policy" else self.worker
        options = {"edited": {"arguments": {"amount": -1}}, "tenant": {"tenant": "other"}}.get(how, {})

        async def race():
            return await asyncio.gather(*(worker.resume(paused, **options) for _ in range(3)))

        outcomes = self.runner.run(race())
        if how == "new policy" and state in ("pending", "granted"):
            state = "voided"
        elif how == "as asked" and state == "granted":
            outcomes.remove(Returned("paid"))
            self.expected.append(paused.shown.arguments["amount"])
            state = "spent"
        refusal = {"edited": "altered", "tenant": "wrong_tenant"}.get(how) or self.REFUSED_AS.get(
            state, state
        )
        assert set(map(repr, outcomes)) == {
            repr(paused if refusal == "pending" else Refused(Refusal(refusal)))
        }
        self.states[paused.request_id] = state

    @invariant()
    def only_what_was_granted_has_run_and_once(self):
        assert (self.worker.tool.paid, self.newer.tool.paid) == (self.expected, [])

    def teardown(self):
        self.clock.late = False
        self.runner.close()
        self.log.close()
        assert verified(self.path).unfinished == []


def test_approvals_follow_their_table(tmp_path, monkeypatch):
    def clock():
        return "9999" if clock.late else now()

    monkeypatch.setattr("maf_audit.state.approvals.request.now", clock)
    seeded = settings(max_examples=25, stateful_step_count=25, derandomize=True, database=None, deadline=None)
    run_state_machine_as_test(lambda: Approvals(tmp_path, clock), settings=seeded)
