"""OpenAI's two wire formats. A turn is a list of Responses output items, whichever format carries it."""

import json
import secrets

from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)


def item(kind, prefix, **fields):
    return {"type": kind, "id": f"{prefix}_{secrets.token_hex(12)}", "status": "completed", **fields}


def say(text):
    part = {"type": "output_text", "text": text, "annotations": []}
    return item("message", "msg", role="assistant", content=[part])


def call(name, /, call_id=None, **arguments):
    call_id = f"call_{secrets.token_hex(12)}" if call_id is None else call_id
    return item("function_call", "fc", call_id=call_id, name=name, arguments=json.dumps(arguments))


def mcp_call(name, /, **arguments):
    return item(
        "mcp_call", "mcp", server_label="crm", name=name, arguments=json.dumps(arguments), output="ok"
    )


def mcp_request(name, /, **arguments):
    return item(
        "mcp_approval_request", "mcpr", server_label="crm", name=name, arguments=json.dumps(arguments)
    )


def completion(turn):
    calls = [_tool_call(each, each["arguments"]) for each in _calls(turn)]
    message = {"role": "assistant", "content": _text(turn), "tool_calls": calls or None}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    return _checked(ChatCompletion.model_validate, _envelope("chat.completion", choice))


def completion_chunks(turn):
    """The arguments of parallel calls arrive interleaved, in pieces that carry only an index."""
    calls = list(enumerate(_calls(turn)))
    deltas = [{"role": "assistant", "content": _text(turn)}]
    deltas += [{"tool_calls": [{"index": index, **_tool_call(each, "")}]} for index, each in calls]
    deltas += [
        {"tool_calls": [{"index": index, "function": {"arguments": _halves(each["arguments"])[half]}}]}
        for half in (0, 1)
        for index, each in calls
    ]
    choices = [{"index": 0, "delta": delta} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": "tool_calls" if calls else "stop"})
    for choice in choices:
        yield _checked(ChatCompletionChunk.model_validate, _envelope("chat.completion.chunk", choice))


def response(response_id, turn, status="completed"):
    body = {
        "id": response_id,
        "object": "response",
        "created_at": 1,
        "model": "scripted",
        "status": status,
        "output": turn,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }
    return _checked(Response.model_validate, body)


def response_events(response_id, turn):
    events = [{"type": "response.created", "response": response(response_id, [], "in_progress")}]
    for index, each in enumerate(turn):
        events += [{**event, "output_index": index} for event in _item_events(each)]
    events.append({"type": "response.completed", "response": response(response_id, turn)})
    for number, event in enumerate(events):
        yield _checked(_EVENT.validate_python, {**event, "sequence_number": number})


def _item_events(done):
    """An item is announced empty, filled by events of its own kind, and then repeated whole."""
    opening, steps = {}, []
    match done["type"]:
        case "message":
            opening = {"content": []}
            steps = [("output_text.delta", {"delta": _text([done]), "content_index": 0, "logprobs": []})]
        case "function_call" | "mcp_call" as kind:
            opening = {"arguments": ""} | ({"output": None} if kind == "mcp_call" else {})
            steps = [(f"{kind}_arguments.delta", {"delta": half}) for half in _halves(done["arguments"])]
            steps.append((f"{kind}_arguments.done", {"arguments": done["arguments"], "name": done["name"]}))
        case "web_search_call":
            opening = {"action": {"type": "search", "query": ""}}
        case "file_search_call":
            opening = {"queries": []}
        case "code_interpreter_call" if done["code"]:
            opening = {"code": ""}
            steps = [("code_interpreter_call_code.delta", {"delta": half}) for half in _halves(done["code"])]
        case "image_generation_call":
            opening, image = {"result": None}, {"partial_image_b64": done["result"]}
            steps = [
                ("image_generation_call.partial_image", image | {"partial_image_index": n}) for n in (0, 1)
            ]
    yield {"type": "response.output_item.added", "item": done | opening | {"status": "in_progress"}}
    for name, fields in steps:
        yield {"type": f"response.{name}", "item_id": done["id"], **fields}
    yield {"type": "response.output_item.done", "item": done}


def _checked(validate, body):
    """The SDK reads anything, so hold what we send to its generated models."""
    validate(body)
    return body


def _envelope(kind, choice):
    return {"id": "chatcmpl-1", "object": kind, "created": 1, "model": "scripted", "choices": [choice]}


def _tool_call(each, arguments):
    return {
        "id": each["call_id"],
        "type": "function",
        "function": {"name": each["name"], "arguments": arguments},
    }


def _calls(turn):
    return [each for each in turn if each["type"] == "function_call"]


def _text(turn):
    return "".join(each["content"][0]["text"] for each in turn if each["type"] == "message") or None


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]
