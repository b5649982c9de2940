"""Tools on the Responses API that MAF does not run."""

import pytest
from agent_framework import Message, tool

from maf_audit import ApprovalError, Decision
from tests.maf.ecosystem.wire import call, item, mcp_call, mcp_request, say
from tests.support.bank import no, yes

PNG = "iVBORw0KGgoAAAANSUhEUg=="
SHELL = {"call_id": "call_1", "action": {"commands": ["ls"]}}
SHELL_OUTPUT = [{"stdout": "", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]

BY_THE_PROVIDER = {
    "mcp": [mcp_call("lookup", name="Ann")],
    "web": [item("web_search_call", "ws", action={"type": "search", "query": "rates"})],
    "files": [item("file_search_call", "fs", queries=["rates"])],
    "code": [item("code_interpreter_call", "ci", container_id="c", code="1 + 1")],
    "code withheld": [item("code_interpreter_call", "ci", container_id="c", code=None)],
    "image": [item("image_generation_call", "ig", result=PNG)],
    "shell": [
        item("shell_call", "sh", **SHELL, environment={"type": "container_reference", "container_id": "c"}),
        item("shell_call_output", "sho", call_id="call_1", output=SHELL_OUTPUT),
    ],
    "tool search": [item("tool_search_call", "ts", call_id="call_1", execution="server", arguments={})],
    "function": [
        call("pay", "call_1", amount=5),
        item("function_call_output", "fco", call_id="call_1", output="ok"),
    ],
}
FOR_THE_APPLICATION = {
    "computer": item(
        "computer_call", "cu", call_id="call_1", action={"type": "screenshot"}, pending_safety_checks=[]
    ),
    "custom": item("custom_tool_call", "ctc", call_id="call_1", name="sql", input="DROP TABLE t"),
    "shell": item("shell_call", "sh", **SHELL, environment={"type": "local"}),
    "local shell": item(
        "local_shell_call", "lsh", call_id="call_1", action={"type": "exec", "command": ["ls"], "env": {}}
    ),
    "tool search": item("tool_search_call", "ts", call_id="call_1", execution="client", arguments={}),
}


@pytest.fixture(params=["responses", "stored"])
def api(request):
    return request.param


def deny_all(question):
    return Decision.deny("no")


@pytest.mark.parametrize("api", ["stored"])
@pytest.mark.parametrize("kind", BY_THE_PROVIDER)
async def test_a_call_that_the_provider_ran_is_observed_once_and_not_governed(open_bank, kind):
    bank, items = open_bank(deny_all), BY_THE_PROVIDER[kind]
    await bank.run([*items, say("found")])
    assert (bank.events(), bank.effects) == (["tool.observed"], [])
    seen = bank.one("tool.observed")
    assert (seen["hosted"], seen["correlation"]["call_id"]) == (True, items[0].get("call_id", items[0]["id"]))


@pytest.mark.parametrize("api", ["stored"])
@pytest.mark.parametrize("kind", FOR_THE_APPLICATION)
async def test_a_call_left_to_the_application_is_not_said_to_have_run(open_bank, kind):
    bank = open_bank(deny_all)
    await bank.run(FOR_THE_APPLICATION[kind])
    assert bank.events() == ["tool.skipped"]
    seen = bank.one("tool.skipped")
    assert (seen["reason"], seen["correlation"]["call_id"]) == ("not_dispatched", "call_1")
    assert "hosted" not in seen


async def test_a_local_shell_is_governed(open_bank):
    bank = open_bank(lambda question: Decision.deny(f"No {question.arguments['command']}"))
    shell = tool(lambda command: bank.effects.append(command), name="shell")
    bank.tools.append(bank.model.get_shell_tool(func=shell))
    await bank.run(FOR_THE_APPLICATION["shell"])
    assert (bank.effects, bank.events()) == ([], ["tool.denied"])
    assert "No ls" in str(bank.told)


async def test_a_hosted_approval_is_passed_on_once(open_bank, provider):
    bank = open_bank()
    answer = await bank.approve(await bank.ask(mcp_request("erase", name="Ann")))
    copy = bank.saved()
    await bank.send(answer)
    await bank.send(answer, session=copy)
    assert (provider.hosted_runs, bank.refusals) == (["erase"], ["replayed"])
    assert bank.events()[:4] == [
        "approval.requested",
        "approval.granted",
        "approval.forwarded",
        "tool.observed",
    ]
    assert bank.one("approval.forwarded")["approval"]["approver"] == "alice"


async def test_a_halt_keeps_a_hosted_approval_from_the_provider_until_it_is_lifted(open_bank, provider):
    bank = open_bank()
    answer = await bank.approve(await bank.ask(mcp_request("erase")))
    halt_id = await bank.governance.halt(tools="erase", actor="ops", reason="incident")
    with pytest.raises(ApprovalError, match="halted"):
        await bank.send(answer)
    assert (provider.hosted_runs, bank.one("approval.refused")["halt_id"]) == ([], halt_id)
    await bank.governance.lift(halt_id, actor="ops")
    await bank.send(answer)
    assert (provider.hosted_runs, bank.refusals) == (["erase"], ["halted"])


async def test_later_turns_do_not_pass_a_hosted_approval_on_again(open_bank, provider):
    bank = open_bank()
    answer = await bank.approve(await bank.ask(mcp_request("erase")))
    provider.script(call("pay", amount=5))
    await bank.send(answer)
    await bank.run()
    assert (provider.hosted_runs, bank.effects, bank.refusals) == (["erase"], [("pay", 5)], [])


async def test_a_refused_hosted_approval_does_not_come_back_with_the_history(open_bank, provider):
    bank = open_bank(plain_approvals="none")
    await bank.send(yes(await bank.ask(mcp_request("erase"))))
    await bank.run()
    assert (provider.hosted_runs, bank.refusals) == ([], ["approver_required"])


async def test_a_hosted_approval_behind_an_assistant_message_is_checked_too(open_bank, provider):
    bank = open_bank()
    request = await bank.ask(mcp_request("erase"))
    await bank.governance.reject(request, approver="bob")
    await bank.run(
        message=[Message("user", [yes(request)]), Message("assistant", ["ok"]), Message("user", ["go"])]
    )
    assert (provider.hosted_runs, bank.refusals) == ([], ["rejected"])


async def test_a_hosted_rejection_reaches_the_provider(open_bank, provider):
    bank = open_bank()
    await bank.send(no(await bank.ask(mcp_request("erase"))))
    assert provider.requests[-1]["input"][-1]["approve"] is False
    assert (provider.hosted_runs, bank.events()) == ([], ["approval.requested", "approval.rejected"])


async def test_hosted_requests_are_answered_by_id_and_a_reason_reaches_the_provider(open_bank, provider):
    bank = open_bank(inbox=True)
    await bank.run([mcp_request("erase"), mcp_request("lookup")])
    erase, lookup = await bank.governance.requests()
    await bank.governance.reject(erase.id, approver="mia", reason="Keep the files")
    await bank.approve(lookup.id)
    await bank.run(message=await bank.governance.answers(bank.session))
    assert (provider.hosted_runs, str(provider.requests[-1]["input"]).count("Keep the files")) == (
        ["lookup"],
        1,
    )


async def test_the_policy_does_not_judge_a_hosted_approval(open_bank, provider):
    bank = open_bank(deny_all)
    await bank.send(await bank.approve(await bank.ask(mcp_request("erase"))))
    assert (provider.hosted_runs, bank.evidence.decisions) == (["erase"], [])


@pytest.mark.parametrize("api", ["responses"])
async def test_a_history_that_the_caller_keeps_passes_an_approval_on_once(open_bank, provider):
    bank, history = open_bank(), [Message("user", ["go"])]
    paused = await bank.run(mcp_request("erase"), session=None)
    history += [*paused.messages, Message("user", [await bank.approve(*paused.user_input_requests)])]
    history += (await bank.run(message=history, session=None)).messages
    await bank.run(message=[*history, Message("user", ["thanks"])], session=None)
    assert (provider.hosted_runs, bank.refusals) == (["erase"], [])


@pytest.mark.parametrize("kind", ["mcp", "web", "files"])
async def test_arguments_that_a_stream_never_showed_get_no_digest(open_bank, streamed, kind):
    bank = open_bank()
    await bank.run(BY_THE_PROVIDER[kind])
    seen = bank.one("tool.observed")
    assert seen["gaps"] == ({"input_identity": {"reason": "not_reported"}} if streamed else {})
    assert ("input_identity" in seen["correlation"]) != streamed


async def test_a_plain_call_that_names_the_local_shell_is_run_by_nobody(open_bank):
    bank = open_bank()
    bank.tools.append(
        bank.model.get_shell_tool(func=tool(lambda command: bank.effects.append(command), name="sh"))
    )
    await bank.run(call("sh", command="ls"))
    assert (bank.effects, bank.events()) == ([], ["tool.skipped"])
