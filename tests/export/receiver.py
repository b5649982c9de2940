"""An HTTP endpoint that keeps its requests, and gives the answers a real server cannot be made to give."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Answer(NamedTuple):
    status: int = 200
    body: bytes = b""
    headers: tuple = (("Content-Type", "application/x-protobuf"),)


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes
    answer: Answer


class Receiver(ThreadingHTTPServer):
    """Gives `answers` in turn, and after them whatever `otherwise(body)` returns."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers, self.requests = [], []
        self.otherwise = lambda body: Answer()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def spans(self):
        """Those that it acknowledged, each with its attributes."""
        taken = (request for request in self.requests if request.answer == Answer())
        return [
            (
                span,
                {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes},
            )
            for request in taken
            for resource in ExportTraceServiceRequest.FromString(request.body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]

    def records(self):
        """The index and body of each record that it acknowledged, as often as it came."""
        return sorted(
            (index, attributes[key.replace("index", "body")].encode())
            for _, attributes in self.spans()
            for key, index in attributes.items()
            if key.endswith(".index")
        )


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        answer = server.answers.pop(0) if server.answers else server.otherwise(body)
        server.requests.append(Request(self.path, dict(self.headers), body, answer))
        self.send_response(answer.status)
        for header in (*answer.headers, ("Content-Length", str(len(answer.body)))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(answer.body)

    do_PUT = do_POST

    def do_HEAD(self):
        self.send_error(403)

    def log_message(self, *_):
        pass
