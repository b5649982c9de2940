"""A workflow is one conversation, with one user, whatever is round it."""

from contextlib import nullcontext

import pytest
from agent_framework import (
    AgentExecutorResponse,
    AgentSession,
    Executor,
    FileCheckpointStorage,
    Message,
    RunContext,
    WorkflowBuilder,
    WorkflowContext,
    WorkflowExecutor,
    handler,
    response_handler,
    step,
    workflow,
)

from maf_audit import Decision, Rules
from tests.maf.workflows.parts import graph, payer, run, users
from tests.maf.workflows.test_govern import NOT_MALLORY, ONE_A_SESSION
from tests.support.bank import review_all


class Asks(Executor):
    @handler
    async def ask(self, _: str | AgentExecutorResponse, context: WorkflowContext[str]) -> None:
        await context.request_info("Go on?", str, request_id="question")

    @response_handler
    async def go_on(self, question: str, answer: str, context: WorkflowContext[str]) -> None:
        await context.send_message(answer)


class Shop:
    """Its workflows have the agent `a` pay 1, then pause, and then have `b` pay 2."""

    def __init__(self, bank, way):
        self.bank, self.way = bank, way
        self.storage = FileCheckpointStorage("checkpoints")

    def graph(self):
        a, asks, b = payer(self.bank, "a", 1), Asks(id="asks"), payer(self.bank, "b", 2)
        return self.chain(a, asks, b)

    def chain(self, *members):
        builder = WorkflowBuilder(name="shop", start_executor=members[0], checkpoint_storage=self.storage)
        return builder.add_chain(list(members)).build()

    def functional(self):
        @step(replay_key=lambda: "first")
        async def first():
            await payer(self.bank, "a", 1).run("go", session=AgentSession())

        @workflow(name="shop")
        async def flow(message: str, ctx: RunContext):
            await first()
            await ctx.request_info("Go on?", str, request_id="question")
            await payer(self.bank, "b", 2).run("go", session=AgentSession())

        return flow.build(checkpoint_storage=self.storage)

    async def run(self, flow, *message, scope=None, **options):
        governance = self.bank.governance
        with governance.scope(**scope or {}):
            async with governance.govern("job") if self.way == "block" else nullcontext():
                return await run(self.bank, flow, *message, **options)

    async def resume(self, flow, responses=None, **scope):
        checkpoint = await self.storage.get_latest(workflow_name="shop")
        responses = responses or {"question": "yes"}
        await self.run(flow, scope=scope, checkpoint_id=checkpoint.checkpoint_id, responses=responses)

    async def forget_whose_it_is(self):
        """As in a checkpoint from before the upgrade."""
        checkpoint = await self.storage.get_latest(workflow_name="shop")
        del checkpoint.state["maf_audit"]
        await self.storage.save(checkpoint)


@pytest.fixture(
    params=["middleware", *(pytest.param(way, marks=pytest.mark.slow) for way in ("block", "instrumentor"))]
)
def open_shop(request, open_bank, instrumentor):
    def open_shop(policy=None, **settings):
        bank = open_bank(policy, **settings)
        if request.param == "instrumentor":
            instrumentor.instrument(governance=bank.governance)
        return Shop(bank, request.param)

    return open_shop


@pytest.fixture
def streamed():
    """A streamed run goes through the same generator, so one test of it is enough."""
    return False


def review_the_first(asked):
    return review_all(asked) if asked.arguments["amount"] == 1 else Decision.allow()


KINDS = pytest.mark.parametrize("build", [Shop.graph, Shop.functional])


@KINDS
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_deny_on_its_user_holds_after_a_resume_that_names_nobody(open_shop, build):
    shop = open_shop(NOT_MALLORY)
    await shop.run(build(shop), "go", scope={"user": "mallory", "tenant": "acme"})
    await shop.resume(build(shop))
    assert (shop.bank.effects, users(shop.bank, "tool.denied")) == ([], ["mallory", "mallory"])
    assert shop.bank.data("tool.denied")[1]["host"]["tenant"] == "acme"


