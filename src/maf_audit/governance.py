"""The middleware that an application adds to its agents."""

import asyncio
import atexit
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import AbstractContextManager, asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Self, overload

from agent_framework import AgentContext, AgentMiddleware, AgentSession, BaseAgent, Content, Message
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from maf_audit.evidence.errors import AuditError, MafAuditError
from maf_audit.evidence.identity import MAX_ID, is_name, require_name
from maf_audit.evidence.stamps import now
from maf_audit.gate import host
from maf_audit.gate.in_force import PolicyKeeper, judges
from maf_audit.gate.outage import Outage
from maf_audit.gate.services import Services
from maf_audit.gate.settings import Mode, OnCallIdGap, OnLogFailure, OnPolicyChange, PlainApprovals, Settings
from maf_audit.log.journal import AuditLog, DeferredAuditLog
from maf_audit.maf import ag_ui, hooks, resuming, self_check
from maf_audit.maf.adoption import Adopter
from maf_audit.maf.arguments import shown_by
from maf_audit.maf.runs import Runs, governing
from maf_audit.maf.stopped_calls import AuditFailure
from maf_audit.policy.judge import Policy
from maf_audit.state import halts, policies, restores
from maf_audit.state.approvals import changes, listing, sealed
from maf_audit.state.approvals.answering import Answer, record_answer
from maf_audit.state.approvals.votes import Voter, checked_voter
from maf_audit.state.logs import ThreadLog
from maf_audit.telemetry.live import Telemetry

if TYPE_CHECKING:
    from agent_framework import WorkflowCheckpoint

    from maf_audit.admin.halting import HaltId

logger = logging.getLogger("maf_audit")

hooks.install()  # on import, before an application can keep a reference to a tool's own `invoke`


