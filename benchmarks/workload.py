"""The agent that every benchmark runs. Its model and its tool take no time, so the rest shows."""

import itertools
import json
import os
from contextlib import contextmanager

from agent_framework import (
    Agent,
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    FunctionInvocationLayer,
    Message,
    ResponseStream,
    tool,
)
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from maf_audit import AuditLog, Governance, Rules

POLICY = """\
default: deny
rules:
  - id: small-refunds
    tools: refund
    when: arguments.amount <= 100
    decision: allow
"""


class _Model(FunctionInvocationLayer, ChatMiddlewareLayer, BaseChatClient):
    """Asks for `calls` refunds at once, then says "done". It keeps no state, so runs can share it."""

    def __init__(self, calls):
        super().__init__()
        self._calls = calls
        self._orders = itertools.count()

    def _inner_get_response(self, *, messages, stream, options, **kwargs):
        contents = (
            [Content.from_text("done")]
            if messages[-1].role == "tool"
            else [self._call() for _ in range(self._calls)]
        )

        async def respond():
            return ChatResponse(messages=[Message("assistant", contents)])

        async def updates():
            for content in contents:
                yield ChatResponseUpdate(contents=[content], role="assistant")

        return ResponseStream(updates(), finalizer=ChatResponse.from_updates) if stream else respond()

    def _call(self):
        arguments = json.dumps({"order": f"order-{next(self._orders)}", "amount": 25})
        return Content.from_function_call(f"call_{os.urandom(12).hex()}", "refund", arguments=arguments)


class Shop:
    """An agent that makes `calls` parallel calls in each run, and counts those that reach the tool."""

    def __init__(self, middleware=(), calls=1, session_id=None):
        self.refunds = 0
        self._session_id = session_id

        @tool
        async def refund(order: str, amount: int) -> str:
            """Refund an order."""
            self.refunds += 1
            return "refunded"

        self._agent = Agent(client=_Model(calls), name="shop", tools=[refund], middleware=list(middleware))

    def run(self, stream=False):
        """One run, in a session with no history."""
        session = self._agent.create_session(session_id=self._session_id)
        return self._agent.run("Refund my orders", session=session, stream=stream)


class _NullExporter(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


@contextmanager
def tracing():
    """The SDK as in production, with every span sampled and then thrown away."""
    provider = TracerProvider(ALWAYS_ON, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_NullExporter()))
    try:
        yield provider
    finally:
        provider.shutdown()


@contextmanager
def governed(log, key_file=None, policy=POLICY):
    with (
        tracing() as provider,
        AuditLog(log, key_file=key_file) as audit,
        Governance(Rules(policy), audit, tracer_provider=provider) as governance,
    ):
        yield governance
