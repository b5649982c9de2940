"""Every reliance on what MAF does not document. docs/architecture.md lists them, and each has a test."""

import dataclasses
import inspect
import marshal
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import agent_framework
from agent_framework import AgentSession, Content, FunctionInvocationContext, FunctionTool, RawAgent
from wrapt import register_post_import_hook, wrap_function_wrapper

from maf_audit.evidence.digest import MAX_VALUES, Undigestible, canonical
from maf_audit.evidence.errors import MafAuditError

TESTED = ("1.23.0", "1.26.0")
"""The versions of MAF that the tests run on. Any other must pass `self_check`."""

_PRIVATE_NAMES = (
    "agent_framework._mcp:_MCP_NORMALIZED_NAME_KEY",
    "agent_framework._mcp:_MCP_REMOTE_NAME_KEY",
    "agent_framework._mcp:MCPTool.call_tool",
    "agent_framework._mcp:_build_prefixed_mcp_name",
    "agent_framework._mcp:_normalize_mcp_name",
    "agent_framework._middleware:FunctionMiddlewarePipeline.execute",
    "agent_framework._middleware:FunctionMiddlewarePipeline._notify_approval_responses",
    "agent_framework._tools:FunctionTool._invoke_function",
    "agent_framework._tools:FunctionTool._prepare_arguments",
    "agent_framework._tools:FunctionTool._prepare_context_arguments",
    "agent_framework._tools:_ALREADY_APPROVED_APPROVAL_REQUEST_GROUPS_KEY",
    "agent_framework._tools:_APPROVAL_REQUEST_ID_KEY",
    "agent_framework._tools:_APPROVED_ARGUMENTS_CONTEXT_KEY",
    "agent_framework._tools:_FUNCTION_RESULT_CARRIER_CONTEXT_KEY",
    "agent_framework._tools:_OpaqueArgumentToken",
    "agent_framework._tools:_PREPARED_ARGUMENTS_CONTEXT_KEY",
    "agent_framework._tools:_PreparedArgumentsState",
    "agent_framework._tools:_argument_comparison_token",
    "agent_framework._tools:_content_from_state",
    "agent_framework._tools:_get_tool_approval_state",
    "agent_framework._tools:_get_tool_map",
    "agent_framework._tools:_load_pending_approval_requests",
    "agent_framework._tools:_store_already_approved_approval_requests",
    "agent_framework._tools:_try_execute_function_call_groups",
)


def unsupported(problem: str) -> MafAuditError:
    return MafAuditError(
        f"maf-audit cannot govern agent-framework-core {agent_framework.__version__}: {problem}. "
        f"Upgrade maf-audit, or install a version that it is tested with: agent-framework-core=={TESTED[-1]}."
    )


def require(names: Iterable[str]) -> None:
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            raise unsupported(f"it has no {name.replace(':', '.')}") from None


require(_PRIVATE_NAMES)  # first, so that a name that is gone gets a clear refusal

from agent_framework import _mcp, _middleware, _tools  # noqa: E402

_PREPARED = _tools._PREPARED_ARGUMENTS_CONTEXT_KEY
_APPROVED = _tools._APPROVED_ARGUMENTS_CONTEXT_KEY
_LONG_LIST = 256
_SCALARS = frozenset({str, int, float, bool, type(None)})
_REJECTED = "Error: Tool call invocation was rejected by user."

FunctionMiddlewarePipeline = _middleware.FunctionMiddlewarePipeline
MCPTool = _mcp.MCPTool
WORKFLOWS = {
    "agent_framework._workflows._workflow": "Workflow",
    "agent_framework._workflows._functional": "FunctionalWorkflow",
}
"""The modules that define a kind of workflow, each with its class."""

ASKED_AGAIN = {"_replacement_approval_request": True}
"""The properties by which MAF knows that a request takes the place of the one that was just answered."""

# MAF validates arguments, and keeps a token of the result. While that matches, it validates no more.


def validate(tool: FunctionTool, given: Mapping[str, Any]) -> dict[str, Any]:
    return _listed(tool._prepare_arguments(given))


def prepare(tool: FunctionTool, context: FunctionInvocationContext, arguments: Any) -> dict[str, Any]:
    """What `invoke` would pass to the function."""
    return _listed(tool._prepare_context_arguments(context, arguments))


