import pytest

from maf_audit.testing import capture
from tests.inbox.office import Office, policy
from tests.support.stores import verified


@pytest.fixture
def office(isolated):
    """Whatever a test does on the pages, the log must verify."""
    with capture(policy, "audit.db", inbox=True) as evidence:
        yield Office(evidence.governance, evidence)
    verified("audit.db")
