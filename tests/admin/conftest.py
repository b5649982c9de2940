import pytest


@pytest.fixture(autouse=True)
def _no_ambient_settings(isolated):
    pass