def _listed(arguments: dict[str, Any]) -> dict[str, Any]:
    """Pydantic makes an iterator of an `Iterable`, which the policy could not read without using it up."""
    for name, value in arguments.items():
        if type(value).__name__ == "SerializationIterator":
            arguments[name] = list(islice(value, MAX_VALUES + 1))
    return arguments


def token(arguments: object) -> object:
    return _tools._argument_comparison_token(arguments)


def prepared_token(context: FunctionInvocationContext) -> object | None:
    state = context.metadata.get(_PREPARED)
    return state.token if state else None


@contextmanager
def handing_over(
    context: FunctionInvocationContext, final: dict[str, Any], *, approved: bool
) -> Iterator[object]:
    """Have `invoke` pass `final` on as it is, and give its token.

    If the gate has checked that it is `approved`, MAF need not.
    """
    metadata, arguments = context.metadata, context.arguments
    keys = (_PREPARED, _APPROVED) if approved else (_PREPARED,)
    before = {key: metadata.pop(key) for key in keys if key in metadata}
    state = metadata[_PREPARED] = _tools._PreparedArgumentsState(final, token(final))
    try:
        yield state.token
    finally:  # middleware that retries must start from what it sent, or a transform would apply twice
        metadata.pop(_PREPARED, None)
        metadata.update(before)
        context.arguments = arguments


def improve_tokens(is_governed: Callable[[], object]) -> None:
    """Within governed runs, mend two faults that MAF has only once function middleware is installed.

    It refuses to resume a call with an `Enum`, a `Path` or the like, which it can only compare by
    identity. And it walks the arguments in Python, on the event loop, each time it compares.
    """
    original = _tools._argument_comparison_token

    def comparison_token(value: Any) -> Any:
        if type(value) is list and len(value) > _LONG_LIST and is_governed():
            with suppress(ValueError):  # it holds more than plain values
                return list, marshal.dumps(value, 2)
        if type(value) is dict and _SCALARS.issuperset(map(type, value.values())) and is_governed():
            with suppress(TypeError, ValueError):  # its keys are not all text
                return dict, marshal.dumps(sorted(value.items()), 2)
        found = original(value)
        if type(found) is _tools._OpaqueArgumentToken and is_governed():
            try:
                return type(value), canonical("", value)
            except Undigestible:  # the gate denies such a call, and says why
                return type(value), id(value)
        return found

    _tools._argument_comparison_token = comparison_token


def fits(tool: Callable[..., Any], keywords: Mapping[str, Any]) -> bool:
    """Whether Python would let `keywords` into a function, or into a tool's."""
    function = tool
    if isinstance(tool, FunctionTool):
        function = tool.func or print
    instance = None
    if isinstance(tool, FunctionTool):
        instance = tool._instance
    bound = () if instance is None else (instance,)
    try:
        inspect.signature(function, follow_wrapped=False).bind(*bound, **keywords)
    except TypeError:
        return False
    except ValueError:  # a builtin with no signature
        pass
    return True


def mcp_names(tool: FunctionTool) -> tuple[str, ...]:
    """What an MCP server calls `tool`, and MAF's spelling of that before any prefix. Not its own name."""
    properties = tool.additional_properties
    if not properties:
        return ()
    names = (properties.get(_mcp._MCP_REMOTE_NAME_KEY), properties.get(_mcp._MCP_NORMALIZED_NAME_KEY))
    return tuple(dict.fromkeys(name for name in names if isinstance(name, str) and name != tool.name))


def delegates_as(tool: FunctionTool | None) -> str | None:
    """What `tool` makes of the agent that it runs, if it is one of MAF's that never resume that agent."""
    name = getattr(tool and tool.func, "__qualname__", "")
    if name.startswith("BaseAgent.as_tool."):
        return "an agent that runs as a tool"
    if not name.startswith("BackgroundAgentsProvider."):
        return None
    return "a background agent"


def wrap_batches(wrapper: Callable[..., Any]) -> None:
    """Put `wrapper` round the function that runs the calls of one turn, or those that a resume releases."""
    wrap_function_wrapper(_tools, "_try_execute_function_call_groups", wrapper)


def first_middleware(pipeline: FunctionMiddlewarePipeline | None) -> object:
    return next(iter(getattr(pipeline, "_middleware", ())), None)


