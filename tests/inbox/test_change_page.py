"""Changing a call on the page. tests/gate/test_changes.py has what becomes of it."""

from tests.inbox.office import SIGNED, TWO, page_of, text_of


async def newest_id(office, request):
    return (await office.governance.request(request)).id


async def test_a_change_is_reviewed_then_counted_once_and_shown_to_the_next_approver(office):
    request = await office.ask(TWO, note="two\r\nlines")
    mia, omar = office.visitor("mia"), office.visitor("omar")
    review = await mia.review_change(request, amount=" 15000 ", note="two\r\nlines")
    assert "In place of amount 20000" in text_of(review) and office.events() == ["approval.requested"]
    assert [(await mia.confirm_change(request, review)).status_code for _ in range(2)] == [303, 303]
    assert office.events() == ["approval.requested", "approval.changed", "approval.voted"]

    stale = await omar.answer(request)
    assert stale.status_code == 409
    assert "Changed by mia. amount was 20000" in text_of(stale)
    assert (await omar.change(request, amount="1")).status_code != 303
    assert "15000" in text_of(await omar.get("/", params={"q": "15000"})).partition("Asked by")[2]
    await omar.answer(await newest_id(office, request))
    await office.resume(request)
    assert office.paid == [15000]
    assert (await office.governance.request(request)).arguments == {"amount": 15000, "note": "two\r\nlines"}


async def test_the_pages_promise_no_run_that_a_halt_or_the_policy_may_stop(office):
    request, mia = await office.ask(5), office.visitor("mia")
    halt = await office.governance.halt(tools="pay", actor="ops", reason="incident")
    review = await mia.review_change(request, amount=str(TWO))
    assert "A halt stops this call" in text_of(review)
    await office.governance.lift(halt, actor="ops")
    await mia.confirm_change(request, review)
    shown = text_of(await mia.get(page_of(request)))
    assert "may deny the call or ask again" in shown and "It will when" not in shown
    await office.resume(request)
    assert office.paid == []


async def test_a_no_to_the_first_version_still_ends_the_request(office):
    request = await office.ask(TWO)
    await office.visitor("mia").change(request, amount="15000")
    assert (await office.visitor("omar").answer(request, "reject", reason="no")).status_code == 303
    assert (await office.governance.request(request)).state == "rejected"


async def test_what_was_typed_wrong_is_named_and_kept(office):
    request, mia = await office.ask(5), office.visitor("mia")
    for typed, cause in [
        ("1.250,50", "must be a number"),
        ("NaN", "must be a number"),
        ("5", "changed nothing"),
    ]:
        page = await mia.review_change(request, amount=typed)
        assert (page.status_code, cause in page.text, f'value="{typed}"' in page.text) == (400, True, True)
    assert office.events() == ["approval.requested"]


async def test_only_someone_who_may_answer_may_change(office):
    request = await office.ask(5)
    review = await office.visitor("mia").review_change(request, amount="4")
    for who, status in [("anna", 409), ("carl", 404), ("rival", 404)]:
        visitor = office.visitor(who)
        assert (await visitor.review_change(request, amount="4")).status_code == status
        form = {"csrf": await visitor.token(), "arguments": '{"amount": 4}'}
        assert (await visitor.post(review.url, data=form)).status_code == status
    assert "approval.changed" not in office.events()


async def test_a_passkey_signs_the_changed_call_even_when_it_is_changed_back(office):
    request, mia, omar = await office.ask(SIGNED), office.visitor("mia"), office.visitor("omar")
    mias, omars = await mia.enrol(), await omar.enrol()
    first = mias.get(await mia.challenge(request))
    assert (await mia.answer(request, passkey=first)).status_code == 303
    form = {"csrf": await mia.token(), "arguments": '{"amount": 95000}'}
    for signature in ("", first):
        assert (await mia.post(f"/change/{request}", data=form | {"passkey": signature})).status_code == 409
    assert "approval.changed" not in office.events()

    await mia.change(request, mias, amount="95000")
    await omar.change(await newest_id(office, request), omars, amount=str(SIGNED))
    newest = await newest_id(office, request)
    assert (await mia.answer(newest, passkey=first)).status_code == 409
    await mia.sign(mias, newest)
    await office.resume(request)
    assert office.paid == [SIGNED]
    assert "Changed by omar" in text_of(await mia.get(page_of(newest)))
