"""The result of a call that did not run says so, to code that does not read its text."""

import asyncio
from datetime import timedelta

from maf_audit import Decision
from maf_audit.testing import call
from tests.support.bank import review_all


def marks(response):
    results = [
        each for message in response.messages for each in message.contents if each.type == "function_result"
    ]
    assert all(
        bool(each.exception) == ("maf_audit.not_run" in each.additional_properties) for each in results
    )
    return [each.to_dict().get("additional_properties", {}).get("maf_audit.not_run") for each in results]


def small_only(asked):
    return Decision.deny("Too much") if asked.arguments["amount"] > 100 else Decision.allow()


async def test_a_denial_is_marked_and_any_number_leave_the_tools_in_use(open_bank):
    bank = open_bank(small_only)
    response = await bank.run(*(call("pay", amount=500) for _ in range(5)), call("pay", amount=5))
    assert (marks(response), bank.effects) == (["denied"] * 5 + [None], [("pay", 5)])


async def test_a_halt_is_marked(open_bank):
    bank = open_bank()
    await bank.governance.halt(tools="pay", actor="ops", reason="Fraud")
    assert marks(await bank.run(call("pay", amount=5))) == ["halted"]


async def test_a_rejection_and_a_replay_are_marked(open_bank):
    bank = open_bank(review_all)
    first, second = (await bank.run([call("pay", amount=1), call("pay", amount=2)])).user_input_requests
    copy = bank.saved()
    answers = [await bank.governance.reject(first, approver="mia", reason="No"), await bank.approve(second)]
    assert marks(await bank.send(*answers)) == ["rejected", None]
    assert marks(await bank.send(*answers, session=copy)) == ["rejected", "replayed"]


async def test_an_expiry_is_not_marked_as_a_rejection(open_bank):
    bank = open_bank(review_all, approval_ttl=timedelta(milliseconds=1))
    await bank.ask(call("pay", amount=1))
    await asyncio.sleep(0.002)
    assert marks(await bank.run(message=await bank.governance.answers(bank.session))) == ["expired"]
