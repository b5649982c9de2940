"""Results that a pause kept from the model.

MAF stops at a request, though the other calls of the batch have their results. If the service keeps the
conversation, MAF never sends those, and the service refuses the next turn. So they wait in the session.
"""

from collections.abc import Sequence

from agent_framework import AgentSession, Content, Message

_KEY = "maf_audit.unsent"


class Unsent:
    def __init__(self, session: AgentSession | None) -> None:
        self._session = session
        self._results: list[Content] = []
        self._paused = False

    def hear(self, role: str | None, contents: Sequence[Content]) -> None:
        """Follow the run's output."""
        for content in contents:
            if content.type == "function_approval_request":
                self._paused = True
            elif role == "tool" and content.type == "function_result":
                self._results.append(content)
            elif role != "tool" and not content.user_input_request:  # the model has spoken since
                self._results.clear()
        if self._paused and self._results and self._session and self._session.service_session_id:
            results, self._results = self._take() + [each.to_dict() for each in self._results], []
            self._session.state[_KEY] = {"conversation": self._session.service_session_id, "results": results}

    def before(self, messages: Sequence[Message]) -> Sequence[Message]:
        """`messages`, after the results that are due."""
        results = [Content.from_dict(each) for each in self._take()]
        if not results:
            return messages
        sent = {c.call_id for message in messages for c in message.contents if c.type == "function_result"}
        due = [result for result in results if result.call_id not in sent]
        return [Message("tool", due), *messages] if due else messages

    def _take(self) -> list[dict[str, object]]:
        kept = self._session.state.pop(_KEY, None) if self._session else None
        if not (self._session and self._session.service_session_id and isinstance(kept, dict)):
            return []
        return list(kept["results"]) if kept.get("conversation") == self._session.service_session_id else []
