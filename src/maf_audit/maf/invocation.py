"""`FunctionTool.invoke` within a governed run. Every tool passes there, so the gate stands there."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
from agent_framework import Content, FunctionInvocationContext, FunctionTool
from agent_framework.exceptions import ToolException

from maf_audit.evidence.defaults import left_to_tool, without
from maf_audit.evidence.digest import off_loop
from maf_audit.evidence.facts import Parent, Ran
from maf_audit.evidence.identity import Gap
from maf_audit.gate import gate, workflow
from maf_audit.gate.call import (
    Arguments,
    Call,
    CallOutcome,
    Denied,
    Paused,
    ProposedCall,
    Refused,
    Returned,
    Screen,
)
from maf_audit.gate.caller import Caller
from maf_audit.maf import undocumented
from maf_audit.maf.arguments import ToolParameters, as_dict
from maf_audit.maf.places import place_in_workflow
from maf_audit.maf.position import (
    DISPATCHED,
    REGISTERED,
    Dispatch,
    Position,
    Release,
    at,
    host_takes_repeats,
    position,
    running_tool,
)
from maf_audit.maf.results import ResultWithheld, Screening
from maf_audit.maf.stopped_calls import NotRun, not_run, pausing_request
from maf_audit.policy.results import Withheld
from maf_audit.state.approvals.request import Shown

Invoke = Callable[..., Awaitable[Any]]
on_ungoverned_call: set[Callable[[FunctionTool], None]] = set()
"""Each is told of every `invoke` outside a governed run."""


async def invoke(
    owner: object, original: Invoke, tool: FunctionTool, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Stands in for the `invoke` that `owner` defines: `FunctionTool`'s own, or one that overrides it."""
    tool_token = running_tool.set(tool)
    position_token = None
    try:
        here, context = position.get(), kwargs.get("context")
        is_running = here and here.inside and here.inside.context is context  # a tool passes its own on
        if isinstance(context, FunctionInvocationContext) and not is_running:
            here = getattr(context, DISPATCHED, here)  # middleware may have gone on in another task
        if here is None:
            for listener in on_ungoverned_call.copy():
                listener(tool)
            return await original(*args, **kwargs)
        if args:
            kwargs = dict(zip(inspect.signature(original).parameters, args, strict=False)) | kwargs
        position_token = position.set(here)
        return await _Invocation(here, owner, original, tool, kwargs).through_gate()
    finally:
        if position_token:
            position.reset(position_token)
        running_tool.reset(tool_token)


async def ask_ahead(here: Position, context: FunctionInvocationContext) -> Any:
    """The result for a dispatched call that may not run yet, if the policy asks about it. Else None."""
    tool = context.function
    with at(here):
        return await _Invocation(here, FunctionTool, tool.invoke, tool, {"context": context}).ask_ahead()


async def as_proposed(here: Position, tool: FunctionTool, arguments: Mapping[str, Any]) -> ProposedCall:
    """The call that `tool.invoke` would bring to the gate."""
    return await _Invocation(here, FunctionTool, tool.invoke, tool, {"arguments": dict(arguments)}).proposed()


def cover_own_invoke(tool: FunctionTool) -> None:
    """An `invoke` that was set on the tool itself is not reached through its class."""
    own = vars(tool).get("invoke")
    if own and getattr(own, "func", None) is not _invoke_own:
        vars(tool)["invoke"] = partial(_invoke_own, own, tool)


async def _invoke_own(own: Invoke, tool: FunctionTool, /, *args: Any, **kwargs: Any) -> Any:
    return await invoke(own, own, tool, args, kwargs)


def enter_function(
    original: Callable[..., Any], tool: FunctionTool, args: Any, kwargs: dict[str, Any]
) -> Any:
    """MAF's last step, `FunctionTool.__call__`. Notes for the record whether the function really ran."""
    here = position.get()
    release = here and here.inside
    if not release or release.tool is not tool or release.ran:
        return original(*args, **kwargs)
    is_mafs_own = FunctionTool in release.passed and type(tool).__call__ is FunctionTool.__call__
    if is_mafs_own and any(kwargs.get(k) is not v for k, v in release.final.items()):
        release.ran = "no"
        raise NotRun("The arguments changed after the policy saw them.")
    release.ran, count = "yes", tool.invocation_count
    try:
        return original(*args, **kwargs)
    except Exception as error:
        if tool.invocation_count == count or (
            type(error) is TypeError and not undocumented.fits(tool, kwargs)
        ):
            release.ran = "no"
        elif type(error) is ToolException and (tool.max_invocations or tool.max_invocation_exceptions):
            release.ran = "unknown"  # the count is shared, so a parallel call may have raised it
        raise


