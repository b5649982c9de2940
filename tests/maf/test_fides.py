"""FIDES, MAF's information-flow control, decides in its own middleware before a call reaches the gate."""

from uuid import UUID, uuid4

import pytest
from agent_framework import MiddlewareFailure, tool
from agent_framework.security import SecureAgentConfig
from pydantic import BaseModel, Field

from maf_audit import Decision, Rules
from maf_audit.testing import call
from tests.support.bank import yes

pytestmark = pytest.mark.filterwarnings("ignore:.*is experimental")


@tool(additional_properties={"source_integrity": "untrusted"})
def read_mail() -> str:
    return "77"


def secured(bank, **settings):
    bank.tools.append(read_mail)
    return bank.agent(context_providers=[SecureAgentConfig(allow_untrusted_tools={"read_mail"}, **settings)])


async def test_a_block_is_recorded_as_fidess(open_bank):
    bank = open_bank(lambda _: Decision.allow())
    await bank.run(call("read_mail"), call("pay", amount=5), agent=secured(bank, auto_hide_untrusted=False))
    assert (bank.effects, bank.events()[2:]) == ([], ["tool.denied"])
    decision = bank.one("tool.denied")["decision"]
    assert (decision["source"], decision["rule"]) == ("framework", "fides:untrusted_context")


@pytest.mark.parametrize("named", [True, False])
async def test_a_request_is_recorded_as_fidess_and_its_approval_is_spent_once(open_bank, named):
    bank = open_bank()
    agent = secured(bank, auto_hide_untrusted=False, approval_on_violation=True)
    request = await bank.ask(call("read_mail"), call("pay", amount=5), agent=agent)
    asked = bank.one("approval.requested")
    assert (asked["approval"]["kind"], asked["decision"]["rule"]) == ("middleware", "fides:untrusted_context")
    assert bank.events()[2:] == ["approval.requested"]
    requests = [request]
    while requests:  # FIDES asks again if the labels differ on resume, with or without us
        answer, stored = await bank.approve(requests[0]) if named else yes(requests[0]), bank.saved()
        requests = (await bank.send(answer, agent=agent)).user_input_requests
    await bank.send(answer, session=stored, agent=agent)
    assert (bank.effects, bank.refusals) == ([("pay", 5)], ["replayed"])


async def test_fides_may_ask_again_about_a_call_that_its_tool_asked_about(open_bank):
    bank = open_bank()
    agent = secured(bank, auto_hide_untrusted=False, approval_on_violation=True)
    first = await bank.approve(await bank.ask(call("read_mail"), call("wire", amount=5), agent=agent))
    stored = bank.saved()
    [second] = (await bank.send(first, agent=agent)).user_input_requests
    await bank.send(await bank.approve(second, "bob"), agent=agent)
    replay = await bank.send(first, session=stored, agent=agent)
    assert (bank.effects, replay.user_input_requests) == ([("wire", 5)], [])
    assert bank.data("tool.started")[-1]["approval"]["approver"] == "bob"


async def test_the_policy_judges_hidden_content_and_no_request_shows_it(open_bank):
    def policy(asked):
        judged.append(asked.arguments)
        return Decision.require_approval("Review") if asked.tool == "note" else Decision.allow()

    @tool(additional_properties={"accepts_untrusted": True})
    def note(text: str) -> None:
        bank.effects.append(text)

    judged, bank = [], open_bank(policy)
    bank.tools.append(note)
    agent = secured(bank)
    await bank.run(call("read_mail"), agent=agent)
    variable = "[var_" + bank.told[0].partition('"var_')[2].partition('"')[0] + "]"
    request = await bank.ask(call("note", text=variable), agent=agent)
    assert (judged[-1], request.function_call.parse_arguments()) == ({"text": "77"}, {"text": variable})
    await bank.send(await bank.approve(request), agent=agent)
    assert bank.effects == ["77"]
    assert bank.data("tool.started")[-1]["gaps"] == {"arguments": {"reason": "shown_unexpanded"}}


async def test_requests_show_a_tools_defaults_beside_hidden_content(open_bank):
    @tool(additional_properties={"accepts_untrusted": True})
    def note(text: str, copies: int = 2) -> None:
        bank.effects.append((text, copies))

    bank = open_bank(Rules("default: allow\nrules: [{id: a, tools: note, decision: require_approval}]"))
    bank.tools.append(note)
    agent = secured(bank)
    await bank.run(call("read_mail"), agent=agent)
    variable = "[var_" + bank.told[0].partition('"var_')[2].partition('"')[0] + "]"
    request = await bank.ask(call("note", text=variable), agent=agent)
    assert request.function_call.parse_arguments() == {"text": variable, "copies": 2}
    await bank.send(await bank.approve(request), agent=agent)
    assert bank.effects == [("77", 2)]


async def test_the_inbox_shows_the_defaults_of_a_call_that_fides_asks_about(open_bank):
    def refund(amount: int = 9000) -> None: ...

    bank = open_bank(inbox=True)
    bank.tools.append(tool(refund))
    agent = secured(bank, auto_hide_untrusted=False, approval_on_violation=True)
    request = await bank.ask(call("read_mail"), call("refund"), agent=agent)
    assert (await bank.governance.request(request.id)).arguments == {"amount": 9000}


class Order(BaseModel):
    key: UUID = Field(default_factory=uuid4)


def place(order: Order, amount: int = 8) -> str:
    return ",".join(order)


async def test_fides_lets_through_what_a_default_factory_made(open_bank):
    bank = open_bank()
    bank.tools.append(tool(place))
    await bank.run(call("place", order={}), agent=secured(bank, auto_hide_untrusted=False))
    assert bank.told == ["key"]


async def test_fides_still_stops_a_transform_of_a_call_with_defaults(open_bank):
    bank = open_bank(lambda asked: Decision.transform({**asked.arguments, "order": {}, "amount": 4}))
    bank.tools.append(tool(place))
    with pytest.raises(MiddlewareFailure, match="changed after security middleware"):
        await bank.run(call("place", order={}), agent=secured(bank))


async def test_a_factory_runs_after_the_approval_of_a_call_that_fides_asks_about(open_bank):
    def keep(order: Order) -> None:
        bank.effects.append(order)

    judged = []
    bank = open_bank(lambda asked: judged.append(asked.arguments) or Decision.allow(), inbox=True)
    bank.tools.append(tool(keep))
    agent = secured(bank, auto_hide_untrusted=False, approval_on_violation=True)
    requests = [await bank.ask(call("read_mail"), call("keep", order={}), agent=agent)]
    listed = await bank.governance.request(requests[0].id)
    assert listed.arguments == {"order": {"key": "<the tool's default>"}}
    while requests:  # FIDES asks again if the labels differ on resume
        requests = (await bank.send(await bank.approve(requests[0]), agent=agent)).user_input_requests
    assert bank.effects == [judged[-1]["order"]]
    assert bank.data("tool.started")[-1]["gaps"] == {"defaults": {"reason": "not_in_digest"}}
