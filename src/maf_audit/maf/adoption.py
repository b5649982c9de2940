"""In a run with no agent, each agent that has no `Governance` gets that of the run."""

from collections.abc import Awaitable, Callable

from agent_framework import AgentContext, AgentMiddleware, BaseAgent

from maf_audit.maf import undocumented
from maf_audit.maf.runs import Runs, governing


class Adopter(AgentMiddleware):
    """It comes last, so that any `Governance` of the agent's own has had its turn."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    async def process(self, context: AgentContext, call_next: Callable[[], Awaitable[None]]) -> None:
        if governing(context) is None:
            await self._runs.govern(context, call_next)
        else:
            await call_next()

    def _bypassed_by(self, agent: BaseAgent, session: object, *, chosen: bool) -> None:
        if not undocumented.runs_only_mafs_parts(agent):
            # An application's own class of agent may hold no tools at all, so it is only recorded.
            self._runs.note_bypass(
                agent, session, chosen=type(agent).__module__.startswith("agent_framework")
            )
