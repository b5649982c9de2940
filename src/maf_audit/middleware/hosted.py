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
    """Spend each approval that is on its way to the provider, or keep it from getting there.

    MAF sends every approval in `messages`, however old, and without the link to the call that used it.
    """
    contents = [content for message in messages for content in message.contents]
    new = {id(answer) for answer in fresh(messages)}
    requests = {each.id: each for each in contents if each.type == "function_approval_request"}
    for answer in contents:
        call = answer.function_call if answer.type == "function_approval_response" else None
        if not (call and call.hosted and answer.approved):
            continue
        if id(answer) not in new and answer.id in requests and await _is_history(run, answer.id):
            _replace(messages, answer, [])
            _replace(messages, requests[answer.id], [])
            continue
        answers.claim(answer.id)
        if reason := await _spend(Call(run, call, None), answer.id):
            # A provider takes no further turn while its request has no answer.
            no = Content.from_function_approval_response(False, str(answer.id), call)
            _replace(
                messages, answer, [no, Content.from_text(f"An approval was refused: {REFUSALS[reason]}.")]
            )


def _replace(messages: Sequence[Message], old: Content, new: list[Content]) -> None:
    for message in messages:  # the loop's own copies, which its later turns use too
        message.contents = [each for kept in message.contents for each in (new if kept is old else [kept])]


async def _is_history(run: Run, request_id: object) -> bool:
    """Whether the approval has been passed on, or dates from before the plugin was enabled."""
    pending = await run.commit(lambda txn: txn.pending(pending_key(request_id)))
    return pending is None or pending.state == "spent"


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
