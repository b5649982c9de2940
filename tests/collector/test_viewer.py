"""What Jaeger shows of the spans that pass through the Collector."""

import re

from tests.collector import manual
from tests.collector.otlp import MIB, send, stored_ids
from tests.support.process import get
from tests.support.servers import Collector, Jaeger, wait_for


def shown(jaeger, app, tags=None):
    return [span for trace in jaeger.search(app.service, tags) for span in trace["spans"]]


def shown_ids(jaeger, app):
    return sorted(span["spanID"] for span in shown(jaeger, app))


def test_the_viewer_gets_whole_traces_unscrubbed(collector_to_jaeger, jaeger, app):
    with (
        app.span("allow refund", {"note": "kept"}) as root,
        app.span("execute_tool", scope="agent_framework"),
    ):
        pass
    send(collector_to_jaeger, app.request())

    trace = wait_for(lambda: jaeger.trace(f"{root.get_span_context().trace_id:032x}"))
    assert sorted(span["operationName"] for span in trace["spans"]) == ["allow refund", "execute_tool"]
    assert jaeger.search(app.service, {"note": "kept"})


def test_shipped_spans_reach_the_sink_and_not_the_viewer(collector_to_jaeger, jaeger, app):
    shipped = send(collector_to_jaeger, app.batch(3, {"maf_audit.shipped": True}))
    with app.span(attributes={"maf_audit.shipped": True}), app.span(attributes={"maf_audit.shipped": False}):
        pass
    live, shipped_too = send(collector_to_jaeger, app.request())

    assert wait_for(lambda: shown_ids(jaeger, app)) == [live]
    assert stored_ids(collector_to_jaeger) == sorted([*shipped, shipped_too, live])


def test_a_batch_too_large_for_the_viewer_is_split(collector_to_jaeger, jaeger, app):
    sent = send(collector_to_jaeger, app.batch(5, {"prompt": "x" * MIB}, scope="agent_framework"))

    assert wait_for(lambda: shown_ids(jaeger, app) == sorted(sent))


def test_each_search_in_the_manual_finds_its_span_alone(collector_to_jaeger, jaeger, app):
    searches = manual.jaeger_searches()
    assert len(searches) >= 5
    sent = []
    for tags in searches:
        typed = {name: {"true": True, "false": False}.get(value, value) for name, value in tags.items()}
        sent += send(collector_to_jaeger, app.batch(1, typed))
    wait_for(lambda: shown_ids(jaeger, app) == sorted(sent))

    for tags in searches:
        matching = [
            span_id for span_id, other in zip(sent, searches, strict=True) if tags.items() <= other.items()
        ]
        assert sorted(span["spanID"] for span in shown(jaeger, app, tags)) == sorted(matching)


def test_the_second_viewer_of_compose_gets_traces_while_the_first_is_down(jaeger, app):
    configs = ["collector.yaml", "compose/second-viewer.yaml"]
    with Collector(configs, env={"MAF_AUDIT_SECOND_VIEWER": jaeger.otlp}) as collector:
        sent = send(collector, app.batch(1))

        assert wait_for(lambda: shown_ids(jaeger, app)) == sent


def test_jaeger_serves_its_ui():
    with Jaeger(ui=True) as jaeger:
        page = get(f"{jaeger.url}/search").decode()
        scripts = re.findall(r'<script[^>]* src="[./]*(static/[^"]+)"', page)

        assert scripts
        assert not [name for name in scripts if get(f"{jaeger.url}/{name}").lower().startswith(b"<!doctype")]
