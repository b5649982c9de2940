"""Signing in and out at a real OpenID provider, passkeys, and changing a call, in Chromium."""

import re

import httpx2
import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from maf_audit.inbox import OIDC
from maf_audit.testing import capture
from tests.inbox.desk import add_authenticator
from tests.inbox.office import SIGNED, TWO, Office, page_of, policy
from tests.support.servers.oidc import OpenIDProvider
from tests.support.stores import new_schema, verified

pytestmark = pytest.mark.asyncio(loop_scope="module")

MANAGER = {"roles": ["manager"], "tid": "acme"}


@pytest.fixture(scope="module")
def provider():
    mia = {"sub": "1", "oid": "oid-mia", "preferred_username": "mia", **MANAGER}
    with OpenIDProvider(mia, {"sub": "2", "preferred_username": "omar", **MANAGER}) as server:
        yield server


def at(provider):
    return OIDC(provider.issuer, "inbox", "secret")


async def sign_in(page, account):
    await page.click(f'button[name="sub"][value="{account}"]')
    await page.wait_for_url(re.compile("^http://localhost"))
    return page


async def test_a_renamed_account_is_the_same_person(desk, office, provider):
    request, own = await office.ask(TWO), await office.ask(5, user="2")
    home = await desk.serve(office.mounted(at(provider)))
    page = await sign_in(await desk.open(home + page_of(request)), "2")
    await page.click("#approve")
    await expect(page.locator("#votes")).to_contain_text("Approved by omar")

    async with httpx2.AsyncClient() as admin:
        renamed = await admin.put(f"{provider.issuer}/users/2", json={"preferred_username": "o.k", **MANAGER})
    assert renamed.is_success
    page = await sign_in(await desk.open(home + page_of(request)), "2")
    await expect(page.locator(".me")).to_contain_text("o.k")
    await expect(page.locator("#answer")).to_contain_text("a yes counts once")
    await page.goto(home + page_of(own))
    await expect(page.locator("#answer")).to_contain_text("You made this request")

    page = await sign_in(await desk.open(home + page_of(request)), "1")
    await page.click("#approve")
    await expect(page.locator("#votes")).to_contain_text("Approved by mia")
    votes = [each["data"]["approval"] for each in office.evidence.records("approval.voted")]
    assert [(vote["account"], vote["issuer"]) for vote in votes] == [
        ("2", provider.issuer),
        ("oid-mia", provider.issuer),
    ]


async def test_each_tab_returns_to_its_own_address(desk, office, provider):
    home = await desk.serve(office.mounted(at(provider)))
    links = [home + page_of(await office.ask(5)), home + page_of(await office.ask(6)), home + "/?q=6"]
    tabs = [await desk.open(links[0])]
    for link in links[1:]:
        tabs.append(await tabs[0].context.new_page())
        await tabs[-1].goto(link)
    assert [(await sign_in(tab, "1")).url for tab in tabs] == links
    assert [cookie["name"] for cookie in await tabs[0].context.cookies(home)] == ["maf_audit_inbox"]


async def test_a_sign_out_holds_against_back_and_a_saved_cookie_on_another_worker(desk, provider, postgres):
    log = new_schema(postgres)
    with capture(policy, log, inbox=True) as one, capture(policy, log) as other:
        office = Office(one.governance)
        request = await office.ask(5)
        home = await desk.serve(office.mounted(at(provider)))
        page = await desk.open(home + page_of(request))
        assert "prompt=" not in page.url
        await sign_in(page, "1")
        copy = office.visitor(app=Office(other.governance).mounted(at(provider)))
        copy.cookies = {cookie["name"]: cookie["value"] for cookie in await page.context.cookies(home)}
        form = {"csrf": await copy.token(), "verdict": "approve"}

        await page.get_by_role("button", name="Sign out").click()
        await expect(page.locator("h1")).to_have_text("You are signed out")
        assert (await copy.post(page_of(request), data=form)).status_code == 401
        await page.go_back()
        await page.wait_for_url(re.compile(f"^{provider.issuer}.*prompt=login"))
        assert (await sign_in(page, "1")).url == home + page_of(request)
        assert (await office.governance.request(request)).votes == ()
    verified(log)


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (JSONResponse({"issuer": "https://login.invalid/1234/v2.0"}), "wrong issuer.*login.invalid/1234"),
        (Response(status_code=404), "wrong issuer.*HTTP 404"),
        (HTMLResponse("<h1>Welcome</h1>"), "wrong issuer.*no discovery document"),
        (Response(status_code=503), "does not answer"),
    ],
)
async def test_a_wrong_issuer_is_told_from_an_outage(desk, office, answer, told):
    issuer = await desk.serve(Starlette(routes=[Route("/{any:path}", answer)]))
    response = await office.visitor(app=office.mounted(OIDC(issuer, "inbox"))).get("/")
    assert response.is_server_error and re.search(told, response.text)


async def test_a_named_passkey_signs_a_change_and_is_then_withdrawn(desk, office):
    request, home = await office.ask(SIGNED, note="Roof"), await desk.serve(office.app)
    page = await desk.open(home + page_of(request), "mia", viewport={"width": 360, "height": 800})
    await add_authenticator(page)
    await page.get_by_role("link", name="Add a passkey").click()
    await page.get_by_label("Name").fill("Work laptop")
    await page.get_by_role("button", name="Add a passkey").click()

    await page.click("#change")
    await page.get_by_label("amount").fill("1.000,50")
    await page.keyboard.press("Enter")
    await expect(page.locator("#problem")).to_contain_text("amount must be a number")
    await page.get_by_label("amount").fill("1000")
    await page.click("#review")
    await expect(page.locator("#after")).to_contain_text("1000")
    assert await page.evaluate("document.documentElement.scrollWidth") == 360
    await page.click("#approve")
    await expect(page.locator("#votes")).to_contain_text('with the passkey "Work laptop"')
    await expect(page.locator("#answered")).to_contain_text("1 of 2")

    await page.goto(home + "/passkeys")
    await page.get_by_text("Withdraw…").click()
    await page.get_by_role("button", name="Withdraw this passkey").click()
    await expect(page.locator("#keys")).to_contain_text("Withdrawn by mia")
    omar = office.visitor("omar")
    await omar.sign(await omar.enrol(), (await office.governance.request(request)).id)
    await office.resume(request)
    assert office.paid == [1000]
