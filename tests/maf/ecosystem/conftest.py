from contextlib import AsyncExitStack

import pytest

from maf_audit.testing import capture
from tests.support.stores import verified


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def streamed(request):
    return request.param


@pytest.fixture(params=["completions", "responses", "stored"])
def api(request):
    return request.param


@pytest.fixture
def provider():
    from tests.maf.ecosystem.provider import Provider  # the other tests here need no OpenAI package

    with Provider() as server:
        yield server


@pytest.fixture
async def open_bank(isolated, provider, api, streamed):
    """Opens a `WiredBank`. Each history that it sends must be valid, and its log must verify."""
    from tests.maf.ecosystem.wired import WiredBank

    banks = []
    async with AsyncExitStack() as stack:

        def open_bank(policy=None, **settings):
            evidence = stack.enter_context(capture(policy, "audit.db", **settings))
            banks.append(WiredBank(evidence, streamed, provider, api))
            stack.push_async_callback(banks[-1].model.client.close)
            return banks[-1]

        yield open_bank
    assert provider.errors == []
    for bank in banks:
        assert verified(bank.evidence.log).unfinished == []
