"""The values of an expression's variables, as the engine can take them."""

import datetime
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from google.protobuf import duration_pb2, timestamp_pb2, wrappers_pb2

from maf_audit.evidence.decision import RunInput, ToolCall, ToolResult
from maf_audit.policy.values import Converter, Unjudgeable, Wanted, dropped_names
from maf_audit.policy.vocabulary import FIELDS


class ForEngine(Converter):
    """The engine cuts Python's text and bytes at a NUL, and refuses its times. Protobuf's arrive whole."""

    def text(self, value: str, depth: int = 0) -> Any:
        if type(value) is not str:
            value = str.__str__(value)
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise Unjudgeable("it reads text that is not valid Unicode") from None
        if "\0" in value:
            return wrappers_pb2.StringValue(value=value)
        return value

    def key(self, name: object) -> Any:
        if not isinstance(name, int | str) or (isinstance(name, str) and self.text(name) is not name):
            raise Unjudgeable("it reads a map with a key that CEL cannot hold")
        return name

    def beyond_json(self, value: bytes | datetime.datetime | datetime.timedelta) -> Any:
        if isinstance(value, bytes):
            return wrappers_pb2.BytesValue(value=value)
        if isinstance(value, datetime.timedelta):
            duration = duration_pb2.Duration()
            duration.FromTimedelta(value)
            return duration
        timestamp = timestamp_pb2.Timestamp()
        timestamp.FromDatetime(super().beyond_json(value))
        return timestamp


def variable(name: str, wanted: Wanted, question: ToolCall | RunInput) -> Any:
    if name == "counters":
        counters = question.counters
        named = wanted.get("by_tool", {}) if wanted else None
        return {
            "calls": counters.calls,
            "denials": counters.denials,
            "tool_calls": counters.by_tool.get(question.tool, 0) if isinstance(question, ToolCall) else 0,
            "by_tool": (
                {tool: count for tool, count in counters.by_tool.items() if count}
                if named is None
                else {tool: counters.by_tool.get(tool, 0) for tool in named}
            ),
        }
    if name == "identity":
        fields = wanted or FIELDS[name]
        for field in dropped_names(question):
            if field in fields:
                raise Unjudgeable(f"it reads identity.{field}, which was dropped")
        return ForEngine().convert({field: getattr(question, field, None) for field in fields})
    if name == "facts":
        # A scope's facts override the resolver's, so those hold even if the resolver failed.
        if "facts" in question.dropped and (not wanted or any(map(question._lacks_fact, wanted))):
            raise Unjudgeable("it reads facts, which were dropped")
        return ForEngine().convert(question.facts, wanted)
    if name == "now":
        return ForEngine().convert(question.now)
    if name == "seen":
        return {entry: _remembered(question.seen, entry) for entry in wanted or question.seen}
    if name in ("result", "approvers"):
        assert isinstance(question, ToolResult)
        return ForEngine().convert(getattr(question, name), wanted)
    if isinstance(question, RunInput):
        return ForEngine().text(question.text if name == "input" else question.user_message)
    return ForEngine().convert(question.tool if name == "tool" else question.arguments, wanted)


def _remembered(seen: Mapping[str, Any], entry: str) -> Any:
    try:
        value = seen[entry]
    except KeyError:  # as when a function calls the rules, and so hides them from `Governance`
        raise Unjudgeable(f"it reads seen.{entry}, which nothing keeps") from None
    with suppress(TypeError):  # most lists are of plain text, which needs no walk
        if type(value) is list and "\0" not in "".join(value):
            return value
    return ForEngine().convert(value)
