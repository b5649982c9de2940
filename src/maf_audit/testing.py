"""For testing a policy on a real agent: a model that follows a script, and a capture of the evidence."""

import copy
import json
import os
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agent_framework import (
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    FunctionInvocationLayer,
    Message,
    ResponseStream,
)
from agent_framework.observability import ChatTelemetryLayer
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from maf_audit.governance import Governance
from maf_audit.log.store import read_store
from maf_audit.policy.judge import Policy

__all__ = ["Capture", "ScriptedClient", "call", "capture"]

Turn = str | Content | Sequence[str | Content] | Exception


def call(tool: str, /, **arguments: object) -> Content:
    """A model's request for a tool, with a new call ID."""
    return Content.from_function_call("call_" + os.urandom(6).hex(), tool, arguments=json.dumps(arguments))


class ScriptedClient(
    FunctionInvocationLayer[Any], ChatMiddlewareLayer[Any], ChatTelemetryLayer[Any], BaseChatClient[Any]
):
    """A chat client whose model says the next of `turns`, and "done" once they have run out.

    A turn is a text, a `call`, a list of those, or an exception to raise. The tool loop is MAF's own.
    """

    OTEL_PROVIDER_NAME = "scripted"

    def __init__(self, turns: Sequence[Turn] = (), **options: Any) -> None:
        super().__init__(**options)
        self.turns = deque(turns)
        self.heard: Sequence[Message] = ()
        """The messages that the model was last sent."""

    def _inner_get_response(
        self, *, messages: Sequence[Message], stream: bool, options: Mapping[str, Any], **kwargs: Any
    ) -> Awaitable[ChatResponse] | ResponseStream[ChatResponseUpdate, ChatResponse]:
        self.heard = list(messages)

        async def respond() -> ChatResponse:
            return ChatResponse(messages=[Message("assistant", self._next_turn())])

        async def updates() -> AsyncIterator[ChatResponseUpdate]:
            for content in self._next_turn():
                yield ChatResponseUpdate(contents=[content], role="assistant")

        if stream:
            return ResponseStream(updates(), finalizer=ChatResponse.from_updates)
        return respond()

    def _next_turn(self) -> list[Content]:
        turn = self.turns.popleft() if self.turns else "done"
        if isinstance(turn, Exception):
            raise turn
        items = [turn] if isinstance(turn, str | Content) else turn
        # Copies, because MAF writes the occurrence ID into a call.
        return [Content.from_text(item) if isinstance(item, str) else copy.copy(item) for item in items]


class Capture:
    """A `Governance` and all that it has recorded. Made by `capture`."""

    def __init__(self, governance: Governance, log: str | Path, exporter: InMemorySpanExporter) -> None:
        self.governance = governance
        self.log = log
        self._exporter = exporter
        self._kept: list[dict[str, Any]] | None = None

    def records(self, *events: str) -> list[dict[str, Any]]:
        """The records, as in docs/reference/records.md. `events` picks some by their name or its start."""
        found = self._kept
        if found is None:
            journal = self.governance.audit._journal
            if not journal.closed:
                journal.flush()
            with read_store(self.log) as store:
                found = [json.loads(body) for _, body in store.rows("body") if body]
        return [record for record in found if not events or record["event"].startswith(events)]

    @property
    def decisions(self) -> list[tuple[str, str]]:
        """The tool and the outcome of each decision on a call, such as `("refund", "deny")`."""
        records = (each["data"] for each in self.records("tool.started", "tool.denied", "approval.requested"))
        return [(data["tool"], data["decision"]["outcome"]) for data in records if "decision" in data]

    @property
    def spans(self) -> Sequence[ReadableSpan]:
        return self._exporter.get_finished_spans()


@contextmanager
def capture(
    policy: Policy | None = None, audit: str | Path | None = None, **settings: Any
) -> Iterator[Capture]:
    """A `Governance` with its own tracer and a throwaway log. The evidence stays readable after the block."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(ALWAYS_ON, shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with tempfile.TemporaryDirectory() as folder:
        log = audit or Path(folder, "audit.db")
        with Governance(policy, log, tracer_provider=provider, **settings) as governance:
            captured = Capture(governance, log, exporter)
            yield captured
        captured._kept = captured.records()
