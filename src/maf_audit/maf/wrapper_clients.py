"""Chat clients that wrap another, and may pass on neither our middleware nor the run's context variables.

The inner tool loop then finds its run by the messages that it is given. If those are new too, all that
is left is to notice that tools ran.
"""

import copy
from collections.abc import Sequence

from agent_framework import AgentContext, Content, FunctionInvocationLayer

from maf_audit.maf import invocation, setup
from maf_audit.maf.position import Position


class ClientWatch:
    """Follows one run whose client is not MAF's own, until `end`."""

    def __init__(self, context: AgentContext, here: Position) -> None:
        # Copies, since the caller may give the same messages to other runs.
        context.messages = [copy.copy(message) for message in context.messages]
        self.here = here
        self.messages = {id(message): message for message in context.messages}
        self.tools_ran = False
        """Whether there is a sign that they did, through the gate or not."""
        self._tools = setup.configured_tools(context)
        _watches.add(self)
        invocation.on_ungoverned_call.add(self._on_ungoverned_call)

    def follow_output(self, contents: Sequence[Content]) -> None:
        self.tools_ran |= any(content.type == "function_result" for content in contents)

    def end(self) -> None:
        _watches.discard(self)
        invocation.on_ungoverned_call.discard(self._on_ungoverned_call)

    def _on_ungoverned_call(self, tool: object) -> None:
        function = getattr(tool, "func", None)
        self.tools_ran |= any(getattr(each, "func", each) is function for each in self._tools)


_watches: set[ClientWatch] = set()


def watch(context: AgentContext, here: Position) -> ClientWatch | None:
    """None if the agent has no client, or one whose tool loop is sure to get our middleware."""
    client = getattr(context.agent, "client", None)
    if client is None:
        return None
    if isinstance(client, FunctionInvocationLayer) and client.get_response.__module__.startswith(
        "agent_framework"
    ):
        return None
    return ClientWatch(context, here)


def position_of(messages: object) -> Position | None:
    """The run whose input is among `messages`."""
    if not (_watches and isinstance(messages, Sequence)):
        return None
    given = set(map(id, messages))
    return next((each.here for each in _watches.copy() if not given.isdisjoint(each.messages)), None)
