"""A day's work in Chromium: what stays in place, what is confirmed, and what is not lost."""

from contextlib import ExitStack
from itertools import cycle
from zoneinfo import ZoneInfo

import pytest
from playwright.async_api import expect

from maf_audit import AuditLog, Governance
from maf_audit.admin.revocation import revoke
from maf_audit.inbox import lists
from maf_audit.inbox.server import listen
from tests.inbox.desk import add_authenticator
from tests.inbox.office import SIGNED, TWO, Office, by_cookie, page_of, policy
from tests.support.certificate import self_signed
from tests.support.stores import new_schema, verified, write_lock

pytestmark = pytest.mark.asyncio(loop_scope="module")

PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True}

# Where on the screen a piece of an element's text is: one box for each line that it takes.
BOXES = """(element, wanted) => {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const at = walker.currentNode.data.indexOf(wanted), range = new Range();
    if (at < 0) continue;
    range.setStart(walker.currentNode, at);
    range.setEnd(walker.currentNode, at + wanted.length);
    return [...range.getClientRects()].map((box) => box.x);
  }
}"""


async def test_several_workers_on_postgres_behind_tls_serve_one_persons_queue(
    desk, postgres, tmp_path, monkeypatch
):
    monkeypatch.setattr(lists, "PAGE", 2)
    location, listener = new_schema(postgres), listen("127.0.0.1", 0)
    site = f"https://localhost:{listener.getsockname()[1]}"
    with ExitStack() as stack:
        offices = [Office(stack.enter_context(Governance(policy, location, inbox=True))) for _ in range(3)]
        workers = cycle([each.mounted(by_cookie, url=site) for each in offices])

        async def in_turn(scope, receive, send):
            await next(workers)(scope, receive, send)

        certificate, key = self_signed(tmp_path)
        await desk.serve(in_turn, listener, ssl_certfile=certificate, ssl_keyfile=key, lifespan="off")
        notes = ["Roof 1", "Roof 2", "Window", "Roof 3", "Roof 4"]
        requests = [await offices[0].ask(5, note=note) for note in notes]

        page = await desk.open(site + "/inbox/", "mia", ignore_https_errors=True, timezone_id="Asia/Tokyo")
        await page.get_by_label("Search").fill("ROOF")
        await page.keyboard.press("Enter")
        await expect(page.locator("#count")).to_contain_text("of 4")
        await page.click("#next")
        await page.get_by_role("link", name="Roof 3").click()
        await page.dblclick("#approve")
        await expect(page.locator("#answered")).to_contain_text("You approved this: 1 of 1")
        await page.get_by_role("link", name="Next request").click()
        await expect(page).to_have_title("5 · Roof 4 · pay · Approvals")
        await page.click(".back")
        await expect(page.locator("#count")).to_have_text("3–3 of 3 · Page 2 of 2")

        await offices[0].resume(requests[3])
        [vote] = (await offices[1].governance.request(requests[3])).votes
        in_tokyo = vote.time.astimezone(ZoneInfo("Asia/Tokyo"))
        await page.get_by_role("link", name="History").click()
        for label in ("Answered from", "To"):
            await page.get_by_label(label, exact=True).fill(f"{in_tokyo:%Y-%m-%d}")
        await page.get_by_role("button", name="Filter").click()
        await expect(page.get_by_text("midnight in Asia/Tokyo")).to_be_visible()
        await expect(page.locator("li.row .tag")).to_have_text("Ran")
        await expect(page.locator("li.row time").last).to_contain_text(f"{in_tokyo:%H:%M} GMT+9")
    assert offices[0].paid == [5] and verified(location)


async def test_a_refresh_moves_no_row_and_leaves_the_focus(desk, office):
    first, second, _ = [await office.ask(TWO, note=f"C-{number}") for number in range(3)]
    page = await desk.open(await desk.serve(office.app) + "/", "mia")
    target = page.get_by_role("link", name="C-2")
    await target.hover()
    await page.get_by_role("link", name="C-0").focus()
    place = await target.bounding_box()

    await office.visitor("omar").answer(first, "reject", reason="No")
    await office.visitor("mia").answer(second)
    await office.ask(5)
    await expect(page.locator("li.row")).to_contain_text(
        ["No longer waiting", "You approved", "C-2", "amount 5"]
    )
    await expect(page.get_by_role("link", name="C-0")).to_be_focused()
    assert await target.bounding_box() == place
    await page.click("#changed")
    await expect(page.locator("li.row")).to_have_count(3)


async def test_on_a_phone_the_confirmation_and_a_refusal_are_in_sight(desk, office):
    home, note = await desk.serve(office.app), list(range(30))
    page = await desk.open(home + page_of(await office.ask(TWO, note=note)), "mia", **PHONE)
    await page.tap("#approve")
    await expect(page.locator("#answered")).to_contain_text("1 of 2")
    await expect(page.locator("#answered")).to_be_in_viewport(ratio=1)

    request = await office.ask(TWO, note=note)
    await page.route(
        "**/requests/*",
        lambda route: route.abort() if "x-refresh" in route.request.headers else route.continue_(),
    )
    await page.goto(home + page_of(request))
    await page.fill("#reason", "Wrong IBAN")
    revoke("audit.db", request, "ops")
    await page.tap("#reject")
    await expect(page.locator("#problem")).to_contain_text("too late")
    await expect(page.locator("#problem blockquote")).to_be_in_viewport()


