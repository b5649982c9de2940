"""What the tests of workflows share."""

from agent_framework import Agent, WorkflowBuilder, WorkflowContext, executor, workflow

from maf_audit import Rules
from maf_audit.testing import ScriptedClient, call

UP_TO_100 = Rules(
    "default: allow\nrules: [{id: cap, tools: pay, when: arguments.amount > 100, decision: deny}]"
)


async def run(bank, flow, *message, **options):
    running = flow.run(*message, stream=bank.streamed, **options)
    return await (running.get_final_response() if bank.streamed else running)


def payer(bank, name, *amounts, governed=True):
    """An agent that pays each amount in a turn of its own."""
    client = ScriptedClient([call("pay", amount=amount) for amount in amounts])
    return Agent(client=client, name=name, tools=bank.tools, middleware=[bank.governance] * governed)


def graph(bank, **options):
    """One step, which pays what the workflow is sent."""

    @executor(id="step")
    async def step(amount: int, context: WorkflowContext) -> None:
        await bank.tools[0].invoke(amount=amount)

    return WorkflowBuilder(start_executor=step, **options).build()


def functional(bank):
    @workflow
    async def pays(amount: int) -> None:
        await bank.tools[0].invoke(amount=amount)

    return pays.build()


def users(bank, event="tool.started"):
    return [data.get("host", {}).get("user") for data in bank.data(event)]
