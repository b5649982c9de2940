"""Real agents lose live spans in each of the ways that the SDK loses them. Shipping makes the sink whole."""

import json
import signal
import uuid
from collections import Counter

from tests.collector.otlp import App, send, stored
from tests.export.logs import bodies, findings, reconcile, ship
from tests.support import billing
from tests.support.cli import maf_audit
from tests.support.servers import Collector, wait_for

HOUR = "3600000"
NO_SAMPLING = {"OTEL_TRACES_SAMPLER": "always_off"}
SMALL_QUEUE = {"OTEL_BSP_MAX_QUEUE_SIZE": "2", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2"}


def settings(collector):
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{collector.http}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "1",
        "OTEL_BSP_SCHEDULE_DELAY": HOUR,
        "OTEL_SERVICE_NAME": f"billing-{uuid.uuid4().hex[:8]}",
    }


def span_ids(log):
    return {json.loads(body)["span_id"] for body in bodies(log)}


def test_nothing_is_missing_in_the_end_and_nothing_is_doubled_in_the_viewer(
    collector_to_jaeger, jaeger, tmp_path
):
    collector, log = collector_to_jaeger, tmp_path / "audit.db"
    url, env = f"http://{collector.http}", settings(collector)

    def work(what, **more):
        """Return the exit code, and how many spans the sink lacks and has of those that the agent made."""
        before = span_ids(log) if log.exists() else set()
        done = billing.run(what, log, **env, **more)
        made = span_ids(log) - before
        arrived = made & {span["spanId"] for span in stored(collector)}
        return done.returncode, len(made - arrived), len(arrived)

    def viewed():
        traces = jaeger.search(env["OTEL_SERVICE_NAME"])
        return Counter(span["spanID"] for trace in traces for span in trace["spans"])

    assert work("day") == (0, 1, 10)  # the application's record has no live span
    assert work("day", **NO_SAMPLING) == (0, 11, 0)
    code, lost, arrived = work("rush", **SMALL_QUEUE)
    assert (code, lost > 1, lost + arrived) == (0, True, 52)
    assert work("crash") == (-signal.SIGKILL, 3, 0)
    live = {span["spanId"] for span in stored(collector)}
    wait_for(lambda: live <= viewed().keys())
    collector.kill()
    assert work("day") == (0, 11, 0)
    assert ship(log, url, "--retry-for", 0).code == 2
    collector.start()
    seen = viewed()

    assert ship(log, url).code == 0
    assert ship(log, url, "--cursor", tmp_path / "another").code == 0  # all of it, a second time

    assert findings(reconcile(log, collector.sink)) == {}
    assert maf_audit("export", "--log", collector.sink).out.encode().splitlines() == bodies(log)
    verdict = json.loads(maf_audit("verify", "--log", collector.sink, "--json").out)
    assert (verdict["verdict"], verdict["unsigned"]) == ("verified", 0)
    assert [start["event"] for start in verdict["unfinished"]] == ["run.started", "tool.started"]

    send(collector, (last := App()).batch(1))  # once this is shown, so is whatever was before it
    wait_for(lambda: jaeger.search(last.service))
    assert viewed() == seen
    assert set(seen.values()) == {1}


def test_a_bucket_is_made_whole_too(s3_env, tmp_path):
    prefix, log = uuid.uuid4().hex, tmp_path / "audit.db"
    sink = f"s3://{s3_env.bucket}/{prefix}"
    with Collector(["collector.yaml", "s3.yaml"], env=s3_env.collector_env(prefix)) as collector:
        url = f"http://{collector.http}"
        assert billing.run("day", log, **settings(collector)).returncode == 0
        wait_for(lambda: s3_env.objects(prefix), seconds=60)
        live = s3_env.objects(prefix).keys()
        assert list(findings(reconcile(log, sink))) == ["missing"]

        assert ship(log, url).code == 0
        collector.kill()  # while the spans wait in its queue
        collector.start()
        wait_for(lambda: reconcile(log, sink)["ok"], seconds=60)

        s3_env.store(prefix).delete(sorted(s3_env.objects(prefix).keys() - live))
        assert "Sent " in maf_audit("reconcile", sink, "--log", log, "--resend", "--endpoint", url).err
        wait_for(lambda: reconcile(log, sink)["ok"], seconds=60)

    assert maf_audit("export", "--log", sink).out.encode().splitlines() == bodies(log)
