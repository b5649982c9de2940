"""`maf-audit ship` moves on only after a real acknowledgement."""

import json
import shutil
import socket
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from maf_audit.log import follow
from tests.export.logs import Log, bodies, ship
from tests.export.receiver import Answer, Receiver
from tests.support.process import free_address

PARTIAL = ExportTraceServiceResponse(partial_success={"rejected_spans": 1, "error_message": "\x1b[2Jtoo old"})
LONG_WARNING = ExportTraceServiceResponse(partial_success={"error_message": "x" * 2**22})
JSON = (("Content-Type", "application/json"),)


@pytest.fixture
def waits(monkeypatch):
    """The back-off's sleeps, on a clock that they alone advance."""

    class Clock(list):
        sleep = list.append

        def monotonic(self):
            return sum(self)

    monkeypatch.setattr("maf_audit.export.retry.time", clock := Clock())
    return clock


def everything(log):
    return list(enumerate(bodies(log.location)))


def test_each_record_is_sent_once_on_the_span_that_it_names(log, receiver):
    log.calls(2).log("note", data={"text": "é\x00\u2028"})
    note = log.checkpoint()

    assert (
        ship(log.location, receiver.url).out == f"Shipped 5 records to {receiver.url}/v1/traces; 5 in all.\n"
    )

    assert receiver.records() == everything(log)
    *spans, _, (_, last) = receiver.spans()
    assert [span.name for span, _ in spans] == ["allow refund", "allow refund", "note"]
    for span, attributes in spans:
        record = json.loads(attributes["maf_audit.record.0.body"])
        assert (span.trace_id.hex(), span.span_id.hex()) == (record["trace_id"], record["span_id"])
    assert last["maf_audit.checkpoint"] == note


def test_a_second_run_sends_only_what_is_new(log, receiver):
    ship(log.calls(2).location, receiver.url)
    assert ship(log.location, receiver.url).out.startswith("Shipped 0 records")
    assert len(receiver.requests) == 1

    log.log("note")
    ship(log.location, receiver.url)
    log.checkpoint()  # with no new record
    ship(log.location, receiver.url)

    assert receiver.records() == everything(log)
    assert [span.name for span, _ in receiver.spans()][2:] == ["checkpoint", "note", "checkpoint"]


def test_each_endpoint_has_its_own_cursor(log, receiver):
    ship(log.calls(1).location, receiver.url)
    with Receiver() as other:
        ship(log.location, other.url)

        assert other.records() == everything(log)


def basic(credentials):
    return {"HEADERS": f"Authorization=Basic {b64encode(credentials.encode()).decode()}"}


@pytest.mark.parametrize(
    ("first", "second", "sent_again"),
    [
        ({"HEADERS": "X-Scope-OrgID=a"}, {"HEADERS": "X-Scope-OrgID=b"}, True),
        ({}, {"HEADERS": "api-key=b"}, True),
        ({"ENDPOINT": "http://{}?tenant=a"}, {"ENDPOINT": "http://{}?tenant=b"}, True),
        ({"ENDPOINT": "http://a:secret@{}"}, {"ENDPOINT": "http://b:secret@{}"}, True),
        (basic("a:secret"), basic("b:secret"), True),
        ({"HEADERS": "authorization=Basic ?"}, {"HEADERS": "authorization=Basic !"}, True),
        ({"HEADERS": "A=1,b=2"}, {"HEADERS": "b=2,a=1"}, False),
        ({"ENDPOINT": "http://a:old@{}"}, {"ENDPOINT": "http://a:new@{}"}, False),
        (basic("a:old"), basic("a:new"), False),
        ({"HEADERS": "authorization=Bearer old"}, {"HEADERS": "authorization=bearer new"}, False),
    ],
)
def test_each_tenant_of_an_endpoint_has_its_own_cursor(log, receiver, monkeypatch, first, second, sent_again):
    log.calls(1)
    for settings in (first, second, first):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", settings.get("HEADERS", ""))
        url = settings.get("ENDPOINT", "http://{}").format(receiver.url.removeprefix("http://"))
        assert ship(log.location, url).code == 0

    assert len(receiver.requests) == (2 if sent_again else 1)