def skip_own_requests(when: Callable[[], bool]) -> None:
    """Have MAF dispatch the calls of `always_require` tools like any others, `when` the gate is to ask."""

    def tool_map(original: Callable[..., Any], _: object, args: Any, kwargs: dict[str, Any]) -> Any:
        tools = original(*args, **kwargs)
        if when():
            return _NoneAsks(tools)
        return tools

    wrap_function_wrapper(_tools, "_get_tool_map", tool_map)


class _NoneAsks(dict[str, FunctionTool]):
    """MAF finds the tools that ask among the `items`, and looks each call's tool up by its name."""

    def items(self) -> Any:
        return [
            (name, tool)
            for name, tool in super().items()
            if tool.approval_mode != "always_require" or tool.declaration_only
        ]


def resume_together(
    session: AgentSession | None, shown: list[Content], held: list[Content], order: list[Content]
) -> None:
    """Have MAF wait for an answer to each request that is `shown`, and then run those `held` with them."""
    calls = [request.function_call for request in order if request.function_call]
    _tools._store_already_approved_approval_requests(
        session, shown, held, function_call_order=[{"id": call.id, "call_id": call.call_id} for call in calls]
    )


def pending_requests(session: AgentSession) -> dict[str, Content]:
    """The approval requests that `session` waits for, by their IDs."""
    return _tools._load_pending_approval_requests(session)


def awaited_calls(session: AgentSession) -> dict[str, Content]:
    """The same, and the requests that nobody sees, of the calls that are held with them."""
    awaited = pending_requests(session)
    if not awaited:
        return awaited
    state = _tools._get_tool_approval_state(session) or {}
    for batch in state.get(_tools._ALREADY_APPROVED_APPROVAL_REQUEST_GROUPS_KEY, ()):
        for held in filter(None, map(_tools._content_from_state, batch.get("approval_requests", ()))):
            awaited.setdefault(str(held.id), held)
    return awaited


def is_rejection(result: Content) -> bool:
    """Whether `result` is what MAF tells the model of a call that got a no. Its `id` is the call's."""
    return result.type == "function_result" and result.result == _REJECTED


def on_rejection(listener: Callable[[str | None, AgentSession | None, bool], None]) -> None:
    """Tell `listener` of each no that MAF or AG-UI has bound to a request, and whether it only cancels."""

    def notify(original: Callable[..., None], _: object, args: Any, kwargs: dict[str, Any]) -> None:
        for response in args[0]:
            request_id = response.additional_properties.get(_tools._APPROVAL_REQUEST_ID_KEY)
            cancels = bool(response.additional_properties.get("cancelled"))
            listener(request_id or response.id, kwargs.get("session"), cancels)
        original(*args, **kwargs)

    wrap_function_wrapper(FunctionMiddlewarePipeline, "_notify_approval_responses", notify)


def is_left_to_the_application(call: Content) -> bool:
    """The Responses API leaves these calls to its caller, though MAF marks some of them as hosted."""
    item, properties = call.raw_representation, call.additional_properties
    if getattr(item, "type", None) in ("shell_call", "local_shell_call"):
        return getattr(getattr(item, "environment", None), "type", "local") == "local"
    return (
        bool(call.user_input_request)
        or properties.get("item_type") == "custom_tool_call"
        or properties.get("execution") == "client"
        or ("fc_id" in properties and not call.hosted)  # a plain call that names the local shell tool
    )


# Results.

INVOKE_FUNCTION = "_invoke_function"
"""The step of `FunctionTool.invoke` that awaits the function, before any parser or span has its result."""


def on_mcp_answer(listener: Callable[[object], None]) -> None:
    """Tell `listener` each `CallToolResult`, whatever MAF then makes of it. MAF loads MCP on first use."""

    def record(original: Callable[..., None], _: object, args: Any, kwargs: dict[str, Any]) -> None:
        listener(args[0])
        original(*args, **kwargs)

    def wrap(module: Any) -> None:
        require(["agent_framework._mcp:_MCPHostPayloadCapture.record"])
        wrap_function_wrapper(module, "_MCPHostPayloadCapture.record", record)

    register_post_import_hook(wrap, "agent_framework._mcp")


