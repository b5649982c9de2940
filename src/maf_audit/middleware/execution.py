"""Running a call between its two records. No tool starts before the first is durable."""

from collections.abc import Awaitable, Callable
from functools import partial

from agent_framework import FunctionInvocationContext
from msgspec.structs import replace

from maf_audit.evidence.approval import pending_key
from maf_audit.evidence.digest import Undigestible, detach
from maf_audit.evidence.identity import Gap
from maf_audit.evidence.record import Facts, Parent, Record
from maf_audit.log.transaction import Transaction
from maf_audit.middleware import host
from maf_audit.middleware.arguments import as_dict
from maf_audit.middleware.call import Call
from maf_audit.middleware.evaluation import Evaluation
from maf_audit.middleware.ran import Probe
from maf_audit.middleware.run import AuditFailure, error_type
from maf_audit.middleware.spending import Claim, Spent
from maf_audit.telemetry.live import Step

_APPROVED_ARGUMENTS = "original_arguments_for_messages"
"""Where MAF looks for the arguments to compare with an approval, if middleware has expanded them."""


class Execution:
    def __init__(self, call: Call, prepared: object) -> None:
        self._call = call
        self._prepared = prepared
        self._start: Record | None = None
        self._held: object = None

    @property
    def released(self) -> bool:
        return self._start is not None

    async def start(
        self, step: Step, evaluation: Evaluation, claim: Claim | None, on_record: Callable[[], None]
    ) -> str | None:
        """Write the start record, and spend the approval with it. Returns the refusal, if there is one."""
        run, facts = self._call.run, evaluation.facts()
        tried: list[Record] = []

        def work(txn: Transaction) -> Spent | str:
            if claim:
                outcome = claim.spend(txn, step, "tool.started", facts)
            else:
                outcome = Spent(txn.append(step.record("tool.started", facts)), None)
            tried[:] = [] if isinstance(outcome, str) else [outcome.execution]
            return outcome

        if claim:
            claim.prepare()
        try:
            outcome = await run.commit(work)
        except BaseException as error:
            run.keep(partial(self._close_doubt, step, facts, tried, error_type(error), run.fault is not None))
            on_record()
            raise
        if isinstance(outcome, str):
            return outcome
        on_record()
        if claim:
            claim.end_grant(outcome)
        self._start = outcome.execution
        self._held = evaluation.asked.final if claim and claim.pending.kind == "held" else None
        return None

    async def run(
        self,
        step: Step,
        evaluation: Evaluation,
        context: FunctionInvocationContext,
        call_next: Callable[[], Awaitable[None]],
    ) -> None:
        call, run, start = self._call, self._call.run, self._start
        assert start is not None and call.tool is not None
        arrived = detach(as_dict(context.arguments)) if evaluation.transformed else None
        handed = self._hand_over(context, evaluation)
        probe, failure = Probe(call.tool, context), None
        run.released[pending_key(call.content.id)] = call.tool
        token = host.enclosing_call.set(Parent(run.id, start.id, call.occurrence_id))
        try:
            with step.active():
                await call_next()
        except BaseException as error:
            failure = error
            if isinstance(error, AuditFailure):  # a child's: its `tool_ran` is not the whole truth here
                raise run.fail(error) from None
            raise
        finally:
            host.enclosing_call.reset(token)
            facts = replace(
                start.data, start_id=start.id, ran=probe.ran(failure), error_type=error_type(failure)
            )
            if context.arguments is not handed and facts.ran != "no":
                facts = self._noting_change(facts, evaluation, as_dict(context.arguments))
            end = step.record("tool.failed" if failure else "tool.completed", facts, start.span.links)
            run.append(end)
            step.end(start, end)
            self._prepared, failure = context.arguments, None
            if arrived is not None:  # a retry must not have the transform applied twice
                context.arguments = arrived

    def _hand_over(self, context: FunctionInvocationContext, evaluation: Evaluation) -> object:
        arguments = evaluation.for_maf()
        # Given arguments equal to those it prepared, MAF runs its own dict, which middleware may have edited.
        if isinstance(self._prepared, dict):
            self._prepared.clear()
            self._prepared.update(arguments)
            arguments = self._prepared
        context.arguments = arguments
        if (
            self._held is not None
        ):  # or MAF would ask a person about a change to a call that needs no approval
            context.metadata.setdefault(_APPROVED_ARGUMENTS, self._held)
        return arguments

    def _noting_change(self, facts: Facts, evaluation: Evaluation, executed: dict[str, object]) -> Facts:
        try:
            identity = self._call.identity(executed)
        except Undigestible:
            identity = None
        if identity == evaluation.identity:
            return facts
        # A tool can edit a list or a dict that it was given, so their state now says little about its input.
        settled = not any(isinstance(value, dict | list | set) for value in executed.values())
        gaps = facts.gaps | {"arguments": Gap("changed_after_decision")}
        return replace(facts, executed_identity=identity if settled else None, gaps=gaps)

    @staticmethod
    def _close_doubt(
        step: Step, facts: Facts, tried: list[Record], error: str | None, fault: bool, txn: Transaction
    ) -> None:
        """Nobody waited for the start record, so the tool did not run. The record may have landed even so."""
        if tried and txn.has(tried[0].id):
            facts = replace(tried[0].data, start_id=tried[0].id, ran="no", error_type=error)
            txn.append(step.record("tool.failed", facts, tried[0].span.links))
        else:
            facts = replace(facts, decision=None, reason="audit_failure" if fault else "not_dispatched")
            txn.append(step.record("tool.skipped", facts))
