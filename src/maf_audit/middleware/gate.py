"""The last step before a tool. Each try of a call ends here in one way: refused, denied, paused or run."""

import json
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from agent_framework import Content, FunctionInvocationContext
from pydantic_core import to_json

from maf_audit.evidence.approval import REFUSALS, UNKNOWN_TENANT, pending_key
from maf_audit.evidence.digest import detach
from maf_audit.evidence.record import Record, RequestKind
from maf_audit.log.transaction import Transaction
from maf_audit.middleware.arguments import Arguments, as_dict
from maf_audit.middleware.call import Call
from maf_audit.middleware.evaluation import Evaluation
from maf_audit.middleware.execution import Execution
from maf_audit.middleware.requests import Request, own_request
from maf_audit.middleware.spending import Claim
from maf_audit.policy.judge import Ruling
from maf_audit.telemetry.live import Step

logger = logging.getLogger("maf_audit")

MAX_ROUNDS = 3
"""How often one call may be put to an approver. Middleware could change its arguments for ever."""


class Gate:
    def __init__(self, call: Call, asked: Arguments, prepared: object, *, resumed: bool) -> None:
        """`prepared` is the object in which MAF put the arguments. A `resumed` call comes with an answer."""
        self.call = call
        self.resumed = resumed
        self.attempts = 0
        self.recorded = False
        """Whether the last try has left a record."""
        self.request: Content | None = None
        self.execution = Execution(call, prepared)
        self._asked = asked

    async def enter(
        self, context: FunctionInvocationContext, call_next: Callable[[], Awaitable[None]]
    ) -> None:
        if self.request:  # a retry of a call that is waiting
            context.result = self.request
            return
        run = self.call.run
        self.attempts += 1
        self.recorded = False
        run.admit()
        step = run.step(nested=True)
        claim = await self._claim() if self.resumed else None
        evaluation = Evaluation(self.call, self._asked, as_dict(context.arguments), self.attempts)
        if claim and (reason := claim.refusal()):
            context.result = self._refuse(step, evaluation, claim, reason)
            return
        if claim:
            run.resume(claim.pending)
            evaluation.recall_original()

        async with run.judging:
            with step.active():
                await evaluation.decide()
            verdict, asks = self._weigh(evaluation, claim)
            if verdict == "run":
                run.counters = run.counters.with_call(self.call.name or "")
            elif verdict == "deny":
                run.counters = run.counters.with_denial()

        if verdict == "run":
            refusal = await self.execution.start(
                step, evaluation, claim, partial(setattr, self, "recorded", True)
            )
            if refusal is None:
                await self.execution.run(step, evaluation, context, call_next)
                return
            run.counters = run.counters.with_call(self.call.name or "", -1)
            verdict = refusal
        if verdict == "deny":
            context.result = self._deny(step, evaluation, claim)
        elif asks:
            context.result = await self._ask(step, evaluation, claim, asks)
        else:
            assert claim is not None
            context.result = self._refuse(step, evaluation, claim, verdict)

    async def _claim(self) -> Claim | None:
        call = self.call
        key = pending_key(call.content.id)
        pending = await call.run.commit(lambda txn: txn.pending(key)) if call.content.id else None
        if pending and pending.state == "ambiguous":
            call.mark_reused()
        if pending is None or pending.state == "ambiguous":
            return None
        call.use_salt(pending.request.data.salt_id or "")
        return Claim(call, pending)

    def _weigh(self, evaluation: Evaluation, claim: Claim | None) -> tuple[str, RequestKind | None]:
        """`run`, `deny`, a refusal, or `ask` with the kind of request."""
        assert evaluation.ruling is not None
        outcome = evaluation.ruling.decision.outcome if evaluation.binds else "allow"
        if outcome == "deny":
            return "deny", None
        policy_asks = outcome == "require_approval"
        if claim and _covers(claim, evaluation, policy_asks):
            return "approver_required" if claim.lacks_approver(policy_asks=policy_asks) else "run", None
        if not (policy_asks or self.resumed):
            return "run", None
        if obstacle := self._obstacle(evaluation, claim):
            evaluation.overrule(Ruling.denial("approval", f"The call needs an approval, but {obstacle}"))
            return "deny", None
        first = not self.resumed or (claim is not None and claim.pending.kind == "held")
        return "ask", "policy" if first else "asked_again"

    def _obstacle(self, evaluation: Evaluation, claim: Claim | None) -> str | None:
        run = self.call.run
        if not run.has_session:
            return "a run with no session cannot be resumed. Pass session= to agent.run"
        if run.in_tool:
            return "an agent that runs as a tool cannot be resumed"
        if run.tenant == UNKNOWN_TENANT:
            return REFUSALS["unknown_tenant"]
        if claim and claim.pending.round >= MAX_ROUNDS:
            return "its arguments change each time it is approved"
        try:
            for arguments in (evaluation.judged, evaluation.enforced):
                shown = Arguments.of(self.call.tool, json.loads(to_json(arguments.given)))
                if self.call.identity(shown.final) != self.call.identity(arguments.final):
                    raise ValueError
        except ValueError:
            return "JSON cannot show its arguments exactly"
        return None

    def _deny(self, step: Step, evaluation: Evaluation, claim: Claim | None) -> str:
        assert evaluation.ruling is not None
        facts = evaluation.facts(approval=claim and claim.pending.reference())
        record = step.record("tool.denied", facts, claim.pending.links if claim else ())

        def close_request(txn: Transaction) -> None:
            if claim and not isinstance(pending := claim.current(txn), str):
                txn.put(pending.moved("denied"))

        self.call.run.append(record, close_request)
        self.recorded = True
        step.end(record)
        return f"Denied by policy, and not run: {evaluation.ruling.decision.reason or 'no reason was given'}"

    def _refuse(self, step: Step, evaluation: Evaluation, claim: Claim, reason: str) -> str:
        if reason == "approver_required":
            logger.warning("An approval was refused: %s", REFUSALS[reason])
        facts = evaluation.facts(decision=None, approval=claim.pending.reference(), reason=reason)
        self.call.run.note("approval.refused", facts, claim.pending.links, step)
        self.recorded = True
        return f"Not run: {REFUSALS[reason]}."

    async def _ask(
        self, step: Step, evaluation: Evaluation, claim: Claim | None, kind: RequestKind
    ) -> Content | str:
        call, judged, enforced = self.call, evaluation.judged, evaluation.enforced
        arguments = call.content.arguments if enforced is self._asked else to_json(enforced.given).decode()
        original = None if enforced is judged else to_json(judged.given).decode()
        content = own_request(call, detach(arguments), original, again=self.resumed)
        assert content.function_call is not None
        request = Request(call, content.function_call, content.id, kind, evaluation.facts(), step)

        def work(txn: Transaction) -> Record | str:
            if claim is None:
                return "taken" if txn.pending(pending_key(content.id)) else request.write(txn)
            pending = claim.current(txn)
            return pending if isinstance(pending, str) else request._replace(replaces=pending).write(txn)

        outcome = await call.run.commit(work)
        if isinstance(outcome, Record):
            step.end(outcome)
            self.recorded, self.request = True, content
            return content
        if claim:
            return self._refuse(step, evaluation, claim, outcome)
        call.mark_reused()  # so the next request has a new ID of our own
        return await self._ask(step, evaluation, claim, kind)


def _covers(claim: Claim, evaluation: Evaluation, policy_asks: bool) -> bool:
    """Whether the request was for the action that would now run."""
    if claim.pending.kind == "held":  # nobody saw it, so no change to it needs anybody's consent
        return not policy_asks
    correlation = claim.pending.request.data.correlation
    return correlation is not None and correlation.enforced_identity == evaluation.identity
