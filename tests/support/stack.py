"""Run a Collector and Jaeger on their usual loopback ports until Ctrl-C: `python -m tests.support.stack`."""

import os
import signal
import sys
import time

import pytest

from tests.support.process import HOST, listening
from tests.support.servers import Collector, Jaeger

COLLECTOR = {
    "MAF_AUDIT_OTLP_GRPC": f"{HOST}:4317",
    "MAF_AUDIT_OTLP_HTTP": f"{HOST}:4318",
    "MAF_AUDIT_METRICS": f"{HOST}:8889",
}
JAEGER = {"otlp": f"{HOST}:14317", "http": f"{HOST}:16686"}


def run():
    if taken := [address for address in [*COLLECTOR.values(), *JAEGER.values()] if listening(address)]:
        return f"Already in use: {', '.join(taken)}"
    sink = os.environ.get("MAF_AUDIT_SINK", ".maf-audit/sink")
    with (
        Jaeger(ui=True, **JAEGER) as jaeger,
        Collector(sink=sink, env=COLLECTOR, viewer=jaeger.otlp) as collector,
    ):
        print(
            f"Jaeger      {jaeger.url}\n"
            f"OTLP        http://{collector.http} (HTTP), {collector.grpc} (gRPC)\n"
            f"Metrics     http://{collector.metrics}/metrics\n"
            f"Audit sink  {collector.sink}\n\n"
            "In another terminal:\n"
            f"  OTEL_EXPORTER_OTLP_ENDPOINT=http://{collector.http} maf-audit demo\n\n"
            "Ctrl-C stops both.",
            flush=True,
        )
        while jaeger.running and collector.running:
            time.sleep(0.5)
        ended = collector if jaeger.running else jaeger
        return f"{type(ended).__name__} ended:\n{ended.output[-4000:]}"


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return run()
    except KeyboardInterrupt:
        return 0
    except (pytest.skip.Exception, pytest.fail.Exception) as reason:
        return str(reason)


if __name__ == "__main__":
    sys.exit(main())
