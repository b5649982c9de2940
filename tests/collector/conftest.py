import pytest

from tests.collector.otlp import App


@pytest.fixture
def app():
    return App()
