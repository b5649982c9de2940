import pytest

from tests.middleware.conftest import open_bank

__all__ = ["open_bank"]


@pytest.fixture
def streamed():
    """Controls act below the point where streamed and plain runs differ."""
    return False