def test_a_cursor_that_was_named_outlasts_an_api_key(log, receiver, monkeypatch, tmp_path):
    log.calls(1)
    for key in ("old", "new"):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", f"api-key={key}")
        assert ship(log.location, receiver.url, "--cursor", tmp_path / "ours").code == 0

    assert receiver.records() == everything(log)


@pytest.mark.parametrize("occurrence", [True, False])
@pytest.mark.parametrize("page", [1, 2, 3, 500])
def test_no_span_is_doubled_or_lost_wherever_pages_and_failures_fall(
    log, receiver, monkeypatch, page, occurrence
):
    monkeypatch.setattr(follow, "PAGE", page)
    ends = [log.start(occurrence=occurrence) for _ in range(5)]
    for number in (3, 0, 4, 1):  # one never ends
        ends[number]()
    log.checkpoint()
    receiver.answers = [Answer(400), Answer()] * 10

    assert any(ship(log.location, receiver.url).code == 0 for _ in range(11))

    assert receiver.records() == everything(log)
    assert len({span.span_id for span, _ in receiver.spans()}) == len(receiver.spans()) == 6


def test_a_start_is_sent_without_waiting_for_its_end_and_again_with_it(log, receiver):
    end = log.start()
    ship(log.location, receiver.url)
    end()
    ship(log.location, receiver.url)

    (first, alone), (second, whole) = receiver.spans()
    assert first.span_id == second.span_id
    assert (alone["maf_audit.event"], whole["maf_audit.event"]) == ("tool.started", "tool.completed")
    assert [index for index, _ in receiver.records()] == [0, 0, 1]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (Answer(200, PARTIAL.SerializeToString()), r"rejected 1 of the items: \x1b[2Jtoo old"),
        (Answer(200, b'{"partialSuccess": {"rejectedSpans": "2"}}', JSON), "rejected 2"),
        (Answer(200, b'{"error": "no such tenant"}', JSON), "not in OTLP"),
        (Answer(200, b"<html>Sign in</html>", (("Content-Type", "text/html"),)), "not in OTLP"),
        (Answer(200, b"\xff\xff\xff"), "not in OTLP"),
        (Answer(302, b"", (("Location", "/login"),)), "302"),
        (Answer(307, b"", (("Location", "/v1/traces"),)), "307"),
        (Answer(401), "401"),
        (Answer(404), "404"),
        *(
            (Answer(status, b"", (("Retry-After", "1"),)), str(status))
            for status in (408, 500, 501, 505, 507)
        ),
        (
            Answer(400, Status(message="unknown\ntenant").SerializeToString()),
            "400 Bad Request: unknown tenant",
        ),
        (Answer(403, b'{"code": 7, "message": "expired", "new": 1}', JSON), "403 Forbidden: expired"),
        (Answer(401, b"no org id\n", (("Content-Type", "text/plain"),)), "401 Unauthorized: no org id\n"),
        (Answer(400, b"no gzip", (("Content-Encoding", "gzip"),)), "400 Bad Request\n"),
        (Answer(500, b"\xff<html>"), "500 Internal Server Error\n"),
        (Answer(200, b'{"partialSuccess": {"rejectedSpans": 3, "new": 1}, "new": 1}', JSON), "rejected 3"),
        (Answer(200, b"[]", JSON), "not in OTLP"),
        (Answer(200, LONG_WARNING.SerializeToString()), "more than 4,194,304 bytes"),
    ],
)
def test_what_is_no_acknowledgement_leaves_the_cursor_where_it_was(log, receiver, answer, cause):
    receiver.answers = [answer]

    refused = ship(log.calls(1).location, receiver.url)

    assert (refused.code, refused.out, len(receiver.requests)) == (2, "", 1)
    assert cause in refused.err
    assert ship(log.location, receiver.url).code == 0
    assert receiver.records() == everything(log)


def test_a_success_whose_body_cannot_be_read_is_sent_again(log, receiver, waits):
    receiver.answers = [Answer(200, b"no gzip", (("Content-Encoding", "gzip"),))]

    assert (ship(log.calls(1).location, receiver.url).code, len(receiver.requests)) == (0, 2)


