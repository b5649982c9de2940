"""Copy the UI files out of a Jaeger 1 binary, because Jaeger's Go module has none."""

import re

from tests.support.process import Server, free_address, get, listening

_OTHER_LISTENERS = [
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
    "query.grpc-server.host-port",
]


class _AllInOne(Server):
    def __init__(self, binary):
        super().__init__()
        self._binary = binary
        self.address = free_address()

    def _launch(self):
        flags = [f"--{name}={free_address()}" for name in _OTHER_LISTENERS]
        command = [self._binary, f"--query.http-server.host-port={self.address}", *flags]
        self._spawn(command, {"JAEGER_DISABLED": "true"})

    def _ready(self):
        return listening(self.address)


def copy(binary, folder):
    """Save the start page, the files it names, and the files those name."""
    with _AllInOne(binary) as old:
        names = {"index.html"}
        for _ in range(3):
            for name in [name for name in names if not (folder / name).exists()]:
                content = get(f"http://{old.address}/{name}")
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
                names |= set(
                    re.findall(
                        r"static/(?:\w+/)*[\w.-]+\.(?:js|css|ico|svg|png)\b", content.decode("latin-1")
                    )
                )
