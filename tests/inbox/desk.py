"""Servers for the inbox, and people's browsers."""

import asyncio

import uvicorn
from playwright.async_api import expect

from maf_audit.inbox.server import listen
from tests.support.cli import COMMAND

expect.set_options(timeout=20_000)


class Desk:
    def __init__(self, browser, stack):
        self._browser, self._stack = browser, stack
        self.faults = []

    async def serve(self, app, listener=None, **options):
        listener = listener or listen("127.0.0.1", 0)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, **options))
        task = asyncio.create_task(server.serve([listener]))
        self._stack.push_async_callback(asyncio.wait_for, task, 20)
        self._stack.callback(setattr, server, "should_exit", True)
        return f"http://localhost:{listener.getsockname()[1]}/inbox"

    async def command(self, *options):
        """Starts `maf-audit inbox`, and returns it with its address."""
        process = await asyncio.create_subprocess_exec(
            *COMMAND, "inbox", "--port", "0", *options, stdout=asyncio.subprocess.PIPE
        )
        self._stack.push_async_callback(process.wait)
        self._stack.callback(lambda: process.returncode is None and process.terminate())
        return process, (await last_word(process, " until Ctrl-C.")).rstrip("/")

    async def open(self, url, who=None, **options):
        """One person's browser. A script error, or anything that the CSP blocks, fails the test."""
        context = await self._stack.enter_async_context(await self._browser.new_context(**options))
        if who:
            await context.add_cookies([{"name": "who", "value": who, "domain": "localhost", "path": "/"}])
        page = await context.new_page()
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on(
            "console", lambda line: "Content Security Policy" in line.text and self.faults.append(line.text)
        )
        await page.goto(url)
        return page


async def last_word(process, suffix=""):
    line = await asyncio.wait_for(process.stdout.readline(), 60)
    return line.decode().strip().removesuffix(suffix).split()[-1]


async def add_authenticator(page):
    """Returns a switch for its fingerprint reader."""
    devtools = await page.context.new_cdp_session(page)
    await devtools.send("WebAuthn.enable")
    options = {
        "protocol": "ctap2",
        "transport": "internal",
        "hasUserVerification": True,
        "isUserVerified": True,
    }
    device = await devtools.send("WebAuthn.addVirtualAuthenticator", {"options": options})
    return lambda works: devtools.send("WebAuthn.setUserVerified", device | {"isUserVerified": works})


async def with_passkey(page, home):
    """`add_authenticator`, and enrols it."""
    switch = await add_authenticator(page)
    await page.goto(home + "/passkeys")
    await page.get_by_role("button", name="Add a passkey").click()
    await expect(page.locator("#keys code")).to_have_count(1)
    return switch
