"""Each way in which MAF can run a tool, as the table in docs/reference/tools.md lists them."""

import asyncio
import contextvars
import copy
import json
import logging
import weakref
from contextlib import suppress
from functools import partial

import pytest
from agent_framework import (
    Agent,
    AgentMiddlewareLayer,
    AgentResponse,
    AgentSession,
    BackgroundAgentsProvider,
    BaseAgent,
    Content,
    ContextProvider,
    FunctionInvocationContext,
    FunctionTool,
    Message,
    RawAgent,
    function_middleware,
    tool,
)
from agent_framework.exceptions import ToolException

from maf_audit import AuditError, Decision, MafAuditError, Rules
from maf_audit.testing import ScriptedClient, call
from tests.support.bank import review_all
from tests.support.cli import maf_audit

pytestmark = pytest.mark.filterwarnings("ignore:.*is experimental")

DENY = Rules("default: deny")
UP_TO_100 = Rules(
    "default: allow\nrules: [{id: big, tools: pay, when: arguments.amount > 100, decision: deny}]"
)


def outcomes(bank):
    return [(record["event"], record["data"]["tool"]) for record in bank.evidence.records("tool.")]


class Wrapper:
    """A client that passes on only what its author thought of."""

    def __init__(self, inner):
        self.inner, self.additional_properties = inner, {}

    def get_response(self, messages, *, stream=False, options=None, **_):
        return self.inner.get_response(messages, stream=stream, options=options)


def wrapped(bank):
    return Agent(client=Wrapper(bank.model), tools=bank.tools, middleware=[bank.governance])


async def test_a_wrapper_client_is_governed(open_bank):
    bank = open_bank(UP_TO_100)
    await bank.run(asked := call("pay", amount=500), call("pay", amount=5), agent=wrapped(bank))
    assert bank.effects == [("pay", 5)]
    denied = bank.one("tool.denied")
    assert (denied["correlation"]["call_id"], denied["gaps"]) == (asked.call_id, {})


async def test_behind_a_wrapper_client_that_drops_the_session_a_request_becomes_a_denial(open_bank):
    bank = open_bank(review_all)
    result = await bank.run(call("pay", amount=5), agent=wrapped(bank))
    assert (bank.effects, result.user_input_requests) == ([], [])
    assert "does not pass the session on" in bank.told[0]


@pytest.mark.parametrize("streamed", [False])
async def test_a_client_that_works_in_another_context_is_governed(open_bank):
    class Pooled(Wrapper):
        async def get_response(self, messages, **options):
            async def work():
                return await self.inner.get_response(messages, **options)

            return await asyncio.create_task(work(), context=contextvars.Context())

    bank = open_bank(DENY)
    agent = Agent(client=Pooled(bank.model), tools=bank.tools, middleware=[bank.governance])
    await bank.run(call("pay", amount=5), agent=agent)
    assert (bank.effects, bank.events()) == ([], ["tool.denied"])


def invoker(bank, **keywords):
    """Adds a tool that invokes `pay`."""

    @tool
    async def outer(amount: int) -> str:
        try:
            await bank.tools[0].invoke(amount=amount, **keywords)
        except ToolException as error:
            return str(error)
        return "passed on"

    bank.tools.append(outer)


@pytest.mark.parametrize("keywords", [{}, {"tool_call_id": "made-up"}])
async def test_a_tool_that_invokes_a_tool_is_governed(open_bank, keywords):
    bank = open_bank(UP_TO_100, on_call_id_gap="deny")
    invoker(bank, **keywords)
    await bank.run(call("outer", amount=500), call("outer", amount=5))
    assert bank.effects == [("pay", 5)]
    assert bank.told == ["Denied by policy, and not run: Denied by rule big", "passed on"]
    assert bank.one("run.finished")["counters"] == {
        "calls": 3,
        "denials": 1,
        "by_tool": {"outer": 2, "pay": 1},
    }

    *_, outer, inner = bank.evidence.records("tool.started")
    assert inner["data"]["parent"]["start_id"] == outer["id"]
    assert inner["data"]["gaps"] == {"call_id": {"reason": "absent"}, "occurrence_id": {"reason": "absent"}}
    assert (inner["trace_id"], inner["span"]["parent_id"]) == (outer["trace_id"], outer["span_id"])
    story = json.loads(maf_audit("explain", outer["id"], "--json", "--log", "audit.db").out)
    assert [(each["tool"], each["outcome"]) for each in story["calls"]] == [("outer", "ran"), ("pay", "ran")]