def hide_mcp_errors(is_hidden: Callable[[], bool]) -> None:
    """With sensitive telemetry, MAF's span of an MCP call takes an error's text as soon as it arrives."""

    @contextmanager
    def without_text(opened: Any) -> Iterator[Any]:
        with opened as span:
            try:
                yield span
                return
            except Exception as error:
                failure = error
        raise failure  # once the span has ended

    def create_span(original: Callable[..., Any], _: object, args: Any, kwargs: dict[str, Any]) -> Any:
        opened = original(*args, **kwargs)
        if is_hidden():
            return without_text(opened)
        return opened

    def set_error(original: Callable[..., None], _: object, args: Any, kwargs: dict[str, Any]) -> None:
        if is_hidden():
            args, kwargs = args[:2], {}  # the span and the error's type
        original(*args, **kwargs)

    def wrap(module: Any) -> None:
        require(["agent_framework._mcp:create_mcp_client_span", "agent_framework._mcp:set_mcp_span_error"])
        wrap_function_wrapper(module, "set_mcp_span_error", set_error)
        wrap_function_wrapper(module, "create_mcp_client_span", create_span)

    register_post_import_hook(wrap, "agent_framework._mcp")


def mcp_structured(answer: Any) -> object:
    """A `CallToolResult`'s structured content, if any. The SDK renamed the field in version 2."""
    for name in ("structured_content", "structuredContent"):
        structured = getattr(answer, name, None)
        if structured is not None:
            return structured
    return None


def mcp_contents(answer: Any) -> list[Content]:
    """A `CallToolResult`'s texts, files and links, as MAF gives them to the model."""
    contents = []
    for block in answer.content:
        part = getattr(block, "resource", block)
        if hasattr(part, "text"):
            contents.append(Content.from_text(part.text))
        elif hasattr(part, "blob"):
            media_type = part.model_dump(by_alias=True)["mimeType"] or "application/octet-stream"
            header = ""
            if not part.blob.startswith("data:"):
                header = f"data:{media_type};base64,"
            contents.append(Content("data", uri=header + part.blob))
        elif hasattr(part, "uri"):
            contents.append(Content("uri", uri=str(part.uri)))
    return contents


def change_host_payload(context: FunctionInvocationContext, change: Callable[[Any], Any]) -> None:
    """Replace the properties that MAF will put beside the call's result, for the host alone."""
    key = _tools._FUNCTION_RESULT_CARRIER_CONTEXT_KEY
    carrier = context.metadata.get(key)
    if carrier:
        context.metadata[key] = dataclasses.replace(
            carrier,
            additional_properties=change(carrier.additional_properties),
            item_additional_properties=change(carrier.item_additional_properties),
        )


A2UI_STREAM = "agent_framework_ag_ui._a2ui._agent:A2UIAgent._run_streaming"
A2UI_TOOLS = "agent_framework_ag_ui._a2ui._agent:A2UIAgent._execute_server_tools"


# Workflows, their declarative actions, and MCP.

WORKFLOW_EVENTS = "_run_core"
"""Of each kind of workflow, the generator that does its work."""
WORKFLOW_FUNCTION = "agent_framework._workflows._functional:FunctionalWorkflow._execute"
WORKFLOW_STEP = "agent_framework._workflows._executor:Executor.execute"
DURABLE_RESPONSE_STEP = ("agent_framework_durabletask._workflows.activity", "execute_hitl_response_handler")
_DECLARATIVE = "agent_framework_declarative._workflows"
FUNCTION_ACTION = f"{_DECLARATIVE}._executors_tools:InvokeFunctionToolExecutor._invoke_tool"
MCP_HANDLER = f"{_DECLARATIVE}._executors_mcp:InvokeMcpToolActionExecutor._mcp_tool_handler"
REQUEST_INFO = "agent_framework._workflows._workflow_context:WorkflowContext.request_info"
FIND_HANDLER = "agent_framework._workflows._request_info_mixin:RequestInfoMixin._find_response_handler"
HANDOFFS = "agent_framework_orchestrations._handoff:_AutoHandoffMiddleware.process"
HTTP_HANDLER = f"{_DECLARATIVE}._executors_http:HttpRequestActionExecutor._http_request_handler"


def is_workflow(agent: object) -> bool:
    return type(agent).__module__.startswith("agent_framework._workflows")


def runs_only_mafs_parts(agent: object) -> bool:
    """A workflow's agents are governed one by one. A RawAgent is MAF's way to opt out of all middleware."""
    return isinstance(agent, RawAgent) or is_workflow(agent)


def is_handoff(tool: FunctionTool) -> bool:
    return getattr(tool.func, "__qualname__", "").startswith("HandoffAgentExecutor.")


def handoff_target(middleware: Any, tool: FunctionTool) -> object:
    return middleware._handoff_functions.get(tool.name)