@KINDS
async def test_it_goes_on_for_its_user_whoever_resumes_it(open_shop, build):
    shop = open_shop()
    flow = build(shop)
    await shop.run(flow, "go", scope={"user": "anna"})
    await shop.run(flow, responses={"question": "yes"}, scope={"user": "mia"})
    assert users(shop.bank) == ["anna", "anna"]
    assert shop.bank.data("tool.started")[1]["host"]["resumed_by"] == "mia"


@KINDS
async def test_its_agents_share_a_limit_across_a_resume_and_another_workflow_has_its_own(open_shop, build):
    shop = open_shop(ONE_A_SESSION)
    await shop.run(build(shop), "go")
    await shop.resume(build(shop))
    assert shop.bank.effects == [("pay", 1)]
    await shop.run(build(shop), "go")
    assert shop.bank.effects == [("pay", 1), ("pay", 1)]


@KINDS
async def test_a_user_whom_the_checkpoint_lacks_is_dropped_and_not_absent(open_shop, build):
    shop = open_shop(NOT_MALLORY)
    await shop.run(build(shop), "go", scope={"user": "mallory"})
    await shop.forget_whose_it_is()
    await shop.resume(build(shop))
    assert shop.bank.effects == []
    assert shop.bank.data("tool.denied")[1]["gaps"]["host.user"] == {"reason": "lost"}


@KINDS
@pytest.mark.parametrize("resumer", [{}, {"user": "mia"}])
async def test_what_one_agent_has_seen_holds_for_the_next_after_a_resume(open_shop, build, resumer):
    shop = open_shop(
        Rules("""
default: allow
remember: [{id: paid, tools: pay}]
rules: [{id: once, tools: pay, when: seen.paid, decision: deny}]
""")
    )
    await shop.run(build(shop), "go", scope={"user": "anna"})
    await shop.resume(build(shop), **resumer)
    assert (shop.bank.effects, shop.bank.one("tool.denied")["decision"]["source"]) == ([("pay", 1)], "policy")


async def test_only_the_workflows_own_input_is_remembered_as_typed(open_shop):
    shop = open_shop(
        Rules("""
default: deny
remember: [{id: typed, stage: input, values: user_message}]
rules: [{id: typed, tools: pay, when: string(arguments.amount) in seen.typed, decision: allow}]
""")
    )

    @workflow
    async def flow(message: str):
        await payer(shop.bank, "a").run(message)
        await payer(shop.bank, "b", 1, 2).run("2")

    await shop.run(flow.build(), "1")
    assert shop.bank.effects == [("pay", 1)]


async def test_a_workflow_that_had_no_user_has_none_after_a_resume(open_shop):
    shop = open_shop(NOT_MALLORY)
    await shop.run(shop.graph(), "go")
    await shop.resume(shop.graph())
    assert shop.bank.effects == [("pay", 1), ("pay", 2)]


async def test_it_keeps_its_user_through_a_pause_that_comes_before_any_agent(open_shop):
    shop = open_shop(NOT_MALLORY)
    await shop.run(shop.chain(Asks(id="asks"), payer(shop.bank, "b", 2)), "go", scope={"user": "mallory"})
    await shop.resume(shop.chain(Asks(id="asks"), payer(shop.bank, "b", 2)))
    assert users(shop.bank, "tool.denied") == ["mallory"]


async def test_a_workflow_inside_another_keeps_its_user_too(open_shop):
    def outer():
        inner = WorkflowBuilder(start_executor=(asks := Asks(id="asks"))).add_edge(
            asks, payer(shop.bank, "b", 2)
        )
        return shop.chain(
            payer(shop.bank, "a"), WorkflowExecutor(inner.build(), id="inner", propagate_request=True)
        )

    shop = open_shop(NOT_MALLORY)
    await shop.run(outer(), "go", scope={"user": "mallory"})
    await shop.resume(outer(), user="mia")
    assert users(shop.bank, "tool.denied") == ["mallory"]


async def test_a_user_whom_the_resolver_named_is_kept(open_shop):
    named = {"user": "mallory"}
    shop = open_shop(NOT_MALLORY, resolver=lambda context: named)
    await shop.run(shop.graph(), "go")
    named.clear()
    await shop.resume(shop.graph())
    assert users(shop.bank, "tool.denied") == ["mallory", "mallory"]


