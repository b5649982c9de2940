"""Working through many requests: pages, search, the next one, and history."""

import asyncio
import re
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from maf_audit import Decision, Governance
from maf_audit.admin.revocation import revoke
from maf_audit.inbox import Approver, lists
from maf_audit.state.approvals import browsing
from maf_audit.testing import call
from tests.inbox.office import TWO, Office, link, listed, page_of, policy, text_of
from tests.support.bank import raw_call, review_all
from tests.support.cli import maf_audit
from tests.support.stores import verified, write_lock


@pytest.fixture
def office(any_store, monkeypatch):
    monkeypatch.setattr(lists, "PAGE", 2)
    with Governance(policy, any_store, inbox=True) as governance:
        yield Office(governance)
    verified(any_store)


async def claims(office, count):
    return [await office.ask(5, note=f"Claim C-{number}") for number in range(count)]


@pytest.mark.parametrize("start", ["/", "/?q=claim"])
async def test_pages_count_lead_both_ways_and_skip_nothing_when_requests_leave(office, start):
    requests, mia = await claims(office, 5), office.visitor("mia")
    first = await mia.get(start)
    second = await mia.get(link(first, "next"))
    last = await mia.get(link(second, "next"))
    assert "1–2 of 5 · Page 1 of 3" in text_of(first) and "5–5 of 5 · Page 3 of 3" in text_of(last)
    assert (link(first, "previous"), link(last, "next")) == (None, None)
    assert (link(second, "previous"), link(last, "previous")) == (start, link(first, "next"))

    await mia.answer(requests[0])
    assert listed(await mia.get(link(first, "next"))) == requests[2:4]
    await mia.answer(requests[4])
    emptied = await mia.get(link(second, "next"))
    assert listed(emptied) == [requests[3]] and "3–3 of 3 · Page 2 of 2" in text_of(emptied)


async def test_a_request_for_two_of_my_roles_counts_once(any_store):
    terms = [None, {"role": "legal"}, [{"role": "legal"}, {"role": "manager"}], {"role": "other"}]

    def by_amount(asked):
        return Decision.require_approval("Review", approvers=terms[asked.arguments["amount"]])

    with Governance(by_amount, any_store, inbox=True) as governance:
        office = Office(governance)
        for amount in range(4):
            await office.ask(amount)
        app = office.mounted(lambda _: Approver("mia", ["legal", "manager"], "acme"))
        assert "1–3 of 3" in text_of(await office.visitor(app=app).get("/"))


async def test_a_search_finds_any_part_of_a_shown_value_in_any_case(office):
    note = '{"lines": [{"iban": "DE89 3704 0044", "payee": "Straßen\u200bbau Öz"}]}'
    wanted = await office.ask_for(raw_call("1", arguments=f'{{"amount": 9999.90, "note": {note}}}'))
    await office.ask(5, note="Other")
    await office.ask(9999.90, tenant="rival")
    mia = office.visitor("mia")
    for typed in ("999.90", "de893704", "STRASSENBAU ö", wanted[-12:]):
        found = await mia.get("/", params={"q": typed})
        assert listed(found) == [wanted] and "Searched all 2 requests" in text_of(found)
    for typed in ("%", wanted[:7]):
        assert listed(await mia.get("/", params={"q": typed})) == []
    assert (await mia.get("/", params={"q": "x" * 301})).status_code == 400
    assert "<title>9999.90 · DE89 3704 0044 · " in (await mia.get(page_of(wanted))).text


async def test_a_search_that_stops_short_says_so_and_can_go_on(office, monkeypatch):
    monkeypatch.setattr(browsing, "SEARCH_DEPTH", 2)
    requests, mia = await claims(office, 3), office.visitor("mia")
    short = await mia.get("/?q=c-2")
    assert listed(short) == [] and "Searched requests 1 to 2 of 3" in text_of(short)
    further = await mia.get(link(short, "further"))
    assert listed(further) == [requests[2]] and "Searched requests 3 to 3 of 3" in text_of(further)
    assert link(further, "further") is None


async def test_an_answer_is_confirmed_and_leads_to_my_next_request_with_the_filter_kept(office):
    first = await office.ask(TWO, note="roof")
    await office.ask(TWO, note="roof", user="mia")
    await office.ask(TWO, note="window")
    last, mia = await office.ask(TWO, note="roof"), office.visitor("mia")

    async def approve(address):
        form = {"csrf": await mia.token(), "verdict": "approve"}
        answered = await mia.post(address, data=form, follow_redirects=True)
        assert "You approved this: 1 of 2 It still waits for 1 person" in text_of(answered)
        assert 'class="back" href="/inbox/?q=roof"' in answered.text
        return (await mia.get(link(answered, "next"))).headers["location"].removeprefix("/inbox")

    assert await approve(page_of(last) + "?q=roof") == page_of(first) + "?q=roof"  # round to the start
    assert await approve(page_of(first) + "?q=roof") == "/?q=roof"