def given_name(workflow: Any) -> object:
    """None if MAF has made the name up."""
    if workflow.name == getattr(workflow, "_generated_name", None):
        return None
    return workflow.name


def graph_state(workflow: Any) -> Any:
    """None for a functional workflow."""
    if not hasattr(workflow, "executors"):
        return None
    return workflow._runner.state


def state_of_step(step: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    given = inspect.signature(step).bind(*args, **kwargs).arguments
    if "state" in given:
        return given["state"]
    return given["shared_state"]


def wrap_durable_responses(wrapper: Callable[..., Any]) -> None:
    """Durable Task hands a step the response to its request without `Executor.execute`."""
    module, name = DURABLE_RESPONSE_STEP
    register_post_import_hook(lambda loaded: wrap_function_wrapper(loaded, name, wrapper), module)


def functional_state(run_context: Any) -> dict[str, Any]:
    state: dict[str, Any] = run_context._state
    return state


def is_action_request(data: object) -> bool:
    return _is_declarative(data, "ToolApprovalRequest", "MCPToolApprovalRequest")


def is_action_answer(data: object) -> bool:
    return _is_declarative(data, "ToolApprovalResponse")


def _is_declarative(data: object, *names: str) -> bool:
    """By name, since the package is optional."""
    return any(
        kind.__name__ in names and kind.__module__.startswith(_DECLARATIVE) for kind in type(data).__mro__
    )


def executor_of(workflow_context: Any) -> Any:
    return workflow_context._executor


def registered_function(workflow_context: Any, name: str) -> object:
    return executor_of(workflow_context)._get_tool(name, workflow_context)


def action_definition(executor: Any) -> Mapping[str, Any]:
    definition: Mapping[str, Any] = executor._action_def
    return definition


def remote_name(tool: FunctionTool) -> object:
    """The name that an MCP server has for `tool`."""
    return (tool.additional_properties or {}).get(_mcp._MCP_REMOTE_NAME_KEY)


def mcp_properties(remote: str) -> dict[str, Any]:
    """Those of a tool that an MCP server knows by this name."""
    return {
        _mcp._MCP_REMOTE_NAME_KEY: remote,
        _mcp._MCP_NORMALIZED_NAME_KEY: _mcp._normalize_mcp_name(remote),
    }


def mcp_tool(server: Any, remote: str) -> tuple[str, FunctionTool | None]:
    """The name that an agent has for a tool of `server`, and the tool, if the server has listed it."""
    name = _mcp._build_prefixed_mcp_name(_mcp._normalize_mcp_name(remote), server.tool_name_prefix)
    return name, next((tool for tool in server._functions if remote_name(tool) == remote), None)


# FIDES, which is MAF's `agent_framework.security`.


_FIDES_SAW = "_security_function_arguments"


def fides_saw(context: FunctionInvocationContext, arguments: Mapping[str, Any]) -> bool:
    """Whether FIDES has checked these very arguments. `invoke` will then refuse any others."""
    return _FIDES_SAW in context.metadata and context.metadata[_FIDES_SAW] == token(arguments)


@contextmanager
def as_seen_by_fides(context: FunctionInvocationContext, arguments: Mapping[str, Any]) -> Iterator[None]:
    """For arguments that differ from those that FIDES saw only in which of the tool's defaults they spell."""
    before = context.metadata[_FIDES_SAW]
    context.metadata[_FIDES_SAW] = token(arguments)
    try:
        yield
    finally:
        context.metadata[_FIDES_SAW] = before


def unexpanded(context: FunctionInvocationContext) -> object | None:
    """The arguments as they were before FIDES put hidden content in place of its variables."""
    return context.metadata.get("original_arguments_for_messages")


def fides_rule(result: object) -> str | None:
    """A name for the violation, if `result` is how FIDES blocks a call or asks about it."""
    said = result
    if isinstance(result, Content):
        said = result.additional_properties
    if not (isinstance(said, Mapping) and "context_label" in said):
        return None
    return f"fides:{said.get('violation_type') or 'untrusted_context'}"


def mcp_server_of(tool: FunctionTool) -> object:
    """The name of the MCP server that a tool calls. Only the closure of its function has it."""
    if _mcp._MCP_REMOTE_NAME_KEY not in (tool.additional_properties or {}) or not inspect.isfunction(
        tool.func
    ):
        return None
    return getattr(inspect.getclosurevars(tool.func).nonlocals.get("mcp_tool"), "name", None)