def test_a_warning_with_nothing_rejected_is_an_acknowledgement(log, receiver):
    warning = ExportTraceServiceResponse(partial_success={"error_message": "deprecated"})
    receiver.answers = [Answer(200, warning.SerializeToString())]

    result = ship(log.calls(1).location, receiver.url)

    assert (result.code, result.err) == (
        0,
        f"{receiver.url}/v1/traces took the spans, and warns: deprecated\n",
    )


@pytest.mark.parametrize("body", [b"{}", b'{"new": [1]}', b'{"partialSuccess": {"new": 1}, "error": null}'])
def test_unknown_fields_in_an_acknowledgement_are_ignored(log, receiver, body):
    receiver.answers = [Answer(200, body, JSON)]

    assert ship(log.calls(1).location, receiver.url).out.startswith("Shipped 2 records")


@pytest.fixture
def grpc_endpoint(monkeypatch):
    """Its URL, and a list of what it answers before it acknowledges: responses, or a code and a delay."""
    answers = []

    class Service(service.TraceServiceServicer):
        def Export(self, request, context):
            answer = answers.pop(0) if answers else ExportTraceServiceResponse()
            if not isinstance(answer, tuple):
                return answer
            code, delay = answer
            if delay is not None:
                status = Status(code=code.value[0], message="the cause")
                status.details.add().Pack(Status())  # another kind of detail
                status.details.add().Pack(RetryInfo(retry_delay=timedelta(seconds=delay)))
                context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            return context.abort(code, "the cause")

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(Service(), server)
    url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    server.start()
    yield url, answers
    server.stop(0).wait()


def test_a_partial_success_over_grpc_is_no_acknowledgement(log, grpc_endpoint):
    url, answers = grpc_endpoint
    answers.append(PARTIAL)

    refused, taken = ship(log.calls(1).location, url), ship(log.location, url)

    assert (refused.code, "rejected 1" in refused.err) == (2, True)
    assert taken.out.startswith("Shipped 2 records")


def test_only_the_grpc_codes_that_the_specification_lists_are_retried(log, grpc_endpoint, waits):
    (url, answers), retried = grpc_endpoint, set()
    for code in set(grpc.StatusCode) - {grpc.StatusCode.OK}:
        answers.append((code, None))
        log.log("note")

        result = ship(log.location, url)

        assert f"{code.name}: the cause" in result.err
        if result.code == 0:
            retried.add(code.name)
        else:
            assert ship(log.location, url).out.startswith("Shipped 1 record ")
    assert retried == {
        "CANCELLED",
        "DEADLINE_EXCEEDED",
        "ABORTED",
        "OUT_OF_RANGE",
        "UNAVAILABLE",
        "DATA_LOSS",
    }


@pytest.mark.parametrize(
    ("code", "expected"), [("UNAVAILABLE", [7.5]), ("RESOURCE_EXHAUSTED", [7.5]), ("INTERNAL", [])]
)
def test_retry_info_sets_the_wait_and_makes_exhaustion_retryable(log, grpc_endpoint, waits, code, expected):
    url, answers = grpc_endpoint
    answers.append((grpc.StatusCode[code], 7.5))

    assert (ship(log.calls(1).location, url).code, waits) == (0 if expected else 2, expected)


@pytest.mark.parametrize(
    ("header", "least", "most"),
    [
        (lambda soon: format_datetime(soon, usegmt=True), 590, 600),
        (lambda soon: f"{soon:%A, %d-%b-%y %H:%M:%S} GMT", 590, 600),
        (lambda soon: soon.ctime(), 590, 600),
        (lambda _: "9" * 400, 3600, 3600),
        (lambda _: "Sun, 06 Nov 1994 08:49:37 GMT", 0.125, 0.25),
        (lambda _: "soon", 0.125, 0.25),
    ],
    ids=["date", "RFC 850", "asctime", "endless", "past", "nonsense"],
)
def test_retry_after_may_be_a_date(log, receiver, waits, header, least, most):
    log.calls(1)
    receiver.answers = [
        Answer(503, b"", (("Retry-After", header(datetime.now(UTC) + timedelta(minutes=10))),))
    ]

    assert ship(log.location, receiver.url, "--retry-for", 5000).code == 0
    assert [least <= wait <= most for wait in waits] == [True]