def invoke_function(
    original: Invoke, tool: FunctionTool, args: Any, kwargs: dict[str, Any]
) -> Awaitable[Any]:
    """Stands round the step of `invoke` that gives the function's own result, which MAF's span then takes."""
    screening = _screening_of(tool)
    called = original(*args, **kwargs)
    if screening:
        return _screened(called, screening)
    return called


async def _screened(called: Awaitable[Any], screening: Screening) -> Any:
    return await screening.from_function(await _with_error_screened(called, screening))


async def _with_error_screened(called: Awaitable[Any], screening: Screening) -> Any:
    try:
        return await called
    except Exception as error:
        stand_in = await screening.from_error(error)
        if stand_in is None:
            raise
    raise stand_in  # out here, so that it does not carry the error along


def _cover_parser(tool: FunctionTool) -> None:
    """MAF's span takes what the tool's parser returns, with no step in between."""
    own = tool.result_parser
    if callable(own) and getattr(own, "func", None) is not _parse:
        tool.result_parser = partial(_parse, own)


def _parse(own: Callable[[Any], Any], result: object) -> Any:
    screening, parsed = _screening_of(running_tool.get()), own(result)
    if screening:
        return screening.from_parser(parsed)
    return parsed


def hides_errors() -> bool:
    """Whether rules on results have yet to judge an error of the tool that is running."""
    screening = _screening_of(running_tool.get())
    return screening is not None and screening.hides_errors


def keep_server_answer(answer: object) -> None:
    """An MCP server has answered the tool that is running."""
    screening = _screening_of(running_tool.get())
    if screening:
        screening.from_server = answer


def _screening_of(tool: FunctionTool | None) -> Screening | None:
    here = position.get()
    if here and here.inside and here.inside.tool is tool:
        return here.inside.screening
    return None


