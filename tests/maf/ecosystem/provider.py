"""An OpenAI-compatible server on loopback. Its model follows a script; its checks of a history are real."""

import json
import secrets
import threading
from collections import Counter, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.maf.ecosystem import wire


class BadHistory(Exception):
    pass


class Provider:
    def __init__(self):
        self.turns = deque()
        self.requests = []
        self.keys = []
        self.errors = []
        """Why it answered 400."""
        self.told = []
        """The call ID and text of each tool result in the last conversation that it was sent."""
        self.hosted_runs = []
        """The hosted tools that it ran on an approval."""
        self._stored = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()

    def script(self, *turns):
        self.turns.extend(turn if isinstance(turn, list) else [turn] for turn in turns)

    def complete(self, request):
        waiting, self.told = Counter(), []
        for message in request["messages"]:
            if message["role"] == "tool":
                self._answer(waiting, message["tool_call_id"], message["content"])
            else:
                _require_answered(waiting)
                waiting.update(each["id"] for each in message.get("tool_calls", ()))
        _require_answered(waiting)
        return (wire.completion_chunks if request.get("stream") else wire.completion)(self._next_turn())

    def respond(self, request):
        earlier = request.get("previous_response_id")
        if earlier and earlier not in self._stored:
            raise BadHistory("Previous response not found")
        items = self._stored.get(earlier, []) + request["input"]
        waiting, self.told = Counter(), []
        for item in items:
            if item["type"] in ("function_call", "shell_call"):
                waiting[item["call_id"]] += 1
            elif item["type"] in ("function_call_output", "shell_call_output"):
                self._answer(waiting, item["call_id"], item["output"])
        _require_answered(waiting)
        turn, response_id = self._run_approved(items) + self._next_turn(), f"resp_{secrets.token_hex(12)}"
        if request.get("store", True):
            self._stored[response_id] = items + turn
        return (wire.response_events if request.get("stream") else wire.response)(response_id, turn)

    def _run_approved(self, items):
        """Run each hosted call that the conversation approves and does not show as made."""
        asked = {item["id"]: item for item in items if item["type"] == "mcp_approval_request"}
        made = {item.get("approval_request_id") for item in items if item["type"] == "mcp_call"}
        answers = [item for item in items if item["type"] == "mcp_approval_response"]
        if asked.keys() - {answer["approval_request_id"] for answer in answers}:
            raise BadHistory("An approval request has no answer")
        calls = []
        for answer in answers:
            if (request := asked.get(answer["approval_request_id"])) is None:
                raise BadHistory("An approval has no request")
            if answer["approve"] and request["id"] not in made:
                self.hosted_runs.append(request["name"])
                call = wire.mcp_call(request["name"], **json.loads(request["arguments"]))
                calls.append(call | {"approval_request_id": request["id"]})
        return calls

    def _answer(self, waiting, call_id, text):
        if not waiting[call_id]:
            raise BadHistory("A tool result has no call")
        waiting[call_id] -= 1
        self.told.append((call_id, text))

    def _next_turn(self):
        return self.turns.popleft() if self.turns else [wire.say("done")]


def _require_answered(waiting):
    if waiting.total():
        raise BadHistory("A tool call has no result")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        provider = self.server.provider
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        provider.requests.append(request)
        provider.keys.append(self.headers["Authorization"])
        route = {"/v1/chat/completions": provider.complete, "/v1/responses": provider.respond}.get(self.path)
        if route is None:
            return self._send(404, json.dumps({"error": {"message": "Not found"}}))
        try:
            reply = route(request)
        except BadHistory as error:
            provider.errors.append(str(error))
            return self._send(400, json.dumps({"error": {"message": str(error)}}))
        if isinstance(reply, dict):
            return self._send(200, json.dumps(reply))
        events = "".join(f"data: {json.dumps(event)}\n\n" for event in reply)
        return self._send(200, events + "data: [DONE]\n\n", "text/event-stream")

    def _send(self, status, text, content_type="application/json"):
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
