"""With `allow_concurrent_invocation` off, a turn goes on across the policy's pause as across MAF's own."""

import asyncio

import pytest
from agent_framework import Agent, AgentSession, Content, Message, WorkflowBuilder, tool

from maf_audit import Decision
from maf_audit.testing import ScriptedClient, call
from tests.support.bank import no, yes

IN_ORDER = {"allow_concurrent_invocation": False}


def asks_about_wire(asked):
    return Decision.require_approval("A person reviews it") if asked.tool == "wire" else Decision.allow()


class Side:
    """One turn of calls, of which those to `wire` pause: by MAF alone, or by the policy."""

    def __init__(self, governance, streamed, turn):
        self.governance, self.streamed, self.turn = governance, streamed, turn
        self.events, self.models = [], {}

    def member(self, name, **options):
        @tool(approval_mode="never_require" if self.governance else "always_require")
        def wire(amount: int) -> str:
            self.events.append(f"{name} wires {amount}")
            return "wired"

        @tool
        def pay(amount: int) -> str:
            self.events.append(f"{name} pays {amount}")
            return "paid"

        turn = self.turn if name == "a" else [call("pay", amount=99)]
        self.models[name] = model = ScriptedClient([turn], function_invocation_configuration=IN_ORDER)
        middleware = [self.governance] if self.governance else []
        return Agent(client=model, name=name, tools=[wire, pay], middleware=middleware, **options)

    async def answers(self, requests, approved):
        self.events.append(f"a asks about {[each.function_call.parse_arguments() for each in requests]}")
        if not self.governance:
            return [request.to_function_approval_response(approved) for request in requests]
        answer = self.governance.approve if approved else self.governance.reject
        return [await answer(request, approver="mia") for request in requests]

    async def run(self, runner, *args, **options):
        run = runner.run(*args, stream=self.streamed, **options)
        return await (run.get_final_response() if self.streamed else run)

    async def run_agent(self, approved):
        agent, session = self.member("a"), AgentSession()
        result = await self.run(agent, "go", session=session)
        for _ in self.turn:
            if result.user_input_requests:
                answers = await self.answers(result.user_input_requests, approved)
                session = AgentSession.from_dict(session.to_dict())
                result = await self.run(agent, Message("user", answers), session=session)

    async def run_workflow(self, builder, approved):
        workflow = builder(self).build()
        result = await self.run(workflow, "go")
        for _ in self.turn:
            events = [each for each in result.get_request_info_events() if isinstance(each.data, Content)]
            if events:
                answers = await self.answers([event.data for event in events], approved)
                responses = {event.request_id: answer for event, answer in zip(events, answers, strict=True)}
                result = await self.run(workflow, responses=responses)

    def story(self):
        """What happened in order, and the calls and results that each model was last sent."""
        heard = {
            name: [
                (content.type, content.call_id if name == "a" else None)
                for message in model.heard
                for content in message.contents
                if content.type.startswith("function_")
            ]
            for name, model in self.models.items()
        }
        return self.events, heard


def sides(open_bank, streamed, turn):
    return Side(None, streamed, turn), Side(open_bank(asks_about_wire).governance, streamed, turn)


def turn_of(names):
    return [call(name, amount=amount) for amount, name in enumerate(names.split(), 1)]


TURNS = pytest.mark.parametrize("names", ["wire pay", "wire pay wire pay"])
ANSWERS = pytest.mark.parametrize("approved", [True, False], ids=["yes", "no"])


@TURNS
@ANSWERS
async def test_an_agents_turn_goes_on_in_the_models_order(open_bank, streamed, names, approved):
    mafs, ours = sides(open_bank, streamed, turn_of(names))
    await mafs.run_agent(approved)
    await ours.run_agent(approved)
    assert ours.story() == mafs.story()
    assert ours.events[1] == ("a wires 1" if approved else "a pays 2")


def graph(side):
    first = side.member("a")
    return WorkflowBuilder(start_executor=first).add_edge(first, side.member("b"))


def orchestrations():
    return pytest.importorskip("agent_framework_orchestrations")


def sequential(side):
    return orchestrations().SequentialBuilder(participants=[side.member("a"), side.member("b")])


def concurrent(side):
    return orchestrations().ConcurrentBuilder(participants=[side.member("a"), side.member("b")])


