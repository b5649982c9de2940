"""Serves one recipe of docs/hosts.md, given its heading and a port. It writes to the working folder."""

import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from agent_framework import Content
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from maf_audit import Rules
from maf_audit.testing import ScriptedClient, call

PAGE = Path(__file__).parents[3] / "docs/hosts.md"
POLICY = """
default: deny
rules:
  - {id: too-much, tools: pay, when: arguments.amount > 1000, decision: deny}
  - {id: review, tools: pay, decision: require_approval, approvers: {role: manager}}
"""


def recipes(heading):
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^```py\n(.*?)^```", section, re.MULTILINE | re.DOTALL)


class Clerk(ScriptedClient):
    """Pays the amount that it is sent, and then repeats the tool's result."""

    def _next_turn(self):
        last = self.heard[-1].contents[-1]
        if last.type == "function_result":
            return [Content.from_text(str(last.result))]
        return [call("pay", amount=int(last.text))]


def pay(amount: int) -> str:
    with Path("paid.txt").open("a") as paid:
        print(amount, file=paid)
    return "Paid"


def for_durable_task(port):
    """The in-memory backend's own `start` would listen on every interface."""
    import grpc
    from durabletask.internal.orchestrator_service_pb2_grpc import add_TaskHubSidecarServiceServicer_to_server
    from durabletask.testing import InMemoryOrchestrationBackend
    from durabletask.worker import TaskHubGrpcWorker

    server, address = grpc.server(ThreadPoolExecutor(10)), f"127.0.0.1:{port}"
    add_TaskHubSidecarServiceServicer_to_server(InMemoryOrchestrationBackend(), server)
    server.add_insecure_port(address)
    server.start()
    return {"task_hub_worker": TaskHubGrpcWorker(host_address=address), "backend": server}


def for_a2a(port):
    from a2a.types import AgentCapabilities, AgentCard
    from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
    from starlette.middleware import Middleware
    from starlette.middleware.authentication import AuthenticationMiddleware

    class ByHeader(AuthenticationBackend):
        async def authenticate(self, connection):
            return AuthCredentials(), SimpleUser(connection.headers["x-user"])

    card = AgentCard(name="clerk", capabilities=AgentCapabilities(streaming=True))
    return {"card": card, "sign_in": Middleware(AuthenticationMiddleware, backend=ByHeader())}


def for_foundry(port):
    return {"host": "127.0.0.1", "roles_of": lambda user: ["manager"] * (user == "mia")}


def main(heading, port):
    with Path("spans.txt").open("a") as spans:
        provider = TracerProvider()
        exporter = ConsoleSpanExporter(out=spans, formatter=lambda span: span.to_json(indent=None) + "\n")
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)

        names = {"client": Clerk(), "tools": [pay], "policy": Rules(POLICY), "port": port}
        more = {"Durable Task": for_durable_task, "A2A": for_a2a, "Foundry hosting": for_foundry}
        if heading in more:
            names |= more[heading](port)
        exec(recipes(heading)[0], names)
        if heading == "Durable Task":  # its worker runs in the background
            threading.Event().wait()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
