"""A client that drops `client_kwargs`, and runs the client that it wraps in an executor."""

import asyncio
import json

import pytest
from agent_framework import Agent, ChatResponse, ChatResponseUpdate, Message, ResponseStream

from maf_audit import AuditError, Rules
from maf_audit.testing import ScriptedClient, call
from tests.support.cli import maf_audit

UP_TO_100 = Rules(
    "default: allow\nrules: [{id: big, tools: pay, when: arguments.amount > 100, decision: deny}]"
)


class InExecutor:
    def __init__(self, inner, *, new_messages=False, text_only=False):
        self.inner, self.additional_properties = inner, {}
        self.new_messages, self.text_only = new_messages, text_only

    def get_response(self, messages, *, stream=False, options=None, **_):
        if self.new_messages:
            messages = [Message(message.role, [message.text]) for message in messages]

        def work():
            return asyncio.run(self.inner.get_response(messages, options=options))

        async def respond():
            response = await asyncio.get_running_loop().run_in_executor(None, work)
            return ChatResponse(messages=response.messages[-1:]) if self.text_only else response

        async def updates():
            for message in (await respond()).messages:
                yield ChatResponseUpdate(contents=message.contents, role=message.role)

        return ResponseStream(updates(), finalizer=ChatResponse.from_updates) if stream else respond()


def detached(bank, **options):
    return Agent(client=InExecutor(bank.model, **options), tools=bank.tools, middleware=[bank.governance])


def why_calls_may_be_missing(bank):
    bank.governance.audit.checkpoint()
    listed = maf_audit("calls", "--log", "audit.db")
    return listed.out + listed.err


async def test_its_calls_are_judged_and_recorded(open_bank):
    bank = open_bank(UP_TO_100)
    await bank.run(asked := call("pay", amount=500), call("pay", amount=5), agent=detached(bank))
    assert (bank.effects, bank.events()) == ([("pay", 5)], ["tool.denied", "tool.started", "tool.completed"])
    assert bank.one("tool.denied")["correlation"]["call_id"] == asked.call_id
    assert "unseen" not in why_calls_may_be_missing(bank)


async def test_a_halt_stops_its_calls(open_bank):
    bank = open_bank()
    await bank.governance.halt(actor="mia", reason="A drill")
    await bank.run(call("pay", amount=5), agent=detached(bank))
    assert (bank.effects, bank.events()) == ([], ["tool.denied"])


async def test_runs_that_share_a_message_and_a_tool_are_told_apart(open_bank):
    bank, message = open_bank(), Message("user", ["go"])

    async def run(user, amount):
        client = InExecutor(ScriptedClient([call("pay", amount=amount)]))
        agent = Agent(client=client, tools=bank.tools, middleware=[bank.governance] if user else [])
        with bank.governance.scope(user=user):
            await bank.run(message=message, agent=agent, session=None)

    await asyncio.gather(run("anna", 1), run(None, 2), run("bob", 3))
    assert sorted(amount for _, amount in bank.effects) == [1, 2, 3]
    assert sorted(start["host"]["user"] for start in bank.data("tool.started")) == ["anna", "bob"]


@pytest.mark.parametrize("text_only", [False, True])
async def test_if_it_passes_on_nothing_of_the_run_that_fails_and_the_gap_is_on_record(open_bank, text_only):
    bank = open_bank()
    with pytest.raises(AuditError, match=r"pass client_kwargs on.*A tool may have run"):
        await bank.run(call("pay", amount=5), agent=detached(bank, new_messages=True, text_only=text_only))
    assert bank.one("run.observed")["gaps"] == {"tools": {"reason": "not_governed"}}
    assert bank.one("run.finished")["status"] == "failed"
    said = why_calls_may_be_missing(bank)
    assert "UNPROVEN" in said and "unseen" in said
    story = json.loads(maf_audit("explain", "session-1", "--json", "--log", "audit.db").out)
    assert [run["status"] for run in story["runs"]] == ["failed"]


async def test_in_observe_mode_the_gap_is_on_record_and_the_run_goes_on(open_bank):
    bank = open_bank(mode="observe")
    result = await bank.run(call("pay", amount=5), agent=detached(bank, new_messages=True))
    assert (result.text, bank.events("run.")) == ("done", ["run.started", "run.observed", "run.finished"])


async def test_a_run_in_which_no_tool_ran_has_no_gap(open_bank):
    bank = open_bank()
    await bank.run(agent=detached(bank, new_messages=True))
    assert bank.events("run.") == ["run.started", "run.finished"]
