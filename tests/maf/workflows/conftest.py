from tests.instrumentor.conftest import instrumentor

__all__ = ["instrumentor"]
