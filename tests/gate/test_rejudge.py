"""`on_policy_change="rejudge"`: what becomes of an open request when the policy changes."""

import pytest

from maf_audit import Rules
from maf_audit.testing import call
from tests.support.bank import yes
from tests.support.cli import maf_audit


def rule(text):
    return Rules(f"default: allow\nrules:\n- {{id: r, tools: pay, {text}}}\n")


def asks(terms):
    return rule(f"decision: require_approval, approvers: {{{terms}}}")


TWO = asks("role: manager, count: 2")


@pytest.fixture
def streamed():
    return False


async def approved_under_two(bank, voters=("mia", "max")):
    with bank.governance.scope(user="anna"):
        request = await bank.ask(call("pay", amount=5))
    for name in voters:
        await bank.governance.approve(request, approver=name, roles=["manager"])
    return yes(request)


@pytest.mark.parametrize(
    "new", [Rules(TWO.text + "# a comment\n"), asks("count: 1"), Rules("default: allow")]
)
async def test_a_request_is_kept_if_the_new_policy_asks_no_more_and_is_still_spent_once(open_bank, new):
    bank = open_bank(TWO, on_policy_change="rejudge")
    answer = await approved_under_two(bank)
    bank.governance.use(new)
    for session in (bank.saved(), bank.saved()):
        await bank.send(answer, session=session)
    assert (bank.effects, bank.refusals) == ([("pay", 5)], ["replayed"])
    decision = bank.one("tool.started")["decision"]
    assert (decision["earlier_version"], decision["policy_version"]) == (TWO.version, new.version)
    assert "judged the call again" in maf_audit("explain", "session-1", "--log", "audit.db").out


@pytest.mark.parametrize(
    "new",
    [
        asks("role: manager, count: 3"),
        asks("role: legal"),
        asks("role: manager, not_requester: true"),
        rule("decision: transform, set: {amount: 6}"),
        Rules(TWO.text + "limits: [{id: l, tools: pay, window: 1h, max: 0, decision: require_approval}]"),
    ],
)
async def test_it_is_asked_afresh_if_the_new_policy_asks_more_or_changes_the_call(open_bank, new):
    bank = open_bank(TWO, on_policy_change="rejudge")
    answer = await approved_under_two(bank)
    bank.governance.use(new)
    stale = bank.saved()
    [again] = (await bank.send(answer)).user_input_requests
    await bank.send(answer, session=stale)
    assert (bank.effects, bank.refusals) == ([], ["stale"])
    asked = bank.data("approval.requested")[-1]
    assert (asked["approval"]["request_id"], asked["decision"]["earlier_version"]) == (again.id, TWO.version)


async def test_a_laxer_policy_does_not_stand_in_for_votes_that_were_never_given(open_bank):
    bank = open_bank(TWO, on_policy_change="rejudge")
    answer = await approved_under_two(bank, voters=())
    bank.governance.use(asks("count: 1"))
    await bank.send(answer)
    assert bank.effects == []


async def test_a_denial_closes_it_for_good(open_bank):
    bank = open_bank(TWO, on_policy_change="rejudge")
    answer, copy = await approved_under_two(bank), bank.saved()
    bank.governance.use(Rules("default: deny"))
    await bank.send(answer)
    bank.governance.use(TWO)
    await bank.send(answer, session=copy)
    assert (bank.effects, bank.refusals) == ([], ["denied"])
    assert bank.one("tool.denied")["decision"]["earlier_version"] == TWO.version


@pytest.mark.parametrize(
    ("settings", "effects"), [({}, []), ({"on_policy_change": "rejudge"}, [("wire", 5)])]
)
async def test_a_tools_own_request_is_void_by_default(open_bank, settings, effects):
    bank = open_bank(**settings)
    answer = await bank.approve(await bank.ask(call("wire", amount=5)))
    bank.governance.use(Rules("default: allow"))
    await bank.send(answer)
    assert (bank.effects, bank.refusals) == (effects, [] if effects else ["policy_changed"])
    assert [each["decision"]["earlier_version"] for each in bank.data("tool.started")] == [
        "unversioned"
    ] * len(effects)
