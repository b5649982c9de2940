"""The real Jaeger, with traces in memory: a restart forgets them."""

import json
from urllib.error import HTTPError
from urllib.parse import urlencode

from tests.support import programs
from tests.support.process import Server, free_address, get


class Jaeger(Server):
    def __init__(self, *, ui=False, otlp=None, http=None):
        self._command = [programs.jaeger(), f"--config={programs.CONFIGS / 'jaeger.yaml'}"]
        if ui and (assets := programs.jaeger_ui()):
            self._command.append(f"--set=extensions.jaeger_query.ui.assets_path={assets}")
        super().__init__()
        self.otlp = otlp or free_address()
        http = http or free_address()
        self.url = f"http://{http}"
        self._env = {
            "JAEGER_OTLP": self.otlp,
            "JAEGER_HTTP": http,
            "JAEGER_GRPC": free_address(),
            "OTEL_TRACES_SAMPLER": "always_off",
        }

    def search(self, service, tags=None):
        """The traces, in Jaeger's JSON, in which one span of `service` has all of `tags`."""
        query = urlencode({"service": service, "tags": json.dumps(tags or {}), "limit": 10_000})
        return json.loads(get(f"{self.url}/api/traces?{query}"))["data"] or []

    def trace(self, trace_id):
        """One trace by its hex ID, or None."""
        try:
            return json.loads(get(f"{self.url}/api/traces/{trace_id}"))["data"][0]
        except HTTPError as error:
            if error.code == 404:
                return None
            raise

    def _launch(self):
        self._spawn(self._command, self._env)

    def _ready(self):
        return "Everything is ready" in self.output  # an open port could be another server's
