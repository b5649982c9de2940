"""The inbox's pages, in process, mounted under a path."""

import asyncio
import json

import pytest

from maf_audit import AuditLog, Governance, Rules
from maf_audit.admin.revocation import revoke
from maf_audit.inbox import lists
from maf_audit.testing import capture
from tests.inbox.office import SIGNED, TWO, Office, link, listed, page_of, policy, text_of
from tests.support.stores import write_lock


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
            address = link(response, "next")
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


@pytest.mark.parametrize(("amount", "verdict"), [(5, "approve"), (TWO, "approve"), (5, "reject")])
async def test_an_answer_that_is_sent_twice_succeeds_twice_and_counts_once(office, amount, verdict):
    request, mia = await office.ask(amount), office.visitor("mia")
    at_once = await asyncio.gather(*(mia.answer(request, verdict, reason="Checked") for _ in range(2)))
    before = office.events()
    later = await mia.answer(request, verdict, reason="Checked")
    assert [each.status_code for each in (*at_once, later)] == [303] * 3
    assert len((await office.governance.request(request)).votes) == 1 and office.events() == before


async def test_a_no_to_a_withdrawn_request_came_too_late_and_its_text_is_given_back(office):
    request = await office.ask(5)
    revoke("audit.db", request, "ops")
    late = await office.visitor("mia").answer(request, "reject", reason="Wrong IBAN")
    assert late.status_code == 409
    assert "It came too late. The request was revoked.What you typedWrong IBAN" in text_of(late)


async def test_an_answer_to_a_locked_log_gets_a_link_and_no_advice_to_reload(isolated):
    with AuditLog("audit.db", timeout=0.2) as log, Governance(policy, log, inbox=True) as governance:
        office = Office(governance)
        request = await office.ask(5)
        with write_lock("audit.db"):
            failed = await office.visitor("mia").answer(request, reason="Invoice checked")
    assert failed.status_code == 503 and f'href="/inbox{page_of(request)}">Open the request' in failed.text
    assert "Invoice checked" in failed.text and "Reload" not in failed.text


async def test_what_was_typed_outlasts_a_sign_in_but_another_site_cannot_put_text_on_the_page(office):
    page, form = page_of(await office.ask(5)), {"verdict": "reject", "reason": "Wrong IBAN"}
    ours = await office.visitor().post(page, data=form)
    theirs = await office.visitor().post(page, data=form, headers={"origin": "https://other.example"})
    assert (ours.status_code, theirs.status_code) == (401, 401)
    assert "Wrong IBAN" in ours.text and "Wrong IBAN" not in theirs.text


async def test_a_halt_is_named_before_and_after_a_yes(office):
    request, mia = await office.ask(5), office.visitor("mia")
    await office.governance.halt(tools="wire", actor="ops", reason="incident")
    assert "halt" not in text_of(await mia.get(page_of(request)))
    halt = await office.governance.halt(tools="pay", actor="ops", reason="incident")
    assert "A halt stops this call" in text_of(await mia.get(page_of(request)))
    await mia.answer(request)
    shown = text_of(await mia.get(page_of(request)))
    assert "1 of 1 A halt stops the call" in shown and "It will when" not in shown
    await office.governance.lift(halt, actor="ops")
    assert "It will when" in text_of(await mia.get(page_of(request)))


async def test_a_new_policy_is_named_by_its_own_worker_and_by_another(isolated):
    rules = "default: require_approval\n"
    with Governance(Rules(rules), "audit.db", inbox=True) as own, Governance(audit="audit.db") as other:
        office = Office(own)
        request, desks = await office.ask(5), [office.visitor("mia"), Office(other).visitor("mia")]
        for mia in desks:
            assert "policy has" not in text_of(await mia.get(page_of(request)))
        own.use(Rules(rules + "rules: [{id: never, tools: wipe, decision: deny}]"))
        own.audit.checkpoint()
        assert "An approval will not run the call" in text_of(await desks[0].get(page_of(request)))
        assert "Another policy has been loaded" in text_of(await desks[1].get(page_of(request)))
        await desks[0].answer(request)
        for mia in desks:
            assert "It will when" not in text_of(await mia.get(page_of(request)))
        await office.resume(request)
        assert office.paid == []


async def test_my_own_request_is_shown_without_buttons_and_a_404_says_who_i_am(office):
    mine, other, carl = await office.ask(5, user="Carl"), await office.ask(5), office.visitor("carl")
    shown = await carl.get(page_of(mine))
    assert "amount 5 number" in text_of(shown) and "<button" not in shown.text
    assert (await carl.answer(mine)).status_code == 409
    missing = await carl.get(page_of(other))
    assert missing.status_code == 404 and "You are signed in as carl" in text_of(missing)
    assert (await office.visitor("rival").get(page_of(await office.ask(5, user="mia")))).status_code == 404


async def test_an_ip_address_is_named_as_the_reason_that_no_passkey_works(office):
    mia = office.visitor("mia", site="http://127.0.0.1")
    for page in (page_of(await office.ask(SIGNED)), "/passkeys"):
        shown = await mia.get(page)
        assert "put localhost in place of the numbers" in shown.text and "data-passkey=" not in shown.text


async def test_the_whole_text_is_readable_in_any_script(office):
    note = "Grüße, مرحبا می\u200cخواهم " * 1000
    whole = await office.visitor("mia").get(page_of(await office.ask(5, note=note + "\u202e")) + "?whole")
    assert note + "\\u202e" in whole.text
