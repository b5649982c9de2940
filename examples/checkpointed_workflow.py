"""A workflow that pauses at a checkpoint, is answered, and is resumed by later processes.

python examples/checkpointed_workflow.py start
python examples/checkpointed_workflow.py approve    # or reject
python examples/checkpointed_workflow.py resume     # pays
python examples/checkpointed_workflow.py resume     # the same checkpoint again: pays nothing
maf-audit list
"""

import argparse
import asyncio
import json
from pathlib import Path

from agent_framework import Agent, Content, FileCheckpointStorage, Workflow, WorkflowBuilder

from maf_audit import Governance, Rules
from maf_audit.testing import ScriptedClient, call

FOLDER = Path(".maf-audit", "workflow")
JOB = FOLDER / "job.json"


def refund(order: str, amount: int) -> str:
    print(f"Refunded {amount} on order {order}")
    return "Refunded"


def build(governance: Governance, storage: FileCheckpointStorage, *script: Content) -> Workflow:
    clerk = Agent(client=ScriptedClient(script), name="clerk", tools=[refund], middleware=[governance])
    return WorkflowBuilder(name="refunds", start_executor=clerk, checkpoint_storage=storage).build()


async def main(step: str, stream: bool) -> None:
    async def run(workflow: Workflow, *message: str, **options):
        running = workflow.run(*message, stream=stream, **options)
        return await (running.get_final_response() if stream else running)

    storage = FileCheckpointStorage(FOLDER / "checkpoints")
    with Governance(Rules.load(Path(__file__).with_name("policy.yaml"))) as governance:
        if step == "start":
            workflow = build(governance, storage, call("refund", order="9", amount=900))
            with governance.scope(workflow_id="refund-9"):
                [event] = (await run(workflow, "Refund order 9")).get_request_info_events()
            checkpoint = await storage.get_latest(workflow_name="refunds")
            job = {"checkpoint_id": checkpoint.checkpoint_id, "request": event.data.to_dict()}
            JOB.write_text(json.dumps(job))
            return

        job = json.loads(JOB.read_text())
        request = Content.from_dict(job["request"])
        if step == "resume":
            # The answer that counts is in the log, so a plain response is enough to wake the workflow.
            responses = {request.id: request.to_function_approval_response(True)}
            # MAF tells middleware neither of these IDs.
            with governance.scope(workflow_id="refund-9", checkpoint_id=job["checkpoint_id"]):
                await run(build(governance, storage), responses=responses, checkpoint_id=job["checkpoint_id"])
        else:
            answer = governance.approve if step == "approve" else governance.reject
            await answer(request, approver="reviewer@example.com")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("step", choices=["start", "approve", "reject", "resume"])
    parser.add_argument("--stream", action="store_true")
    asyncio.run(main(**vars(parser.parse_args())))
