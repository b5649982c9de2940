"""Sorting the calls of a model's turn by who runs them. By MAF's types alone, the provider runs them all."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Literal

from agent_framework import Content

Runner = Literal["framework", "provider", "application"]


def tells_of_a_call(content: Content) -> bool:
    return content.type in ("function_call", "function_result") or content.type.endswith(
        ("_tool_call", "_tool_result")
    )


def calls(contents: Sequence[Content]) -> list[tuple[Runner, Content]]:
    """Each call in one response, once."""
    answered = _answered(contents)
    found: dict[object, tuple[Runner, Content]] = {}
    for content in contents:
        if content.type == "code_interpreter_tool_result":  # MAF omits the call if the code was withheld
            content = Content.from_code_interpreter_tool_call(call_id=content.call_id)
        if content.type == "function_call" and not (content.hosted or content.informational_only):
            found[id(content)] = "provider" if id(content) in answered else "framework", content
        elif content.type == "function_call" or content.type.endswith("_tool_call"):
            left = id(content) not in answered and _is_for_the_application(content)
            # A stream may report one call several times.
            key = content.type, content.call_id or content.image_id or id(content)
            found.setdefault(key, ("application" if left else "provider", content))
    return list(found.values())


def is_unfinished(call: Content) -> bool:
    """Whether `call` is only the announcement in a stream. MAF does not fill in a hosted call's arguments."""
    return call.arguments == "" or call.status in ("in_progress", "searching")


def _answered(contents: Sequence[Content]) -> set[int]:
    """The calls that came with their result. MAF pairs them in this way, and runs none of them."""
    waiting: defaultdict[str, deque[Content]] = defaultdict(deque)
    answered = set()
    for content in contents:
        if content.call_id and content.type.endswith("_call"):
            waiting[content.call_id].append(content)
        elif content.call_id and content.type.endswith("_result") and waiting[content.call_id]:
            answered.add(id(waiting[content.call_id].popleft()))
    return answered


def _is_for_the_application(call: Content) -> bool:
    """The Responses API leaves these to its caller, though MAF marks some of them as hosted."""
    item, properties = call.raw_representation, call.additional_properties
    if getattr(item, "type", None) in ("shell_call", "local_shell_call"):
        return getattr(getattr(item, "environment", None), "type", "local") == "local"
    return (
        bool(call.user_input_request)
        or properties.get("item_type") == "custom_tool_call"
        or properties.get("execution") == "client"
        or ("fc_id" in properties and not call.hosted)  # a plain call that names the local shell tool
    )
