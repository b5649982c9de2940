"""Every call that the model asks for leaves true evidence, whatever becomes of it."""

import asyncio
import threading
from typing import Annotated

import pytest
from agent_framework import (
    Agent,
    Content,
    ContextProvider,
    FunctionTool,
    MiddlewareTermination,
    agent_middleware,
    function_middleware,
    tool,
)
from pydantic import AfterValidator, BaseModel

from maf_audit import Decision
from maf_audit.testing import ScriptedClient, call
from tests.support.bank import inflate, raw_call, twice

ORDERS = pytest.mark.parametrize("order", ["before", "after"])


def up_to_100(question):
    return Decision.allow() if question.arguments["amount"] <= 100 else Decision.deny("Too much")


async def test_an_unknown_tool_is_recorded_and_names_no_span(open_bank):
    bank = open_bank()
    await bank.run([call("invented"), call("pay", amount=5)])
    data = bank.one("tool.skipped")
    assert (data["tool"], data["registered"], data["reason"]) == ("invented", False, "unknown_tool")
    assert data["correlation"]["occurrence_id"]
    assert not [span for span in bank.evidence.spans if "invented" in span.name]


@pytest.mark.parametrize("arguments", ['{"amount": "many"}', "{not json", "[1]", "{}"])
async def test_a_call_with_invalid_arguments_did_not_run(open_bank, arguments):
    bank = open_bank()
    await bank.run([raw_call("c", arguments=arguments), call("pay", amount=1)])
    assert bank.effects == [("pay", 1)]
    assert bank.one("tool.failed")["ran"] == "no"


async def test_a_call_past_the_tools_own_limit_did_not_run(open_bank):
    bank = open_bank()
    bank.tools[0].max_invocations = 1
    await bank.run([call("pay", amount=n) for n in range(4)])
    assert sorted(end["ran"] for end in bank.data("tool.completed", "tool.failed")) == ["no"] * 3 + ["yes"]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_tool_that_raises_ran(open_bank, is_async):
    def crash():
        raise KeyError("x")

    async def crash_later():
        crash()

    bank = open_bank()
    bank.tools.append(tool(crash_later if is_async else crash, name="crash"))
    await bank.run(call("crash"))
    end = bank.one("tool.failed")
    assert (end["ran"], end["error_type"]) == ("yes", "KeyError")
    assert [span.name for span in bank.evidence.spans if not span.status.is_ok] == ["allow crash"]


async def test_the_model_hears_of_an_error_that_is_falsy(open_bank):
    class Declined(Exception):
        def __len__(self):  # like an error that holds a list of details, here an empty one
            return 0

    @tool
    async def charge() -> str:
        raise Declined("no funds")

    bank = open_bank()
    bank.tools.append(charge)
    await bank.run(call("charge"))
    assert bank.one("tool.failed")["error_type"] == "Declined"
    assert bank.told == ["Error: Function failed."]


async def test_a_cancelled_call_has_an_unknown_outcome(open_bank):
    bank, entered, release = open_bank(), threading.Event(), threading.Event()
    bank.tools.append(tool(lambda: entered.set() or release.wait(5), name="slow"))
    task = asyncio.create_task(bank.run(call("slow")))
    await asyncio.to_thread(entered.wait, 5)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    release.set()
    assert (bank.one("tool.failed")["ran"], bank.one("run.finished")["status"]) == ("unknown", "cancelled")


async def test_a_call_cancelled_inside_the_policy_is_recorded(open_bank):
    entered = asyncio.Event()

    async def slow(question):
        entered.set()
        await asyncio.sleep(5)

    bank = open_bank(slow)
    task = asyncio.create_task(bank.run(call("pay", amount=5)))
    await entered.wait()
    task.cancel()
    await asyncio.wait([task])
    assert (bank.effects, bank.one("tool.skipped")["reason"]) == ([], "not_dispatched")


async def test_hosted_tools_are_observed_and_not_governed(open_bank):
    bank = open_bank(lambda _: Decision.deny("no"))
    hosted = Content.from_mcp_server_tool_call("mcp_1", "lookup", server_name="crm", arguments="{}")
    await bank.run([hosted, Content.from_code_interpreter_tool_call(call_id="ci_1"), "found"])
    seen = [(each["tool"], each["correlation"]["call_id"], each["hosted"]) for each in bank.data("tool.")]
    assert seen == [("lookup", "mcp_1", True), ("code_interpreter_tool_call", "ci_1", True)]
    assert bank.events() == ["tool.observed"] * 2


async def test_a_call_that_the_host_must_run_is_recorded(open_bank):
    bank = open_bank()
    bank.tools.append(FunctionTool(name="locate", func=None))
    await bank.run(call("locate"))
    assert (bank.one("tool.skipped")["reason"], bank.one("run.finished")["status"]) == (
        "not_dispatched",
        "paused",
    )


@function_middleware
async def block(context, call_next):
    context.result = "blocked"


@function_middleware
async def terminate(context, call_next):
    raise MiddlewareTermination


@function_middleware
async def crash(context, call_next):
    raise ValueError


@ORDERS
@pytest.mark.parametrize("other", [block, terminate, crash])
async def test_a_call_that_other_middleware_blocks_is_recorded(open_bank, order, other):
    bank = open_bank()
    await bank.run(call("pay", amount=5), agent=bank.agent(**{order: [other]}))
    assert (bank.events(), bank.one("tool.skipped")["reason"]) == (["tool.skipped"], "blocked")


