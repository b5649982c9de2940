"""Governing every agent and workflow of a process, with no change to its code."""

import asyncio
import logging
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from agent_framework import AgentContext, AgentMiddleware, AgentMiddlewareLayer, BaseAgent
from opentelemetry.instrumentation.instrumentor import BaseInstrumentor
from opentelemetry.instrumentation.utils import unwrap
from wrapt import wrap_function_wrapper

from maf_audit.evidence.errors import MafAuditError, PolicyError

# `opentelemetry-instrument` skips an instrumentor whose import fails, which would leave agents ungoverned.
# So the rest of the package is imported later, where a failure stops the run.
if TYPE_CHECKING:
    from maf_audit.evidence.facts import Workflow
    from maf_audit.gate.settings import Mode, OnLogFailure
    from maf_audit.governance import Governance
    from maf_audit.maf.ag_ui import Rejection
    from maf_audit.maf.lifecycle import Lifecycle
    from maf_audit.policy.judge import Policy

__all__ = ["MafAuditInstrumentor"]

logger = logging.getLogger("maf_audit")


class MafAuditInstrumentor(BaseInstrumentor):
    """Governs each run that has no `Governance` of its own.

    `instrument()` is set by `MAF_AUDIT_LOG`, `MAF_AUDIT_POLICY`, `MAF_AUDIT_WATCH`, `MAF_AUDIT_MODE` and
    `MAF_AUDIT_ON_LOG_FAILURE`, and takes `tracer_provider` and `meter_provider`.
    `instrument(governance=...)` uses that object instead.
    """

    def instrumentation_dependencies(self) -> Collection[str]:
        return ("agent-framework-core",)  # with no version: on a mismatch we would be skipped in silence

    def _instrument(self, **options: Any) -> None:
        self._fallback = fallback = _Fallback(options)
        self._refusing: list[type] = []

        def run(wrapped: Callable[..., Any], agent: object, args: Any, kwargs: dict[str, Any]) -> Any:
            # Last, so that any `Governance` of the agent's or the run's has had its turn.
            return wrapped(*args, **kwargs | {"middleware": [*(kwargs.get("middleware") or ()), fallback]})

        try:
            from maf_audit.maf import hooks, workflows

            hooks.install()
            hooks.for_every_agent.append(fallback)
            workflows.for_every_workflow.append(fallback.govern_workflow)
        except Exception as error:  # raising would only keep other instrumentors from loading
            logger.error("maf-audit will refuse every agent run and workflow: %s", error)
            self._refuse_workflows(str(error))
        try:
            if "governance" not in options:
                _settings()
        except Exception as error:
            logger.error("maf-audit will refuse every agent run and workflow: %s", error)
        wrap_function_wrapper(AgentMiddlewareLayer, "run", run)  # round the hooks, so that it can come off

    def _refuse_workflows(self, problem: str) -> None:
        """With no hooks, a workflow's steps would run unseen."""
        import agent_framework

        def run(*_: object) -> None:
            raise MafAuditError(problem)

        self._refusing = [agent_framework.Workflow, agent_framework.FunctionalWorkflow]
        for kind in self._refusing:
            wrap_function_wrapper(kind, "run", run)

    def _uninstrument(self, **options: Any) -> None:
        for kind in (AgentMiddlewareLayer, *self._refusing):
            unwrap(kind, "run")
        with suppress(MafAuditError):  # on a MAF that we cannot govern, there are no hooks
            from maf_audit.maf import hooks, workflows

            hooks.for_every_agent.clear()
            workflows.for_every_workflow.clear()
        self._fallback.close()


class _Fallback(AgentMiddleware):
    """Opens its `Governance` at the first run: many processes run no agent, and many load `.env` late."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._given: Governance | None = options.get("governance")
        self._opened: Governance | None = None
        self._providers: dict[str, Any] = {
            name: options.get(name) for name in ("tracer_provider", "meter_provider")
        }
        self._opening = threading.Lock()
        self._warned = False

    async def process(self, context: AgentContext, call_next: Callable[[], Awaitable[None]]) -> None:
        from maf_audit.maf.runs import BY_INSTRUMENTOR, governing

        if governing(context) is None:
            governance = await self._governance()
            context.metadata[BY_INSTRUMENTOR] = True
            await governance.process(context, call_next)
            return
        if "MAF_AUDIT_POLICY" in os.environ and not self._warned:
            self._warned = True
            logger.warning("MAF_AUDIT_POLICY does not apply to agents that have a Governance of their own")
        await call_next()

    @asynccontextmanager
    async def govern_workflow(self, workflow: "Workflow") -> AsyncIterator["Lifecycle"]:
        governance = await self._governance()
        async with governance._runs.without_agent(workflow, None, self) as lifecycle:
            yield lifecycle

    def _bypassed_by(self, agent: BaseAgent, session: object, *, chosen: bool) -> None:
        from maf_audit.maf.undocumented import runs_only_mafs_parts

        if not runs_only_mafs_parts(agent):
            (self._given or self._open())._runs.note_bypass(agent, session, chosen=chosen)

    async def _rejected_outside_a_run(self, rejection: "Rejection") -> None:
        governance = await self._governance()
        await governance._rejected_outside_a_run(rejection)

    def close(self) -> None:
        if self._opened:
            self._opened.close()

    async def _governance(self) -> "Governance":
        return self._given or self._opened or await asyncio.to_thread(self._open)

    def _open(self) -> "Governance":
        from maf_audit.governance import Governance

        with self._opening:
            if self._opened is None:
                policy, mode, on_log_failure = _settings()
                self._opened = Governance(policy, mode=mode, on_log_failure=on_log_failure, **self._providers)
            return self._opened


def _settings() -> tuple["Policy | None", "Mode", "OnLogFailure"]:
    from maf_audit.policy.loading import load_policy, watch_policy

    mode = os.environ.get("MAF_AUDIT_MODE", "").strip().lower() or "enforce"
    if mode not in ("enforce", "observe"):
        raise MafAuditError("MAF_AUDIT_MODE must be enforce or observe.")
    path = os.environ.get("MAF_AUDIT_POLICY")
    if path is not None and not path.strip():  # likely a variable that a template did not fill
        raise PolicyError("MAF_AUDIT_POLICY is empty. Name a file, or unset it to allow every call.")
    watch = os.environ.get("MAF_AUDIT_WATCH", "").strip().lower() or "false"
    if watch not in ("true", "1", "false", "0"):
        raise MafAuditError("MAF_AUDIT_WATCH must be true or false.")
    load = watch_policy if watch in ("true", "1") else load_policy
    on_failure = os.environ.get("MAF_AUDIT_ON_LOG_FAILURE", "").strip().lower() or "fail"
    if on_failure not in ("fail", "continue"):
        raise MafAuditError("MAF_AUDIT_ON_LOG_FAILURE must be fail or continue.")
    if on_failure == "continue" and mode == "enforce" and path is not None:
        raise MafAuditError("MAF_AUDIT_ON_LOG_FAILURE=continue needs MAF_AUDIT_MODE=observe, or no policy.")
    policy = None if path is None else load(Path(path.strip()).expanduser())
    return policy, cast("Mode", mode), cast("OnLogFailure", on_failure)
