"""Which answers the application sent. Middleware can add its own to a run's input, and they look the same."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from agent_framework import Content, Message

from maf_audit.maf.undocumented import is_action_answer

Sent = frozenset[tuple[str, bool]]
"""The request's ID of each answer, and whether it is a yes."""

_outermost: ContextVar[Sent | None] = ContextVar("maf_audit.sent_answers", default=None)


def is_inside_a_run() -> bool:
    """Then what is run here gets its input from middleware, a tool or a workflow, and not from a person."""
    return _outermost.get() is not None


def given_to_run(args: Any, kwargs: Mapping[str, Any]) -> Sent:
    """The answers among the arguments of an agent's or a workflow's `run`."""
    responses = kwargs.get("responses")
    if isinstance(responses, Mapping):
        to_actions = {
            (key, each.approved is True) for key, each in responses.items() if is_action_answer(each)
        }
        return _answers(responses.values()) | to_actions
    given = args[0] if args else kwargs.get("messages")
    return _answers(_since_the_agent_spoke(given if isinstance(given, list | tuple) else [given]))


@contextmanager
def during_run(sent: Sent) -> Iterator[None]:
    token = _outermost.set(sent)
    try:
        yield
    finally:
        _outermost.reset(token)


def holds(answer: Content) -> bool:
    return has(*_summary(answer))


def has(request_id: str, approved: bool) -> bool:
    return (request_id, approved) in (_outermost.get() or ())


def _since_the_agent_spoke(given: list[object] | tuple[object, ...]) -> Iterator[object]:
    """A host may send the whole transcript. Its earlier answers may be other people's."""
    for item in reversed(given):
        if not isinstance(item, Message):
            yield item
        elif item.role == "assistant":
            return
        else:
            yield from item.contents


def _answers(contents: Iterable[object]) -> Sent:
    return frozenset(
        _summary(each)
        for each in contents
        if isinstance(each, Content) and each.type == "function_approval_response"
    )


def _summary(answer: Content) -> tuple[str, bool]:
    return str(answer.id), answer.approved is True
