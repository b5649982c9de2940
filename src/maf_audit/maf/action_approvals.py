"""A declarative action's own `requireApproval`. Its request is in the log, like that of an agent's tool.

So its yes is good for the arguments that were shown, and for one execution, whichever checkpoint brings it.
"""

import dataclasses
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from maf_audit.evidence.events import Event
from maf_audit.gate import host, new_requests, requests, workflow
from maf_audit.maf import invocation, sent_answers, steps, undocumented
from maf_audit.maf.position import Position, at, position
from maf_audit.state.approvals import rows
from maf_audit.state.approvals.answering import offer_answer
from maf_audit.state.approvals.refusals import Refusal
from maf_audit.state.approvals.request import Request
from maf_audit.state.approvals.table import State
from maf_audit.state.commit import Attempt, commit

Handler = Callable[[Any, Any], Awaitable[None]]
"""Takes a response and the step's context."""


async def request_info(original: Callable[..., Any], context: Any, args: Any, kwargs: Any) -> None:
    """Stands in for `WorkflowContext.request_info`. The request is on record before anyone sees it."""
    asked = args[0] if args else kwargs.get("request_data")
    here = _where_judged()
    if here and undocumented.is_action_request(asked):
        draft = await _draft(here, asked, context)
        if draft:
            await new_requests.record(here.run, [draft])
    await original(*args, **kwargs)


def find_handler(original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Handler | None:
    """Stands in for the method that finds a step's handler for the response to its request."""
    handler: Handler | None = original(*args, **kwargs)
    asked = args[0] if args else kwargs.get("request")
    if handler and undocumented.is_action_request(asked):
        return partial(_handle, handler, asked)
    return handler


async def _handle(handler: Handler, asked: Any, response: Any, context: Any) -> None:
    here = _where_judged()
    request = None
    if here:
        request = await requests.load_for_use(here.run, asked.request_id)
    is_enforced_yes = here and here.run.services.settings.enforcing and response.approved is True
    if here and request:
        await _answer(here, request, handler, asked, response, context)
    elif is_enforced_yes and steps.asked_about(asked, context):
        await _ask_again(asked, response, context)
    else:
        await handler(response, context)


async def _answer(
    here: Position, request: Request, handler: Handler, asked: Any, response: Any, context: Any
) -> None:
    run, approved = here.run, response.approved is True
    caller = invocation.caller_without_agent(here)
    is_ours = not (request.is_pruned or request.refuses_tenant(caller.tenant))
    if is_ours:
        named = host.in_scope()
        if not named.approver and run.asserted:
            named = run.asserted
        of_workflow = workflow.running()
        if of_workflow:
            of_workflow.take_user_from_request(caller.going_on_from(request, run.keys))
        if named.approver and request.state is State.PENDING and sent_answers.has(asked.request_id, approved):
            draft = await _draft(here, asked, context)
            vote = named.plain_answer(asked.request_id, draft and draft.shown, approved=approved)
            await offer_answer(run, run.services.journal, vote)
        if not approved:
            await commit(run, partial(requests.reject_plainly, request=request))
    with at(here._replace(answered_request_id=asked.request_id)):
        await handler(response, context)
    if is_ours:
        await commit(run, partial(_close_unused, request=request))


def _where_judged() -> Position | None:
    here = position.get()
    is_only_observed = here and here.inside and not here.run.services.settings.inherit
    if is_only_observed:
        return None
    return here


async def _draft(here: Position, asked: Any, context: Any) -> new_requests.Draft | None:
    """None if the action has no function to call."""
    tool = steps.asked_about(asked, context)
    if tool is None:
        return None
    run = here.run
    proposed = await invocation.as_proposed(
        here._replace(answered_request_id=asked.request_id), tool, asked.arguments
    )
    shown = proposed.shown
    assert shown
    facts = run.unjudged(proposed.call, proposed.arguments)
    version = run.services.judge.version
    return new_requests.Draft(
        proposed.call, asked.request_id, "always_require", shown, facts, version, of_action=True
    )


async def _ask_again(asked: Any, response: Any, context: Any) -> None:
    """The log does not know the request, so it could not tell this yes from a copy."""
    again = dataclasses.replace(asked, request_id=str(uuid.uuid4()))
    await context.request_info(again, type(response), request_id=again.request_id)


async def _close_unused(attempt: Attempt, request: Request) -> None:
    """The workflow has gone on, so a later grant could never run."""
    current = await rows.read_again(attempt, request)
    if current and current.is_open:
        rows.move(attempt, current, Event.APPROVAL_VOIDED, current.facts(reason=Refusal.DROPPED))
