import pytest


@pytest.fixture
def streamed():
    """The log is the same for a stream."""
    return False