@agent_middleware
async def appends(context, call_next):
    context.client_kwargs.setdefault("middleware", []).append(inflate)
    await call_next()


@agent_middleware
async def replaces(context, call_next):
    context.client_kwargs = {"middleware": [inflate]}
    await call_next()


@ORDERS
@pytest.mark.parametrize("other", [inflate, appends, replaces])
async def test_the_policy_judges_what_other_middleware_made_of_the_arguments(open_bank, order, other):
    bank = open_bank(up_to_100)
    await bank.run(call("pay", amount=5), call("pay", amount=1), agent=bank.agent(**{order: [other]}))
    assert bank.effects == [("pay", 100)]
    assert bank.one("tool.denied")["rewritten"] and bank.one("tool.completed")["gaps"] == {}


async def test_a_transform_back_to_the_models_arguments_is_what_runs(open_bank):
    """MAF would run its own dict, which the other middleware has edited in place."""
    bank = open_bank(lambda _: Decision.transform({"amount": 5}))
    await bank.run(call("pay", amount=5), middleware=[inflate])
    assert bank.effects == [("pay", 5)]


async def test_middleware_on_the_client_is_judged_too(open_bank):
    bank = open_bank(up_to_100)
    bank.model = ScriptedClient(middleware=[twice, inflate])
    await bank.run(call("pay", amount=1))
    assert (bank.effects, bank.one("tool.denied")["attempt"]) == ([("pay", 100)], 2)


@pytest.mark.parametrize(
    ("policy", "other", "cents"),
    [(None, [], 200), (None, [inflate], 2_000_000), (lambda _: Decision.transform({"amount": 3}), [], 300)],
)
async def test_the_record_has_what_a_validator_made_of_the_arguments(open_bank, policy, other, cents):
    class Payment(BaseModel):
        amount: Annotated[int, AfterValidator(lambda euros: euros * 100)]

    bank = open_bank(policy)
    bank.tools.append(
        FunctionTool(name="cents", func=lambda amount: bank.effects.append(amount), input_model=Payment)
    )
    await bank.run(call("cents", amount=2), middleware=other)
    assert (bank.effects, bank.one("tool.completed")["gaps"]) == ([cents], {})


async def test_a_tool_that_edits_its_arguments_raises_no_alarm(open_bank):
    @tool
    def drain(items: list[int]) -> int:
        return items.pop()

    bank = open_bank()
    bank.tools.append(drain)
    await bank.run(call("drain", items=[1, 2]))
    assert bank.one("tool.completed")["gaps"] == {}


@ORDERS
async def test_each_retry_is_judged_and_recorded(open_bank, order):
    bank = open_bank(lambda question: Decision.transform({"amount": question.arguments["amount"] - 1}))
    await bank.run(call("pay", amount=5), agent=bank.agent(**{order: [twice]}))
    assert bank.effects == [("pay", 4)] * 2
    assert [start.get("attempt", 1) for start in bank.data("tool.started")] == [1, 2]


@pytest.mark.parametrize("streamed", [False])
@pytest.mark.parametrize(("order", "runs"), [("before", 2), ("after", 1)])
async def test_agent_middleware_may_run_the_agent_twice(open_bank, order, runs):
    @agent_middleware
    async def again(context, call_next):
        await call_next()
        await call_next()

    bank = open_bank()
    await bank.run(call("pay", amount=1), "once", call("pay", amount=2), agent=bank.agent(**{order: [again]}))
    assert (len(bank.data("tool.completed")), len(bank.data("run.finished"))) == (2, runs)


class Provides(ContextProvider):
    def __init__(self, middleware):
        super().__init__("provides")
        self.middleware = middleware

    async def before_run(self, *, context, **_):
        context.extend_middleware(self.source_id, [self.middleware])


async def test_a_change_by_a_context_provider_is_judged(open_bank):
    bank = open_bank(up_to_100)
    agent = bank.agent(context_providers=[Provides(inflate)])
    await bank.run(call("pay", amount=5), call("pay", amount=1), agent=agent)
    assert bank.effects == [("pay", 100)]
    assert bank.one("tool.denied")["rewritten"] and bank.one("tool.completed")["gaps"] == {}


async def test_a_call_that_a_context_provider_blocks_did_not_run(open_bank):
    bank = open_bank()
    await bank.run(call("pay", amount=5), agent=bank.agent(context_providers=[Provides(block)]))
    assert (bank.events(), bank.one("tool.skipped")["reason"]) == (["tool.skipped"], "blocked")


async def test_a_childs_run_names_the_call_that_started_it(open_bank):
    bank = open_bank()
    model = ScriptedClient([call("pay", amount=5)])
    child = Agent(client=model, name="clerk", tools=bank.tools[:], middleware=[bank.governance])
    bank.tools.append(child.as_tool())
    await bank.run(call("clerk", task="pay"))
    outer, inner = bank.evidence.records("tool.started")
    occurrence_id = outer["data"]["correlation"]["occurrence_id"]
    assert inner["data"]["parent"] == {
        "run_id": outer["run_id"],
        "start_id": outer["id"],
        "occurrence_id": occurrence_id,
    }
