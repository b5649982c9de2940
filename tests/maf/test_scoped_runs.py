"""A run is for the scope in which it was called, and a scope ends with its block."""

import asyncio
from contextlib import aclosing

import pytest
from agent_framework import BaseAgent, ResponseStream, WorkflowBuilder, workflow

from maf_audit import Decision
from maf_audit.testing import call

pytestmark = pytest.mark.filterwarnings("ignore:.*is experimental")


@pytest.fixture
def bank(open_bank):
    return open_bank(lambda asked: Decision.allow(rule=f"{asked.tenant}/{asked.user}/{''.join(asked.facts)}"))


def seen(bank):
    """The tenant, the user and the facts that the policy saw for each call."""
    return [start["decision"]["rule"] for start in bank.data("tool.started")]


def begin(bank, runner=None):
    bank.model.turns.extend([call("pay", amount=5), "paid"])
    return (runner or bank.agent()).run("go", stream=bank.streamed)


async def finish(run):
    await (run.get_final_response() if isinstance(run, ResponseStream) else run)


def graph(bank):
    return WorkflowBuilder(start_executor=bank.agent(name="clerk")).build()


def functional(bank):
    @workflow
    async def steps(task: str) -> str:
        return (await bank.agent().run(task)).text

    return steps.build()


RUNNERS = {
    "agent": lambda bank: bank.agent(),
    "workflow": graph,
    "workflow as an agent": lambda bank: graph(bank).as_agent(name="front"),
    "functional workflow": functional,
}


@pytest.mark.parametrize("kind", RUNNERS)
async def test_a_run_that_is_read_after_the_block_keeps_its_scope(bank, kind):
    with bank.governance.scope(tenant="acme", user="anna", facts={"frozen": True}):
        run = begin(bank, RUNNERS[kind](bank))
    await finish(run)
    await finish(begin(bank))
    assert seen(bank) == ["acme/anna/frozen", "None/None/"]


@pytest.mark.parametrize(
    ("at_call", "at_reading", "expected"),
    [
        ({"user": "anna"}, {"user": "bob", "tenant": "other", "facts": {"admin": True}}, "None/anna/"),
        ({"tenant": "acme"}, {"user": "bob", "tenant": "other"}, "acme/None/"),
        ({"tenant": "acme"}, {"user": "bob"}, "acme/bob/"),
        ({}, {"user": "bob"}, "None/bob/"),
    ],
)
async def test_the_readers_scope_fills_in_unless_it_is_somebody_elses(bank, at_call, at_reading, expected):
    with bank.governance.scope(**at_call):
        run = begin(bank)
    with bank.governance.scope(**at_reading):
        await finish(run)
    assert seen(bank) == [expected]


@pytest.mark.parametrize("streamed", [True])
async def test_a_scope_that_a_stream_opens_lasts_across_its_pulls_and_stays_in_it(bank):
    class Router(BaseAgent):
        def run(self, messages=None, **_):
            async def updates():
                with bank.governance.scope(user="anna"):
                    yield "thinking"
                    await finish(begin(bank))

            return ResponseStream(updates())

    with bank.governance.scope(tenant="acme"):
        stream = Router().run("go")
    async for _ in stream:
        await finish(begin(bank))
    assert seen(bank) == ["None/None/", "acme/anna/"]


async def as_anna(bank):
    with bank.governance.scope(user="anna"):
        yield
        yield


async def test_a_generator_that_another_task_closes_raises_nothing_and_leaves_no_scope(bank):
    async def later():
        await closed.wait()
        await finish(begin(bank))

    closed, generator = asyncio.Event(), as_anna(bank)
    await anext(generator)
    begun_inside = asyncio.create_task(later())
    await asyncio.ensure_future(generator.aclose())  # as the event loop does after a bare `break`
    closed.set()
    await begun_inside
    await finish(begin(bank))
    assert seen(bank) == ["None/anna/", "None/None/"]


async def test_blocks_that_end_out_of_order_each_take_away_their_own_scope(bank):
    async with aclosing(as_anna(bank)) as generator:
        await anext(generator)
        with bank.governance.scope(tenant="acme"):
            await generator.aclose()
            await finish(begin(bank))
    await finish(begin(bank))
    assert seen(bank) == ["acme/None/", "None/None/"]
