"""The metrics route, and the dashboard's queries on a real Prometheus behind it."""

import re
from pathlib import Path

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource

import maf_audit
from maf_audit.evidence.events import Event
from tests.collector import contract, manual
from tests.collector.otlp import post
from tests.support.servers import Prometheus, wait_for


class Meters:
    def __init__(self, collector):
        self._url = f"http://{collector.http}/v1/metrics"
        self._reader = InMemoryMetricReader()
        resource = Resource({"service.name": "billing", "process.command_line": "secret"})
        self.provider = MeterProvider([self._reader], resource, shutdown_on_exit=False)
        self.get = self.provider.get_meter

    def send(self):
        assert post(self._url, encode_metrics(self._reader.get_metrics_data())) == 200


def samples(collector, name):
    """The labels and value of each series that has this name."""
    lines = re.findall(rf"^{name}\{{(.*)\}} (\S+)$", collector.scrape(), re.MULTILINE)
    return [(dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value)) for labels, value in lines]


def test_ids_are_dropped_from_labels_and_their_series_added_up(collector):
    meters = Meters(collector)
    theirs = meters.get("agent_framework").create_histogram(
        "agent_framework.function.invocation.duration", "s"
    )
    ours = meters.get("maf_audit").create_counter("maf_audit.decisions")
    for round_ in range(2):
        for number in range(50):
            secret = f"secret_{round_}_{number}"
            ids = [
                "gen_ai.tool.call.id",
                "gen_ai.tool.call.arguments",
                "session_id",
                "maf_audit.input_identity",
            ]
            labels = dict.fromkeys(ids, secret) | {"gen_ai.tool.name": "refund"}
            theirs.record(0.5, labels)
            ours.add(1, labels | {"maf_audit.approval.approver": secret})
        meters.send()

    assert "secret" not in collector.scrape()
    for name in ("agent_framework_function_invocation_duration_seconds_count", "maf_audit_decisions_total"):
        ((labels, value),) = samples(collector, name)
        assert (labels["gen_ai_tool_name"], value) == ("refund", 100)


def test_our_labels_are_kept(collector):
    meters = Meters(collector)
    with contract.instruments(meters.provider) as record:
        record()
        meters.send()

    for name, labels in contract.LABELS.items():
        (exposed, _), *_ = samples(collector, name.replace(".", "_") + r"\w*")
        ours = {label for label in exposed if label not in ("job", "le") and not label.startswith("otel_")}
        assert ours == {label.replace(".", "_") for label in labels}, name


def test_the_contract_has_every_instrument_in_the_source():
    source = "".join(path.read_text() for path in Path(maf_audit.__file__).parent.rglob("*.py"))

    assert set(re.findall(r'meter\.create_\w+\(\s*"([^"]+)"', source)) == set(contract.METRICS)


def test_every_dashboard_query_finds_data_with_the_labels_of_its_legend(collector):
    meters = Meters(collector)
    variables = {"$service": "billing", "$__rate_interval": "1m", "$__range": "1m"}
    targets = manual.dashboard_targets("prometheus")
    with Prometheus(collector.metrics) as prometheus, contract.instruments(meters.provider) as record:
        for count in (1, 2):  # a rate needs two samples
            record()
            meters.send()
            wait_for(lambda count=count: prometheus.query(f"maf_audit_decisions_total == {count}"))

        for target in targets:
            query = re.sub(r"\$\w+", lambda match: variables[match[0]], target["expr"])
            series = prometheus.query(query)
            assert len(series) == 1, query
            labels, value = series[0]
            assert value > 0, query
            assert set(labels) == set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])), query

        (alert,) = manual.alerts()
        assert [labels for labels, _ in prometheus.query(alert)] == [{"maf_audit_event": "log.dropped"}]

        (service,) = manual.dashboard()["templating"]["list"]
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", service["query"]).groups()
        assert [labels[label] for labels, _ in prometheus.query(metric)] == ["billing"]

    queries = " ".join(target["expr"] for target in targets)
    assert [name for name in contract.METRICS if name.replace(".", "_") not in queries] == []


def test_each_event_but_the_steps_of_a_judged_run_or_call_is_counted_on_a_panel():
    queries = " ".join(target["expr"] for target in manual.dashboard_targets("prometheus"))
    patterns = re.findall(r'maf_audit_event=~"([^"]+)"', queries)

    left = {event for event in Event if not any(re.fullmatch(pattern, event) for pattern in patterns)}
    assert left == {
        *("run.started", "run.finished", "run.denied", "run.handed_off"),
        *("tool.started", "tool.completed", "tool.failed", "tool.denied", "tool.held"),
    }
