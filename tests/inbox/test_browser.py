"""The inbox in Chromium, with its virtual authenticator, and with a real OpenID provider."""

import asyncio
import re
import signal
from pathlib import Path

import pytest
from playwright.async_api import expect

from maf_audit.inbox import OIDC
from tests.export.receiver import Receiver
from tests.inbox.desk import last_word, with_passkey
from tests.inbox.office import SIGNED, TWO, page_of
from tests.support.cli import maf_audit
from tests.support.logs import verified
from tests.support.servers.oidc import OpenIDProvider

pytestmark = pytest.mark.asyncio(loop_scope="module")

ACCOUNTS = [
    {"sub": "1", "preferred_username": "mia@acme.example", "roles": ["manager"], "tid": "acme"},
    {"sub": "2", "preferred_username": "rival@rival.example", "roles": ["manager"], "tid": "rival"},
    {"sub": "3", "preferred_username": "guest@acme.example", "tid": "acme"},
    {"sub": "4", "preferred_username": "nomad@acme.example", "roles": ["manager"]},
]


@pytest.fixture(scope="module")
def provider():
    with OpenIDProvider(*ACCOUNTS) as server:
        yield server


async def tab_to(page, selector):
    for _ in range(20):
        await page.keyboard.press("Tab")
        if await page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"the keyboard cannot reach {selector}")


async def test_by_keyboard_from_a_list_that_refreshes_to_the_outcome(desk, office):
    request, home = await office.ask(TWO), await desk.serve(office.app)
    page = await desk.open(home + "/", "mia")
    await tab_to(page, ".rows a")
    await office.ask(5)
    await expect(page.locator("li.row")).to_have_count(2)
    await page.keyboard.press("Enter")  # the refresh has kept the focus
    await page.wait_for_url(home + page_of(request))

    await tab_to(page, "#reject")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_have_text("Give a reason for the rejection.")
    await page.keyboard.type("Invoice checked")
    await office.visitor("omar").answer(request)
    await expect(page.locator("#votes")).to_contain_text("Approved by omar")
    await tab_to(page, "#approve")  # and what was being typed
    await page.keyboard.press("Enter")
    await expect(page.locator("blockquote")).to_have_text("Invoice checked")
    await office.resume(request)
    await expect(page.locator("#answer")).to_contain_text("The call ran")

    await page.context.clear_cookies()
    await expect(page.get_by_text("no longer up to date")).to_be_visible()


async def test_the_models_text_stays_text_and_fits_a_phone_with_no_script(desk, office):
    text = "</title></textarea>\"'><img src=x><script>1</script>{{7*7}}" + "w" * 150
    request = await office.ask(5, user=text, note={text: text + "\u202e001", "deep": [[{"a": ""}]]})
    home = await desk.serve(office.app)
    page = await desk.open(
        home + "/", "mia", viewport={"width": 360, "height": 800}, java_script_enabled=False
    )

    async def check(path):
        await page.goto(home + path)
        assert await page.locator("main img, body script").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth") == 360
        assert "\u202e" not in await page.content()

    for path in ("/", "/passkeys", page_of(request)):
        await check(path)
    assert text + "U+202E001" in await page.inner_text("#arguments")
    await page.fill("#reason", text)
    await page.click("#reject")
    await expect(page.locator("blockquote")).to_have_text(text)
    for path in ("/history", page_of(request)):
        await check(path)


async def test_another_page_can_neither_frame_the_inbox_nor_post_to_it(desk, office):
    request, home = await office.ask(5), await desk.serve(office.app)
    token, target = await office.visitor("mia").token(), home + page_of(request)
    page = await desk.open((await desk.serve(office.app)).removesuffix("/inbox") + "/other", "mia")
    fields = f'<input name="csrf" value="{token}"><button name="verdict" value="approve">Go</button>'
    await page.set_content(
        f'<iframe src="{target}"></iframe><form method="post" action="{target}">{fields}</form>'
    )
    assert "frame-ancestors" in desk.faults.pop()
    await page.click("button")
    await expect(page.locator("main")).to_contain_text("sent from another site")
    assert office.events() == ["approval.requested"]


