"""`FunctionTool.invoke` within a governed run. Every tool passes there, so the gate stands there."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import msgspec
from agent_framework import (
    AgentContext,
    AgentMiddleware,
    Content,
    FunctionInvocationContext,
    FunctionTool,
    MiddlewareFailure,
)
from agent_framework.exceptions import ToolException

from maf_audit.evidence.defaults import left_to_tool, without
from maf_audit.evidence.digest import off_loop
from maf_audit.evidence.errors import AuditError, MafAuditError
from maf_audit.evidence.facts import Parent, Ran
from maf_audit.evidence.identity import Gap
from maf_audit.gate import gate, workflow
from maf_audit.gate.call import (
    Arguments,
    Call,
    Denied,
    Outcome,
    Paused,
    ProposedCall,
    Refused,
    Returned,
    Screen,
)
from maf_audit.gate.caller import Caller
from maf_audit.gate.run import Run
from maf_audit.maf import undocumented
from maf_audit.maf.arguments import ToolParameters, as_dict, show_on
from maf_audit.maf.places import place_in_workflow
from maf_audit.maf.results import ResultWithheld, Screening
from maf_audit.policy.results import Withheld
from maf_audit.state.approvals.ids import request_handle
from maf_audit.state.approvals.refusals import REFUSALS, Refusal
from maf_audit.state.approvals.request import Shown

Invoke = Callable[..., Awaitable[Any]]


class AuditFailure(AuditError, MiddlewareFailure):
    """An `AuditError` that MAF hands to the caller. It would tell any other exception to the model."""


class NotRun(MafAuditError, ToolException):
    """Raised in code whose call was denied. A returned text could be taken for the tool's result."""


@dataclass(slots=True)
class Dispatch:
    """A model's call, on its way through function middleware. Middleware may try it more than once."""

    call: Call
    tool: FunctionTool
    content: Content
    shown: Shown
    token: object
    """Of its arguments before any middleware saw them."""
    answered: bool = False
    cannot_pause: str | None = None
    of_guest: bool = False
    """An agent that has no `Governance` made it, inside a tool."""
    answer_is_edited: bool = False
    tool_asks: bool = False
    attempts: int = 0
    request: Content | None = None
    stopped_as: str | None = None
    """Why the gate stopped its last try, if it did."""
    is_released: bool = False
    hands_off: bool = False
    """MAF has taken it as a handoff."""


@dataclass(slots=True)
class Release:
    """A call that the gate has let through."""

    tool: FunctionTool
    final: dict[str, Any]
    as_call: Parent
    caller: Caller
    """Whom it runs for, as does all that it starts."""
    observed: bool
    context: FunctionInvocationContext
    token: object = None
    """Of `final`, as it was handed over."""
    passed: set[object] = field(default_factory=set)
    """The classes whose `invoke` it has come through."""
    ran: Ran | None = None
    screening: Screening | None = None
    notes: list[str] = field(default_factory=list)
    """For the model, about this call and those that its code makes."""


class Position(NamedTuple):
    """Where in a governed run the current code is."""

    run: Run
    context: Callable[[], AgentContext | None]
    new_middleware: Callable[["Position"], list[Any]]
    """Makes the middleware that follows one tool loop."""
    dispatch: Dispatch | None = None
    inside: Release | None = None
    adopter: AgentMiddleware | None = None
    """Only a run with no agent has one. It governs the agents that start there."""
    answered: str | None = None
    """The ID of a declarative action's own request, while that action handles its answer."""

    @property
    def caller(self) -> Caller:
        if self.inside:
            return self.inside.caller
        return self.run.caller.with_scope() if self.adopter else self.run.caller

    @property
    def has_outlived_run(self) -> bool:
        """A task that a run has left behind may serve others by now. A background agent is the run's own."""
        if self.run.status is None:
            return False
        return not undocumented.delegates_as(self.inside.tool if self.inside else None)


