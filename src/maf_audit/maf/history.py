"""The results of tools that a list of messages holds."""

from collections.abc import Iterator, Sequence

from agent_framework import Content, FunctionTool, Message

from maf_audit.gate.history import HeldResult
from maf_audit.maf import undocumented

_REFUSALS = ("Denied by policy", "Not run:", "Error:")
"""How we and MAF begin to tell a model that its call did not run. A tool could say the same."""


def results_in(messages: Sequence[Message], tools: Sequence[object]) -> Iterator[HeldResult]:
    """`tools` are those that the model is offered."""
    mcp_names = {tool.name: undocumented.mcp_names(tool) for tool in tools if isinstance(tool, FunctionTool)}
    calls: dict[str | None, list[Content]] = {}
    for message in messages:
        for content in message.contents:
            if content.type == "function_call" and not content.hosted:
                calls.setdefault(content.call_id, []).append(content)
            elif content.type == "function_call" or content.type.endswith("_tool_call"):
                # The provider has run it, and need not show us the result that its model has read.
                yield HeldResult(content.name or content.tool_name or content.type)
            elif content.type == "function_result":
                result = _result(content, calls.get(content.call_id, []))
                yield result._replace(mcp_names=mcp_names.get(result.tool or "", ()))


def _result(result: Content, waiting: list[Content]) -> HeldResult:
    """`waiting` are the calls with its ID that have no result yet. It takes its own from them."""
    is_refusal = str(result.result).startswith(_REFUSALS)
    if not waiting:
        return HeldResult(None, result.call_id, result.id, is_refusal)
    place = next((n for n, call in enumerate(waiting) if result.id and call.id == result.id), 0)
    call = waiting.pop(place)
    return HeldResult(call.name, call.call_id, call.id or result.id, is_refusal)
