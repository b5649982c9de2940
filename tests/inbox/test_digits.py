"""An approver sees the digits that the model wrote, and no others."""

import asyncio
from datetime import timedelta
from decimal import Decimal

import pytest
from agent_framework import tool

from maf_audit import Decision, combine
from maf_audit.testing import capture
from tests.gate.test_waiting import pending
from tests.inbox.office import Office, page_of, text_of
from tests.support.bank import Bank, raw_call, review_all
from tests.support.stores import verified

WRITTEN = '{"amount": 9999.90, "exact": 7.250, "rates": [0.5, 0.50, 1.100000000000000000010, 3]}'


async def shown(policy, approval_mode="never_require", **options):
    @tool(approval_mode=approval_mode)
    def pay(amount: float, exact: Decimal, rates: list[float], fee: Decimal = Decimal("1.20")) -> str:
        return "paid"

    with capture(policy, "audit.db", inbox=True, approval_wait=timedelta(minutes=1)) as evidence:
        bank = Bank(evidence, False)
        bank.tools = [pay]
        run = asyncio.create_task(bank.run(raw_call("1", arguments=WRITTEN), **options))
        [request] = await pending(bank.governance)
        page = await Office(bank.governance).visitor("nomad").get(page_of(request.id))
        await bank.governance.reject(request.id, approver="mia")
        await run
    verified("audit.db")
    return text_of(page).partition("wants to do")[2]


@pytest.mark.parametrize("how", [{}, {"approval_mode": "always_require"}, {"session": None}])
async def test_a_number_is_shown_as_it_was_written_if_that_is_what_runs(isolated, how):
    page = await shown(review_all, **how)
    assert "amount 9999.90 number exact 7.250 number" in page and "fee 1.20" in page
    assert "item 1 0.5 number item 2 0.50 number item 3 1.1 number item 4 3 number" in page


async def test_a_number_that_a_transform_replaced_is_not_shown(isolated):
    def cap(asked):
        return Decision.transform({**asked.arguments, "amount": 100.5})

    assert "amount 100.5 number" in await shown(combine(cap, review_all))


async def test_a_changed_number_does_not_take_the_old_ones_digits(office):
    request = await office.ask_for(raw_call("1", arguments='{"amount": 9999.90}'))
    mia = office.visitor("mia")
    assert 'value="9999.90"' in (await mia.get(f"/change/{request}")).text
    review = await mia.review_change(request, amount="0.5")
    assert "In place of amount 9999.90 number Your values amount 0.5 number" in text_of(review)
    await mia.confirm_change(request, review)
    assert "amount was 9999.90 amount 0.5 number" in text_of(await mia.get(page_of(request)))