class _Invocation(ToolParameters):
    """One `invoke`, as the gate's `Tool`."""

    def __init__(
        self, here: Position, owner: object, original: Invoke, tool: FunctionTool, kwargs: dict[str, Any]
    ) -> None:
        self._here, self._owner, self._original, self._function = here, owner, original, tool
        self._dispatch = here.dispatch if here.dispatch and here.dispatch.tool is tool else None
        self._release: Release | None = None
        self._observed = False
        self._notes: list[str] = []
        self._as_proposed: dict[str, Any] = {}

        # `invoke` takes arguments in three ways.
        self._options = dict(kwargs)
        arguments, context = self._options.pop("arguments", None), self._options.pop("context", None)
        if arguments is None:
            names = tool.parameters().get("properties", {}).keys() - {"tool_call_id", "skip_parsing"}
            keywords = {name: self._options.pop(name) for name in list(self._options) if name in names}
            arguments = keywords or (context and context.arguments)
        self._arguments: Any = arguments
        self._context: FunctionInvocationContext = context or FunctionInvocationContext(tool, arguments or {})
        super().__init__(tool, self._context.kwargs)

    async def through_gate(self) -> Any:
        here, dispatch = self._here, self._dispatch
        release = here.inside
        if release and self._continues(release):
            return await self._pass_on(release)
        if release and release.tool is self._function and not release.ran:
            release.ran = "unknown"  # an override has changed the call, and the new one gets its own records
        if dispatch and dispatch.request:  # middleware retries a call that waits
            return dispatch.request

        self._observed = self._is_of_guest() and not here.run.services.settings.inherit
        proposed = await self.proposed()
        self._as_proposed = proposed.arguments.final
        token = position.set(None)  # a policy may use tools and models of its own
        try:
            outcome: CallOutcome
            if self._observed:
                outcome = await gate.observe(here.run, proposed, self)
            else:
                outcome = await gate.govern(here.run, proposed, self)
        except Exception:
            if dispatch and self._notes:  # MAF makes the result of an error itself
                here.run.notes_for_errors[dispatch.content.call_id] = self._notes
            raise
        finally:
            position.reset(token)
            if here.inside and not dispatch:  # no model reads this call's own result
                here.inside.notes += (f"It called {self._function.name}. {each}" for each in self._notes)
        result = self._result_of(outcome)
        if self._notes and dispatch and not dispatch.request:
            return [*map(Content.from_text, self._notes), *FunctionTool.parse_result(result)]
        return result

    def _is_of_guest(self) -> bool:
        if self._dispatch:
            return self._dispatch.of_guest
        outer = self._here.inside
        return bool(outer and (outer.observed or undocumented.delegates_as(outer.tool)))

    def tell(self, note: str) -> None:
        self._notes[:] = [note]

    async def ask_ahead(self) -> Any:
        proposed = await self.proposed()
        self._as_proposed = proposed.arguments.final
        with at(None):
            outcome = await gate.ask_ahead(self._here.run, proposed, self)
        if outcome is None:
            return None
        return self._result_of(outcome)

    def _result_of(self, outcome: CallOutcome) -> Any:
        dispatch = self._dispatch
        match outcome:
            case Returned(result):
                return result
            case Withheld(_, reason):
                undocumented.change_host_payload(self._context, lambda _: {})
                text = f"The tool ran, and the policy withheld its result: {reason}"
                if dispatch is None:
                    raise ResultWithheld(text)
                return text
            case Paused():
                assert dispatch is not None
                dispatch.request = pausing_request(dispatch, outcome)
                return dispatch.request
            case Denied(reason, by_halt):
                why = "halted" if by_halt else "denied"
                text = f"Denied by policy, and not run: {reason or 'no reason was given'}"
            case Refused(refusal, reason):
                why, text = refusal.value, not_run(refusal, reason)
        if dispatch is None:
            raise NotRun(text)
        dispatch.stopped_as = why
        return text

    async def run(
        self, arguments: Arguments, as_call: Parent, caller: Caller, screen: Screen | None = None
    ) -> object:
        if screen is None:
            return await self._run(arguments, as_call, caller, None)
        is_parsed_by_maf = self._owner is FunctionTool and not (
            self._function.result_parser or self._options.get("skip_parsing")
        )
        screening = Screening(screen, self._context, self.ran, is_parsed_by_maf=is_parsed_by_maf)
        if screen.has_rules:
            _cover_parser(self._function)
        try:
            running = self._run(arguments, as_call, caller, screening)
            return await screening.from_invoke(await _with_error_screened(running, screening))
        except Exception:
            if screening.has_raised_to_withhold:  # an override may have wrapped what we raised
                return None
            raise
        finally:
            screening.clean_up()

    async def _run(
        self, arguments: Arguments, as_call: Parent, caller: Caller, screening: Screening | None
    ) -> object:
        if self._dispatch:
            self._dispatch.is_released = True
        passed = arguments.final
        if arguments.defaults:
            passed = await off_loop(passed, without, passed, left_to_tool(arguments.defaults))
        self._release = release = Release(
            self._function,
            passed,
            as_call,
            caller,
            self._observed,
            self._context,
            screening=screening,
            notes=self._notes,
        )
        token = position.set(self._here._replace(dispatch=None, inside=release, answered_request_id=None))
        try:
            if arguments.defaults and self._is_what_fides_saw(arguments):
                with undocumented.as_seen_by_fides(self._context, passed):
                    return await self._pass_on(release)
            if arguments.error is None:
                return await self._pass_on(release)
            if self._owner is FunctionTool:
                release.ran = "no"
                raise arguments.error
            release.passed.add(self._owner)  # an override may take what the tool's model does not
            return await self._original(arguments=passed, context=self._context, **self._options)
        finally:
            position.reset(token)

    def ran(self, error: BaseException | None) -> Ran:
        if self._release is None:
            return "no"
        if error is not None and not isinstance(error, Exception):
            return "unknown"  # cancelled: a plain function goes on in its thread
        if self._release.ran:
            return self._release.ran
        if error is None:
            return "yes"
        if type(self._function) is self._owner is FunctionTool:
            return "no"
        return "unknown"

    def _is_what_fides_saw(self, arguments: Arguments) -> bool:
        """Apart from defaults. FIDES must still stop a call that a transform or other middleware changed."""
        if arguments.are_invalid or not undocumented.fides_saw(self._context, as_dict(self._arguments)):
            return False
        return undocumented.token(arguments.final) == undocumented.token(self._as_proposed)

    def _continues(self, release: Release) -> bool:
        """Whether this is an override calling `super().invoke` with what the gate has just let through."""
        return (
            release.tool is self._function
            and self._owner not in release.passed
            and undocumented.token(as_dict(self._arguments)) == release.token
        )

    async def _pass_on(self, release: Release) -> Any:
        release.passed.add(self._owner)
        approved = bool(self._dispatch and self._dispatch.answered)
        with undocumented.handing_over(self._context, release.final, approved=approved) as token:
            release.token = token
            return await self._original(arguments=release.final, context=self._context, **self._options)

    def _with_gap_if_run_ended(self, call: Call) -> Call:
        if self._here.has_outlived_run:
            return call.with_gap("run", Gap("outlived"))
        return call

    def _prepared(self, given: dict[str, Any]) -> tuple[Arguments, object]:
        """The arguments as the function would run with them, and MAF's token of what it validated."""
        try:
            validated = undocumented.prepare(self._function, self._context, self._arguments)
            return self.with_defaults(given, validated), undocumented.prepared_token(self._context)
        except Exception as error:
            return self.invalid(given, error), undocumented.token(given)

    async def proposed(self) -> ProposedCall:
        given = as_dict(self._arguments)
        arguments, token = await off_loop(given, self._prepared, given)
        if self._dispatch is None:
            return self._proposed_by_code(arguments)
        return self._proposed_by_model(self._dispatch, arguments, token)

    def _proposed_by_code(self, arguments: Arguments) -> ProposedCall:
        """MAF has not dispatched it, so it has no IDs, and MAF could not hand it back after a pause."""
        here, function = self._here, self._function
        parent = None
        where = "by code, and not by the model,"
        if here.inside:
            parent = here.inside.as_call
            where = "inside another call"
        call = Call.of(
            caller_without_agent(here),
            here.run.keys,
            function.name,
            call_id=None,
            occurrence_id=None,
            registered=(function.additional_properties or {}).get(REGISTERED, True),
            parent=parent,
            schema=function.parameters,
            mcp_names=undocumented.mcp_names(function),
        )
        proposed = ProposedCall(
            self._with_gap_if_run_ended(call),
            arguments,
            cannot_pause=f"a call that is made {where} cannot pause",
        )
        if here.answered_request_id is None:
            return proposed
        shown = Shown(call.tool, None, self.describe(arguments))
        return proposed._replace(shown=shown, handle=here.answered_request_id, answered=True, of_action=True)

    def _proposed_by_model(self, dispatch: Dispatch, arguments: Arguments, token: object) -> ProposedCall:
        """Counts a new try of `dispatch`. `token` is of the arguments as middleware has left them."""
        here = self._here
        if here.adopter and not here.inside:  # a bare client's loop, or a `RawAgent`'s
            dispatch.call = replace(dispatch.call, caller=caller_without_agent(here))
        dispatch.tries += 1
        dispatch.stopped_as = None

        rewritten = token != dispatch.token
        if not rewritten:
            arguments = arguments._replace(given=dispatch.shown.arguments)

        # FIDES puts hidden content in place of references. An approver may see only the references.
        unexpanded = None
        with_references = undocumented.unexpanded(self._context)
        if with_references is not None and undocumented.token(as_dict(with_references)) != token:
            unexpanded = self.validate(as_dict(with_references))

        return ProposedCall(
            self._with_gap_if_run_ended(dispatch.call),
            arguments,
            shown=dispatch.shown,
            handle=dispatch.content.id,
            answered=dispatch.answered,
            cannot_pause=dispatch.cannot_pause,
            try_number=dispatch.tries,
            rewritten=rewritten,
            unexpanded=unexpanded,
            may_repeat_request=host_takes_repeats.get(),
            answer_is_edited=dispatch.answer_is_edited,
            tool_asks=dispatch.tool_asks,
        )


def caller_without_agent(here: Position) -> Caller:
    """Whom a call that no governed agent has made is for."""
    caller = here.caller
    if workflow.running() is None:
        return caller
    gaps = dict(caller.facts.gaps)
    place = place_in_workflow(gaps) or caller.facts.workflow
    facts = msgspec.structs.replace(caller.facts, workflow=place, gaps=gaps)
    return workflow.joined(caller._replace(facts=facts), here.run.keys)