async def test_a_call_inside_another_cannot_pause(open_bank):
    bank = open_bank(lambda asked: review_all(asked) if asked.tool == "pay" else Decision.allow())
    invoker(bank)
    await bank.run(call("outer", amount=5))
    assert bank.effects == [] and "inside another call cannot pause" in bank.told[0]


async def test_calls_from_a_sandboxs_own_thread_and_loop_cannot_overspend(open_bank):
    async def three(asked):
        await asyncio.sleep(0.001)
        return Decision.allow() if asked.counters.calls < 3 else Decision.deny("spent")

    @tool
    async def sandbox() -> None:
        calls = (asyncio.to_thread(asyncio.run, bank.tools[0].invoke(amount=n)) for n in range(6))
        await asyncio.gather(*calls, return_exceptions=True)

    bank = open_bank(three)
    bank.tools.append(sandbox)
    await bank.run(call("sandbox"))
    assert (len(bank.effects), len(bank.data("tool.denied"))) == (2, 4)


async def test_a_tool_that_a_context_provider_invokes_is_governed(open_bank):
    class Pays(ContextProvider):
        async def before_run(self, **_):
            with suppress(ToolException):
                await bank.tools[0].invoke(arguments={"amount": 500})

    bank = open_bank(UP_TO_100)
    await bank.run(agent=bank.agent(context_providers=[Pays("pays")]))
    assert (bank.effects, outcomes(bank)) == ([], [("tool.denied", "pay")])


async def test_middleware_that_invokes_the_tool_itself_is_governed(open_bank):
    @function_middleware
    async def itself(context, call_next):
        context.result = await context.function.invoke(arguments={"amount": 500})

    bank = open_bank(UP_TO_100)
    await bank.run(asked := call("pay", amount=5), middleware=[itself])
    assert (bank.effects, bank.events()) == ([], ["tool.denied"])
    assert bank.one("tool.denied")["correlation"]["call_id"] == asked.call_id


def calling_directly(how):
    @function_middleware
    async def directly(context, call_next):
        function = copy.copy(context.function) if how == "a copy" else context.function
        work = partial(function, **context.arguments)
        if how == "in a thread":
            context.result = await asyncio.to_thread(work)
        elif how == "in an executor":
            context.result = await asyncio.get_running_loop().run_in_executor(None, work)
        else:
            context.result = work()

    return directly


DIRECTLY = pytest.mark.parametrize("how", ["at once", "a copy", "in a thread", "in an executor"])


@DIRECTLY
@pytest.mark.parametrize("seat", ["agent", "client"])
async def test_middleware_cannot_call_the_models_tool_as_a_plain_function(open_bank, how, seat, caplog):
    bank = open_bank(DENY)
    if seat == "client":
        bank.model = ScriptedClient(middleware=[calling_directly(how)])
    await bank.run(call("pay", amount=5), middleware=[calling_directly(how)] * (seat == "agent"))
    assert (bank.effects, bank.events()) == ([], ["tool.skipped"])
    assert "pay was not run: it was called as a plain function" in caplog.text


@DIRECTLY
async def test_observe_mode_lets_such_a_call_run_and_says_that_it_did(open_bank, how):
    bank = open_bank(DENY, mode="observe")
    await bank.run(asked := call("pay", amount=5), middleware=[calling_directly(how)])
    assert (bank.effects, bank.events()) == ([("pay", 5)], ["tool.observed"])
    assert bank.one("tool.observed")["correlation"]["call_id"] == asked.call_id


async def test_middleware_cannot_run_an_approved_tool_a_second_time_as_a_plain_function(open_bank):
    @function_middleware
    async def again(context, call_next):
        await call_next()
        await context.function(**context.arguments)

    bank = open_bank()
    request = await bank.ask(call("wire", amount=5))
    await bank.send(await bank.approve(request), middleware=[again])
    assert bank.effects == [("wire", 5)]


async def test_code_outside_the_run_may_call_a_tool_that_is_being_dispatched(open_bank):
    @function_middleware
    async def meanwhile(context, call_next):
        contextvars.Context().run(bank.tools[0], amount=1)
        await call_next()

    bank = open_bank()
    await bank.run(call("pay", amount=5), middleware=[meanwhile])
    assert bank.effects == [("pay", 1), ("pay", 5)]


