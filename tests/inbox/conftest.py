from contextlib import AsyncExitStack

import pytest
import pytest_asyncio

from maf_audit.testing import capture
from tests.inbox.desk import Desk
from tests.inbox.office import Office, policy
from tests.support.browser import chromium
from tests.support.stores import verified


@pytest.fixture
def office(isolated):
    """Whatever a test does on the pages, the log must verify."""
    with capture(policy, "audit.db", inbox=True) as evidence:
        yield Office(evidence.governance, evidence)
    verified("audit.db")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def desk(browser, office):
    async with AsyncExitStack() as stack:
        yield (desk := Desk(browser, stack))
    assert desk.faults == []
