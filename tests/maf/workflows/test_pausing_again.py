"""A workflow shows a request again if the answer to it did not count."""

import pytest
from agent_framework import InMemoryCheckpointStorage, Message, WorkflowBuilder, WorkflowExecutor

from maf_audit.testing import call
from tests.support.bank import review_all, yes


@pytest.mark.parametrize("how", ["same instance", "checkpoint", "nested"])
async def test_a_refused_yes_is_asked_again_and_a_grant_then_runs_it(open_bank, streamed, how):
    bank, storage = open_bank(review_all), InMemoryCheckpointStorage()
    bank.model.turns.append(call("pay", amount=5))
    start = bank.agent(name="clerk")
    if how == "nested":
        start = WorkflowExecutor(
            WorkflowBuilder(start_executor=start).build(), "inner", propagate_request=True
        )
    workflow = WorkflowBuilder(name="pay", start_executor=start, checkpoint_storage=storage).build()

    async def requests(*message, **options):
        if how == "checkpoint" and not message:
            options["checkpoint_id"] = (await storage.get_latest(workflow_name="pay")).checkpoint_id
        running = workflow.run(*message, stream=streamed, **options)
        events = [each async for each in running] if streamed else await running
        return [each.data for each in events if each.type == "request_info"]

    [request] = await requests("go")
    responses = {request.id: yes(request)}
    [again] = await requests(responses=responses)
    assert (again.id, list(responses), bank.effects) == (request.id, [request.id], [])
    assert await requests(responses={again.id: await bank.approve(again)}) == []
    assert bank.effects == [("pay", 5)]


async def test_so_does_a_workflow_that_poses_as_an_agent(open_bank):
    bank = open_bank(review_all)
    bank.session = None  # the workflow holds the conversation
    agent = WorkflowBuilder(start_executor=bank.agent(name="clerk")).build().as_agent()
    request = await bank.ask(call("pay", amount=5), agent=agent)
    again = await bank.ask(message=Message("user", [yes(request)]), agent=agent)
    await bank.send(await bank.approve(again), agent=agent)
    assert bank.effects == [("pay", 5)]
