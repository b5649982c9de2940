"""The tools of a real MCP server, in another process."""

import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from agent_framework import AgentSession, FunctionTool, MCPStdioTool, observability
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from maf_audit import Decision, Rules
from maf_audit.maf.undocumented import mcp_names
from tests.maf.ecosystem.wire import call
from tests.support.bank import halve, review_all

pytestmark = pytest.mark.slow  # each test starts a server of its own


@pytest.fixture
def api():
    return "completions"


@asynccontextmanager
async def served(bank, **settings):
    server = str(Path(__file__).with_name("mcp_server.py"))
    async with MCPStdioTool("bank", sys.executable, args=[server], **settings) as tools:
        bank.tools = [tools]
        yield


def effects():
    return [int(line) for line in Path("effects.txt").read_text().split()]


async def test_its_calls_are_denied_transformed_and_recorded_as_they_ended(open_bank):
    bank = open_bank(lambda q: Decision.deny("Too much") if q.arguments["amount"] > 100 else halve(q))
    async with served(bank):
        await bank.run(*(call("transfer", f"c{n}", amount=n) for n in (500, 10, 26)))
    assert effects() == [5]
    assert bank.events() == ["tool.denied", "tool.started", "tool.completed", "tool.started", "tool.failed"]
    assert bank.one("tool.completed")["correlation"]["call_id"] == "c10"


@pytest.mark.parametrize(("policy", "mode"), [(review_all, None), (None, "always_require")])
async def test_an_approval_reaches_the_server_once(open_bank, policy, mode):
    bank = open_bank(policy)
    async with served(bank, approval_mode=mode):
        answer = await bank.approve(await bank.ask(call("transfer", amount=7)))
        copy = bank.saved()
        await bank.send(answer)
        await bank.send(answer, session=copy)
    assert (effects(), bank.refusals) == ([7], ["replayed"])


async def test_rules_and_approvers_see_the_defaults_of_the_servers_schema(open_bank):
    condition = "arguments.payout.amount + arguments.fee > 100"
    rule = f"{{id: large, tools: pay_out, when: {condition}, decision: require_approval}}"
    bank = open_bank(Rules(f"default: allow\nrules: [{rule}]"))
    async with served(bank):
        request = await bank.ask(call("pay_out", "c1", payout={}))
        assert request.function_call.parse_arguments() == {"payout": {"amount": 9000}, "fee": 3}
        await bank.send(await bank.approve(request))
        # The server would get this in place of its default, so the rule cannot tell the fee.
        host = {"function_invocation_kwargs": {"fee": 500}}
        await bank.run(call("pay_out", "c2", payout={"amount": 1}), **host)
    assert effects() == [9003]
    assert bank.one("tool.denied")["decision"]["source"] == "policy_error"


def test_the_servers_name_counts_as_it_was_sent_and_as_maf_respells_it():
    properties = {"_mcp_remote_name": "stock/clear", "_mcp_normalized_name": "stock-clear"}
    prefixed, plain = (
        FunctionTool(name=name, additional_properties=properties)
        for name in ("shop_stock-clear", "stock-clear")
    )
    assert (mcp_names(prefixed), mcp_names(plain)) == (("stock/clear", "stock-clear"), ("stock/clear",))


def rules(default, decision):
    return Rules(f"default: {default}\nrules: [{{id: r, tools: transfer, decision: {decision}}}]")


ONE_A_DAY = Rules("default: allow\nlimits: [{id: r, tools: transfer, window: day, max: 1}]")


async def test_what_restricts_a_tool_matches_the_servers_name_for_it_and_an_allow_does_not(open_bank):
    policies = [rules("allow", "deny"), rules("allow", "require_approval"), rules("deny", "allow"), ONE_A_DAY]
    bank = open_bank(ONE_A_DAY)
    async with served(bank, tool_name_prefix="shop"):
        await bank.run(call("shop_transfer", amount=1))
        for amount, policy in enumerate(policies, 2):
            bank.governance.use(policy)
            await bank.run(call("shop_transfer", f"c{amount}", amount=amount), session=AgentSession())
        bank.governance.use(Rules("default: allow"))
        halt = await bank.governance.halt(tools="transfer", actor="mia", reason="A drill")
        await bank.run(call("shop_transfer", "c9", amount=9))

    assert effects() == [1]
    *stopped, halted = bank.data("tool.denied", "approval.requested")
    assert [(each["decision"]["outcome"], each["decision"]["rule"]) for each in stopped] == [
        *(("deny", "r"), ("require_approval", "r"), ("deny", "default"), ("deny", "r"))
    ]
    assert (halted["halt_id"], halted["tool"], halted["mcp_names"]) == (halt, "shop_transfer", ["transfer"])


async def test_the_log_knows_its_tools_by_their_server(open_bank):
    bank = open_bank()
    async with served(bank):
        await bank.run()
    offered = {each["name"]: each for each in bank.one("run.finished")["offered"]}
    assert offered["transfer"] == {"name": "transfer", "server": "bank", "parameters": {"amount": "integer"}}


async def test_rules_see_structured_content_or_else_text_and_no_copy_escapes_them(open_bank):
    policy = """
    default: allow
    remember:
      - {id: read, tools: get_card}
      - {id: owners, tools: bank_get_card, values: result.owner}
      - {id: notes, tools: bank_get_note, values: result}
    rules:
      - {id: cards, stage: result, tools: get_card, decision: transform, redact: '4111-\\d+'}
      - {id: seen, tools: transfer, when: "seen.read && seen.owners + seen.notes == ['anna', 'ben']",
         decision: deny}
    """
    bank = open_bank(Rules(policy))
    async with served(bank, tool_name_prefix="bank"):
        response = await bank.run(
            call("bank_get_card", "c1"), call("bank_get_note", "c2"), call("bank_transfer", "c3", amount=1)
        )
        assert bank.one("tool.denied")["decision"]["reason"] == "Denied by rule seen"
        assert "[redacted]" in bank.told[0]
        bank.governance.use(
            Rules("default: allow\nrules: [{id: a, stage: result, tools: '*', decision: deny}]")
        )
        withheld = await bank.run(call("bank_get_card", "c4"))
    assert "4111-1111" not in str([response.to_dict(), withheld.to_dict(), bank.session.to_dict(), bank.told])


async def test_a_condition_reads_a_servers_links_and_files(open_bank):
    rule = """{id: a, stage: result, tools: "*", when: 'result.contains("4111")', decision: deny}"""
    bank = open_bank(Rules(f"default: allow\nrules: [{rule}]"))
    async with served(bank):
        await bank.run(
            call("get_file", "c1", as_link=True),
            call("get_file", "c2", as_link=False),
            call("get_note", "c3"),
        )
    assert bank.told == ["The tool ran, and the policy withheld its result: Denied by rule a"] * 2 + ["ben"]


async def test_a_servers_error_is_masked_and_in_no_span(open_bank, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(observability, "get_tracer", lambda: provider.get_tracer("maf"))
    monkeypatch.setattr(observability.OBSERVABILITY_SETTINGS, "enable_sensitive_data", True)
    rule = "{id: a, stage: result, tools: transfer, decision: transform, redact: executing}"
    bank = open_bank(Rules(f"default: allow\nrules: [{rule}]"))
    async with served(bank):
        response = await bank.run(call("transfer", amount=13))
    spans = {span.name: span.to_json() for span in exporter.get_finished_spans()}
    assert "Error [redacted] tool" in spans["execute_tool transfer"]
    assert "tool_error" in spans["tools/call transfer"]
    assert "executing" not in str([spans, response.to_dict(), bank.session.to_dict()])