def group_chat(side):
    return orchestrations().GroupChatBuilder(
        participants=[side.member("a"), side.member("b")],
        selection_func=lambda state: "ab"[state.current_round],
        max_rounds=2,
    )


def handoff(side):
    options = {"require_per_service_call_history_persistence": True}
    first, second = side.member("a", **options), side.member("b", **options)
    return orchestrations().HandoffBuilder(participants=[first, second]).with_start_agent(first)


def magentic(side):
    parts = orchestrations()

    class Manager(parts.MagenticManagerBase):
        async def plan(self, context):
            return Message("assistant", ["First a, then b"])

        replan = prepare_final_answer = plan

        async def create_progress_ledger(self, context):
            speaker = next(speakers, None)
            answers = (speaker is None, False, True, speaker or "a", "go")
            items = (parts.MagenticProgressLedgerItem(reason="", answer=each) for each in answers)
            return parts.MagenticProgressLedger(*items)

    speakers = iter("ab")
    return parts.MagenticBuilder(participants=[side.member("a"), side.member("b")], manager=Manager())


@ANSWERS
@pytest.mark.parametrize("builder", [graph, sequential, concurrent, group_chat, handoff, magentic])
@TURNS
async def test_so_does_a_turn_in_each_orchestration(open_bank, streamed, names, builder, approved):
    mafs, ours = sides(open_bank, streamed, turn_of(names + " handoff_to_b" * (builder is handoff)))
    for side in (mafs, ours):
        await side.run_workflow(builder, approved)
        if builder is concurrent:
            side.events.sort(key=lambda event: event[0])  # its members race
    assert ours.story() == mafs.story()
    assert ours.events[-1] == "b pays 99"


@pytest.fixture
def bank(open_bank):
    def policy(asked):
        return Decision.require_approval("Much") if asked.arguments["amount"] >= 100 else Decision.allow()

    bank = open_bank(policy)
    bank.model.function_invocation_configuration.update(IN_ORDER)
    return bank


async def test_a_call_before_the_pause_has_run_and_one_behind_it_is_held_and_runs_once(bank):
    request = await bank.ask([call("pay", amount=amount) for amount in (1, 100, 2)])
    assert (bank.effects, bank.events()[-2:]) == ([("pay", 1)], ["approval.requested", "tool.held"])
    answer = await bank.approve(request)
    for session in (bank.saved(), bank.saved()):
        await bank.send(answer, session=session)
        bank.assert_valid_history()
    assert bank.effects == [("pay", 1), ("pay", 100), ("pay", 2)]


async def test_a_held_call_that_is_edited_in_the_session_does_not_run(bank):
    request = await bank.ask([call("pay", amount=100), call("pay", amount=27)])
    await bank.send(await bank.approve(request), session=bank.saved(lambda text: text.replace("27}", "99}")))
    assert (bank.effects, bank.refusals) == ([("pay", 100)], ["altered"])


@pytest.mark.parametrize(("answer", "wired"), [(yes, [("wire", 1)]), (no, [])])
async def test_an_answered_call_waits_behind_one_that_the_policy_then_asks_about(bank, answer, wired):
    first = await bank.ask([call("pay", amount=100), call("wire", amount=1), call("pay", amount=2)])
    [second] = (await bank.send(answer(first))).user_input_requests
    assert (bank.effects, second.function_call.name) == ([], "pay")
    await bank.send(await bank.approve(second), session=bank.saved())
    assert (bank.effects, bank.refusals) == ([("pay", 100), *wired, ("pay", 2)], [])
    bank.assert_valid_history()


async def test_a_call_behind_the_pause_has_its_record_if_the_run_is_cancelled_meanwhile(open_bank):
    async def policy(asked):
        if asked.arguments["amount"] == 2:
            running.cancel()
            await asyncio.sleep(1)
        return Decision.require_approval("A person reviews it")

    bank = open_bank(policy)
    bank.model.function_invocation_configuration.update(IN_ORDER)
    running = asyncio.create_task(bank.run([call("pay", amount=1), call("pay", amount=2)]))
    await asyncio.wait([running])
    assert (bank.effects, bank.events()) == ([], ["approval.requested", "tool.skipped"])
