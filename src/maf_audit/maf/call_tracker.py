"""The calls that the model asked for. Those that never reach the gate leave their evidence here."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from agent_framework import Content, FunctionTool

from maf_audit.evidence.defaults import without
from maf_audit.evidence.digest import off_loop
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, Parent, RequestKind, Verdict
from maf_audit.evidence.identity import Gap, Gaps, checked_name
from maf_audit.gate import new_requests, showing
from maf_audit.gate.call import Arguments, Call
from maf_audit.gate.run import Run
from maf_audit.maf import undocumented
from maf_audit.maf.arguments import ToolParameters, show_on, shown_by
from maf_audit.state.approvals import rows
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.request import Shown

Runner = Literal["framework", "provider", "application"]


class _Undispatched(NamedTuple):
    content: Content
    tool: FunctionTool | None
    loop: object
    """The tool loop that is to run it. Middleware may ask a model of its own meanwhile."""


class CallTracker:
    def __init__(self, run: Run, *, has_session: bool) -> None:
        self._run = run
        self._has_session = has_session
        self._undispatched: list[_Undispatched] = []
        """The calls of the model's last turn that have not come to function middleware."""
        self._questions: dict[int, tuple[showing.Question, str | None]] = {}
        """What MAF's requests are to show, and what the model wrote, by the `id` of their content."""
        self._pausing = asyncio.Lock()
        self._occurrences: set[str] = set()
        self._requests: dict[str | None, None] = {}
        """The IDs of the requests that are on record."""

    def track_turn(self, contents: Sequence[Content], tools: Sequence[object], loop: object) -> None:
        """Take in a turn of the model."""
        if not any(map(tells_of_a_call, contents)):
            return
        named = {tool.name: tool for tool in tools if isinstance(tool, FunctionTool)}
        for runner, content in sort_calls(contents):
            if runner == "framework":
                self._undispatched.append(_Undispatched(content, named.get(content.name or ""), loop))
            elif (
                content.id not in self._occurrences
            ):  # or a client within the client ran it, through the gate
                self.record_foreign(content, runner)

    def has_editable_call(self) -> bool:
        """Whether MAF would ask about a call that a rule lets an approver change. Its request could not."""
        services = self._run.services
        return any(
            services.settings.enforcing
            and services.judge.lets_change(tool.name, undocumented.mcp_names(tool))
            for _, tool, _ in self._undispatched
            if tool and tool.approval_mode == "always_require"
        )

    async def show_what_will_run(self, loop: object) -> None:
        """MAF would ask about these calls as the model sent them, with no validators or defaults applied."""
        for content, tool, its_loop in self._undispatched:
            if its_loop is loop and tool and tool.approval_mode == "always_require":
                was = shown_by(content)
                question = await off_loop(was.arguments, ToolParameters(tool).as_maf_asks, was.arguments)
                show_on(content, was, was._replace(arguments=question.arguments, note=None))
                self._questions[id(content)] = question, was.text

    def record_foreign(self, content: Content, runner: Runner, parent: Parent | None = None) -> None:
        """Record a call that MAF does not run."""
        call = replace(call_of(self._run, content, None, runner), parent=parent)
        if runner == "application":
            self._run.note(
                Event.TOOL_SKIPPED, _unjudged(self._run, call, content, None, reason="not_dispatched")
            )
            return
        self._run.tool_ran = True
        # A stream may only announce a hosted call, and MAF does not fill its arguments in later.
        if content.arguments == "" or content.status in ("in_progress", "searching"):
            call = call.with_gap("input_identity", Gap("not_reported"))
            self._run.note(Event.TOOL_OBSERVED, self._run.unjudged(call, None))
        else:
            self._run.note(Event.TOOL_OBSERVED, _unjudged(self._run, call, content, None))

    def claim(self, tool: FunctionTool, call_id: str | None, occurrence_id: str | None) -> Content | None:
        """The model's call that has come to function middleware, if a turn that we tracked holds it."""
        for place, (content, _, _) in enumerate(self._undispatched):
            # Middleware on the client may have copied the response before MAF named the occurrence.
            if content.id is None and (content.name, content.call_id or call_id) == (tool.name, call_id):
                content.id, content.call_id = occurrence_id, call_id
            if content.id == occurrence_id and content.name == tool.name:
                return self._undispatched.pop(place).content
        return None

    def new_call(self, content: Content, tool: FunctionTool | None) -> Call:
        """A call that is seen for the first time, so that its occurrence ID must be new."""
        call = call_of(self._run, content, tool)
        if call.occurrence_id in self._occurrences:
            return call.with_reused_occurrence()
        if call.occurrence_id:
            self._occurrences.add(call.occurrence_id)
        return call

    def record_skipped(self, loop: object | None = None) -> None:
        """Record the calls that MAF has passed over, in one loop or in all."""
        if not self._undispatched:
            return
        skipped = [each for each in self._undispatched if loop in (None, each.loop)]
        self._undispatched = [each for each in self._undispatched if loop not in (None, each.loop)]
        for content, tool, _ in skipped:
            self.record_undispatched(self.new_call(content, tool), content, tool)

    def record_undispatched(self, call: Call, content: Content, tool: FunctionTool | None) -> None:
        reason = "not_dispatched" if tool else "unknown_tool"
        if self._run.fault:
            reason = "audit_failure"
        self._run.note(Event.TOOL_SKIPPED, _unjudged(self._run, call, content, tool, reason=reason))

    def record_blocked(
        self, call: Call, content: Content, tool: FunctionTool, result: object, error: str | None
    ) -> None:
        """Record a call that other middleware kept from the gate, leaving `result` in its place."""
        if not self._run.fault and (verdict := _by_fides(result, "deny")):
            self._run.budget.count_denial()
            self._run.note(Event.TOOL_DENIED, _unjudged(self._run, call, content, tool, decision=verdict))
        else:
            reason = "audit_failure" if self._run.fault else "blocked"
            self._run.note(
                Event.TOOL_SKIPPED, _unjudged(self._run, call, content, tool, reason=reason, error_type=error)
            )

    # Requests for approval. Each must be durable before the caller sees it.

    def mark_on_record(self, request: Content) -> None:
        self._requests[request.id] = None

    async def record_middleware_request(
        self, call: Call, tool: FunctionTool, request: Content, answered: Shown | None
    ) -> Refusal | None:
        """Record what other middleware asks. If the call came `answered`, this replaces that request."""
        run, content = self._run, request.function_call
        assert content is not None
        earlier = None
        if answered:
            earlier = await rows.load(run, request.id)
        draft = await self._draft(
            call, content, tool, request.id, "middleware", _by_fides(request, "require_approval")
        )
        if earlier and answered:
            refusal = await new_requests.record_in_place_of(run, earlier, answered, draft)
            if refusal:
                return refusal
        else:
            await new_requests.record(run, [draft])
        self.mark_on_record(request)
        return None

    async def record_held(self, call: Call, content: Content, tool: FunctionTool) -> None:
        await new_requests.record(self._run, [await self._draft(call, content, tool, content.id, "held")])

    async def record_pause(self, call: Content) -> None:
        """Record MAF's pause if `call` was part of it. Middleware may answer before the caller sees it."""
        async with self._pausing:  # the calls of a batch come back side by side, and each needs its record
            if any(each.content.id == call.id for each in self._undispatched):
                await self._record_batch()

    async def _record_batch(self) -> None:
        batch, known = self._undispatched, set(self._occurrences)
        self._undispatched = [each for each in batch if _is_for_the_application(each.tool)]
        try:
            drafts = []
            for content, tool, _ in (each for each in batch if not _is_for_the_application(each.tool)):
                held = tool and tool.approval_mode != "always_require" and self._has_session
                kind: RequestKind = "held" if held else "always_require"
                drafts.append(
                    await self._draft(self.new_call(content, tool), content, tool, content.id, kind)
                )
                self._requests[content.id] = None
            await new_requests.record(self._run, drafts)
        except BaseException:
            self._undispatched, self._occurrences = batch, known
            raise

    async def record_requests(self, shown: Iterable[Content]) -> None:
        """Record the requests in the run's output, unless they are on record."""
        run = self._run
        for request in shown:
            content = request.function_call
            if content is None:
                continue
            await self.record_pause(content)
            if request.id not in self._requests and await rows.load(run, request.id) is None:
                kind: RequestKind = "hosted" if content.hosted else "always_require"
                await new_requests.record(
                    run, [await self._draft(call_of(run, content, None), content, None, request.id, kind)]
                )
            self.mark_on_record(request)
        await new_requests.carry_counters(run, self._requests)

    async def _draft(
        self,
        call: Call,
        content: Content,
        tool: FunctionTool | None,
        request_id: object,
        kind: RequestKind,
        decision: Verdict | None = None,
    ) -> new_requests.Draft:
        shown, version = shown_by(content), self._run.services.judge.version
        question, text = self._questions.pop(id(content), (None, shown.text))
        shown = shown._replace(text=text)
        # Middleware on the client may have edited the call since.
        unsent = question.unsent if question and question.arguments == shown.arguments else ()

        def draft() -> new_requests.Draft:
            parameters = ToolParameters(tool)
            defaults = showing.fields_numbered(shown.arguments, unsent)
            arguments = parameters.validate(without(shown.as_asked(), defaults))
            if kind == "middleware":  # its request is not ours to add to
                arguments = arguments.before_factories()
            facts = self._run.unjudged(call, arguments, decision=decision)
            is_sealed = tool and kind != "held" and self._run.services.settings.inbox
            runs = None
            if is_sealed:
                runs = showing.will_run(parameters, arguments, shown.arguments)
            return new_requests.Draft(call, request_id, kind, shown, facts, version, unsent=unsent, runs=runs)

        return await off_loop(shown.arguments, draft)