def test_retries_back_off_to_a_ceiling_and_honour_retry_after(log, receiver, waits):
    receiver.answers = [Answer(status) for status in (503, 429, 502, 504, 503) * 2]
    receiver.answers.append(Answer(429, b"", (("Retry-After", "45"),)))

    assert ship(log.calls(1).location, receiver.url, "--retry-for", 1000).code == 0

    ceilings = [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30, 30]
    assert [top / 2 <= wait <= top for wait, top in zip(waits[:-1], ceilings, strict=True)] == [True] * 10
    assert waits[-1] == 45
    assert receiver.records() == everything(log)


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_dead_endpoint_ends_with_its_cause_and_without_its_credentials(log, waits, monkeypatch, protocol):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)

    result = ship(log.calls(1).location, f"http://user:hunter2@{free_address()}/?token=hunter2")

    assert (result.code, "Connection refused" in result.err, "hunter2" in result.err) == (2, True, False)
    assert 3 < sum(waits) <= 15


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_an_endpoint_that_hangs_times_out(log, monkeypatch, protocol):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.2")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        result = ship(log.calls(1).location, f"http://127.0.0.1:{silent.getsockname()[1]}", "--retry-for", 0)

    assert result.code == 2
    assert "timed out" in result.err or "DEADLINE_EXCEEDED" in result.err


def test_a_request_that_is_too_large_is_split(log, receiver):
    receiver.otherwise = lambda body: Answer(413 if len(body) > 5000 else 200)

    assert ship(log.calls(10).location, receiver.url).code == 0
    assert receiver.records() == everything(log)

    log.log("note", data={"text": "x" * 5000})
    assert "413" in ship(log.location, receiver.url).err


def test_the_limits_and_sampler_of_the_sdk_cut_nothing(log, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "8")
    monkeypatch.setenv("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "2")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")

    ship(log.calls(1).location, receiver.url)

    assert receiver.records() == everything(log)


@pytest.mark.parametrize("goes_on", [0, 3], ids=["shorter", "went on"])
def test_a_restored_backup_is_not_taken_for_the_log_that_was_shipped(tmp_path, receiver, goes_on):
    path = tmp_path / "audit.db"
    Log(path).calls(1).close()
    shutil.copy(path, tmp_path / "backup")
    Log(path).calls(1).close()
    ship(path, receiver.url)
    shutil.copy(tmp_path / "backup", path)
    Log(path).calls(goes_on).close()

    result = ship(path, receiver.url)

    assert (result.code, len(receiver.requests)) == (1, 1)
    assert "restored from a backup" in result.err


def test_a_hole_in_the_log_stops_the_shipping(log, receiver):
    log.calls(2).edit("DELETE FROM maf_audit_records WHERE idx = 2")

    result = ship(log.location, receiver.url)

    assert (result.code, "lacks a record" in result.err) == (1, True)


def test_a_file_that_is_not_this_logs_cursor_is_refused_and_kept(log, receiver, tmp_path):
    cursor, other = tmp_path / "cursor", tmp_path / "other.db"
    Log(other).calls(1).close()
    ship(other, receiver.url, "--cursor", cursor)
    assert "is the cursor of the log" in ship(log.location, receiver.url, "--cursor", cursor).err

    cursor.write_text("my notes")
    result = ship(log.location, receiver.url, "--cursor", cursor)

    assert (result.code, "is not a cursor" in result.err, cursor.read_text()) == (2, True, "my notes")


def test_postgres_ships_too(postgres_url, receiver, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(follow, "PAGE", 3)
    with Log(postgres_url) as log:
        assert ship(log.calls(4).location, receiver.url).code == 0
        assert ship(log.calls(1).location, receiver.url).out.startswith("Shipped 2 records")

        assert receiver.records() == everything(log)