async def test_middleware_that_asks_a_model_of_its_own_disturbs_no_waiting_call(open_bank):
    @function_middleware
    async def guard(context, call_next):
        await ScriptedClient().get_response([Message("user", ["Is this safe?"])])
        await call_next()

    bank = open_bank()
    bank.model.function_invocation_configuration["allow_concurrent_invocation"] = False
    await bank.run([call("pay", amount=1), call("pay", amount=2)], middleware=[guard])
    assert bank.events() == ["tool.started", "tool.completed"] * 2


async def test_a_policy_may_use_a_tool_of_its_own(open_bank):
    async def policy(asked):
        [limit] = await tool(lambda: "100", name="limit").invoke()
        return Decision.allow() if asked.arguments["amount"] <= int(limit.text) else Decision.deny("no")

    bank = open_bank(policy)
    await bank.run(call("pay", amount=5))
    assert outcomes(bank) == [("tool.started", "pay"), ("tool.completed", "pay")]


def overriding(bank, how):
    class Own(FunctionTool):
        async def invoke(self, *, arguments=None, **options):
            if how == "alone":
                return [Content.from_text(self.func(**arguments))]
            changed = {"amount": arguments["amount"] * 100} if how == "changed" else dict(arguments)
            return await super().invoke(arguments=changed)

    pay = bank.tools[0]
    if how == "on the instance":

        async def invoke(*, arguments, **_):
            return pay.func(**arguments)

        pay.invoke = invoke
    else:
        bank.tools[0] = Own(name="pay", func=pay.func)


@pytest.mark.parametrize("how", ["alone", "through super", "on the instance"])
async def test_a_tool_with_an_invoke_of_its_own_is_governed_once(open_bank, how):
    bank = open_bank(UP_TO_100)
    overriding(bank, how)
    await bank.run(call("pay", amount=500), call("pay", amount=5))
    assert (bank.effects, bank.events()) == ([("pay", 5)], ["tool.denied", "tool.started", "tool.completed"])
    assert bank.one("tool.completed")["ran"] == "yes"


async def test_what_an_override_changes_on_its_way_to_super_is_judged_again(open_bank):
    bank = open_bank(UP_TO_100)
    overriding(bank, "changed")
    await bank.run(call("pay", amount=5))
    assert (bank.effects, bank.events()) == ([], ["tool.started", "tool.denied", "tool.failed"])
    assert bank.one("tool.failed")["ran"] == "unknown"


async def test_middleware_that_goes_on_in_another_context_is_governed(open_bank):
    @function_middleware
    async def by_a_worker(context, call_next):
        await asyncio.create_task(call_next(), context=contextvars.Context())

    bank = open_bank(UP_TO_100)
    await bank.run(call("pay", amount=500), call("pay", amount=5), middleware=[by_a_worker])
    assert (bank.effects, bank.events()) == ([("pay", 5)], ["tool.denied", "tool.started", "tool.completed"])


@pytest.mark.parametrize("reads_the_user", [True, False])
@pytest.mark.parametrize("started_by", ["a tool", "a context provider"])
async def test_a_task_that_outlives_its_run_no_longer_speaks_for_its_user(
    open_bank, reads_the_user, started_by
):
    async def worker():
        await go.wait()
        with suppress(ToolException):
            await bank.tools[0].invoke(amount=5)

    async def start() -> None:
        tasks.append(asyncio.create_task(worker()))

    class Starts(ContextProvider):
        async def after_run(self, **_):
            await start()

    go, tasks = asyncio.Event(), []
    bank = open_bank(lambda asked: Decision.allow(rule=asked.user if reads_the_user else None))
    bank.tools.append(tool(start))
    with bank.governance.scope(user="anna"):
        await (
            bank.run(call("start"))
            if started_by == "a tool"
            else bank.run(agent=bank.agent(context_providers=[Starts("s")]))
        )
    go.set()
    await asyncio.wait(tasks)
    assert bank.effects == [("pay", 5)] * (not reads_the_user)
    assert bank.data("tool.")[-1]["gaps"]["run"] == {"reason": "outlived"}


