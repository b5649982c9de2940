"""The least that an audited, traced call can do: one span, and one flushed row before the tool."""

from contextlib import closing, contextmanager

import apsw
from agent_framework import FunctionMiddleware

from benchmarks.workload import tracing


class _Floor(FunctionMiddleware):
    def __init__(self, connection, tracer):
        self._connection = connection
        self._tracer = tracer

    async def process(self, context, call_next):
        row = (context.metadata["call_id"], context.function.name)
        with self._tracer.start_as_current_span("call"):
            self._connection.execute("INSERT INTO calls VALUES (?, ?)", row)  # the event loop waits
            await call_next()


@contextmanager
def floor(path):
    with tracing() as provider, closing(apsw.Connection(str(path))) as connection:
        connection.execute(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
            "CREATE TABLE calls (id, tool)"
        ).fetchall()
        yield _Floor(connection, provider.get_tracer("floor"))