def call_of(run: Run, content: Content, tool: FunctionTool | None, runner: Runner | None = None) -> Call:
    hosted = runner == "provider" if runner else bool(content.hosted or content.informational_only)
    elsewhere = hosted or runner == "application"
    name = tool.name if tool else content.name or content.tool_name or (content.type if elsewhere else None)
    ids = (content.image_id or content.call_id, content.id)
    return Call.of(
        run.caller,
        run.keys,
        name,
        *ids,
        registered=tool is not None,
        hosted=hosted,
        runs_elsewhere=elsewhere,
        mcp_names=undocumented.mcp_names(tool) if tool else (),
        schema=tool.parameters if tool else None,
    )


def tells_of_a_call(content: Content) -> bool:
    kind = content.type
    return kind in ("function_call", "function_result") or kind.endswith(("_tool_call", "_tool_result"))


def sort_calls(contents: Sequence[Content]) -> list[tuple[Runner, Content]]:
    """Each call in one response, once, with who runs it. By MAF's types alone, the provider would run all."""
    answered = _with_results(contents)
    found: dict[object, tuple[Runner, Content]] = {}
    for content in contents:
        if content.type == "code_interpreter_tool_result":  # MAF omits the call if the code was withheld
            content = Content.from_code_interpreter_tool_call(call_id=content.call_id)
        if content.type == "function_call" and not (content.hosted or content.informational_only):
            found[id(content)] = "provider" if id(content) in answered else "framework", content
        elif content.type == "function_call" or content.type.endswith("_tool_call"):
            left = id(content) not in answered and undocumented.is_left_to_the_application(content)
            # A stream may report one call several times.
            key = content.type, content.call_id or content.image_id or id(content)
            found.setdefault(key, ("application" if left else "provider", content))
    return list(found.values())