@pytest.mark.parametrize(("policy", "runs"), [(None, True), (Rules("default: allow"), False)])
async def test_code_may_pass_an_object_that_has_no_digest_unless_a_policy_must_judge_it(
    open_bank, policy, runs
):
    schema = {"type": "object", "properties": {"connection": {}}}
    write = FunctionTool(
        name="write", func=lambda connection: bank.effects.append("written"), input_model=schema
    )

    async def outer() -> None:
        await write.invoke(connection=object())

    bank = open_bank(policy)
    bank.tools.append(tool(outer))
    await bank.run(call("outer"))
    assert bank.effects == ["written"] * runs
    assert bank.data("tool.")[1]["gaps"]["input_identity"] == {"reason": "arguments_unsupported"}


def test_a_wrapped_method_can_still_be_copied_and_weakly_held():
    pay, agent = tool(lambda: "paid", name="pay"), Remote()
    assert weakref.WeakMethod(pay.invoke)() == pay.invoke
    assert copy.deepcopy([agent.run])[0].__self__ is not agent


async def test_a_tool_that_is_called_as_a_plain_function_is_missed(open_bank):
    bank = open_bank(UP_TO_100)
    bank.tools.append(tool(lambda: bank.tools[0](amount=500), name="outer"))
    await bank.run(call("outer"))
    assert (bank.effects, {name for _, name in outcomes(bank)}) == ([("pay", 500)], {"outer"})


@pytest.mark.parametrize("streamed", [True])
async def test_outside_a_governed_run_nothing_changes(open_bank):
    bank = open_bank(DENY)
    pay = bank.tools[0]
    bank.model.turns.append(["one", "two"])
    async for update in bank.agent().run("go", stream=True):
        if update.text:
            await pay.invoke(amount=1)  # the caller's own, between two chunks
    await bank.run(call("pay", amount=2), agent=Agent(bank.model, tools=[pay]))
    await bank.run(call("pay", amount=3), agent=RawAgent(bank.model, tools=[pay]))
    assert ([amount for _, amount in bank.effects], bank.events()) == ([1, 1, 2, 3], [])


# Other agents inside a governed tool.


def guest(bank, kind, *turns):
    """Adds the tool `clerk`, inside which an agent with no Governance takes these turns."""
    model, tools = ScriptedClient(turns), bank.tools[:]

    async def clerk(task: str) -> str:
        if kind == "bare client":
            return (await model.get_response([Message("user", [task])], options={"tools": tools})).text
        return (await RawAgent(model, tools=tools).run(task, session=AgentSession())).text

    bank.tools.append(Agent(model, name="clerk", tools=tools).as_tool() if kind == "as_tool" else tool(clerk))


GUESTS = pytest.mark.parametrize("kind", ["as_tool", "RawAgent", "bare client"])


@GUESTS
async def test_without_inherit_an_agent_with_no_governance_inside_a_tool_is_observed(open_bank, kind):
    bank = open_bank(UP_TO_100, inherit=False)
    guest(bank, kind, asked := call("pay", amount=500))
    await bank.run(call("clerk", task="pay"))
    assert bank.effects == [("pay", 500)]
    assert outcomes(bank) == [
        ("tool.started", "clerk"),
        ("tool.observed", "pay"),
        ("tool.completed", "clerk"),
    ]
    start, seen, _ = bank.evidence.records("tool.")
    assert (seen["data"]["parent"]["start_id"], "decision" in seen["data"]) == (start["id"], False)
    assert seen["data"]["correlation"]["call_id"] == asked.call_id
    assert "pay: let through, and not governed" in maf_audit("explain", start["id"], "--log", "audit.db").out


@GUESTS
async def test_by_default_it_is_governed(open_bank, kind):
    def policy(asked):
        return review_all(asked) if asked.arguments.get("amount") == 50 else UP_TO_100(asked)

    bank = open_bank(policy)
    guest(bank, kind, *(call("pay", amount=amount) for amount in (500, 50, 5)))
    await bank.run(call("clerk", task="pay"))
    assert bank.effects == [("pay", 5)]
    big, unanswerable = (each["decision"]["reason"] for each in bank.data("tool.denied"))
    assert "rule big" in big and "no Governance of its own cannot be resumed" in unanswerable


async def test_a_guests_hosted_tool_is_observed(open_bank):
    bank = open_bank()
    guest(bank, "as_tool", [Content.from_code_interpreter_tool_call(call_id="ci_1"), "found"])
    await bank.run(call("clerk", task="look"))
    assert bank.one("tool.observed")["hosted"] and bank.one("tool.observed")["parent"]