async def test_a_resolvers_user_is_never_taken_for_absent_after_an_early_pause(open_shop):
    named = {"user": "mallory"}
    shop = open_shop(NOT_MALLORY, resolver=lambda context: named)
    await shop.run(shop.chain(Asks(id="asks"), payer(shop.bank, "b", 2)), "go")
    named.clear()
    await shop.resume(shop.chain(Asks(id="asks"), payer(shop.bank, "b", 2)))
    assert (shop.bank.effects, shop.bank.events()) == ([], ["tool.denied"])


@pytest.mark.parametrize("is_old", [False, True])
async def test_the_agent_after_an_approval_has_the_user_who_asked(open_shop, is_old):
    shop = open_shop(review_the_first)
    result = await shop.run(
        shop.chain(payer(shop.bank, "a", 1), payer(shop.bank, "b")), "go", scope={"user": "anna"}
    )
    [asked] = result.get_request_info_events()
    if is_old:
        await shop.forget_whose_it_is()
    answer = {asked.request_id: await shop.bank.approve(asked.data)}
    await shop.resume(shop.chain(payer(shop.bank, "a"), payer(shop.bank, "b", 2)), answer, user="mia")
    assert (shop.bank.effects, users(shop.bank)) == ([("pay", 1), ("pay", 2)], ["anna", "anna"])
    first, second = (data["conversation"] for data in shop.bank.data("tool.started"))
    assert first == second


@pytest.mark.parametrize("resumer", [None, "mia"])
@pytest.mark.parametrize("edit", [{"user": "boss"}, {"user": None}, {"tenant": "bank"}])
async def test_the_log_wins_over_an_edited_checkpoint(open_shop, edit, resumer):
    shop = open_shop(review_the_first)
    result = await shop.run(
        shop.chain(payer(shop.bank, "a", 1), payer(shop.bank, "b")), "go", scope={"user": "anna"}
    )
    [asked] = result.get_request_info_events()
    checkpoint = await shop.storage.get_latest(workflow_name="shop")
    carried = checkpoint.state["maf_audit"]
    carried |= {"whose": carried["whose"] | edit, "owner": carried["whose"] | edit, "session_id": "fresh"}
    await shop.storage.save(checkpoint)

    answer = {asked.request_id: await shop.bank.approve(asked.data)}
    await shop.resume(shop.chain(payer(shop.bank, "a"), payer(shop.bank, "b", 2)), answer, user=resumer)
    assert (shop.bank.effects, users(shop.bank)) == ([("pay", 1), ("pay", 2)], ["anna", "anna"])
    for data in shop.bank.data("tool.started"):
        assert (data["host"].get("tenant"), data["host"].get("resumed_by")) == (None, resumer)
        assert data["conversation"] == shop.bank.one("approval.requested")["conversation"]


async def test_an_approval_for_someone_else_does_not_change_the_workflows_user(open_shop):
    named = {"b": "bob", "c": None}
    shop = open_shop(review_the_first, resolver=lambda asked: {"user": named.get(asked.agent.name, "anna")})
    flow = shop.chain(payer(shop.bank, "a", 2), payer(shop.bank, "b", 1), payer(shop.bank, "c", 3))
    [asked] = (await shop.run(flow, "go")).get_request_info_events()
    await shop.run(flow, responses={asked.request_id: await shop.bank.approve(asked.data)})
    assert users(shop.bank) == ["anna", "bob", "anna"]
    assert "resumed_by" not in shop.bank.data("tool.started")[1]["host"]


async def test_the_state_of_a_workflow_with_nothing_governed_is_left_alone(open_bank):
    shop = Shop(open_bank(), "middleware")

    @workflow(name="shop")
    async def functional(message: str, ctx: RunContext):
        await ctx.request_info("Go on?", str, request_id="question")

    def graph():
        return shop.chain(Asks(id="asks"), payer(shop.bank, "b", 2, governed=False))

    for build in (graph, lambda: functional.build(checkpoint_storage=shop.storage)):
        await shop.run(build(), "go")
        await shop.resume(build())
    checkpoints = await shop.storage.list_checkpoints(workflow_name="shop")
    assert checkpoints and not any("maf_audit" in each.state for each in checkpoints)


