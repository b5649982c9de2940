"""The inbox as it is deployed: processes behind a balancer, on PostgreSQL, over TLS and under a path."""

import asyncio
import os
import re
import sys
from contextlib import AsyncExitStack, closing, suppress
from itertools import cycle
from pathlib import Path

import pytest
from playwright.async_api import expect

from maf_audit import Governance
from maf_audit.inbox.server import listen
from tests.inbox.desk import add_authenticator, last_word
from tests.inbox.office import SIGNED, Office, page_of, policy
from tests.support.certificate import self_signed
from tests.support.servers.oidc import OpenIDProvider
from tests.support.stores import new_schema, verified

pytestmark = pytest.mark.asyncio(loop_scope="module")

PEOPLE = [
    {"sub": name, "preferred_username": name, "roles": ["manager"], "tid": "acme"} for name in ("mia", "omar")
]


async def start_worker(stack, *arguments):
    """Returns its port."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        "tests.inbox.worker",
        *arguments,
        stdout=asyncio.subprocess.PIPE,
        env=environment,
    )
    stack.push_async_callback(process.wait)
    stack.callback(lambda: process.returncode is None and process.terminate())
    return int(await last_word(process))


async def balance(stack, listener, ports):
    """Passes each connection on to the next worker."""
    turns = cycle(ports)

    async def copy(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)

    async def relay(from_browser, to_browser):
        from_worker, to_worker = await asyncio.open_connection("127.0.0.1", next(turns))
        await asyncio.gather(copy(from_browser, to_worker), copy(from_worker, to_browser))

    stack.callback((await asyncio.start_server(relay, sock=listener)).close)


async def test_two_people_sign_in_change_and_sign_a_call_and_sign_out(desk, postgres, tmp_path):
    log, listener, workers = new_schema(postgres), listen("127.0.0.1", 0), set()
    site = f"https://localhost:{listener.getsockname()[1]}"
    async with AsyncExitStack() as stack:
        provider = stack.enter_context(OpenIDProvider(*PEOPLE))
        office = Office(stack.enter_context(Governance(policy, log, inbox=True)))
        request = await office.ask(SIGNED, note="Roof")
        arguments = (log, site, provider.issuer, *map(str, self_signed(tmp_path)))
        await balance(
            stack, listener, await asyncio.gather(*(start_worker(stack, *arguments) for _ in range(2)))
        )

        for name, field, value in [("mia", "amount", "95000"), ("omar", "note", "Roof and gutter")]:
            page = await desk.open(f"{site}/inbox{page_of(request)}", ignore_https_errors=True)
            page.on("response", lambda response: workers.add(response.headers.get("x-worker")))
            await page.click(f'button[name="sub"][value="{name}"]')
            await page.wait_for_url(f"{site}/inbox{page_of(request)}")
            await add_authenticator(page)
            await page.get_by_role("link", name="Add a passkey").click()
            await page.get_by_role("button", name="Add a passkey").click()
            await page.click("#change")
            await page.get_by_label(field).fill(value)
            await page.click("#review")
            await page.click("#approve")
            await expect(page.locator("#answered")).to_contain_text("1 of 2")
            if name == "mia":
                mias_page = page

        await mias_page.reload()
        await expect(mias_page.locator("h1")).to_contain_text("95000 · Roof and gutter")
        await mias_page.click("#approve")
        await expect(mias_page.locator("#answered")).to_contain_text("2 of 2")
        await office.resume(request)

        saved = await page.context.cookies(site)
        assert [(each["name"], each["secure"]) for each in saved] == [("__Host-maf_audit_inbox", True)]
        await page.get_by_role("button", name="Sign out").click()
        await expect(page.locator("h1")).to_have_text("You are signed out")
        await page.context.add_cookies(saved)
        await page.goto(f"{site}/inbox/")
        assert re.match(f"{provider.issuer}.*prompt=login", page.url)
        for each in (page, mias_page):
            await each.close()  # or the workers would wait for their connections
    assert office.paid == [95000] and len(workers - {None}) == 2
    assert verified(log).passkey_votes == 3
