"""The main job on real parts: an agent, the SDK and its OTLP exporter, a Collector, and Jaeger."""

import json
import os
import re
import uuid
from collections import defaultdict
from datetime import datetime
from types import SimpleNamespace

import pytest

from tests.collector import contract
from tests.collector.otlp import attributes, sink_lines, stored
from tests.export.logs import bodies, findings, reconcile, ship
from tests.support import billing
from tests.support.cli import demo, maf_audit
from tests.support.servers import Collector, wait_for


@pytest.fixture(scope="module", params=["grpc", "http/protobuf"])
def day(request, jaeger, tmp_path_factory):
    """What one working day left behind: before the log was shipped (`live`), and after."""
    log, service = tmp_path_factory.mktemp("day") / "audit.db", f"billing-{uuid.uuid4().hex[:8]}"
    with Collector(viewer=jaeger.otlp) as collector:
        address = collector.grpc if request.param == "grpc" else collector.http
        done = billing.run(
            "day",
            log,
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://{address}",
            OTEL_EXPORTER_OTLP_PROTOCOL=request.param,
            OTEL_SERVICE_NAME=service,
        )
        assert done.returncode == 0, done.stderr
        live, spans = stored(collector), defaultdict(list)
        for record in map(json.loads, bodies(log)):
            if record["span"].get("traced", True):
                spans[record["span_id"]].append(record)
        assert ship(log, f"http://{collector.http}").code == 0
        yield SimpleNamespace(log=log, service=service, collector=collector, live=live, spans=dict(spans))


def shown(jaeger, day, tags=None):
    return [span for trace in jaeger.search(day.service, tags) for span in trace["spans"]]


def tags_of(span):
    return {tag["key"]: tag["value"] for tag in span["tags"]}


def microseconds(stamp):
    return round(datetime.fromisoformat(stamp).timestamp() * 1e6)


def test_the_sink_holds_exactly_the_governance_spans(day):
    assert sorted(span["spanId"] for span in day.live) == sorted(day.spans)
    assert sorted(span["name"] for span in day.live) == [
        "allow refund",
        "allow refund",
        "approval.granted refund",
        "approved refund",
        "deny refund",
        "require_approval refund",
        "run billing",
        "run billing",
        "tool.skipped",
        "transform refund",
    ]


def test_each_span_says_what_its_records_say(day):
    for span in day.live:
        records, said = day.spans[span["spanId"]], attributes(span)
        last, data = records[-1], records[-1]["data"]
        correlation = data["correlation"]
        expected = {
            **{f"maf_audit.record.{number}.id": record["id"] for number, record in enumerate(records)},
            "maf_audit.event": last["event"],
            "maf_audit.run.id": last["run_id"],
            "maf_audit.session.id": "day",
            "gen_ai.tool.name": data.get("tool"),
            "gen_ai.tool.call.id": correlation.get("call_id"),
            "maf_audit.occurrence.id": correlation.get("occurrence_id"),
            "maf_audit.input_identity": correlation.get("input_identity"),
            "maf_audit.enforced_identity": correlation.get("enforced_identity"),
            "maf_audit.decision.outcome": data.get("decision", {}).get("outcome"),
        }

        assert {name: said.get(name) for name in expected} == expected
        assert (span["traceId"], span.get("parentSpanId")) == (
            last["trace_id"],
            last["span"].get("parent_id"),
        )
        assert int(span["endTimeUnixNano"]) == microseconds(last["time"]) * 1000
        assert attributes(span["resource"])["service.name"] == last["service"] == day.service


