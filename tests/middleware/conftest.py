from contextlib import ExitStack

import pytest

from maf_audit.testing import capture
from tests.middleware.bank import Bank
from tests.support.stores import verified


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def streamed(request):
    return request.param


@pytest.fixture
def open_bank(isolated, streamed, caplog):
    """Opens a `Bank`. Whatever a test does to it, its log must verify, with nothing left open."""
    banks = []
    with ExitStack() as stack:

        def open_bank(policy=None, audit="audit.db", **settings):
            banks.append(Bank(stack.enter_context(capture(policy, audit, **settings)), streamed))
            return banks[-1]

        yield open_bank
    for bank in banks:
        assert verified(bank.evidence.log).unfinished == []
    assert "Failed to detach context" not in "".join(r.getMessage() for r in caplog.get_records("call"))
