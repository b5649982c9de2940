"""The calls that the model asked for. Those that never reach the gate leave their evidence here."""

from collections.abc import Iterable, Sequence

from agent_framework import AgentSession, ChatResponse, ChatResponseUpdate, Content, FunctionTool
from msgspec.structs import replace

from maf_audit.evidence.approval import REPLACEMENT, pending_key
from maf_audit.evidence.identity import Gap
from maf_audit.evidence.record import Record, RequestKind
from maf_audit.log.transaction import Transaction
from maf_audit.middleware import elsewhere
from maf_audit.middleware.call import Call
from maf_audit.middleware.requests import Request
from maf_audit.middleware.run import Run
from maf_audit.middleware.together import Together


class Ledger:
    def __init__(self, run: Run, session: AgentSession | None) -> None:
        self._run = run
        self._together = Together(session)
        self._tools: Sequence[object] = ()
        self._updates: list[ChatResponseUpdate] = []
        self._waiting: list[Content] = []
        """The calls of the model's last turn that have not come to the gate."""
        self._occurrences: set[str] = set()
        self._requests: dict[str | None, None] = {}
        """The IDs of the requests that are on record."""
        self.asked_model = False

    def begin_turn(self, tools: Sequence[object]) -> None:
        self.settle()
        self._together.begin_turn()
        self._tools, self.asked_model = tools, True

    def hear_update(self, update: ChatResponseUpdate) -> ChatResponseUpdate:
        """Keep the calls of a stream, which may break off before it has a response."""
        if any(map(elsewhere.tells_of_a_call, update.contents)):
            self._updates.append(update)
        return update

    def hear(self, response: ChatResponse) -> None:
        self._updates = []
        contents = [content for message in response.messages for content in message.contents]
        for runner, content in elsewhere.calls(contents):
            if runner == "framework":
                self._waiting.append(content)
                continue
            call = Call(self._run, content, None, runner=runner)
            if runner == "application":
                self._run.note("tool.skipped", call.as_asked(reason="not_dispatched"))
            elif elsewhere.is_unfinished(content):
                call.gaps["input_identity"] = Gap("not_reported")
                self._run.observe(call.facts())
            else:
                self._run.observe(call.as_asked())

    def claim(self, tool: FunctionTool, call_id: object, occurrence_id: object) -> Call | None:
        """The call that has come to the gate, if the model's last turn holds it."""
        for position, content in enumerate(self._waiting):
            # Middleware on the client may have copied the response before MAF named the occurrence.
            if content.id is None and (content.name, content.call_id or call_id) == (tool.name, call_id):
                content.id, content.call_id = occurrence_id, call_id  # type: ignore[assignment]
            if content.id == occurrence_id and content.name == tool.name:
                return self._call(self._waiting.pop(position), tool)
        return None

    def settle(self) -> None:
        """Record the calls that MAF has passed over."""
        if self._updates:
            self.hear(ChatResponse.from_updates(self._updates))
        waiting, self._waiting = self._waiting, []
        for content in waiting:
            call = self._call(content, self._tool(content))
            reason = "audit_failure" if self._run.fault else "not_dispatched" if call.tool else "unknown_tool"
            self._run.note("tool.skipped", call.as_asked(reason=reason))

    def asked(self, request: Content) -> None:
        """The gate has put `request` on record."""
        self._requests[request.id] = None
        self._together.add(request)

    async def pause_if_holding(self, call: Content) -> None:
        """Record MAF's pause if `call` was part of it. Middleware may answer before the caller sees it."""
        if not any(content.id == call.id for content in self._waiting):
            return
        batch, requests = self._waiting, []
        self._waiting = [content for content in batch if self._is_for_the_host(content)]
        for content in batch:
            if not self._is_for_the_host(content):
                held = self._call(content, self._tool(content))
                requests.append(Request.by_framework(held, content.id, self._kind(held.tool)))
                self._requests[content.id] = None
        try:
            await self._write(requests)
        except BaseException:
            self._occurrences.difference_update(content.id for content in batch)
            self._waiting = batch
            raise

    async def surface(self, requests: Iterable[Content]) -> None:
        """Make sure that the requests which the caller is about to see are durable."""
        for request in requests:
            if request.function_call is not None:
                await self.pause_if_holding(request.function_call)
                if request.id not in self._requests:
                    await self._adopt(request, request.function_call)
        await self._run.commit(self._carry_counters)

    async def _adopt(self, request: Content, content: Content) -> None:
        """A provider's request, one that MAF made in another's place, or one that an earlier run showed."""
        run, key = self._run, pending_key(request.id)
        self._requests[request.id] = None
        earlier = await run.commit(lambda txn: txn.pending(key))
        call = Call(run, content, None if content.hosted else self._tool(content) or run.released.get(key))
        if earlier is None:
            kind: RequestKind = "hosted" if call.hosted else "always_require"
            await self._write([Request.by_framework(call, request.id, kind)])
        elif key in run.released and REPLACEMENT in str(request.id):
            await self._write([Request.by_framework(call, request.id, "asked_again", earlier)])

    async def _write(self, requests: Sequence[Request]) -> None:
        def work(txn: Transaction) -> list[Record]:
            return [request.write(txn) for request in requests]

        for request, record in zip(requests, await self._run.commit(work), strict=True):
            request.step.end(record)

    def _carry_counters(self, txn: Transaction) -> None:
        """A paused call's siblings may have spent more since it was put on record."""
        for request_id in list(self._requests):
            pending = txn.pending(pending_key(request_id))
            if pending and pending.request.run_id == self._run.id and pending.counters != self._run.counters:
                txn.put(replace(pending, counters=self._run.counters))

    def _call(self, content: Content, tool: FunctionTool | None) -> Call:
        call = Call(self._run, content, tool, reused=content.id in self._occurrences)
        if call.occurrence_id:
            self._occurrences.add(call.occurrence_id)
        return call

    def _tool(self, content: Content) -> FunctionTool | None:
        named = (tool for tool in self._tools if isinstance(tool, FunctionTool) and tool.name == content.name)
        return next(named, None)

    def _is_for_the_host(self, content: Content) -> bool:
        tool = self._tool(content)
        return tool is not None and tool.declaration_only and tool.approval_mode != "always_require"

    def _kind(self, tool: FunctionTool | None) -> RequestKind:
        shown = tool is None or tool.approval_mode == "always_require" or not self._run.has_session
        return "always_require" if shown else "held"
