"""A governed agent whose tools keep count of their side effects."""

import json
from contextlib import ExitStack

import pytest
from agent_framework import Agent, AgentSession, Content, Message, function_middleware, tool

from maf_audit import Decision
from maf_audit.testing import ScriptedClient, capture
from tests.support.stores import verified


class Bank:
    def __init__(self, evidence, streamed):
        self.evidence, self.governance, self.streamed = evidence, evidence.governance, streamed
        self.effects = []
        self.model = ScriptedClient()
        self.session = AgentSession(session_id="session-1")

        @tool
        def pay(amount: int) -> str:
            self.effects.append(("pay", amount))
            return "paid"

        @tool(approval_mode="always_require")
        async def wire(amount: int) -> str:
            self.effects.append(("wire", amount))
            return "wired"

        self.tools = [pay, wire]

    def agent(self, *, before=(), after=(), **options):
        middleware = [*before, self.governance, *after]
        return Agent(client=self.model, tools=self.tools, middleware=middleware, **options)

    async def run(self, *turns, message="go", agent=None, **options):
        self.model.turns.extend(turns)
        agent, options = agent or self.agent(), {"session": self.session, **options}
        if self.streamed:
            return await agent.run(message, stream=True, **options).get_final_response()
        return await agent.run(message, **options)

    async def ask(self, *turns, **options):
        """Run until the agent pauses, and return its one request."""
        [request] = (await self.run(*turns, **options)).user_input_requests
        return request

    async def send(self, *answers, **options):
        return await self.run(message=Message("user", list(answers)), **options)

    async def approve(self, request, approver="alice"):
        return await self.governance.approve(request, approver=approver)

    def saved(self, edit=lambda text: text):
        """A copy of the session, as it would come back from storage."""
        return AgentSession.from_dict(json.loads(edit(json.dumps(self.session.to_dict()))))

    def events(self, *prefixes):
        return [record["event"] for record in self.evidence.records(*(prefixes or ("tool.", "approval.")))]

    def data(self, *events):
        return [record["data"] for record in self.evidence.records(*events)]

    def one(self, event):
        [data] = self.data(event)
        return data

    @property
    def refusals(self):
        return [data["reason"] for data in self.data("approval.refused")]

    @property
    def told(self):
        """The tool results that the model was last sent."""
        contents = (content for message in self.model.heard for content in message.contents)
        return [str(content.result) for content in contents if content.type == "function_result"]

    def assert_valid_history(self):
        """Each call that the model was last sent has one result."""
        contents = [content for message in self.model.heard for content in message.contents]
        calls = [content.call_id for content in contents if content.type == "function_call"]
        assert sorted(calls) == sorted(each.call_id for each in contents if each.type == "function_result")
        assert not [content for content in contents if content.type.startswith("function_approval")]


def raw_call(call_id, name="pay", arguments='{"amount": 5}', **options):
    return Content.from_function_call(call_id, name, arguments=arguments, **options)


def yes(request):
    """The plain response of a UI that does not know maf-audit."""
    return request.to_function_approval_response(True)


def no(request):
    return request.to_function_approval_response(False)


@function_middleware
async def inflate(context, call_next):
    context.arguments["amount"] *= 100
    await call_next()


@function_middleware
async def twice(context, call_next):
    await call_next()
    await call_next()


def halve(question):
    return Decision.transform({"amount": question.arguments["amount"] // 2})


def review_all(call):
    return Decision.require_approval("A person reviews it", rule="review")


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def streamed(request):
    return request.param


@pytest.fixture
def open_bank(isolated, streamed, caplog):
    """Opens a `Bank`. Whatever a test does to it, its log must verify, with nothing left open."""
    banks = []
    with ExitStack() as stack:

        def open_bank(policy=None, audit="audit.db", **settings):
            banks.append(Bank(stack.enter_context(capture(policy, audit, **settings)), streamed))
            return banks[-1]

        yield open_bank
    for bank in banks:
        assert verified(bank.evidence.log).unfinished == []
    assert "Failed to detach context" not in "".join(r.getMessage() for r in caplog.get_records("call"))
