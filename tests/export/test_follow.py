"""`maf-audit ship --follow`, as a process of its own."""

import os
import re
import signal
import subprocess
from contextlib import contextmanager

import pytest

from maf_audit.evidence.events import Event
from tests.export.logs import Log, bodies, reconcile
from tests.support.cli import COMMAND, maf_audit
from tests.support.process import free_address
from tests.support.servers import wait_for


@contextmanager
def following(location, folder, *options, **settings):
    env = os.environ | {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in settings.items()}
    command = [*COMMAND, "ship", "--follow", *options]
    env |= {"MAF_AUDIT_LOG": str(location), "OTEL_METRIC_EXPORT_INTERVAL": "100"}
    with (
        (folder / "errors").open("wb") as errors,
        subprocess.Popen(command, env=env, cwd=folder, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def gauge(collector, name):
    found = re.search(rf"^maf_audit_ship_{name}\{{.*\}} (\S+)$", collector.scrape(), re.MULTILINE)
    return float(found[1]) if found else None


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_it_outlasts_a_collector_outage_and_a_kill_of_its_own(log, collector, tmp_path, protocol):
    address = collector.grpc if protocol == "grpc" else collector.http
    settings = {"ENDPOINT": f"http://{address}", "PROTOCOL": protocol}

    def caught_up():
        return reconcile(log.location, collector.sink)["ok"] and gauge(collector, "lag") == 0

    with following(log.calls(2).location, tmp_path, **settings):
        wait_for(caught_up)
        collector.kill()
        log.calls(2)
        wait_for(lambda: "Trying again" in (tmp_path / "errors").read_text())
        collector.start()
        wait_for(caught_up)

    with following(log.calls(1).location, tmp_path, **settings) as process:
        wait_for(caught_up)
        process.send_signal(signal.SIGINT)

        assert process.communicate(timeout=30)[0].startswith(b"Shipped 2 records")
        assert process.returncode == 0


def test_the_gauges_go_on_while_no_span_gets_through(log, collector, tmp_path):
    settings = {"ENDPOINT": f"http://{collector.http}", "TRACES_ENDPOINT": f"http://{free_address()}"}
    with following(log.calls(2).location, tmp_path, **settings):
        wait_for(lambda: gauge(collector, "lag") == 4)
        log.log("note")
        wait_for(lambda: gauge(collector, "lag") == 5)

        age = wait_for(lambda: (age := gauge(collector, "checkpoint_age_seconds")) > 1.5 and age)
        log.checkpoint()
        wait_for(lambda: gauge(collector, "checkpoint_age_seconds") < age)


def test_it_outlasts_a_restart_of_postgres(postgres, postgres_url, receiver, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")
    Log(postgres_url).calls(1).close()
    with following(postgres_url, tmp_path, ENDPOINT=receiver.url):
        wait_for(receiver.records)
        postgres.stop()
        wait_for(lambda: "Trying again" in (tmp_path / "errors").read_text())
        postgres.start()
        Log(postgres_url).calls(1).close()

        wait_for(lambda: receiver.records() == list(enumerate(bodies(postgres_url))))


def test_it_counts_each_event_from_zero_whoever_wrote_it(log, collector, tmp_path):
    def counts():
        pattern = r'^maf_audit_ship_records_total\{.*maf_audit_event="([^"]+)".*\} (\S+)$'
        return {event: float(count) for event, count in re.findall(pattern, collector.scrape(), re.MULTILINE)}

    with following(log.calls(2).location, tmp_path, ENDPOINT=f"http://{collector.http}"):
        wait_for(lambda: counts().get("tool.completed") == 2)
        assert counts()["log.halted"] == 0
        assert maf_audit("halt", "--actor", "ops", "--reason", "Drill", "--log", log.location).code == 0
        wait_for(lambda: counts()["log.halted"] == 1)

    assert counts().keys() == set(Event)
    assert {event: count for event, count in counts().items() if count} == {
        "tool.started": 2,
        "tool.completed": 2,
        "log.halted": 1,
    }
