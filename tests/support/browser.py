"""The Chromium on PATH, able to reach loopback alone."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

from tests.support.programs import unavailable

_OPTIONS = [
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
]


@asynccontextmanager
async def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        unavailable("chromium is not on PATH")
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=program, args=_OPTIONS)
