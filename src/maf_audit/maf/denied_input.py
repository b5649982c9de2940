"""The reply to an input that the policy denied, and what becomes of that input afterwards.

A handoff workflow sends each message to all its agents before one of them judges it, and so does an
application that keeps the history itself. The reply travels with the message, so it carries the mark.
"""

from collections.abc import AsyncIterator, Sequence
from itertools import takewhile
from typing import Any

from agent_framework import AgentResponse, AgentResponseUpdate, Content, Message, ResponseStream

_MARK = "maf_audit.denied_messages"
"""Among the properties of the reply: how many of the user's messages, just before it, were denied."""


def reply(
    text: str, denied: Sequence[Message], stream: bool
) -> AgentResponse[Any] | ResponseStream[AgentResponseUpdate, AgentResponse[Any]]:
    content = Content.from_text(text, additional_properties={_MARK: _last_from_user(denied)})

    async def updates() -> AsyncIterator[AgentResponseUpdate]:
        yield AgentResponseUpdate(contents=[content], role="assistant")

    if stream:
        return ResponseStream(updates(), finalizer=AgentResponse.from_updates)
    return AgentResponse(messages=[Message("assistant", [content])])


def without_denied(messages: list[Message]) -> list[Message]:
    """`messages` without those that were denied, or the replies to them, once the user has written again.

    Until then they stay, so that the next agent of a sequence is denied too, and not run with no task.
    """
    if len(messages) < 2 or all(_denied_by(message) is None for message in messages):
        return messages
    newest = max((place for place, message in enumerate(messages) if message.role == "user"), default=0)
    kept: list[Message] = []
    for message in messages[:newest]:
        denied = _denied_by(message)
        if denied is None:
            kept.append(message)
        else:
            del kept[len(kept) - min(denied, _last_from_user(kept)) :]
    return [*kept, *messages[newest:]]


def _last_from_user(messages: Sequence[Message]) -> int:
    return sum(1 for _ in takewhile(lambda message: message.role == "user", reversed(messages)))


def _denied_by(message: Message) -> int | None:
    """None unless `message` is our reply."""
    if message.role != "assistant" or not message.contents:
        return None
    count = message.contents[0].additional_properties.get(_MARK)
    if not isinstance(count, int):
        return None
    return count