def _with_results(contents: Sequence[Content]) -> set[int]:
    """The calls that came with their result. MAF pairs them in this way, and runs none of them."""
    waiting: defaultdict[str, deque[Content]] = defaultdict(deque)
    answered = set()
    for content in contents:
        if content.call_id and content.type.endswith("_call"):
            waiting[content.call_id].append(content)
        elif content.call_id and content.type.endswith("_result") and waiting[content.call_id]:
            answered.add(id(waiting[content.call_id].popleft()))
    return answered


def _is_for_the_application(tool: FunctionTool | None) -> bool:
    return tool is not None and tool.declaration_only and tool.approval_mode != "always_require"


def _unjudged(run: Run, call: Call, content: Content, tool: FunctionTool | None, **changes: object) -> Facts:
    has_arguments = content.arguments is not None or content.type == "function_call"
    return run.unjudged(call, _arguments(shown_by(content), tool) if has_arguments else None, **changes)


def _arguments(shown: Shown, tool: FunctionTool | None) -> Arguments:
    return ToolParameters(tool).validate(shown.as_asked())


def _by_fides(result: object, outcome: Literal["deny", "require_approval"]) -> Verdict | None:
    rule = undocumented.fides_rule(result)
    if rule is None:
        return None
    unused: Gaps = {}
    reason = "FIDES asks for an approval"
    if outcome == "deny":
        reason = "FIDES blocked the call"
    return Verdict(outcome, True, False, "framework", checked_name("rule", rule, unused), reason)
