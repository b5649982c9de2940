"""Actions that MAF runs without `FunctionTool.invoke`: a declarative workflow's, and a direct MCP call.

In a governed run, each becomes a tool that is made for the one call, and so takes the usual way to the gate.
"""

import dataclasses
import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from agent_framework import FunctionTool
from agent_framework.exceptions import ToolExecutionException

from maf_audit.maf import undocumented
from maf_audit.maf.position import REGISTERED, position
from maf_audit.maf.results import ResultWithheld
from maf_audit.maf.stopped_calls import NotRun

HTTP_TOOL = "http_request"

Action = Callable[..., Awaitable[Any]]


class McpCallNotRun(NotRun, ToolExecutionException):
    """As `call_tool` raises when its server refuses."""


class McpToolError(Exception):
    """The server says that its tool failed."""


async def function(original: Action, executor: object, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stands in for the part of `InvokeFunctionTool` that calls the function."""
    if position.get() is None:
        return await original(*args, **kwargs)
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    tool = given["tool"]
    is_tool = isinstance(tool, FunctionTool)

    async def action(**arguments: Any) -> Any:
        count = tool.invocation_count if is_tool else None
        try:
            return await original(**given | {"arguments": arguments})
        except Exception:
            if (is_tool and tool.invocation_count == count) or not undocumented.fits(tool, arguments):
                _was_not_entered()
            raise

    return await _through_gate(_for_function(tool, given["function_name"], action), given["arguments"])


def asked_about(asked: Any, context: Any) -> FunctionTool | None:
    """The tool that will stand in for the action that has `asked` for approval, if it has a function."""

    async def action(**arguments: Any) -> None:
        raise AssertionError("It is only described")

    if hasattr(asked, "tool_name"):
        definition = undocumented.action_definition(undocumented.executor_of(context))
        return _for_mcp_action(asked.tool_name, definition, action)
    tool = undocumented.registered_function(context, asked.function_name)
    if tool is None:
        return None
    return _for_function(tool, asked.function_name, action)


def _for_function(tool: object, function_name: str, action: Action) -> FunctionTool:
    name, function = (tool.name, tool.func) if isinstance(tool, FunctionTool) else (function_name, tool)
    defaults = _parameters_with_defaults(function)
    action.__signature__ = inspect.Signature(defaults)  # type: ignore[attr-defined]
    return _stand_in(name, action, {"properties": {each.name: {} for each in defaults}})


def _for_mcp_action(name: str, definition: Mapping[str, Any], action: Action) -> FunctionTool:
    is_literal = name == definition.get("toolName")  # an expression could give any text
    return _stand_in(name, action, {}, name, is_literal)


async def mcp_call(original: Action, server: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stands in for `MCPTool.call_tool`. A rule knows the tool by the name that an agent's call has."""
    here, arguments = position.get(), dict(kwargs)
    if args:
        remote_name = args[0]
    else:
        remote_name = arguments.pop("tool_name", None)
    if here is None or (here.inside and undocumented.remote_name(here.inside.tool) == remote_name):
        return await original(*args, **kwargs)
    meta = {}
    if "_meta" in arguments:
        meta = {"_meta": arguments.pop("_meta")}

    async def action(**final: Any) -> Any:
        return await original(remote_name, **final | meta)

    name, known = undocumented.mcp_tool(server, remote_name)
    schema = {}
    if known:
        schema = _without_checks(known.parameters())
    try:
        return await _through_gate(_stand_in(name, action, schema, remote_name, bool(known)), arguments)
    except NotRun as refusal:
        raise McpCallNotRun(str(refusal)) from None


class McpHandler:
    """Stands in for the handler of an `InvokeMcpTool` action."""

    def __init__(self, handler: Any, definition: Mapping[str, Any]) -> None:
        self._handler, self._definition = handler, definition

    async def invoke_tool(self, call: Any) -> Any:
        from agent_framework.declarative import MCPToolResult

        async def action(**arguments: Any) -> Any:
            result = await self._handler.invoke_tool(dataclasses.replace(call, arguments=arguments))
            if result.is_error:
                raise McpToolError(result)
            return result.outputs

        tool = _for_mcp_action(call.tool_name, self._definition, action)
        try:
            return MCPToolResult(await _through_gate(tool, call.arguments))
        except McpToolError as error:
            return error.args[0]
        except (NotRun, ResultWithheld) as refusal:
            return MCPToolResult(is_error=True, error_message=str(refusal))


class HttpHandler:
    """Stands in for the handler of an `HttpRequestAction`. Headers hold credentials, so no rule sees them."""

    def __init__(self, handler: Any, definition: Mapping[str, Any]) -> None:
        self._handler = handler

    async def send(self, request: Any) -> Any:
        from agent_framework.declarative import DeclarativeActionError, HttpRequestResult

        whole_url = _with_query(request.url, request.query_parameters)

        async def action(*, method: str, url: str, body: str | None) -> Any:
            final = dataclasses.replace(request, method=method, body=body)
            if url != whole_url:
                final = dataclasses.replace(final, url=url, query_parameters={})
            result = await self._handler.send(final)
            return {
                field.name: getattr(result, field.name) for field in dataclasses.fields(HttpRequestResult)
            }

        arguments = {"method": request.method, "url": whole_url, "body": request.body}
        try:
            return HttpRequestResult(**await _through_gate(_stand_in(HTTP_TOOL, action, {}), arguments))
        except (NotRun, ResultWithheld) as refusal:
            raise DeclarativeActionError(str(refusal)) from None


def handler_property(attribute: str, stand_in: type[McpHandler | HttpHandler]) -> property:
    """For an executor's class, so that it also covers a workflow that was built before we were imported."""

    def read(executor: object) -> object:
        handler = vars(executor)[attribute]
        if position.get() is None:
            return handler
        return stand_in(handler, undocumented.action_definition(executor))

    def write(executor: object, handler: object) -> None:
        vars(executor)[attribute] = handler

    return property(read, write)


def _stand_in(
    name: str,
    action: Action,
    schema: Mapping[str, Any],
    remote_name: str | None = None,
    registered: bool = True,
) -> FunctionTool:
    properties = {}
    if remote_name:
        properties = undocumented.mcp_properties(remote_name)
    properties[REGISTERED] = registered
    return FunctionTool(
        name=name, func=action, input_model={**schema, "type": "object"}, additional_properties=properties
    )


async def _through_gate(tool: FunctionTool, arguments: Mapping[str, Any]) -> Any:
    return await tool.invoke(arguments=dict(arguments), skip_parsing=True)


def _was_not_entered() -> None:
    """The tool that stands in has run, and the function that it stands for has not."""
    here = position.get()
    assert here and here.inside
    here.inside.ran = "no"


def _parameters_with_defaults(function: Any) -> list[inspect.Parameter]:
    with suppress(TypeError, ValueError):  # it is not callable, or is a builtin with no signature
        return [
            inspect.Parameter(each.name, each.KEYWORD_ONLY, default=each.default)
            for each in inspect.signature(function).parameters.values()
            if each.default is not each.empty and each.kind is not each.POSITIONAL_ONLY
        ]
    return []


def _without_checks(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema gives the defaults. Whether the arguments are valid stays for the server to say."""
    properties = {
        name: _without(field, "type", "enum") if isinstance(field, Mapping) else field
        for name, field in schema.get("properties", {}).items()
    }
    return _without(schema, "required", "additionalProperties") | {"properties": properties}


def _without(mapping: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _with_query(url: str, parameters: Mapping[str, str]) -> str:
    if not parameters:
        return url
    parts = urlsplit(url)
    query = "&".join(filter(None, (parts.query, urlencode(parameters, quote_via=quote))))
    return parts._replace(query=query).geturl()