async def test_a_workflow_that_pauses_early_with_no_user_is_lent_none(open_shop):
    shop = open_shop(NOT_MALLORY)
    await shop.run(shop.chain(Asks(id="asks"), payer(shop.bank, "b", 2)), "go")
    await shop.resume(shop.chain(Asks(id="asks"), payer(shop.bank, "b", 2)), user="mia")
    assert users(shop.bank) == [None]


@pytest.mark.parametrize("scope", [{}, {"tenant": "other"}])
async def test_a_workflow_lends_its_tenant_to_no_approval(open_shop, scope):
    shop = open_shop(review_the_first)
    flow = shop.chain(payer(shop.bank, "a", 1), payer(shop.bank, "b"))
    result = await shop.run(flow, "go", scope={"user": "anna", "tenant": "acme"})
    [asked] = result.get_request_info_events()
    with shop.bank.governance.scope(tenant="acme"):
        answer = {asked.request_id: await shop.bank.approve(asked.data)}
    await shop.resume(flow, answer, **scope)
    assert (shop.bank.effects, shop.bank.refusals) == ([], ["wrong_tenant"])


async def test_a_fact_that_a_resume_leaves_out_is_dropped(open_shop):
    rule = "{id: frozen, tools: pay, when: 'has(facts.frozen) && facts.frozen', decision: deny}"
    shop = open_shop(Rules(f"default: allow\nrules: [{rule}]"))
    await shop.run(shop.graph(), "go", scope={"facts": {"frozen": True}})
    await shop.resume(shop.graph())
    assert (shop.bank.effects, shop.bank.events()) == ([], ["tool.denied", "tool.denied"])


async def test_a_step_may_work_for_someone_else_without_changing_the_workflows_user(open_shop):
    shop = open_shop()

    @workflow
    async def flow(message: str):
        with shop.bank.governance.scope(user="bob"):
            await payer(shop.bank, "a", 1).run("go")
        await payer(shop.bank, "b", 2).run("go")

    await shop.run(flow.build(), "go")
    assert users(shop.bank) == ["bob", None]


async def test_a_step_has_the_workflows_user_after_a_resume(open_bank, instrumentor):
    class Pays(Executor):
        @handler
        async def pay(self, _: str, context: WorkflowContext) -> None:
            await shop.bank.tools[0].invoke(amount=2)

    shop = Shop(open_bank(), "instrumentor")
    instrumentor.instrument(governance=shop.bank.governance)
    await shop.run(shop.chain(Asks(id="asks"), Pays(id="pays")), "go", scope={"user": "anna"})
    await shop.resume(shop.chain(Asks(id="asks"), Pays(id="pays")))
    assert users(shop.bank) == ["anna"]
    assert [data["status"] for data in shop.bank.data("run.finished")] == ["paused", "completed"]
    first, resumed = shop.bank.evidence.records("run.started")
    assert (users(shop.bank, "run."), resumed["data"]["conversation"]["run_id"]) == (
        ["anna"] * 4,
        first["run_id"],
    )


async def test_the_next_message_to_one_instance_is_in_the_same_conversation(open_bank, instrumentor):
    bank = open_bank(ONE_A_SESSION)
    instrumentor.instrument(governance=bank.governance)
    flow = graph(bank)
    await run(bank, flow, 1)
    with pytest.raises(Exception, match="Over the limit once"):
        await run(bank, flow, 2)


async def test_a_workflow_that_poses_as_an_agent_has_its_session(open_bank):
    bank = open_bank(ONE_A_SESSION)
    for _ in range(2):
        front = WorkflowBuilder(start_executor=payer(bank, "a", 1)).build().as_agent(name="front")
        await front.run(Message("user", ["go"]), session=AgentSession(session_id="chat-1"))
    assert (bank.effects, bank.one("tool.denied")["conversation"]["session_id"]) == ([("pay", 1)], "chat-1")