class Governance(AgentMiddleware):
    """Judges and records every tool call of the agents that have it as middleware.

    One instance may serve many agents, threads and event loops.

    Args:
        policy: `Rules`, a plain or async function from a `ToolCall` to a `Decision`, or `combine` of those.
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
        inherit: Whether to judge the calls of an agent that runs inside a governed tool with no
            `Governance` of its own. Otherwise they are recorded as observed.
        inbox: Whether to keep each request's arguments, sealed, so that it can be approved by its ID.
        approval_wait: How long a call whose run cannot pause waits in place for its approval.
            It needs `inbox`. With none, such a call is denied.
        inbox_history: For how long they are kept once the request has closed.
        shadow: A second policy. Its answer to each call is recorded, and has no effect.
        on_policy_change: Whether an open request from another version of the policy is void, or
            is kept if the policy in force asks no more of the call.
        on_log_failure: With `"continue"`, runs go on while the log is down, and their records are queued.
            Only with `mode="observe"`, or with no policy.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        audit: str | os.PathLike[str] | AuditLog | None = None,
        *,
        mode: Mode = "enforce",
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        resolver: host.Resolver[AgentContext] | None = None,
        policy_timeout: float = 5,
        approval_ttl: timedelta = timedelta(days=1),
        plain_approvals: PlainApprovals = "always_require",
        on_call_id_gap: OnCallIdGap = "default",
        inherit: bool = True,
        inbox: bool = False,
        approval_wait: timedelta | None = None,
        inbox_history: timedelta = timedelta(days=30),
        shadow: Policy | None = None,
        on_policy_change: OnPolicyChange = "void",
        on_log_failure: OnLogFailure = "fail",
    ) -> None:
        self_check.require_working_maf()
        settings = Settings(
            mode=mode,
            approval_ttl=approval_ttl,
            plain_approvals=plain_approvals,
            on_call_id_gap=on_call_id_gap,
            inherit=inherit,
            on_policy_change=on_policy_change,
            inbox=inbox,
            inbox_history=inbox_history,
            on_log_failure=on_log_failure,
            approval_wait=approval_wait,
        )
        settings.check_policy(policy)
        if resolver is not None and not callable(resolver):
            raise TypeError("resolver must be a function")
        judge, second = judges(policy, shadow, policy_timeout)

        carries_on = on_log_failure == "continue"
        open_log = DeferredAuditLog if carries_on else AuditLog
        self._owns_log = not isinstance(audit, AuditLog)
        if not isinstance(audit, AuditLog):
            audit = open_log(audit)
        self.audit = audit
        """The log, to which the application may add records of its own."""
        journal, telemetry = self.audit._journal, Telemetry(tracer_provider, meter_provider, judge.rule_ids)
        self._services = Services(settings, journal, judge, telemetry, AuditFailure, shadow=second)
        self._services.outage = Outage(journal) if carries_on else None
        self._runs = Runs(self._services, resolver, policy_timeout)
        restores.close_requests_at_start(ThreadLog(journal, telemetry))
        for text in (*judge.texts, *(second.texts if second else ())):
            if carries_on:
                journal.queue(policies.loaded(text))
            else:
                journal.write_blocking(policies.loaded(text))
        self._policies = PolicyKeeper(self._services, policy, shadow, policy_timeout)
        if inbox:
            self._services.expiry.watch(now())
        atexit.register(self._runs.abandon)  # after the log's own, so it runs before the log closes

    async def process(self, context: AgentContext, call_next: Callable[[], Awaitable[None]]) -> None:
        around = governing(context)
        if around is None:
            await self._runs.govern(context, call_next)
        elif around is self._services:  # given to the agent and to the run
            await call_next()
        else:
            raise MafAuditError(
                "This run has two Governance objects. Keep one, and join the policies: "
                "Governance(maf_audit.combine(one, other))."
            )

    @asynccontextmanager
    async def govern(self, name: str, *, session_id: str | None = None) -> AsyncIterator[None]:
        """A governed run with no agent. Each tool call, workflow action and agent in the block is judged.

        `name` stands where an agent's would, also in the span's name. Blocks with one `session_id` are one
        conversation.
        """
        if not is_name(name):
            raise ValueError(f"name must be 1 to {MAX_ID} printable characters")
        if not isinstance(session_id, str | None):
            raise TypeError("session_id must be text")
        async with self._runs.without_agent(name, session_id, Adopter(self._runs)) as lifecycle:
            run = lifecycle.position.run
            run.record_start(run.caller.facts)
            with lifecycle.inside():
                yield

    @overload
    async def approve(
        self,
        request: Content,
        *,
        approver: str,
        roles: Collection[str] = (),
        account: str | None = None,
        reason: str | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> Content: ...
    @overload
    async def approve(
        self,
        request: str,
        *,
        approver: str,
        roles: Collection[str] = (),
        account: str | None = None,
        reason: str | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> None: ...
    async def approve(
        self,
        request: Content | str,
        *,
        approver: str,
        roles: Collection[str] = (),
        account: str | None = None,
        reason: str | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> Content | None:
        """Record that `approver` said yes to a request, or to the one with this ID.

        The application must have authenticated `approver`, their `roles`, and their `account`: an ID that
        stays when a name changes. Raises `ApprovalError` if the yes does not count.
        `arguments` are new values for those that the rule lists as `editable`, and the yes is to that call.
        Given a request, it returns the content to send to the agent; else see `answers`.
        """
        voter = checked_voter(approver, roles, account)
        return await self._answer(request, voter, reason, approved=True, arguments=arguments)

    @overload
    async def reject(
        self,
        request: Content,
        *,
        approver: str,
        roles: Collection[str] = (),
        account: str | None = None,
        reason: str | None = None,
    ) -> Content: ...
    @overload
    async def reject(
        self,
        request: str,
        *,
        approver: str,
        roles: Collection[str] = (),
        account: str | None = None,
        reason: str | None = None,
    ) -> None: ...
    async def reject(
        self,
        request: Content | str,
        *,
        approver: str,
        roles: Collection[str] = (),
        account: str | None = None,
        reason: str | None = None,
    ) -> Content | None:
        """Like `approve`, for a no. No copy of the session can run the call, and the model gets `reason`.

        It also returns the no for a request that has expired or was withdrawn, so that its session can go on.
        """
        return await self._answer(request, checked_voter(approver, roles, account), reason, approved=False)

    async def requests(
        self,
        *,
        state: str | None = "pending",
        role: str | Collection[str] | None = None,
        tenant: str | None = None,
        tool: str | None = None,
        user: str | None = None,
        session_id: str | None = None,
        after: str | None = None,
        limit: int | None = None,
        newest_first: bool = False,
    ) -> list[listing.ApprovalRequest]:
        """The approval requests of every worker of this log, oldest first.

        Args:
            state: `"pending"`; `"answered"` for those whose session is yet to go on; `"closed"` for all that
                are not pending; one state, such as `"expired"`; or None for all.
            role: Only those that someone with this role, or these roles, may answer.
            tenant: Default: the scope's, and with none, every tenant's. `""` is for those that have none.
            after: The `cursor` of the last request of the page before.
        """
        tenant = listing.tenant_filter(tenant, host.in_scope().tenant)
        wanted = listing.selection(state, role, tenant=tenant, tool=tool, user=user, session_id=session_id)
        page = listing.page(after, limit, newest_first)
        return await asyncio.to_thread(self._services.expiry.read, listing.find, wanted, page)

    async def request(self, request_id: str, *, tenant: str | None = None) -> listing.ApprovalRequest | None:
        """The request with this ID, or the one that has replaced it. `tenant` is as for `requests`."""
        tenant = listing.tenant_filter(tenant, host.in_scope().tenant)
        return await asyncio.to_thread(self._services.expiry.read, listing.find_one, request_id, tenant)

    @overload
    async def answers(self, paused: AgentSession, *, wait: float = 0) -> Message | None: ...
    @overload
    async def answers(
        self, paused: "WorkflowCheckpoint", *, wait: float = 0
    ) -> dict[str, Content] | None: ...
    async def answers(
        self, paused: "AgentSession | WorkflowCheckpoint", *, wait: float = 0
    ) -> Message | dict[str, Content] | None:
        """The message with which a session goes on, or the `responses` for a workflow's checkpoint.

        None if it has no request, or one is still pending after `wait` seconds.
        """
        log, watch = self._services.log, self._services.watch
        found = await resuming.responses(log, watch, paused, host.in_scope().tenant, wait)
        if found and isinstance(paused, AgentSession):
            return Message("user", list(found.values()))
        return found

    def use(self, policy: Policy) -> None:
        """Judge by `policy` from the next call on, also in runs that are under way. This does not block."""
        if policy is None:
            raise TypeError('use takes a policy. To allow every call, pass Rules("default: allow")')
        self._services.settings.check_policy(policy)
        self._policies.use(policy)

    async def halt(
        self,
        *,
        tools: str | Collection[str] | None = None,
        agent: str | None = None,
        tenant: str | None = None,
        actor: str,
        reason: str,
    ) -> "HaltId":
        """Stop the calls that match all that is given, on every worker of this log, until `lift`.

        Returns the halt's ID, whose `running` holds the starts that the halt came too late for.
        """
        from maf_audit.admin.halting import surveyed

        terms, actor = halts.checked_halt(tools, agent, tenant), require_name("actor", actor)
        plan = partial(halts.halt, terms=terms, actor=actor, reason=halts.checked_reason(reason))
        halt_id = await self._services.halts.change(self._services.log, plan)
        return await asyncio.to_thread(surveyed, self._services.journal, halt_id, terms)

    async def lift(self, halt_id: str, *, actor: str) -> None:
        """End a halt. Raises `MafAuditError` if it is not in force."""
        actor = require_name("actor", actor)
        plan = partial(halts.lift, halt_id=halt_id, actor=actor)
        await self._services.halts.change(self._services.log, plan)

    def scope(
        self,
        *,
        tenant: str | None = None,
        user: str | None = None,
        workflow_id: str | None = None,
        checkpoint_id: str | None = None,
        request_id: str | None = None,
        facts: Mapping[str, Any] | None = None,
        approver: str | None = None,
        roles: Collection[str] = (),
        account: str | None = None,
    ) -> AbstractContextManager[None]:
        """Assert who and what the runs called in this block are for, even if they are read after it.

        An approval works only for the tenant that asked. `facts` are for the policy, and are not recorded.
        A plain answer in a run's input counts as that of `approver`, with `roles` and `account`, as if
        it had been given to `approve` or `reject`. The other fields are evidence.
        """
        if (roles or account) and approver is None:
            raise ValueError("roles and account are an approver's. A user's go among the facts")
        return host.scope(
            tenant=tenant,
            user=user,
            workflow_id=workflow_id,
            checkpoint_id=checkpoint_id,
            request_id=request_id,
            facts=facts,
            approver=approver,
            roles=roles,
            account=account,
        )

    def close(self) -> None:
        """End the runs that are still open, flush, and sign a checkpoint. This also happens at exit."""
        atexit.unregister(self._runs.abandon)
        self._services.watch.withdraw_all()
        self._runs.abandon()
        self._services.expiry.stop()
        try:
            if self._owns_log:
                self.audit.close()
            elif not self._services.journal.closed:
                self.audit.checkpoint()
        except AuditError as error:
            if self._services.outage is None:
                raise
            logger.error("The audit log was not flushed and signed: %s", error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        """Orchestrations clone their agents, and the clones must share the log."""
        return self

    def _bypassed_by(self, agent: BaseAgent, session: object, *, chosen: bool) -> None:
        self._runs.note_bypass(agent, session, chosen=chosen)

    async def _rejected_outside_a_run(self, rejection: ag_ui.Rejection) -> None:
        await ag_ui.record(self._services.log, rejection)

    async def _answer(
        self,
        request: Content | str,
        voter: Voter,
        reason: str | None,
        *,
        approved: bool,
        passkey: str | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> Content | None:
        call = None
        if isinstance(request, Content):
            call = request.function_call
        if not (isinstance(request, str) or (call and request.type == "function_approval_request")):
            raise TypeError(
                "request must be an approval request, as found in result.user_input_requests, or its ID"
            )
        scoped = host.in_scope()
        answer = Answer(
            request_id=request if isinstance(request, str) else request.id,
            shown=shown_by(call) if call else None,
            approved=approved,
            approver=voter.name,
            roles=voter.roles,
            account=voter.account,
            issuer=voter.issuer,
            reason=sealed.checked_reason(reason),
            passkey=passkey,
            arguments=changes.checked_arguments(arguments),
            host=scoped.host,
            tenant=scoped.tenant,
            gaps=scoped.gaps,
        )
        await record_answer(self._services.log, answer)
        if isinstance(request, str):
            return None
        return request.to_function_approval_response(approved)