def test_a_shipped_span_is_its_live_span_with_the_records_on_board(day):
    def bare(span):
        fields = ("traceId", "parentSpanId", "name", "kind", "startTimeUnixNano", "endTimeUnixNano", "status")
        links = [(link["traceId"], link["spanId"]) for link in span.get("links", [])]
        cargo = re.compile(r"maf_audit\.(shipped|origin|record\.\d\.(index|body))")
        own = {name: value for name, value in attributes(span).items() if not cargo.fullmatch(name)}
        return {field: span.get(field) for field in fields}, links, own

    shipped = {span["spanId"]: span for span in stored(day.collector)[len(day.live) :]}

    assert [bare(shipped[span["spanId"]]) for span in day.live] == [bare(span) for span in day.live]
    assert findings(reconcile(day.log, day.collector.sink)) == {}
    assert maf_audit("verify", "--log", day.collector.sink).code == 0


def test_jaeger_finds_the_denied_call_by_call_id_and_by_session_id(day, jaeger):
    (denied,) = (records[0] for records in day.spans.values() if records[0]["event"] == "tool.denied")
    by_call = {"gen_ai.tool.call.id": billing.DENIED_CALL}
    by_session = {"maf_audit.session.id": "day", "maf_audit.decision.outcome": "deny"}

    for tags in (by_call, by_session):
        spans = wait_for(lambda tags=tags: shown(jaeger, day, tags))
        (span,) = (span for span in spans if tags.items() <= tags_of(span).items())
        assert (span["traceID"], span["spanID"]) == (denied["trace_id"], denied["span_id"])
        assert (span["operationName"], "error" in tags_of(span)) == ("deny refund", False)
    assert shown(jaeger, day, {"gen_ai.tool.call.id": "call_never_made"}) == []


def test_jaeger_shows_each_execution_under_its_decision_and_linked_to_its_approval(day, jaeger):
    wait_for(lambda: day.spans.keys() <= {span["spanID"] for span in shown(jaeger, day)})
    spans = shown(jaeger, day)
    names = {span["spanID"]: span["operationName"] for span in spans}

    def referred_to(name):
        referring = (span for span in spans if span["operationName"] == name)
        return sorted(names[to["spanID"]] for span in referring for to in span["references"])

    executions = ["allow refund", "allow refund", "approved refund", "transform refund"]
    assert referred_to("execute_tool refund") == executions
    assert {"approval.granted refund", "require_approval refund"} <= set(referred_to("approved refund"))


def test_payloads_that_the_framework_traces_reach_the_viewer_and_never_the_sink(day, jaeger):
    assert wait_for(lambda: billing.SECRET in json.dumps(shown(jaeger, day)))
    assert billing.SECRET.encode() not in b"".join(sink_lines(day.collector))


def test_prometheus_gets_the_decisions(day):
    scraped = day.collector.scrape()

    counts = defaultdict(float)
    for event, count in re.findall(r'^maf_audit_decisions_total.*_event="([\w.]+)".* (\S+)$', scraped, re.M):
        counts[event] += float(count)
    assert counts == {"tool.started": 4, "tool.denied": 1, "approval.requested": 1}
    from_commands = ("maf_audit.ship.", "maf_audit.approval.open", "maf_audit.approval.oldest.age")
    for name in contract.METRICS.keys() - {"maf_audit.gaps", "maf_audit.policy.refusals"}:
        assert (name.replace(".", "_") in scraped) == (not name.startswith(from_commands))
    assert billing.DENIED_CALL not in scraped


def test_the_demo_sends_its_trace_where_it_is_told(collector_to_jaeger, jaeger, tmp_path):
    log, endpoint = tmp_path / "demo.db", f"http://{collector_to_jaeger.http}"
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "no_proxy": "127.0.0.1"}

    done = demo("--log", log, env=env)

    assert done.code == 0, done.err
    records = [record for record in map(json.loads, bodies(log)) if record["span"].get("traced", True)]
    assert {span["spanId"] for span in stored(collector_to_jaeger)} == {each["span_id"] for each in records}
    trace = wait_for(lambda: jaeger.trace(records[0]["trace_id"]))
    assert f"Sent {len(trace['spans'])} spans" in done.out
    spans = {span["operationName"]: span for span in trace["spans"]}
    earlier = [reference["spanID"] for reference in spans["deny send_mail"]["references"]]
    assert spans["allow get_customer"]["spanID"] in earlier
