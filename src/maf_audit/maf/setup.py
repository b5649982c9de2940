"""What a run ran on: the model's name, and keyed digests of the instructions and of the tools' schemas.

This is on every run's path, so each text and each tool is digested once.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
from agent_framework import AgentContext, ChatContext, FunctionTool

from maf_audit.evidence.facts import Setup
from maf_audit.evidence.identity import is_name
from maf_audit.log.signing import Keys

_by_tool: WeakKeyDictionary[FunctionTool, tuple[tuple[object, ...], bytes]] = WeakKeyDictionary()


def as_configured(keys: Keys, context: AgentContext) -> Setup | None:
    """What the agent and the call of `run` say, before context providers and MCP servers add theirs."""
    agent, given = context.agent, context.options or {}
    own = getattr(agent, "default_options", None)
    if not isinstance(own, Mapping):
        return None
    instructions = [each for each in (own.get("instructions"), given.get("instructions")) if each]
    return _setup(
        keys,
        given.get("model") or own.get("model"),
        "\n".join(instructions) if all(isinstance(each, str) for each in instructions) else instructions,
        configured_tools(context),
    )


def configured_tools(context: AgentContext) -> list[object]:
    own = getattr(context.agent, "default_options", None)
    given = context.tools or (context.options or {}).get("tools")
    return [*_listed(own.get("tools") if isinstance(own, Mapping) else None), *_listed(given)]


def as_sent(keys: Keys, context: ChatContext) -> Setup | None:
    """What a turn of the model was given."""
    options = context.options or {}
    model = options.get("model") or getattr(context.client, "model", None)
    return _setup(keys, model, options.get("instructions"), _listed(options.get("tools")))


def _setup(keys: Keys, model: object, instructions: object, tools: Sequence[object]) -> Setup | None:
    name = None
    if isinstance(model, str) and is_name(model):
        name = str.__str__(model)
    if type(instructions) is str or not instructions:
        text = instructions
    else:
        text = _hash(instructions).hex()
    return _keyed(keys, name, text or None, tuple(map(_schema_hash, tools)))


@lru_cache(maxsize=128)
def _keyed(keys: Keys, model: str | None, instructions: str | None, tools: tuple[bytes, ...]) -> Setup | None:
    """Keyed, so that a reader of the log cannot test a guess at the instructions."""

    def keyed(purpose: str, content: bytes) -> str | None:
        if not content:
            return None
        return keys.derive(purpose, hashlib.sha256(content).hexdigest())[:16].hex()

    text = (instructions or "").encode("utf-8", "surrogatepass")
    setup = Setup(model, keyed("instructions", text), keyed("tools", b"".join(sorted(tools))))
    if setup == Setup():
        return None
    return setup


def _schema_hash(tool: object) -> bytes:
    if not isinstance(tool, FunctionTool):
        return _hash(tool)
    try:
        shown = (tool.name, tool.description, tool.parameters())  # MAF keeps the last, so it compares at once
        known = _by_tool.get(tool)
        if known is None or known[0] != shown:
            known = _by_tool[tool] = shown, _hash(shown)
    except Exception:  # a type that has no schema, or a subclass that cannot be a key
        return _hash((tool.name, tool.description))
    return known[1]


def _listed(tools: object) -> Sequence[object]:
    if isinstance(tools, list | tuple):
        return tools
    return [tools] if tools else ()


def _hash(value: object) -> bytes:
    try:
        text = msgspec.json.encode(value, enc_hook=_described, order="deterministic")
    except Exception:  # whether a provider takes it is not ours to say
        text = type(value).__qualname__.encode()
    return hashlib.sha256(text).digest()


def _described(value: Any) -> object:
    """A provider's own kind of tool by its fields, and anything else by its name."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump()
    return [type(value).__qualname__, getattr(value, "name", None) or getattr(value, "__name__", None)]
