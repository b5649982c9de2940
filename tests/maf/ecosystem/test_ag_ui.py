"""Approvals through MAF's AG-UI endpoint: as it comes, and with the code in docs/hosts.md."""

import json
from copy import copy

import httpx
import pytest
from agent_framework import tool
from agent_framework.ag_ui import add_agent_framework_fastapi_endpoint
from fastapi import FastAPI
from pydantic import BaseModel

from maf_audit import Decision
from tests.maf.ecosystem.wire import call
from tests.manual.test_pages import ROOT, code
from tests.support.bank import halve, review_all

YES, NO, CANCEL = {"approved": True}, {"approved": False}, None
EDITED = {"approved": True, "editedArgs": {"amount": 900}}


@pytest.fixture
def api():
    return "completions"


@pytest.fixture
def streamed():
    return True


class Browser:
    def __init__(self, bank, *, named):
        self._bank, self._app, self._messages = (
            bank,
            FastAPI(),
            [{"id": "1", "role": "user", "content": "go"}],
        )
        if named:
            [(_, text)], page = code(ROOT / "docs/hosts.md"), {}
            exec(text, page)
            page["add_endpoint"](
                self._app, bank.governance, lambda: "alice", client=bank.model, tools=bank.tools
            )
        else:
            add_agent_framework_fastapi_endpoint(self._app, bank.agent(), single_user=True)

    async def ask(self, *calls, **fields):
        self._bank.provider.script(list(calls))
        return await self._post(**fields)

    async def answer(self, interrupts, payload):
        status = "resolved" if payload else "cancelled"
        return await self._post(
            resume=[{"interruptId": each["id"], "status": status, "payload": payload} for each in interrupts]
        )

    async def _post(self, **fields):
        """The interrupts that the run ends with."""
        async with httpx.AsyncClient(transport=httpx.ASGITransport(self._app)) as http:
            body = {"threadId": "thread-1", "messages": self._messages, **fields}
            response = await http.post("http://127.0.0.1/", json=body)
        assert response.status_code == 200, response.text
        events = [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data:")]
        for event in events:
            self._messages = event.get("messages", self._messages)
        for message in self._messages:  # sent two of its own prompts back, AG-UI makes an invalid history
            if len(calls := message.get("toolCalls", ())) > 2:
                calls[:] = [each for each in calls if each["function"]["name"] != "confirm_changes"]
        assert events[-1]["type"] == "RUN_FINISHED", events[-1]
        return events[-1].get("outcome", {}).get("interrupts", [])


async def test_a_yes_runs_the_tool_once_and_names_nobody(open_bank):
    bank = open_bank()
    browser = Browser(bank, named=False)
    interrupts = await browser.ask(call("wire", amount=8))
    for each in (copy(browser), browser):
        await each.answer(interrupts, YES)
    assert bank.effects == [("wire", 8)]
    start = bank.one("tool.started")
    assert start["gaps"] == {"approver": {"reason": "plain_response"}}
    assert start["correlation"]["session_id"].startswith("ag-ui:")


@pytest.mark.parametrize(
    ("policy", "payload", "events"),
    [
        (lambda question: Decision.deny("no"), YES, ["tool.denied"]),
        (review_all, YES, ["approval.refused", "approval.voided"]),
        (None, EDITED, ["approval.refused"]),
        (None, NO, ["approval.rejected"]),
        (None, CANCEL, ["approval.rejected"]),
    ],
)
async def test_no_other_answer_runs_it(open_bank, policy, payload, events):
    bank = open_bank(policy)
    browser = Browser(bank, named=False)
    await browser.answer(await browser.ask(call("wire", amount=8)), payload)
    assert (bank.effects, bank.events()) == ([], ["approval.requested", *events])


@pytest.mark.parametrize("payload", [NO, CANCEL])
async def test_a_no_closes_each_request_with_no_help_from_the_endpoint(open_bank, payload):
    bank = open_bank(review_all, resolver=lambda _: {"tenant": "north"})
    browser = Browser(bank, named=False)
    await browser.answer(await browser.ask(call("pay", amount=1), call("pay", amount=2)), payload)
    assert [each["gaps"] for each in bank.data("approval.rejected")] == [
        {"approver": {"reason": "plain_response"}}
    ] * 2
    assert await bank.governance.requests() == await bank.governance.requests(state="answered") == []


@pytest.mark.parametrize(("name", "policy"), [("wire", None), ("pay", review_all)])
async def test_the_documented_endpoint_names_the_approver(open_bank, name, policy):
    bank = open_bank(policy)
    browser = Browser(bank, named=True)
    interrupts = await browser.ask(call(name, amount=1), call(name, amount=2))
    for each in (copy(browser), browser):
        await each.answer(interrupts, YES)
    assert sorted(bank.effects) == [(name, 1), (name, 2)]
    assert [start["approval"]["approver"] for start in bank.data("tool.started")] == ["alice"] * 2


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("mode", ["always_require", "never_require"])
async def test_a_call_with_defaults_is_approved_and_runs(open_bank, mode, named):
    class Fee(BaseModel):
        amount: int = 9000

    def charge(fee: Fee, currency: str = "EUR") -> None:
        bank.effects.append((fee, currency))

    bank = open_bank(review_all if mode == "never_require" else None, plain_approvals="all")
    bank.tools[:] = [tool(charge, approval_mode=mode)]
    browser = Browser(bank, named=named)
    await browser.answer(await browser.ask(call("charge", fee={})), YES)
    assert (bank.effects, bank.refusals) == ([({}, "EUR")], [])


async def test_their_yes_to_edited_arguments_approves_nothing(open_bank):
    bank = open_bank(review_all)
    browser = Browser(bank, named=True)
    await browser.answer(await browser.ask(call("pay", amount=8)), EDITED)
    assert (bank.effects, bank.events()) == ([], ["approval.requested", "approval.refused"])


@pytest.mark.parametrize(("payload", "approver"), [(NO, "alice"), (CANCEL, None)])
async def test_the_documented_endpoint_records_a_rejection(open_bank, payload, approver):
    bank = open_bank(review_all)
    browser = Browser(bank, named=True)
    await browser.answer(await browser.ask(call("pay", amount=8)), payload)
    assert (bank.effects, bank.one("approval.rejected")["approval"].get("approver")) == ([], approver)


async def test_a_request_that_was_asked_again_comes_back_stale_and_runs_nothing(open_bank):
    bank = open_bank(halve)
    browser = Browser(bank, named=True)
    again = await browser.answer(await browser.ask(call("wire", amount=8)), YES)
    await browser.answer(again, YES)
    assert (bank.effects, bank.refusals) == ([], ["stale"])


async def test_a_frontend_tool_is_not_said_to_have_run(open_bank):
    bank = open_bank()
    paint = {"name": "paint", "description": "Paint the page", "parameters": {"type": "object"}}
    await Browser(bank, named=False).ask(call("paint"), tools=[paint])
    assert (bank.events(), bank.one("tool.skipped")["reason"]) == (["tool.skipped"], "not_dispatched")


@pytest.mark.parametrize("name", ["wire", "pay"], ids=["always_require", "policy"])
@pytest.mark.parametrize("payload", [YES, NO], ids=["yes", "no"])
async def test_a_turn_that_runs_in_order_goes_on_after_the_answer(open_bank, name, payload):
    def policy(asked):
        return (
            review_all(asked) if (asked.tool, asked.arguments["amount"]) == ("pay", 8) else Decision.allow()
        )

    bank = open_bank(policy, plain_approvals="all")
    bank.model.function_invocation_configuration["allow_concurrent_invocation"] = False
    browser = Browser(bank, named=False)
    interrupts = await browser.ask(call(name, "c1", amount=8), call("pay", "c2", amount=1))
    assert (bank.effects, len(interrupts)) == ([], 1)
    assert await browser.answer(interrupts, payload) == []
    assert bank.effects == [(name, 8)] * (payload is YES) + [("pay", 1)]
