"""What reaches the audit sink, by the default config and by the piece for an existing Collector."""

import json
import re
import stat
from pathlib import Path

import pytest
import yaml
from opentelemetry import trace
from opentelemetry.trace import Link, NonRecordingSpan, SpanContext, Status, StatusCode, TraceState

from tests.collector import contract
from tests.collector.otlp import MIB, App, attributes, send, send_grpc, sink_lines, stored, stored_ids
from tests.support.programs import CONFIGS
from tests.support.servers import Collector

SECRET = "card-4111"
ARGUMENTS = ("maf_audit.argument.", "maf_audit.asked.")
SET_BY_THE_HOST = ["service.namespace", "service.version", "service.instance.id"]
EXISTING = Path(__file__).with_name("existing.yaml")


@pytest.fixture(params=[["collector.yaml"], [EXISTING, "audit-route.yaml"]], ids=["default", "pasted"])
def route(request):
    with Collector(request.param) as collector:
        yield collector


@pytest.mark.parametrize("transport", [send, send_grpc])
def test_only_governance_spans_are_stored(route, app, transport):
    with app.span("invoke_agent", scope="agent_framework"), app.span("allow refund"):
        for scope in ("agent_framework", "maf_audit.other", "not_maf_audit"):
            with app.span("allow refund", {"maf_audit.event": "tool.started"}, scope=scope):
                pass

    transport(route, app.request())
    transport(route, app.batch(1, scope="agent_framework"))

    assert [(span["scope"]["name"], span["name"]) for span in stored(route)] == [
        ("maf_audit", "allow refund")
    ]
    assert len(sink_lines(route)) == 1


def test_exactly_the_listed_attributes_are_stored(route):
    listed = {name: f"value of {name}" for name in contract.SPAN_ATTRIBUTES}
    near_misses = [
        variant for name in listed for variant in (f"{name}.x", f"x.{name}", name.replace(".", "_"))
    ]
    near_misses = [name for name in near_misses if not name.startswith(ARGUMENTS)]  # those may be dotted
    payloads = ["gen_ai.tool.call.arguments", "maf_audit.host.prompt", "maf_audit.engine.url"]
    resource = dict.fromkeys([*contract.RESOURCE_ATTRIBUTES, *SET_BY_THE_HOST], "billing")
    app = App(resource | {"process.command_line": SECRET})

    send(route, app.batch(1, listed))
    for name in [*near_misses, *payloads, "maf_audit.record.x.body", "maf_audit.record..body"]:
        with app.span(attributes={name: SECRET}):
            pass
    send(route, app.request())

    first, *others = stored(route)
    assert attributes(first) == listed
    assert attributes(first["resource"]) == resource
    assert [attributes(span) for span in others] == [{}] * (len(near_misses) + len(payloads) + 2)


def alternatives(characters):
    """Each text that a pattern of nested (a|b) groups matches. It reads up to the end of its own group."""
    finished, current = set(), {""}
    for character in characters:
        if character == ")":
            break
        if character == "|":
            finished, current = finished | current, {""}
        else:
            endings = alternatives(characters) if character == "(" else {character}
            current = {text + ending for text in current for ending in endings}
    return finished | current


def test_the_allow_list_names_nothing_that_is_not_emitted():
    config = yaml.safe_load((CONFIGS / "collector.yaml").read_text())
    (pattern,) = re.findall(r'"\^(.*)\$"', str(config["processors"]["transform/maf_audit"]))
    pattern = pattern.replace(".+", "NAME").replace("[.]", ".").replace("[0-9]+", "N")

    allowed = alternatives(iter(pattern))

    assert allowed == set(map(contract.numberless, contract.SPAN_ATTRIBUTES))


def test_free_text_outside_attributes_is_cleared(route, app):
    caller = SpanContext(1, 2, is_remote=True, trace_state=TraceState([("vendor", SECRET)]))
    tracer = app.provider.get_tracer("maf_audit", attributes={"note": SECRET})
    with tracer.start_as_current_span(
        "allow refund", trace.set_span_in_context(NonRecordingSpan(caller))
    ) as span:
        span.record_exception(ValueError(SECRET))
        span.set_status(Status(StatusCode.ERROR, SECRET))
    request = app.request()
    assert str(request).count(SECRET) == 5  # scope, trace state, status, and the event's message and stack

    send(route, request)

    (span,) = stored(route)
    assert SECRET not in json.dumps(span)
    assert span["status"] == {"code": StatusCode.ERROR.value}
    assert int(span["parentSpanId"], 16) == caller.span_id


def test_links_keep_their_ids(route, app):
    send(route, app.batch(1, links=[Link(SpanContext(0xA1, 0xB2, is_remote=True))]))

    (link,) = stored(route)[0]["links"]
    assert (int(link["traceId"], 16), int(link["spanId"], 16)) == (0xA1, 0xB2)


def test_link_attributes_pass_as_the_manual_warns(collector, app):
    """The Collector can drop links but not edit one, so the plugin must send them bare."""
    send(collector, app.batch(1, links=[Link(SpanContext(1, 2, is_remote=True), {"note": SECRET})]))

    (link,) = stored(collector)[0]["links"]
    assert attributes(link) == {"note": SECRET}


@pytest.mark.parametrize("transport", [send, send_grpc])
def test_shipped_records_arrive_byte_for_byte(collector, app, transport):
    awkward = '{"a": "\\u0041 \\" <&> \u00e9 \u2028 \U0001f600 \x00\x7f\r\n\t ${env:HOME}"} '.encode()
    bodies = [awkward.ljust(MIB, filler) for filler in (b"x", b'"', b"\\")]
    for body in bodies:
        with app.span(attributes={"maf_audit.shipped": True, "maf_audit.record.0.body": body.decode()}):
            pass

    transport(collector, app.request())

    assert [attributes(span)["maf_audit.record.0.body"].encode() for span in stored(collector)] == bodies


def test_a_missing_sink_folder_is_made_for_its_owner_alone(tmp_path, app):
    with Collector(sink=tmp_path / "not" / "yet") as collector:
        sent = send(collector, app.batch(1))

        assert stored_ids(collector) == sent
        assert stat.S_IMODE(collector.sink.stat().st_mode) == 0o700


def test_the_pasted_route_leaves_the_existing_pipeline_its_spans_whole(app):
    with Collector([EXISTING, "audit-route.yaml"]) as collector:
        with app.span(attributes={"note": SECRET}), app.span("chat", scope="agent_framework"):
            pass
        sent = send(collector, app.request())

        theirs = (collector.folder / "existing.jsonl").read_text()
        assert [span_id in theirs for span_id in sent] == [True, True]
        assert SECRET in theirs


def test_the_pasted_route_is_a_copy_of_the_default_one():
    default, piece = (
        yaml.safe_load((CONFIGS / name).read_text()) for name in ("collector.yaml", "audit-route.yaml")
    )

    for section in ("processors", "exporters"):
        assert piece[section] == {
            name: part for name, part in default[section].items() if "maf_audit" in name
        }