async def test_chromiums_passkeys_sign_votes_that_a_proof_bears_out(desk, office):
    request, home = await office.ask(SIGNED), await desk.serve(office.app)
    for who in ("mia", "omar"):
        page = await desk.open(home + "/", who)
        reader_works = await with_passkey(page, home)
        fingerprint = await page.inner_text("#keys code")
        await page.goto(home + page_of(request))
        await page.click("#approve")
        await expect(page.locator("#votes")).to_contain_text(f"Approved by {who}")
    await office.resume(request)
    assert office.paid == [SIGNED]

    await reader_works(False)
    await page.goto(home + page_of(await office.ask(SIGNED)))
    await page.click("#approve")
    await expect(page.get_by_role("alert")).to_contain_text("Nothing was recorded")
    assert office.events().count("approval.voted") == 2

    Path("keys").write_text(maf_audit("key", "approvers", "--log", "audit.db").out)
    assert fingerprint in Path("keys").read_text()
    assert maf_audit("prove", request, "--log", "audit.db", "-o", "proof.json").code == 0
    result = verified("proof.json", "--approvers", "keys")
    assert (result.verdict, result.passkey_votes) == ("verified", 2)


async def sign_in(desk, url, account):
    page = await desk.open(url)
    assert "code_challenge_method=S256" in page.url
    await page.click(f'button[name="sub"][value="{account}"]')
    await page.wait_for_url(re.compile("^http://localhost"))
    return page


async def test_the_provider_gives_name_roles_and_tenant(desk, office, provider):
    request = await office.ask(5)
    home = await desk.serve(office.mounted(OIDC(provider.issuer, "inbox", "secret")))
    for account, told in [("2", "no such request"), ("3", 'no "roles" claim'), ("4", 'no "tid" claim')]:
        await expect((await sign_in(desk, home + page_of(request), account)).locator("main")).to_contain_text(
            told
        )
    stranger = await desk.open(home + "/sign-in?code=guess&state=guess")
    await expect(stranger.locator("main")).to_contain_text("did not succeed")

    page = await sign_in(desk, home + page_of(request), "1")
    assert page.url == home + page_of(request)  # where a notification's link led
    await page.click("#approve")
    await expect(page.locator("#votes")).to_contain_text("Approved by mia@acme.example, as manager")
    await page.get_by_role("button", name="Sign out").click()
    await expect(page.locator("h1")).to_have_text("You are signed out")
    await page.goto(home + "/")
    assert page.url.startswith(provider.issuer)


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


async def test_the_command_signs_in_at_the_provider_and_sends_its_span(
    desk, office, provider, receiver, monkeypatch
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv("MAF_AUDIT_OIDC_SECRET", "secret")
    await office.ask(5, tenant=None)
    oidc = ("--issuer", provider.issuer, "--client-id", "inbox", "--tenant-claim", "", "--name-claim", "sub")
    process, home = await desk.command("--log", "audit.db", *oidc)
    page = await sign_in(desk, home, "4")
    await expect(page.locator("li.row")).to_have_count(1)
    await expect(page.locator(".me p")).to_have_text("4manager")
    await page.click(".rows a")
    await page.click("#approve")
    await expect(page.locator("#answer")).to_contain_text("has not run yet")
    process.terminate()
    assert await asyncio.wait_for(process.wait(), 30) == 0 and verified("audit.db").unsigned == 0
    assert {said["maf_audit.approval.approver"] for _, said in receiver.spans()} == {"4"}


async def test_a_provider_that_is_down_admits_nobody(office):
    stopped = OpenIDProvider()
    stopped.close()
    response = await office.visitor(app=office.mounted(OIDC(stopped.issuer, "inbox"))).get("/")
    assert response.status_code == 502 and "does not answer" in response.text


async def test_the_demos_payments_really_resume(desk):
    process, home = await desk.command("--demo")
    links, log = [await last_word(process) for _ in range(2)], await last_word(process)
    for link in links:
        page = await desk.open(link)
        assert page.url == home + "/"
        await expect(page.locator("li.row")).to_have_count(5)
        await page.locator(".rows a").first.click()
        await page.click("#approve")
    assert await last_word(process) == "C-20418."
    await expect(page.locator("#answer")).to_contain_text("The call ran")

    await with_passkey(page, home)
    await page.goto(home)
    await page.locator("li.row", has_text="Needs your passkey").click()
    await page.click("#approve")
    assert await last_word(process) == "C-20431."
    assert verified(log).passkey_votes == 1
    process.send_signal(signal.SIGINT)
    assert await asyncio.wait_for(process.wait(), 30) == 0 and not Path(log).exists()
