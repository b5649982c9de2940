"""Making the policy's requests of one turn a batch, which MAF resumes once each has its answer.

MAF does so only for its own requests. With ours it would go on after the first answer, and send the model a
call that has no result, which providers refuse. The keys are those of MAF's stored sessions.
"""

from agent_framework import AgentSession, Content


class Together:
    def __init__(self, session: AgentSession | None) -> None:
        self._session = session
        self._ids: list[str | None] = []

    def begin_turn(self) -> None:
        self._ids = []

    def add(self, request: Content) -> None:
        if request.id in self._ids:
            return
        self._ids.append(request.id)
        if self._session and len(self._ids) == 2:  # later ones join through the shared list
            state = self._session.state.setdefault("tool_approval", {})
            batches = state.setdefault("already_approved_approval_request_groups", [])
            batches.append({"approval_request_ids": self._ids})