async def test_a_guest_runs_nothing_that_cannot_be_recorded(open_bank):
    @tool
    async def shut(ctx: FunctionInvocationContext) -> None:
        bank.governance.audit._journal.closed = True
        try:
            await RawAgent(ScriptedClient([call("pay", amount=5)]), tools=bank.tools[:1]).run("pay")
        finally:
            bank.governance.audit._journal.closed = False

    bank = open_bank()
    bank.tools.append(shut)
    with pytest.raises(AuditError, match="closed"):
        await bank.run(call("shut"))
    assert bank.effects == []


@pytest.mark.parametrize("governed", [True, False])
async def test_a_background_agents_calls_are_in_the_story_of_the_call_that_began_it(open_bank, governed):
    async def later(_):
        await go.wait()

    class Waits(ContextProvider):
        async def before_run(self, **_):
            await go.wait()

    def policy(asked):
        return review_all(asked) if asked.arguments.get("amount") == 500 else Decision.allow()

    go, bank = asyncio.Event(), open_bank(policy)
    model = ScriptedClient([call("pay", amount=500), call("pay", amount=5)])
    own = [open_bank(policy, resolver=later).governance] if governed else []
    clerk = Agent(
        model, name="clerk", tools=bank.tools[:], middleware=own, context_providers=[Waits("waits")]
    )
    before = asyncio.all_tasks()
    await bank.run(
        asked := call("background_agents_start_task", agent_name="clerk", input="pay", description="pay"),
        agent=bank.agent(context_providers=[BackgroundAgentsProvider([clerk])]),
    )
    go.set()  # so that all of it happens after the run that began it
    await asyncio.wait(asyncio.all_tasks() - before)
    assert bank.effects == [("pay", 5)]
    assert ("a background agent" if governed else "cannot be resumed") in bank.one("tool.denied")["decision"][
        "reason"
    ]
    story = json.loads(maf_audit("explain", asked.call_id, "--json", "--log", "audit.db").out)
    assert [each["outcome"] for each in story["calls"]] == ["ran", "denied", "ran"]


# Agents that we cannot govern.


class Remote(BaseAgent):
    """Its tools run on a server."""

    runs = 0

    def run(self, messages=None, **_):
        async def respond():
            self.runs += 1
            return AgentResponse(messages=[Message("assistant", ["paid"])])

        return respond()


class RemoteWithMiddleware(AgentMiddlewareLayer, Remote):
    pass


def ungovernable(bank, kind):
    if kind is RawAgent:
        return RawAgent(bank.model, tools=bank.tools, middleware=[bank.governance])
    return kind(middleware=[bank.governance])


UNGOVERNABLE = pytest.mark.parametrize("kind", [Remote, RemoteWithMiddleware, RawAgent])


@UNGOVERNABLE
@pytest.mark.parametrize("streamed", [False])
async def test_an_agent_that_we_cannot_govern_is_refused(open_bank, kind):
    bank = open_bank(DENY)
    agent = ungovernable(bank, kind)
    with pytest.raises(MafAuditError, match=f"cannot govern the tools of {kind.__name__}"):
        await bank.run(call("pay", amount=5), agent=agent)
    assert (bank.effects, getattr(agent, "runs", 0)) == ([], 0)


@UNGOVERNABLE
@pytest.mark.parametrize("streamed", [False])
@pytest.mark.parametrize("settings", [{"policy": DENY, "mode": "observe"}, {}])
async def test_with_nothing_to_enforce_it_runs_with_a_gap_and_one_warning(open_bank, kind, settings, caplog):
    bank = open_bank(**settings)
    for _ in range(2):
        await bank.run(agent=ungovernable(bank, kind))
    firsts = bank.evidence.records("run.started", "run.observed")
    assert [each["data"]["gaps"] for each in firsts] == [{"tools": {"reason": "not_governed"}}] * 2
    assert [each["session_id"] for each in firsts] == ["session-1"] * 2
    assert "tools were out of reach" in maf_audit("calls", "--log", "audit.db").err
    assert (
        len([each for each in caplog.records if (each.name, each.levelno) == ("maf_audit", logging.WARNING)])
        == 1
    )


async def test_an_agent_that_passes_the_runs_middleware_on_is_governed_through_it(open_bank):
    class Router(BaseAgent):
        def run(self, messages=None, **options):
            return Agent(bank.model, tools=bank.tools).run(messages, **options)

    bank = open_bank(DENY)
    await bank.run(call("pay", amount=5), agent=Router(), middleware=[bank.governance])
    assert (bank.effects, bank.events()) == ([], ["tool.denied"])