async def test_history_goes_by_the_answer_and_tells_each_verdict_and_outcome(office, any_store, monkeypatch):
    monkeypatch.setattr(lists, "PAGE", 25)
    ran, split, withdrawn = await office.ask(5, note="C-77"), await office.ask(TWO), await office.ask(5)
    failed, mia, omar = await office.ask(5, note="fail"), office.visitor("mia"), office.visitor("omar")
    await mia.answer(split)
    await omar.answer(failed)
    await asyncio.to_thread(revoke, any_store, withdrawn, "ops")
    await omar.answer(split, "reject", reason="No invoice")
    await mia.answer(ran)
    for request in (ran, failed):
        await office.resume(request)

    history = await mia.get("/history")
    assert listed(history) == [ran, split, withdrawn, failed]
    assert re.search(
        "note C-77 .* Approved by mia .* Ran .* Approved by mia Rejected by omar .* Rejected"
        " .* Withdrawn by ops .* Approved by omar .* Ran, and failed",
        text_of(history),
    )
    assert listed(await mia.get("/history?by=MIA")) == [ran, split]
    assert listed(await mia.get("/history?q=c-77")) == [ran]
    assert "Withdrawn by ops" in text_of(await mia.get(page_of(withdrawn)))


async def test_days_are_those_of_the_readers_zone(office):
    request, mia = await office.ask(5), office.visitor("mia")
    await mia.answer(request)
    [vote] = (await office.governance.request(request)).votes
    east, west = "Pacific/Kiritimati", "Pacific/Pago_Pago"  # 25 hours apart, so never on the same day
    day = vote.time.astimezone(ZoneInfo(east)).date().isoformat()
    for zone, found in [(east, [request]), (west, [])]:
        assert listed(await mia.get("/history", params={"since": day, "until": day, "zone": zone})) == found
    assert "midnight in UTC" in text_of(await mia.get(f"/history?since={day}&zone=Nowhere"))
    for wrong in ("since=yesterday", "until=9999-12-31"):
        assert (await mia.get(f"/history?{wrong}")).status_code == 400


def sealed_calls(location, request):
    with write_lock(location) as database:
        sql = "SELECT count(*) FROM maf_audit_sealed WHERE key = ?"
        return database.execute(sql, (request._row.sealed_call,))[0][0]


async def test_a_closed_requests_arguments_stay_for_thirty_days_unless_forgotten(office, any_store):
    request, mia = await office.ask(5, note="C-77"), office.visitor("mia")
    await mia.answer(request, "reject", reason="No")
    closed = await office.governance.request(request)
    left = datetime.fromisoformat(closed._row.keeps_call_until) - datetime.now(UTC)
    assert closed.arguments == {"amount": 5, "note": "C-77"} and round(left / timedelta(days=1)) == 30
    assert "Arguments kept until" in text_of(await mia.get(page_of(request)))
    assert maf_audit("forget", "--user", "anna", "--actor", "ops", "--log", any_store).code == 0
    assert sealed_calls(any_store, closed) == 0 and listed(await mia.get("/history?q=C-77")) == []


async def test_so_do_those_of_a_request_that_its_session_dropped(open_bank):
    bank = open_bank(review_all, inbox=True)
    dropped = await bank.ask(call("pay", amount=1))
    await bank.ask(call("pay", amount=2))
    closed = await bank.governance.request(dropped.id)
    assert (closed.state, closed.arguments) == ("voided", {"amount": 1})


async def test_they_are_erased_when_the_time_that_the_asking_worker_set_is_up(any_store):
    with Governance(policy, any_store, inbox=True, inbox_history=timedelta(seconds=1)) as asking:
        office = Office(asking)
        request = await asking.request(await office.ask(5))
    revoke(any_store, request.id, "ops")
    assert sealed_calls(any_store, request) == 1
    with Governance(audit=any_store, inbox=True):  # nobody looks at it
        deadline = time.monotonic() + 10
        while sealed_calls(any_store, request) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
    assert sealed_calls(any_store, request) == 0
    verified(any_store)


@pytest.mark.parametrize("wrong", [30, timedelta(days=-1), timedelta(days=4000)])
def test_a_bad_time_to_keep_them_is_named(isolated, wrong):
    with pytest.raises(ValueError, match="inbox_history"):
        Governance(inbox=True, inbox_history=wrong)
