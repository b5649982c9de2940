"""The inbox's pages, in process, mounted under a path."""

import html
import json
import re

from maf_audit.inbox import lists
from maf_audit.testing import capture
from tests.inbox.office import TWO, Office, page_of, policy, text_of


def listed(response):
    return re.findall(r'href="/inbox/requests/([^"?]*)', response.text)


async def test_two_managers_approve_and_the_page_says_whether_the_call_ran(office):
    request = await office.ask(TWO)
    mia, omar, page = office.visitor("mia"), office.visitor("omar"), page_of(request)
    shown = await mia.get(page)
    for fact in ("amount 20000 number", "Asked by anna", "Managers check payments", "3 h 59 min left"):
        assert fact in text_of(shown)
    assert f"/jaeger/{office.evidence.records('approval.requested')[0]['trace_id']}" in shown.text

    answered = await mia.answer(request, reason="invoice\r\nchecked")
    assert (answered.status_code, answered.headers["location"]) == (303, "/inbox" + page)
    assert "1 of 2 approvals You approved" in text_of(await mia.get("/"))
    assert "Approved by mia, as manager" in text_of(await omar.get(page))
    assert "invoice↵checked" in text_of(await omar.get(page))
    await omar.answer(request)
    assert "The call has not run yet" in text_of(await mia.get(page))
    await office.resume(request)
    assert "The call ran" in text_of(await mia.get(page)) and office.paid == [TWO]
    assert (listed(await mia.get("/")), listed(await mia.get("/history"))) == ([], [request])


async def test_a_halted_call_may_yet_run_and_a_failed_one_did(office):
    request, mia = await office.ask(5, note="fail"), office.visitor("mia")
    await mia.answer(request)
    halt = await office.governance.halt(actor="ops", reason="incident")
    await office.resume(request)
    assert "The call has not run yet" in (await mia.get(page_of(request))).text
    await office.governance.lift(halt, actor="ops")
    await office.resume(request)
    assert "The call ran, and failed" in (await mia.get(page_of(request))).text


async def test_a_rejection_needs_a_reason_which_the_model_gets(office):
    request, mia = await office.ask(5), office.visitor("mia")
    assert (await mia.answer(request, "reject", reason=" ")).status_code == 400
    too_long = await mia.answer(request, "reject", reason="a\n" + "x" * 2000)
    assert too_long.status_code == 400 and "2,000 characters" in too_long.text
    assert ">\na\n" + "x" * 2000 + "</textarea>" in too_long.text  # what was typed is not lost
    assert office.events() == ["approval.requested"]
    await mia.answer(request, "reject", reason="No invoice")
    await office.resume(request)
    assert "No invoice" in str(office.model.heard[-1].contents[0].result) and office.paid == []
    assert "The call did not run" in text_of(await mia.get(page_of(request)))


async def test_it_says_why_i_cannot_vote_and_a_vote_sent_anyway_does_not_count(office):
    request = await office.ask(TWO)
    await office.visitor("mia").answer(request)
    for who, why, not_counted in [
        ("anna", "You made this request", "You made this request"),
        ("mia", "You have approved it", "You had given that answer already"),
    ]:
        shown = await office.visitor(who).get(page_of(request))
        assert why in shown.text and 'value="approve"' not in shown.text
        refused = await office.visitor(who).answer(request, reason="Once more")
        assert refused.status_code == 409 and f"not counted. {not_counted}" in text_of(refused)
    assert office.events()[1:] == ["approval.voted", "approval.refused", "approval.refused"]


async def test_a_no_that_comes_too_late_is_not_taken_for_counted(office):
    request, mia = await office.ask(5), office.visitor("mia")
    await office.visitor("omar").answer(request)
    late = await mia.answer(request, "reject", reason="Stop")
    assert late.status_code == 409 and "already has a different answer" in late.text


async def test_an_answer_counts_only_for_the_request_that_was_on_the_page(office):
    refused = await office.visitor("mia").answer(await office.ask(5) + ":replacement:earlier")
    assert refused.status_code == 409 and "has asked again" in refused.text
    assert office.events() == ["approval.requested", "approval.refused"]