async def test_a_reason_outlasts_the_network_the_sign_in_and_the_requests_end(desk, office):
    request, home = await office.ask(5), await desk.serve(office.app)
    page = await desk.open(home + page_of(request), "mia")
    await page.fill("#reason", "Wrong IBAN")
    await page.context.set_offline(True)
    await page.click("#reject")
    await expect(page.get_by_role("alert")).to_contain_text("No reply came")
    await page.context.set_offline(False)

    cookies = await page.context.cookies()
    await page.context.clear_cookies()
    await page.click("#reject")
    await expect(page.get_by_role("alert")).to_contain_text("Sign in")
    await page.get_by_role("link", name="Open the request").click()
    await expect(page.locator("h1")).to_have_text("You are not signed in")
    await page.context.add_cookies(cookies)
    await page.reload()
    await expect(page.locator("#reason")).to_have_value("Wrong IBAN")

    await office.visitor("omar").answer(request)
    await expect(page.locator("#answer")).to_contain_text("has not run yet")
    await expect(page.locator("#unsent")).to_contain_text("Wrong IBAN")


async def test_a_reload_does_not_send_again_what_a_locked_log_did_not_take(desk):
    with AuditLog("locked.db", timeout=0.5) as log, Governance(policy, log, inbox=True) as governance:
        office = Office(governance)
        request = await office.ask(5)
        page = await desk.open(await desk.serve(office.app) + page_of(request), "mia")
        with write_lock("locked.db"):
            await page.click("#approve")
            await expect(page.get_by_role("alert").get_by_role("link")).to_have_text("Open the request")
        await page.reload()
        await expect(page.locator("#approve")).to_be_visible()
        assert (await governance.request(request)).votes == ()

        with write_lock("locked.db"):
            await page.click("#approve")
            await expect(page.get_by_role("alert")).to_contain_text("does not answer")
        await page.click("#approve")
        await expect(page.locator("#answered")).to_contain_text("1 of 1")


@pytest.mark.parametrize("failure", ["locked log", "sign-in"])
async def test_with_no_script_a_reload_of_the_error_page_sends_nothing(desk, failure):
    with AuditLog("locked.db", timeout=0.5) as log, Governance(policy, log, inbox=True) as governance:
        office = Office(governance)
        request = await office.ask(5)
        page = await desk.open(
            await desk.serve(office.app) + page_of(request), "mia", java_script_enabled=False
        )
        await page.fill("#reason", "Checked")
        cookies = await page.context.cookies()
        if failure == "sign-in":
            await page.context.clear_cookies()
        with write_lock("locked.db"):
            await page.click("#approve")
            await expect(page.locator("blockquote")).to_have_text("Checked")
        await page.context.add_cookies(cookies)

        await page.reload()
        await expect(page.locator("main")).to_contain_text("is not sent again")
        await expect(page.locator("blockquote")).to_have_text("Checked")
        assert (await governance.request(request)).votes == ()
        await page.get_by_role("link", name="Open the request").click()
        await page.click("#approve")
        await expect(page.locator("#answered")).to_contain_text("1 of 1")


async def test_a_device_with_no_key_is_led_to_add_one_and_back_to_the_request(desk, office):
    request, home = await office.ask(SIGNED), await desk.serve(office.app)
    for device in ("first", "second"):
        page = await desk.open(home + page_of(request) + "?q=90", "mia")
        await add_authenticator(page)
        if device == "first":
            await page.get_by_role("link", name="Add a passkey").click()
        else:
            await page.click("#approve")
            await expect(page.get_by_role("alert")).to_contain_text("press Approve again")
            await page.get_by_role("link", name="add one to this device").click()
        await page.get_by_role("button", name="Add a passkey").click()
        await page.wait_for_url(home + page_of(request) + "?q=90")
    await page.click("#approve")
    await expect(page.locator("#answered")).to_contain_text("1 of 2")


async def test_values_and_filters_are_legible_on_a_phone(desk, office):
    note = {
        "hebrew": "Dana שילמה אל Acme היום\u202e",
        "to": {"email": "maximiliane.schwarzenberger@schadenregulierung.example"},
        "sql": "SELECT claims.policyholder_reference,claims.settlement_amount FROM claims",
    }
    home = await desk.serve(office.app)
    page = await desk.open(home + page_of(await office.ask(5, note=note)), "mia", **PHONE)
    arguments = page.locator("#arguments")
    places = [
        (await arguments.evaluate(BOXES, word))[0] for word in ("Dana", "שילמה", "Acme", "היום", "U+202E")
    ]
    assert places == sorted(places, reverse=True)
    for word in ("schwarzenberger", "schadenregulierung", "policyholder_reference", "settlement_amount"):
        assert len(await arguments.evaluate(BOXES, word)) == 1
    await expect(arguments.locator("h3")).to_have_text(["note", "noteto", "note"])

    # In a title too, a sentence from the right must not share its lines with its neighbours.
    sentence = "העברה עבור Dana Levi בסך חמש מאות שקל"
    await page.goto(home + page_of(await office.ask(1250.5, note=sentence)))
    assert await page.locator("h1 [dir=rtl]").evaluate("each => each.getClientRects().length") == 1

    await page.goto(home + "/history")
    assert await page.evaluate("document.documentElement.scrollWidth") == 360
    for field in await page.locator(".filters :is(input, select):visible").all():
        assert (await field.bounding_box())["width"] > 150
