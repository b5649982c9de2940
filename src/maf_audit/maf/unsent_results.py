"""Results that a pause kept from the model.

MAF stops at a request, though the other calls of the turn have their results. Where history is saved as it
is sent, by the service or after each call to it, those results are then lost. So they wait in the session.
"""

from collections import Counter
from collections.abc import Sequence

from agent_framework import AgentSession, Content, Message

_KEY = "maf_audit.unsent"
_AFTER_DENIAL = "after_denial"


class UnsentResults:
    def __init__(self, session: AgentSession | None, *, saved_as_sent: bool) -> None:
        self.session = session
        self._saved_as_sent = saved_as_sent
        self._results: list[Content] = []
        self._paused = False

    def follow_output(self, role: str | None, contents: Sequence[Content]) -> None:
        for content in contents:
            if content.type == "function_approval_request":
                self._paused = True
            elif role == "tool" and content.type == "function_result":
                self._results.append(content)
            elif role != "tool" and not content.user_input_request:  # the model has spoken since
                self._results.clear()
        session = self.session
        if self._paused and self._results and session and (session.service_session_id or self._saved_as_sent):
            results, self._results = self._take() + [each.to_dict() for each in self._results], []
            session.state[_KEY] = {"conversation": session.service_session_id, "results": results}

    def keep_those_of(self, denied: Sequence[Message]) -> None:
        """A denied input goes no further. But the history waits for its results, such as a handoff's."""
        results = [each for message in denied for each in message.contents if each.type == "function_result"]
        if results and self.session and self._saved_as_sent:
            kept = self._take() + [each.to_dict() for each in results]
            self.session.state[_KEY] = {
                "conversation": self.session.service_session_id,
                "results": kept,
                _AFTER_DENIAL: True,
            }

    def added_to(self, messages: Sequence[Message]) -> Sequence[Message]:
        """`messages` with the results that are due, after their calls if the history is among them."""
        kept = self.session.state.get(_KEY) if self.session else None
        if kept is None:
            return messages
        follows_denial = isinstance(kept, dict) and _AFTER_DENIAL in kept  # the history ends with their calls
        results = [Content.from_dict(each) for each in self._take()]
        if not results:
            return messages
        ids = {result.call_id for result in results}
        turns = (
            n for n, message in enumerate(messages, 1) if ids & _call_ids(message, "function_call").keys()
        )
        after = max(turns, default=0)
        if not (after or follows_denial or self._history_comes_later(messages)):
            return messages  # the history has been cut, and a result without its call would be refused
        sent = sum(
            (_call_ids(message, "function_result") for message in messages[after:]), Counter[str | None]()
        )
        asked = _call_ids(messages[after - 1], "function_call") if after else dict.fromkeys(ids, 1)
        due = [result for result in results if sent[result.call_id] < asked.get(result.call_id, 0)]
        if due:
            return [*messages[:after], Message("tool", due), *messages[after:]]
        return messages

    def _history_comes_later(self, messages: Sequence[Message]) -> bool:
        """The service adds it, or MAF 1.23 does after us. `messages` then open with a result."""
        if self.session and self.session.service_session_id:
            return True
        return any(_call_ids(message, "function_result") for message in messages[:1])

    def _take(self) -> list[dict[str, object]]:
        kept = None
        if self.session:
            kept = self.session.state.pop(_KEY, None)
        if not (self.session and isinstance(kept, dict)):
            return []
        if kept.get("conversation") != self.session.service_session_id:
            return []
        return list(kept["results"])


def _call_ids(message: Message, kind: str) -> Counter[str | None]:
    return Counter(content.call_id for content in message.contents if content.type == kind)
