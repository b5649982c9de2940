"""The middleware that an application adds to its agents."""

import atexit
import os
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Self, get_args

from agent_framework import AgentContext, AgentMiddleware, Content
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from maf_audit.evidence.errors import MafAuditError
from maf_audit.log.journal import AuditLog
from maf_audit.middleware import approver as answering
from maf_audit.middleware import host
from maf_audit.middleware.lifecycle import Lifecycle, govern, governing
from maf_audit.middleware.services import Mode, OnCallIdGap, PlainApprovals, Services
from maf_audit.policy.judge import Judge, Policy
from maf_audit.telemetry.live import Telemetry

_LONGEST_TTL = timedelta(days=3650)


class Governance(AgentMiddleware):
    """Judges and records every tool call of the agents that have it as middleware.

    One instance may serve many agents, threads and event loops.

    Args:
        policy: `Rules`, or a plain or async function from a `ToolCall` to a `Decision`.
            With none, every call is allowed, and recorded as such.
        audit: A path, a `postgresql://` URL or an `AuditLog`.
            Default: `MAF_AUDIT_LOG`, else `.maf-audit/audit.db`.
        mode: `"observe"` records what the policy would have done, and lets the call go on.
        tracer_provider: Default: the global one. The same goes for `meter_provider`.
        resolver: From a run's `AgentContext` to a mapping of the fields that `scope` takes.
            It runs on the event loop, so make it async if it waits for anything.
        policy_timeout: Seconds that the policy, or an async resolver, may take.
        approval_ttl: How long after its request an approval can be given and used.
        plain_approvals: The requests that a response which names no approver may satisfy.
        on_call_id_gap: Whether a missing or invalid call ID denies the call always, never,
            or unless it is merely long or was never sent.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        audit: str | os.PathLike[str] | AuditLog | None = None,
        *,
        mode: Mode = "enforce",
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        resolver: host.Resolver | None = None,
        policy_timeout: float = 5,
        approval_ttl: timedelta = timedelta(days=1),
        plain_approvals: PlainApprovals = "always_require",
        on_call_id_gap: OnCallIdGap = "default",
    ) -> None:
        _require_choice("mode", mode, Mode)
        _require_choice("plain_approvals", plain_approvals, PlainApprovals)
        _require_choice("on_call_id_gap", on_call_id_gap, OnCallIdGap)
        if not (isinstance(approval_ttl, timedelta) and timedelta(0) < approval_ttl <= _LONGEST_TTL):
            raise ValueError("approval_ttl must be a timedelta above zero, and ten years at most")
        if resolver is not None and not callable(resolver):
            raise TypeError("resolver must be a function")
        judge = Judge(policy, policy_timeout)

        self._owns_log = not isinstance(audit, AuditLog)
        self.audit = audit if isinstance(audit, AuditLog) else AuditLog(audit)
        """The log, to which the application may add records of its own."""
        self._services = Services(
            journal=self.audit._journal,
            judge=judge,
            telemetry=Telemetry(tracer_provider, meter_provider, judge.rule_ids),
            resolver=resolver,
            resolver_timeout=policy_timeout,
            enforcing=mode == "enforce",
            approval_ttl=approval_ttl,
            plain_approvals=plain_approvals,
            on_call_id_gap=on_call_id_gap,
        )
        self._unfinished: dict[str, Lifecycle] = {}
        for text in judge.texts:
            self._services.journal.remember_policy(text)
        atexit.register(self._abandon_runs)  # after the log's own, so it runs before the log closes

    async def process(self, context: AgentContext, call_next: Callable[[], Awaitable[None]]) -> None:
        around = governing(context)
        if around is None:
            await govern(self._services, self._unfinished, context, call_next)
        elif around is self._services:  # given to the agent and to the run
            await call_next()
        else:
            raise MafAuditError("This run has two Governance objects. Keep one, and combine their policies.")

    async def approve(self, request: Content, *, approver: str) -> Content:
        """Record that `approver` said yes, and return the content to send to the agent.

        The application must have authenticated `approver`. Raises `ApprovalError` if the request is not
        the one on record, or can no longer be approved.
        """
        return await answering.answer(self._services, request, approver, approved=True)

    async def reject(self, request: Content, *, approver: str) -> Content:
        """Like `approve`, for a no. No copy of the session can run the call afterwards.

        It also returns the no for a request that has expired or was revoked, so that its session can go on.
        """
        return await answering.answer(self._services, request, approver, approved=False)

    def scope(
        self,
        *,
        tenant: str | None = None,
        user: str | None = None,
        workflow_id: str | None = None,
        checkpoint_id: str | None = None,
        request_id: str | None = None,
    ) -> AbstractContextManager[None]:
        """Assert who and what the runs inside this block are for. A stream runs when it is first read.

        An approval works only for the tenant that asked. The other fields are evidence alone.
        """
        return host.scope(
            {
                "tenant": tenant,
                "user": user,
                "workflow_id": workflow_id,
                "checkpoint_id": checkpoint_id,
                "request_id": request_id,
            }
        )

    def close(self) -> None:
        """End the runs that are still open, flush, and sign a checkpoint. This also happens at exit."""
        atexit.unregister(self._abandon_runs)
        self._abandon_runs()
        if self._owns_log:
            self.audit.close()
        elif not self._services.journal.closed:
            self.audit.checkpoint()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        """Orchestrations clone their agents, and the clones must share the log."""
        return self

    def _abandon_runs(self) -> None:
        for lifecycle in list(self._unfinished.values()):
            lifecycle.finish("abandoned")


def _require_choice(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, get_args(choices)))}")
