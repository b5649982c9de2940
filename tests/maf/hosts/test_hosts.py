"""docs/hosts.md on the real hosts: a denial, an approval that runs once, the user and the spans."""

import asyncio
import json
import sys

import httpx

from maf_audit import Governance
from tests.maf.hosts.app import PAGE, recipes
from tests.support.process import HOST, Server, free_port, listening, wait_for
from tests.support.stores import records, verified


class Host(Server):
    def __init__(self, heading):
        super().__init__()
        self._heading, self._port = heading, free_port()
        self.address = f"{HOST}:{self._port}"
        self.url, self.log = f"http://{self.address}", self.folder / "audit.db"

    def _launch(self):
        env = {
            "PYTHONPATH": PAGE.parents[1],
            "MAF_AUDIT_LOG": self.log,
            "AGENTSERVER_STATE_ROOT": self.folder / "state",
            "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true",
            "DEVUI_AUTH_TOKEN": "token",
            "LOGNAME": "mia",
        }
        self._spawn([sys.executable, "-m", "tests.maf.hosts.app", self._heading, self._port], env)

    def _ready(self):
        return listening(self.address)

    def http(self, **headers):
        return httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)

    @property
    def paid(self):
        file = self.folder / "paid.txt"
        return list(map(int, file.read_text().split())) if file.exists() else []

    def assert_denied_and_paid_once(self, *, user, approver):
        assert self.paid == [500]
        log = records(self.log)
        [denial] = [each for each in log if each.event == "tool.denied"]
        [start] = [each for each in log if each.event == "tool.started"]
        assert (denial.data.decision.rule, denial.data.host.user) == ("too-much", user)
        assert (start.data.approval.approver, start.data.host.user) == (approver, user)

        spans = map(json.loads, (self.folder / "spans.txt").read_text().splitlines())
        names = {span["context"]["span_id"].removeprefix("0x"): span["name"] for span in spans}
        assert (names[denial.span_id], names[start.span_id]) == ("deny pay", "approved pay")
        assert {"run clerk", "require_approval pay"} <= set(names.values())
        verified(self.log)


def of_type(kind, items):
    return [each for each in items if each["type"] == kind]


def test_devui():
    def send(content):
        message = {"type": "message", "role": "user", "content": [content]}
        body = {"input": [message], "conversation": conversation, "metadata": {"entity_id": clerk}}
        lines = http.post("/v1/responses", json=body | {"stream": True}).raise_for_status().text.splitlines()
        return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]

    with Host("DevUI") as host, host.http(authorization="Bearer token") as http:
        [clerk] = [each["id"] for each in http.get("/v1/entities").json()["entities"]]
        conversation = http.post("/v1/conversations", json={"metadata": {"agent_id": clerk}}).json()["id"]

        [denied] = of_type("response.function_result.complete", send({"type": "input_text", "text": "5000"}))
        assert denied["status"] == "incomplete"

        [asked] = of_type("response.function_approval.requested", send({"type": "input_text", "text": "500"}))
        approve = {"type": "function_approval_response", "request_id": asked["request_id"], "approved": True}
        [paid] = of_type("response.function_result.complete", send(approve))
        assert (paid["status"], paid["output"]) == ("completed", "Paid")
        send(approve)
        host.assert_denied_and_paid_once(user="mia", approver="mia")


def test_foundry_hosting():
    def send(given, user="mia", **fields):
        body = {"input": given, "agent_session_id": "session-1", **fields}
        return http.post("/responses", json=body, headers={"x-agent-user-id": user}).raise_for_status().json()

    def approve(asked, user):
        [request] = of_type("mcp_approval_request", asked["output"])
        yes = {"type": "mcp_approval_response", "approval_request_id": request["id"], "approve": True}
        return send([yes], user, previous_response_id=asked["id"])

    with Host("Foundry hosting") as host, host.http() as http:
        [denied] = of_type("function_call_output", send("5000")["output"])
        assert "Denied by policy" in denied["output"]

        asked_again = approve(send("400", "tom"), "tom")  # he is no manager
        assert of_type("mcp_approval_request", asked_again["output"]) and host.paid == []

        asked = send("500")
        for _ in range(2):
            approve(asked, "mia")
        host.assert_denied_and_paid_once(user="mia", approver="mia")


def test_durable_task():
    from durabletask.client import TaskHubGrpcClient

    with Host("Durable Task") as host, TaskHubGrpcClient(host_address=host.address) as task_hub_client:
        page = {"task_hub_client": task_hub_client}
        exec(recipes("Durable Task")[1], page)
        send, session = page["send"], page["clerk"].create_session()

        contents = [each for message in send(session, "5000", "anna").messages for each in message.contents]
        [denied] = [each for each in contents if each.type == "function_result"]
        assert denied.additional_properties["maf_audit.not_run"] == "denied"

        [request] = send(session, "500", "anna").user_input_requests
        yes = request.to_function_approval_response(True)
        assert send(session, yes, "mia", ["manager"]).text == "Paid"
        send(session, yes, "mia", ["manager"])
        host.assert_denied_and_paid_once(user="anna", approver="mia")


async def test_a2a():
    from agent_framework.a2a import A2AAgent

    with Host("A2A") as host, Governance(audit=host.log) as inbox:
        async with httpx.AsyncClient(headers={"x-user": "anna"}, timeout=60, trust_env=False) as http:
            clerk = A2AAgent(url=host.url, http_client=http)
            assert "Denied by policy" in (await clerk.run("5000")).text

            run = asyncio.ensure_future(clerk.run("500"))
            [request] = await asyncio.to_thread(wait_for, lambda: asyncio.run(inbox.requests()))
            await inbox.approve(request.id, approver="mia", roles=["manager"])
            assert (await run).text == "Paid"
        host.assert_denied_and_paid_once(user="anna", approver="mia")
