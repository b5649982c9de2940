"""What the Collector has acknowledged, it keeps."""

import json
import socket
import threading
import time
import uuid
from contextlib import suppress

import pytest
import requests

from tests.collector.otlp import MIB, send, sink_lines, spans_in, stored_ids
from tests.support.servers import Collector, wait_for


@pytest.mark.parametrize("end", [Collector.stop, Collector.kill])
def test_a_restart_loses_nothing(collector, app, end):
    acknowledged = []
    for _ in range(3):
        collector.start()
        for _ in range(10):
            acknowledged += send(collector, app.batch(5))
        end(collector)

    assert stored_ids(collector) == sorted(acknowledged)


def test_a_kill_in_the_middle_of_traffic_loses_nothing_acknowledged(collector, app):
    acknowledged = []

    def traffic():
        with suppress(requests.RequestException):
            for _ in range(100_000):
                acknowledged.extend(send(collector, app.batch(5)))

    sender = threading.Thread(target=traffic)
    sender.start()
    wait_for(lambda: len(acknowledged) >= 250)
    collector.kill()
    sender.join()

    *whole, last = sink_lines(collector)
    with suppress(json.JSONDecodeError):  # an unacknowledged line may be torn
        json.loads(last)
        whole.append(last)
    assert {span["spanId"] for span in spans_in(whole)} >= set(acknowledged)


def test_rotation_keeps_more_files_than_the_default_hundred(app):
    with Collector(settings=["exporters.file/maf_audit.rotation.max_megabytes=1"]) as collector:
        body = {"maf_audit.shipped": True, "maf_audit.record.0.body": "x" * (MIB // 2)}
        acknowledged = [span_id for _ in range(110) for span_id in send(collector, app.batch(1, body))]
        collector.stop()

        assert len(list(collector.sink.iterdir())) == 110
        assert stored_ids(collector) == sorted(acknowledged)


@pytest.mark.parametrize("hangs", [False, True], ids=["dead", "hanging"])
def test_a_broken_viewer_neither_stalls_nor_doubles_the_audit_route(app, hangs):
    settings = [
        "exporters.otlp_grpc/viewer.sending_queue.queue_size=20000",
        "exporters.otlp_grpc/viewer.sending_queue.batch.max_size=10000",
        "processors.batch/viewer.send_batch_size=5",
    ]
    with socket.socket() as viewer:
        viewer.bind(("127.0.0.1", 0))
        if hangs:
            viewer.listen()
        with Collector(viewer="{}:{}".format(*viewer.getsockname()), settings=settings) as collector:
            acknowledged, slowest = [], 0
            for _ in range(100):
                began = time.monotonic()
                acknowledged += send(collector, app.batch(5))
                slowest = max(slowest, time.monotonic() - began)

            wait_for(lambda: "queue is full" in collector.output, "the viewer's queue to overflow")
            assert stored_ids(collector) == sorted(acknowledged)
            assert slowest < 4  # an export to the viewer times out after 5 s


def ids_in_storage(s3, prefix):
    return {span["spanId"] for span in spans_in(s3.objects(prefix).values())}


def test_s3_gets_the_scrubbed_governance_spans_and_the_disk_no_sink(s3, app):
    prefix = uuid.uuid4().hex
    with Collector(["collector.yaml", "s3.yaml"], env=s3.collector_env(prefix)) as collector:
        send(collector, app.batch(1, scope="agent_framework"))
        sent = send(
            collector, app.batch(1, {"prompt": "secret", "maf_audit.record.0.body": "é" * (MIB // 2)})
        )

        (span,) = spans_in(wait_for(lambda: s3.objects(prefix)).values())
        assert [span["spanId"]] == sent
        assert span["attributes"] == [
            {"key": "maf_audit.record.0.body", "value": {"stringValue": "é" * (MIB // 2)}}
        ]
        assert not collector.sink.exists()


@pytest.mark.parametrize("end", [Collector.kill, Collector.stop])
def test_spans_acknowledged_while_s3_is_down_arrive_after_both_restart(s3, app, end):
    prefix = uuid.uuid4().hex
    with Collector(["collector.yaml", "s3.yaml"], env=s3.collector_env(prefix)) as collector:
        s3.kill()
        try:
            acknowledged = [span_id for _ in range(25) for span_id in send(collector, app.batch(5))]
            wait_for(lambda: "Will retry" in collector.output, "an upload to fail")
            acknowledged += [span_id for _ in range(25) for span_id in send(collector, app.batch(5))]
            end(collector)
        finally:
            s3.start()
        assert s3.objects(prefix) == {}
        collector.start()

        with suppress(TimeoutError):
            wait_for(lambda: ids_in_storage(s3, prefix) >= set(acknowledged))
        assert ids_in_storage(s3, prefix) == set(acknowledged)