async def test_nobody_sees_or_answers_another_tenants_request_or_one_outside_their_roles(office):
    waiting, closed, untenanted = await office.ask(5), await office.ask(6), await office.ask(7, tenant=None)
    await office.visitor("mia").answer(closed)
    before = office.events()
    for who, hidden in [
        *((who, [waiting, closed]) for who in ("carl", "rival", "nomad")),
        ("mia", [untenanted]),
    ]:
        visitor = office.visitor(who)
        missing = text_of(await visitor.get(page_of("af-call-0")))
        assert not {*listed(await visitor.get("/")), *listed(await visitor.get("/history"))} & {*hidden}
        for request in hidden:
            page = page_of(request)
            tries = [visitor.get(page), visitor.get(page + "?whole"), visitor.answer(request)]
            for attempt in [*tries, visitor.answer(request, "reject", reason="no")]:
                response = await attempt
                assert (response.status_code, text_of(response).replace("What you typedno ", "")) == (
                    404,
                    missing,
                )
    assert office.events() == before
    assert listed(await office.visitor("nomad").get("/")) == [untenanted]


async def test_the_list_is_oldest_first_with_filters_and_pages(office, monkeypatch):
    monkeypatch.setattr(lists, "PAGE", 2)
    requests = [await office.ask(5, user=user) for user in ("anna", "jo & co", "jo & co", "anna", "jo & co")]
    mia = office.visitor("mia")

    async def every_page(address):
        found = []
        while address and len(found) < 5:
            response = await mia.get(address)
            found.append([requests.index(each) for each in listed(response)])
            link = re.search(r'id="next" class="button" href="/inbox([^"]*)"', response.text)
            address = link and html.unescape(link[1])
        return found

    assert await every_page("/") == [[0, 1], [2, 3], [4]]
    assert await every_page("/?user=JO+%26+co&tool=pay") == [[1, 2], [4]]
    assert await every_page("/?tool=wire") == [[]]
    for request, verdict in zip(requests, ["approve", "reject", "approve"], strict=False):
        await mia.answer(request, verdict, reason="why")
    assert await every_page("/history") == [[2, 1], [0]]
    assert await every_page("/history?state=rejected") == [[1]]
    for address in ("/?after=x", "/history?state=nope", "/?tool=%00"):
        assert (await mia.get(address)).status_code == 400


async def test_what_is_cut_off_is_said_and_can_be_read_whole(office):
    note = {"text": "x" * 20_005 + "\u202e", "lines": list(range(1200))}
    page, mia = page_of(await office.ask(5, note=note)), office.visitor("mia")
    shown = text_of(await mia.get(page))
    for said in (
        "Cut here: 6 more characters",
        "Not shown: 202 more values",
        "Part of this call is not on this page",
    ):
        assert said in shown
    assert "… (cut)" in text_of(await mia.get("/")) and "and 1,198 more" in text_of(await mia.get("/"))
    whole = await mia.get(page + "?whole")
    assert whole.headers["content-type"].startswith("text/plain") and whole.text.isascii()
    assert json.loads(whole.text) == {"amount": 5, "note": note}


async def test_what_cannot_be_shown_can_only_be_rejected(isolated):
    with capture(policy) as evidence:
        office = Office(evidence.governance)
        request, mia = await office.ask(5), office.visitor("mia")
        shown = await mia.get(page_of(request))
        assert "does not have inbox=True" in shown.text and 'value="approve"' not in shown.text
        assert (await mia.answer(request)).status_code == 409
        assert (await mia.answer(request, "reject", reason="Unseen")).status_code == 303


async def test_another_worker_takes_the_form_and_a_closed_log_says_so(office):
    request, token = await office.ask(5), await office.visitor("mia").token()
    with capture(audit="audit.db") as other:
        mia = Office(other.governance).visitor("mia")
        assert (
            await mia.post(page_of(request), data={"csrf": token, "verdict": "approve"})
        ).status_code == 303
    assert (await mia.get("/")).status_code == 503
