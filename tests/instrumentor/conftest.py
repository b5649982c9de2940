import pytest

from maf_audit.instrumentor import MafAuditInstrumentor


@pytest.fixture
def instrumentor(isolated):
    instrumentor = MafAuditInstrumentor()
    yield instrumentor
    if instrumentor.is_instrumented_by_opentelemetry:
        instrumentor.uninstrument()
