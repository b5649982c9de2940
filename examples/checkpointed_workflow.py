"""A workflow that pauses at a checkpoint, is answered, and is resumed by later processes.

python examples/checkpointed_workflow.py start
python examples/checkpointed_workflow.py approve    # or reject
python examples/checkpointed_workflow.py resume     # pays
python examples/checkpointed_workflow.py resume     # finds nothing more to do
maf-audit list
"""

import argparse
import asyncio
from pathlib import Path

from agent_framework import Agent, Content, FileCheckpointStorage, Workflow, WorkflowBuilder

from maf_audit import Governance, Rules
from maf_audit.testing import ScriptedClient, call


def refund(order: str, amount: int) -> str:
    print(f"Refunded {amount} on order {order}")
    return "Refunded"


def build(governance: Governance, storage: FileCheckpointStorage, *script: Content) -> Workflow:
    clerk = Agent(client=ScriptedClient(script), name="clerk", tools=[refund], middleware=[governance])
    # The name is this instance's own, so that it finds its checkpoints.
    return WorkflowBuilder(name="refund-9", start_executor=clerk, checkpoint_storage=storage).build()


async def main(step: str, stream: bool) -> None:
    async def run(workflow: Workflow, *message: str, **options):
        running = workflow.run(*message, stream=stream, **options)
        return await (running.get_final_response() if stream else running)

    storage = FileCheckpointStorage(".maf-audit/checkpoints")
    with Governance(Rules.load(Path(__file__).with_name("policy.yaml")), inbox=True) as governance:
        if step == "start":
            workflow = build(governance, storage, call("refund", order="9", amount=900))
            with governance.scope(workflow_id="refund-9"):
                await run(workflow, "Refund order 9")
        elif step == "resume":
            for request in await governance.requests(state="answered"):
                checkpoint = await storage.get_latest(workflow_name=request.workflow_id)
                if responses := await governance.answers(checkpoint):
                    # MAF tells middleware neither of these IDs.
                    ids = {"checkpoint_id": checkpoint.checkpoint_id}
                    with governance.scope(workflow_id=request.workflow_id, **ids):
                        await run(build(governance, storage), responses=responses, **ids)
        else:
            answer = governance.approve if step == "approve" else governance.reject
            for request in await governance.requests():
                await answer(request.id, approver="reviewer@example.com")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("step", choices=["start", "approve", "reject", "resume"])
    parser.add_argument("--stream", action="store_true")
    asyncio.run(main(**vars(parser.parse_args())))
