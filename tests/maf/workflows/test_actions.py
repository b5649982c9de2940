"""A declarative workflow's actions and direct MCP calls, against real servers."""

import asyncio
import subprocess
import sys
import uuid
from datetime import timedelta

import pytest
from agent_framework import InMemoryCheckpointStorage, MCPStreamableHTTPTool
from agent_framework.exceptions import ToolExecutionException
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from maf_audit import AuditError, Governance, Rules
from tests.export.logs import ship
from tests.gate.test_waiting import pending
from tests.maf.workflows.parts import UP_TO_100, payer, run
from tests.maf.workflows.services import services
from tests.maf.workflows.test_govern import NOT_MALLORY
from tests.support.bank import halve, review_all
from tests.support.cli import maf_audit
from tests.support.servers import wait_for

pytestmark = pytest.mark.server

DENY = Rules("default: deny")
RAN = ["tool.started", "tool.completed"]


@pytest.fixture(scope="module")
def running():
    with services() as served:
        yield served


@pytest.fixture
def served(running, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    running.effects.clear()
    return running


def declared(*actions, tools=None, agents=None):
    from agent_framework import declarative  # slow to load

    factory = declarative.WorkflowFactory(
        agents=agents,
        http_request_handler=declarative.DefaultHttpRequestHandler(),
        mcp_tool_handler=declarative.DefaultMCPToolHandler(),
    )
    for name, function in (tools or {}).items():
        factory.register_tool(name, function)
    numbered = [{"id": f"action{number}", **action} for number, action in enumerate(actions)]
    return factory.create_workflow_from_definition({"name": "cleanup", "actions": numbered})


def function(name="pay", **arguments):
    output = {"result": "Local.paid"}
    return {"kind": "InvokeFunctionTool", "functionName": name, "arguments": arguments, "output": output}


def mcp(served, **arguments):
    where = {"serverUrl": f"{served.url}/mcp", "toolName": "clear_stock"}
    return {"kind": "InvokeMcpTool", **where, "arguments": arguments, "output": {"result": "Local.cleared"}}


def http(served, method="GET", **more):
    return {"kind": "HttpRequestAction", "method": method, "url": f"{served.url}/orders", **more}


def variables(flow):
    return flow._runner.state.get("_declarative_workflow_state")["Local"]


async def governed(bank, flow):
    async with bank.governance.govern("nightly"):
        return await run(bank, flow, "go")


async def test_a_denied_function_gives_an_error_and_the_workflow_goes_on(open_bank):
    bank = open_bank(UP_TO_100)
    flow = declared(function(amount=5), function(amount=500), tools={"pay": bank.tools[0].func})
    result = await governed(bank, flow)
    assert (bank.effects, result.get_outputs()) == ([("pay", 5)], ["paid"])
    assert "Denied by rule cap" in variables(flow)["paid"]["error"]
    assert bank.events() == [*RAN, "tool.denied"]


async def test_a_tool_is_judged_once_under_its_own_name_and_runs_as_transformed(open_bank):
    bank = open_bank(halve)
    await governed(bank, declared(function("Alias", amount=10), tools={"Alias": bank.tools[0]}))
    assert (bank.effects, bank.evidence.decisions) == ([("pay", 5)], [("pay", "allow")])


async def test_a_function_that_was_never_entered_is_not_said_to_have_run(open_bank):
    def breaks():
        raise TypeError("inside")

    bank = open_bank()
    bank.tools[0].max_invocations = 1
    tools = {"pay": bank.tools[0], "plain": bank.tools[0].func, "breaks": breaks}
    actions = (function("plain", sum=5), function(amount=5), function(amount=6), function("breaks"))
    await governed(bank, declared(*actions, tools=tools))
    assert [data["ran"] for data in bank.data("tool.failed")] == ["no", "no", "yes"]


async def test_a_rule_sees_a_functions_defaults(open_bank):
    bank = open_bank(UP_TO_100)
    await governed(bank, declared(function(), tools={"pay": lambda amount=900: bank.effects.append(amount)}))
    assert (bank.effects, bank.one("tool.denied")["decision"]["source"]) == ([], "policy")


async def test_an_mcp_action_is_judged_once_and_recorded_as_it_ended(open_bank, served):
    rule = "{id: cap, tools: clear_stock, when: arguments.count > 100, decision: deny}"
    bank = open_bank(Rules(f"default: allow\nrules: [{rule}]"))
    flow = declared(*(mcp(served, count=count) for count in (5, 13, 500)))
    result = await governed(bank, flow)
    assert (served.effects, result.get_outputs()) == ([("clear_stock", 5)], ["cleared"])
    assert variables(flow)["cleared"].startswith("Error: Denied by policy")
    assert bank.events() == [*RAN, "tool.started", "tool.failed", "tool.denied"]


async def test_a_rule_sees_an_http_actions_method_and_url_and_a_denial_ends_the_workflow(open_bank, served):
    from agent_framework.declarative import DeclarativeActionError

    bank = open_bank(
        Rules("""
default: deny
record: [{tools: http_request, clear: [method, url]}]
rules: [{id: reads, tools: http_request, when: 'arguments.method == "GET"', decision: allow}]
""")
    )
    read = http(served, queryParameters={"day": "1 May"}, headers={"x-key": "secret"}, response="Local.read")
    flow = declared(read, http(served, "DELETE"), http(served))
    with pytest.raises(DeclarativeActionError, match="No rule allows this call"):
        await governed(bank, flow)
    assert (served.effects, variables(flow)["read"]) == ([("GET", "day=1%20May", "secret")], {"orders": 3})
    assert bank.one("tool.started")["recorded"] == {
        "method": "GET",
        "url": f"{served.url}/orders?day=1%20May",
    }
    assert bank.events() == [*RAN, "tool.denied"]


async def test_an_http_action_is_sent_as_transformed(open_bank, served):
    rule = (
        f"{{id: one, tools: http_request, decision: transform, set: {{url: '\"{served.url}/orders?n=1\"'}}}}"
    )
    bank = open_bank(Rules(f"default: deny\nrules: [{rule}]"))
    await governed(bank, declared(http(served, queryParameters={"n": "all"})))
    assert served.effects == [("GET", "n=1", None)]


async def test_the_results_of_actions_are_masked_or_withheld(open_bank, served):
    bank = open_bank(
        Rules("""
default: allow
rules:
  - {id: mask, stage: result, tools: http_request, decision: transform, redact: [orders]}
  - {id: hide, stage: result, tools: clear_stock, decision: deny}
""")
    )
    flow = declared(http(served, response="Local.read"), mcp(served, count=5))
    await governed(bank, flow)
    assert list(variables(flow)["read"].values()) == [3] and "orders" not in variables(flow)["read"]
    assert "withheld its result" in variables(flow)["cleared"]


async def test_an_action_is_judged_for_the_workflows_user_after_its_own_approval(open_bank, instrumentor):
    from agent_framework.declarative import ToolApprovalResponse

    bank, storage = open_bank(NOT_MALLORY), InMemoryCheckpointStorage()
    instrumentor.instrument(governance=bank.governance)
    action, tools = function(amount=5) | {"requireApproval": True}, {"pay": bank.tools[0]}
    with bank.governance.scope(user="mallory"):
        paused = await run(bank, declared(action, tools=tools), "go", checkpoint_storage=storage)
    [asked] = paused.get_request_info_events()
    latest = await storage.get_latest(workflow_name="cleanup")
    options = {"checkpoint_id": latest.checkpoint_id, "checkpoint_storage": storage}
    await run(
        bank,
        declared(action, tools=tools),
        responses={asked.request_id: ToolApprovalResponse(True)},
        **options,
    )
    assert (bank.effects, bank.one("tool.denied")["host"]["user"]) == ([], "mallory")


async def test_a_failure_of_the_log_reaches_the_caller_though_a_function_action_hides_errors(open_bank):
    bank = open_bank()
    with Governance(audit="other.db") as governance, pytest.raises(AuditError):
        async with governance.govern("nightly"):
            governance.audit.close()
            await run(bank, declared(function(amount=5), tools={"pay": bank.tools[0]}), "go")
    assert bank.effects == []


async def test_an_agent_in_a_declarative_step_is_governed(open_bank):
    bank = open_bank(UP_TO_100)
    agents = {"clerk": payer(bank, "clerk", 500, 5, governed=False)}
    await governed(bank, declared({"kind": "InvokeAzureAgent", "agent": {"name": "clerk"}}, agents=agents))
    assert (bank.effects, bank.one("tool.denied")["agent"]["name"]) == ([("pay", 5)], "clerk")


@pytest.mark.parametrize("stop", ["default", "halt"])
async def test_under_the_instrumentor_no_action_gets_past(open_bank, served, instrumentor, stop):
    bank = open_bank(DENY if stop == "default" else None)
    flow = declared(function(amount=5), mcp(served, count=5), http(served), tools={"pay": bank.tools[0]})
    instrumentor.instrument(governance=bank.governance)
    if stop == "halt":
        await bank.governance.halt(actor="olga", reason="a drill")
    with pytest.raises(Exception, match="Denied by policy"):
        await run(bank, flow, "go")
    assert (bank.effects, served.effects) == ([], [])
    assert bank.evidence.decisions == [("pay", "deny"), ("clear_stock", "deny"), ("http_request", "deny")]


async def test_outside_a_governed_run_every_action_runs_unrecorded(open_bank, served):
    bank = open_bank(DENY)
    flow = declared(function(amount=5), mcp(served, count=5), http(served), tools={"pay": bank.tools[0]})
    await run(bank, flow, "go")
    assert (len(bank.effects + served.effects), bank.events("run.", "tool.")) == (3, [])


async def test_each_kind_of_action_waits_in_place_for_its_approval(open_bank, served):
    bank = open_bank(review_all, inbox=True, approval_wait=timedelta(minutes=1))
    flow = declared(function(amount=5), mcp(served, count=5), http(served), tools={"pay": bank.tools[0]})
    running = asyncio.create_task(governed(bank, flow))
    for done, tool in enumerate(["pay", "clear_stock", "http_request"]):
        [request] = await pending(bank.governance)
        assert (request.tool, len(bank.effects + served.effects)) == (tool, done)
        await bank.governance.approve(request.id, approver="mia")
    await running
    assert [data["approval"]["approver"] for data in bank.data("tool.started")] == ["mia"] * 3


async def test_a_direct_mcp_call_is_judged_as_an_agents_would_be(open_bank, served):
    rule = "{id: cap, tools: shop_clear_stock, when: arguments.count > 100, decision: deny}"
    bank = open_bank(Rules(f"default: allow\nrules: [{rule}]"))
    async with MCPStreamableHTTPTool("stock", f"{served.url}/mcp", tool_name_prefix="shop") as server:
        async with bank.governance.govern("nightly"):
            [said] = await server.call_tool("clear_stock", count=5)
            with pytest.raises(ToolExecutionException, match="Denied by rule cap"):
                await server.call_tool("clear_stock")
            await server.functions[0].invoke(count=6)
            with pytest.raises(ToolExecutionException):
                await server.call_tool("made_up_4711")
        await server.call_tool("clear_stock", count=700)
    assert (said.text, [count for _, count in served.effects]) == ("cleared", [5, 6, 700])
    assert [span.name for span in bank.evidence.spans] == [
        *("allow shop_clear_stock", "deny shop_clear_stock", "allow shop_clear_stock", "allow", "run nightly")
    ]


def test_the_declarative_package_is_loaded_only_by_the_application():
    program = (
        "import sys; from maf_audit.instrumentor import MafAuditInstrumentor as I; I().instrument(); "
        "print([name for name in sys.modules if 'declarative' in name])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout == "[]\n"


async def test_a_denied_action_shows_in_jaeger_and_verifies_from_the_sink(
    collector_to_jaeger, jaeger, served, instrumentor
):
    service, endpoint = f"cleanup-{uuid.uuid4().hex[:8]}", f"http://{collector_to_jaeger.http}"
    provider = TracerProvider(resource=Resource({"service.name": service}), shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{endpoint}/v1/traces")))
    policy = Rules("default: deny\nrules: [{id: reads, tools: http_request, decision: allow}]")
    with Governance(policy, "audit.db", tracer_provider=provider) as governance:
        instrumentor.instrument(governance=governance)
        await declared(http(served), mcp(served, count=5)).run("go")
    provider.shutdown()

    def spans():
        traces = jaeger.search(service, {"maf_audit.decision.outcome": "deny"})
        found = {span["operationName"]: span for trace in traces for span in trace["spans"]}
        return "run workflow" in found and found

    shown = wait_for(spans)
    assert shown.keys() == {"run workflow", "allow http_request", "deny clear_stock"}
    assert shown["deny clear_stock"]["references"][0]["spanID"] == shown["run workflow"]["spanID"]
    assert served.effects == [("GET", "", None)]

    assert ship("audit.db", endpoint).code == 0
    assert maf_audit("verify", "--log", collector_to_jaeger.sink).code == 0
    listed = maf_audit(
        "calls", "--log", collector_to_jaeger.sink, "--tool", "clear_stock", "--format", "jsonl"
    )
    assert '"denied"' in listed.out
