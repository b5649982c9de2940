"""One decision for the gate, observe mode and `policy test`, and what it says of a plain yes."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest

from maf_audit import ApprovalError, Decision, Rules
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, Halt
from maf_audit.evidence.share import Share
from maf_audit.evidence.site import untraced
from maf_audit.gate.decide import Ask, Candidate, Deny, Known, Start, decide
from maf_audit.policy.judge import Charge, Ruling
from maf_audit.state.halts import Halts
from maf_audit.testing import call
from tests.support.bank import review_all, yes
from tests.support.cli import maf_audit

ALLOW, DENY, REVIEW = Decision.allow(), Decision.deny("no"), Decision.require_approval("ask")
HALTED = Halts((untraced(Event.LOG_HALTED, Facts(halt=Halt(), gaps={})),))
FULL = [Decimal(1)]
NOT_REQUESTER = """
default: allow
rules: [{id: four-eyes, tools: pay, decision: require_approval, approvers: {not_requester: true}}]
"""


@pytest.mark.parametrize(
    ("decision", "enforced", "state", "kind", "source"),
    [
        (ALLOW, True, Known(), Start, "policy"),
        (DENY, True, Known(), Deny, "policy"),
        (REVIEW, True, Known(), Ask, "policy"),
        (DENY, False, Known(), Start, "policy"),
        (ALLOW, True, Known(totals=FULL), Deny, "policy_limit"),
        (REVIEW, True, Known(totals=FULL), Deny, "policy_limit"),
        (ALLOW, False, Known(totals=FULL), Start, "policy_limit"),
        (ALLOW, True, Known(halts=HALTED), Deny, "halt"),
        (DENY, False, Known(halts=HALTED), Deny, "halt"),
    ],
)
def test_what_becomes_of_a_call(decision, enforced, state, kind, source):
    charge = Charge(Share("cap", "key", "1", "1", "1h"), DENY)
    ruling = Ruling(decision, "policy", enforced=enforced, charges=(charge,))
    disposition = decide(Candidate("pay", Facts(gaps={})), ruling, state, datetime.now(UTC))
    assert (type(disposition), disposition.ruling.source) == (kind, source)


@pytest.mark.parametrize(("options", "cause"), [({"session": None}, "no session"), ({}, "names no user")])
async def test_observe_mode_says_what_the_gate_would_do(open_bank, options, cause):
    observing, enforcing = (
        open_bank(Rules(NOT_REQUESTER), f"{m}.db", mode=m) for m in ("observe", "enforce")
    )
    for bank in (observing, enforcing):
        await bank.run(call("pay", amount=5), **options)
    denial = enforcing.one("tool.denied")["decision"]
    assert observing.one("tool.started")["decision"] == denial | {"enforced": False}
    assert cause in denial["reason"] and observing.effects == [("pay", 5)]


def test_a_trial_says_what_the_gate_would_do(isolated):
    Path("policy.yaml").write_text(NOT_REQUESTER)
    check = ("policy", "check", "policy.yaml", "--tool", "pay")
    assert "names no user" in maf_audit(*check, "--expect", "deny").out
    assert maf_audit(*check, "--identity", "user=anna", "--expect", "require_approval").code == 0


async def test_after_a_plain_yes_is_refused_the_run_waits_and_a_grant_runs_it(open_bank):
    bank = open_bank(review_all, inbox=True)
    request = await bank.ask(call("pay", amount=5))
    [again] = (await bank.send(yes(request))).user_input_requests
    assert (again.id, bank.refusals, bank.effects) == (request.id, ["approver_required"], [])
    await bank.approve(request.id)
    bank.session = bank.saved()
    await bank.run(message=await bank.governance.answers(bank.session))
    assert bank.effects == [("pay", 5)]
    bank.assert_valid_history()


@pytest.mark.parametrize("order", [["both", "manager"], ["manager", "both"], ["both", "legal"]])
async def test_different_roles_need_different_people(open_bank, order):
    terms = "approvers: [{role: manager}, {role: legal}]"
    bank = open_bank(
        Rules(f"default: deny\nrules: [{{id: r, tools: pay, decision: require_approval, {terms}}}]")
    )
    request = await bank.ask(call("pay", amount=5))
    states = []
    for name in order:
        roles = ["manager", "legal"] if name == "both" else [name]
        answer = await bank.governance.approve(request, approver=name, roles=roles)
        states.append((await bank.governance.request(request.id)).state)
    await bank.send(answer)
    assert (states, bank.effects) == (["pending", "granted"], [("pay", 5)])


async def test_a_second_vote_in_a_role_that_is_filled_is_refused(open_bank):
    terms = "approvers: [{role: manager}, {role: legal}]"
    bank = open_bank(
        Rules(f"default: deny\nrules: [{{id: r, tools: pay, decision: require_approval, {terms}}}]")
    )
    request = await bank.ask(call("pay", amount=5))
    await bank.governance.approve(request, approver="mia", roles=["manager"])
    with pytest.raises(ApprovalError, match="enough people"):
        await bank.governance.approve(request, approver="max", roles=["manager"])


async def test_calls_are_judged_side_by_side_once_the_policy_that_read_counters_is_gone(open_bank):
    async def counting(question):
        return Decision.allow() if question.counters.calls < 5 else Decision.deny("enough")

    both_asked = asyncio.Barrier(2)

    async def waiting(question):
        await both_asked.wait()
        return Decision.allow()

    bank = open_bank(counting, policy_timeout=1)
    await bank.run(call("pay", amount=1))
    bank.governance.use(waiting)
    await bank.run([call("pay", amount=2), call("pay", amount=3)])
    assert len(bank.effects) == 3
