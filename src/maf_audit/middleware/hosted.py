"""Approvals of hosted tools. The provider runs the tool, so passing the approval on is what spends it."""

from collections.abc import Sequence
from functools import partial

from agent_framework import Content, Message
from msgspec.structs import replace

from maf_audit.evidence.approval import REFUSALS, Pending, pending_key
from maf_audit.evidence.identity import Gap
from maf_audit.evidence.record import Record
from maf_audit.log.transaction import Transaction
from maf_audit.middleware.answers import Answers, fresh
from maf_audit.middleware.call import Call
from maf_audit.middleware.requests import Request
from maf_audit.middleware.run import Run
from maf_audit.middleware.spending import Claim, Spent


async def forward(run: Run, answers: Answers, messages: Sequence[Message]) -> None:
    """Spend each approval that is on its way to the provider, or take it out of `messages`."""
    for answer in fresh(messages):
        if answer.approved is True and answer.function_call and answer.function_call.hosted:
            answers.claim(answer.id)
            if reason := await _spend(Call(run, answer.function_call, None), answer.id):
                notice = Content.from_text(f"An approval was not passed on: {REFUSALS[reason]}.")
                for message in messages:  # the loop's own copies, which its later turns use too
                    message.contents = [notice if each is answer else each for each in message.contents]


async def _spend(call: Call, request_id: object) -> str | None:
    """Returns the refusal, if there is one."""
    run, key = call.run, pending_key(request_id)
    step = run.step()
    pending = await run.commit(lambda txn: txn.pending(key)) or await _adopt(call, request_id)
    if pending is None:
        run.note("approval.refused", call.as_asked(reason="unknown"), step=step)
        return "unknown"
    call.use_salt(pending.request.data.salt_id or "")
    claim, facts = Claim(call, pending), call.as_asked()
    outcome: Spent | str | None = claim.refusal() or ("approver_required" if claim.lacks_approver() else None)
    if outcome is None:
        claim.prepare()
        outcome = await run.commit(partial(claim.spend, step=step, event="approval.forwarded", facts=facts))
    if isinstance(outcome, str):
        run.note(
            "approval.refused",
            replace(facts, approval=pending.reference(), reason=outcome),
            pending.links,
            step,
        )
        return outcome
    run.released[key] = None
    claim.end_grant(outcome)
    step.end(outcome.execution)
    return None


async def _adopt(call: Call, request_id: object) -> Pending | None:
    """A request from before the plugin was enabled. Only the provider could ask it again."""
    request, key = Request.by_framework(call, request_id, "hosted"), pending_key(request_id)
    request.facts.gaps["request"] = Gap("not_seen")

    def work(txn: Transaction) -> tuple[Record | None, Pending | None]:
        return None if txn.pending(key) else request.write(txn), txn.pending(key)

    record, pending = await call.run.commit(work)
    if record:
        request.step.end(record)
    return pending