position: ContextVar[Position | None] = ContextVar("maf_audit.position", default=None)
running_tool: ContextVar[FunctionTool | None] = ContextVar("maf_audit.tool", default=None)
"""Set outside governed runs too, since a governed agent may be an ungoverned one's tool."""
on_ungoverned_call: set[Callable[[FunctionTool], None]] = set()
"""Each is told of every `invoke` outside a governed run."""
host_takes_repeats: ContextVar[bool] = ContextVar("maf_audit.host_takes_repeats", default=True)
"""Whether a run may pause again on a request that has been answered. AG-UI fails if it does."""
REGISTERED = "maf_audit.registered"
"""Among a tool's additional properties. If false, its name may be any text, and stays out of labels."""
DISPATCHED = "_maf_audit_position"
"""The attribute that holds a call's position on its context. Middleware may go on in another task."""


@contextmanager
def at(here: Position | None) -> Iterator[None]:
    token = position.set(here)
    try:
        yield
    finally:
        position.reset(token)


async def invoke(
    owner: object, original: Invoke, tool: FunctionTool, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Stands in for the `invoke` that `owner` defines: `FunctionTool`'s own, or one that overrides it."""
    token, moved = running_tool.set(tool), None
    try:
        here, context = position.get(), kwargs.get("context")
        is_running = here and here.inside and here.inside.context is context  # a tool passes its own on
        if isinstance(context, FunctionInvocationContext) and not is_running:
            here = getattr(context, DISPATCHED, here)
        if here is None:
            for listener in on_ungoverned_call.copy():
                listener(tool)
            return await original(*args, **kwargs)
        if args:
            kwargs = dict(zip(inspect.signature(original).parameters, args, strict=False)) | kwargs
        moved = position.set(here)
        return await _Invocation(here, owner, original, tool, kwargs).through_gate()
    finally:
        if moved:
            position.reset(moved)
        running_tool.reset(token)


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


def call(original: Callable[..., Any], tool: FunctionTool, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stands in for `FunctionTool.__call__`, MAF's last step, to see whether the function is entered."""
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
    return _screened(called, screening) if screening else called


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
    return screening.from_parser(parsed) if screening else parsed


def hides_errors() -> bool:
    """Whether rules on results have yet to judge an error of the tool that is running."""
    screening = _screening_of(running_tool.get())
    return screening is not None and screening.hides_errors


def keep_server_answer(answer: object) -> None:
    """An MCP server has answered the tool that is running."""
    if screening := _screening_of(running_tool.get()):
        screening.from_server = answer


def _screening_of(tool: FunctionTool | None) -> Screening | None:
    here = position.get()
    return here.inside.screening if here and here.inside and here.inside.tool is tool else None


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
        if (release := here.inside) and self._continues(release):
            return await self._pass_on(release)
        if release and release.tool is self._function and not release.ran:
            release.ran = "unknown"  # an override has changed the call, and the new one gets its own records
        if dispatch and dispatch.request:  # middleware retries a call that waits
            return dispatch.request

        in_guest = here.inside and (here.inside.observed or undocumented.delegates_as(here.inside.tool))
        of_guest = dispatch.of_guest if dispatch else bool(in_guest)
        self._observed = of_guest and not here.run.services.settings.inherit
        proposed = await self.proposed()
        self._as_proposed = proposed.arguments.final
        token = position.set(None)  # a policy may use tools and models of its own
        try:
            outcome = await (gate.observe if self._observed else gate.govern)(here.run, proposed, self)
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

    def tell(self, note: str) -> None:
        self._notes[:] = [note]

    async def ask_ahead(self) -> Any:
        proposed = await self.proposed()
        self._as_proposed = proposed.arguments.final
        with at(None):
            outcome = await gate.ask_ahead(self._here.run, proposed, self)
        return None if outcome is None else self._result_of(outcome)

    def _result_of(self, outcome: Outcome) -> Any:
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
                dispatch.request = _request(dispatch, outcome)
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
        token = position.set(self._here._replace(dispatch=None, inside=release, answered=None))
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
        return "no" if type(self._function) is self._owner is FunctionTool else "unknown"

    def _is_what_fides_saw(self, arguments: Arguments) -> bool:
        """Apart from defaults. FIDES must still stop a call that a transform or other middleware changed."""
        if arguments.error or not undocumented.fides_saw(self._context, as_dict(self._arguments)):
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

    def _if_late(self, call: Call) -> Call:
        return call.with_gap("run", Gap("outlived")) if self._here.has_outlived_run else call

    def _prepared(self, given: dict[str, Any]) -> tuple[Arguments, object]:
        """The arguments as the function would run with them, and MAF's token of what it validated."""
        try:
            validated = undocumented.prepare(self._function, self._context, self._arguments)
            return self.with_defaults(given, validated), undocumented.prepared_token(self._context)
        except Exception as error:
            return self.invalid(given, error), undocumented.token(given)

    async def proposed(self) -> ProposedCall:
        here, dispatch, context = self._here, self._dispatch, self._context
        given = as_dict(self._arguments)
        arguments, token = await off_loop(given, self._prepared, given)

        if dispatch is None:
            parent = here.inside.as_call if here.inside else None
            where = "inside another call" if parent else "by code, and not by the model,"
            name, mcp_names = self._function.name, undocumented.mcp_names(self._function)
            registered = (self._function.additional_properties or {}).get(REGISTERED, True)
            call = Call.of(
                of_a_step(here),
                here.run.keys,
                name,
                None,
                None,
                registered=registered,
                parent=parent,
                schema=self._function.parameters,
                mcp_names=mcp_names,
            )
            proposed = ProposedCall(
                self._if_late(call), arguments, cannot_pause=f"a call that is made {where} cannot pause"
            )
            if here.answered is None:
                return proposed
            shown = Shown(call.tool, None, self.describe(arguments))
            return proposed._replace(shown=shown, handle=here.answered, answered=True, of_action=True)

        if here.adopter and not here.inside:  # a bare client's loop, or a `RawAgent`'s
            dispatch.call = replace(dispatch.call, caller=of_a_step(here))
        dispatch.attempts += 1
        dispatch.stopped_as = None
        rewritten, hidden = token != dispatch.token, undocumented.unexpanded(context)
        expanded = hidden is not None and undocumented.token(as_dict(hidden)) != token
        return ProposedCall(
            self._if_late(dispatch.call),
            arguments if rewritten else arguments._replace(given=dispatch.shown.arguments),
            dispatch.shown,
            dispatch.content.id,
            dispatch.answered,
            dispatch.cannot_pause,
            dispatch.attempts,
            rewritten,
            self.validate(as_dict(hidden)) if expanded else None,
            host_takes_repeats.get(),
            dispatch.answer_is_edited,
            tool_asks=dispatch.tool_asks,
        )


def not_run(refusal: Refusal, reason: str | None = None) -> str:
    """What the model is told. `reason` is the approver's."""
    if reason:
        return f"Not run: the approver rejected the call, and gave this reason: {reason}"
    return f"Not run: {REFUSALS[refusal]}."


def of_a_step(here: Position) -> Caller:
    """Whom a call that no governed agent has made is for."""
    caller = here.caller
    if workflow.running() is None:
        return caller
    gaps = dict(caller.facts.gaps)
    place = place_in_workflow(gaps) or caller.facts.workflow
    facts = msgspec.structs.replace(caller.facts, workflow=place, gaps=gaps)
    return workflow.joined(caller._replace(facts=facts), here.run.keys)


def mark_not_run(result: Content, why: str) -> None:
    """`exception` is how MAF and its hosts tell a failed call. It does not survive `to_dict` whole."""
    result.additional_properties = {**result.additional_properties, "maf_audit.not_run": why}
    result.exception = why


def _request(dispatch: Dispatch, paused: Paused) -> Content:
    """The content that pauses a run."""
    asked = dispatch.content
    call = Content(
        "function_call",
        id=request_handle(paused.request_id),
        call_id=asked.call_id,
        name=asked.name,
        arguments=copy.copy(asked.arguments),
        additional_properties=asked.additional_properties,
    )
    show_on(call, dispatch.shown, paused.shown)
    properties = dict(undocumented.ASKED_AGAIN) if dispatch.answered else None
    return Content.from_function_approval_request(paused.request_id, call, additional_properties=properties)
