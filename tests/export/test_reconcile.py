"""`maf-audit reconcile`, and `verify` on a sink alone, through a real Collector."""

import json
import shutil
import uuid

import pytest

from tests.collector.otlp import App, send, stored
from tests.export.logs import Log, bodies, findings, reconcile, ship
from tests.support.cli import maf_audit
from tests.support.servers import Collector, wait_for


@pytest.fixture
def url(collector):
    return f"http://{collector.http}"


@pytest.fixture
def copy(collector, tmp_path):
    """Makes a copy of the sink with one change."""

    def copy(old, new):
        whole = (collector.sink / "audit.jsonl").read_bytes()
        assert old in whole
        (tmp_path / "changed.jsonl").write_bytes(whole.replace(old, new, 1))
        return tmp_path / "changed.jsonl"

    return copy


@pytest.mark.parametrize(
    ("protocol", "compression"),
    [("grpc", "none"), ("grpc", "gzip"), *(("http/protobuf", kind) for kind in ("none", "gzip", "deflate"))],
)
def test_the_largest_records_arrive_by_every_transport(log, collector, monkeypatch, protocol, compression):
    address = collector.grpc if protocol == "grpc" else collector.http
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{address}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", compression)
    for _ in range(5):  # together, over gRPC's 4 MiB
        log.log("note", data={"text": "é" * (2**19 - 500)})

    result = maf_audit("ship", "--log", log.calls(1).location)

    assert (result.code, result.err) == (0, "")
    assert maf_audit("export", "--log", collector.sink).out.encode().splitlines() == bodies(log.location)


def test_deflate_over_grpc_which_the_collector_lacks_is_named(log, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "deflate")

    result = ship(log.calls(1).location, f"http://{collector.grpc}")

    assert (result.code, "deflate" in result.err, "Trying again" in result.err) == (2, True, False)


def test_a_batch_over_the_collectors_grpc_limit_is_split(log, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    monkeypatch.setattr("maf_audit.export.destinations.Endpoint.most_bytes", 2**30)
    for _ in range(5):
        log.log("note", data={"text": "x" * (2**20 - 1000)})
    with Collector() as collector:
        assert ship(log.location, f"http://{collector.grpc}", "--retry-for", 0).code == 0
        assert reconcile(log.location, collector.sink)["ok"]


def test_a_sink_alone_is_verified_with_a_checkpoint_and_a_key(log, collector, url, tmp_path, copy):
    ship(log.calls(3).location, url)
    (tmp_path / "note").write_text(log.checkpoint(), encoding="utf-8")
    (tmp_path / "key").write_text(maf_audit("key", "--log", log.location).out)
    log.close()
    shutil.rmtree(log.location.parent)
    trust = "--checkpoint", tmp_path / "note", "--key", tmp_path / "key"

    assert maf_audit("verify", "--log", collector.sink, *trust).code == 0
    assert maf_audit("verify", "--log", copy(rb"\"small\"", rb"\"large\""), *trust).code == 1
    assert "refund" in maf_audit("explain", "call_1", "--log", collector.sink).out
    assert "refund" in maf_audit("list", "--log", collector.sink).out


def test_what_was_not_shipped_is_missing_until_it_is_sent_again(log, collector, url):
    ship(log.calls(1).location, url)
    end = log.start()
    log.log("note")
    end()
    log.checkpoint()

    shown = maf_audit("reconcile", collector.sink, "--log", log.location)
    assert shown.code == 1
    assert "missing: 4\n  records 2 to 4\n  the checkpoint of size 5\n" in shown.out

    assert findings(reconcile(log.location, collector.sink, "--resend", "--endpoint", url)) == {}
    assert len(stored(collector)) == 5
    assert maf_audit("verify", "--log", collector.sink).code == 0


def test_an_acknowledgement_from_elsewhere_does_not_pass_for_a_whole_sink(log, collector, url, receiver):
    ship(log.calls(1).location, url)
    log.log("note")

    found = reconcile(log.location, collector.sink, "--resend", "--endpoint", receiver.url)

    assert findings(found) == {"missing": ["record 2"]}
    assert [index for index, _ in receiver.records()] == [2]


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        (rb"\"small\"", rb"\"large\"", "record 0 differs from the log's: changed.jsonl line 1"),
        (b'record.0.id","value":{"stringValue":"', b'record.0.id","value":{"stringValue":"x', "record.0.id"),
        (b'"endTimeUnixNano":"1', b'"endTimeUnixNano":"2', "has another end time"),
        (b'{"stringValue":"allow"}', b'{"stringValue":"deny"}', "has another maf_audit.decision.outcome"),
        (b'{"stringValue":"call_0"}', b'{"stringValue":"call_"}', "has another gen_ai.tool.call.id"),
        (b'"maf_audit.decision.rule"', b'"maf_audit.approval.approver"', "maf_audit.approval.approver"),
        (b'"name":"allow refund"', b'"name":"deny refund"', "has another name"),
        (rb"\n4\n", rb"\n4\nx\n", None),
    ],
)
def test_a_change_in_the_sink_is_named(log, url, copy, old, new, finding):
    ship(log.calls(2).location, url)

    found = findings(reconcile(log.location, copy(old, new)))

    if finding:
        assert (list(found), len(found["altered"])) == (["altered"], 1)
        assert finding in found["altered"][0]
    else:
        assert found == {"missing": ["the checkpoint of size 4"]}


@pytest.mark.parametrize("name", ["allow refund", "checkpoint"])
@pytest.mark.parametrize("origin", ["ours", "maf-audit/unknown", None])
def test_a_span_that_is_marked_as_shipped_and_carries_nothing_is_foreign(log, collector, url, name, origin):
    ship(log.calls(1).location, url)
    origin = log.checkpoint().split("\n")[0] if origin == "ours" else origin
    claims = {"maf_audit.shipped": True, "maf_audit.decision.outcome": "allow"}
    send(collector, App().batch(1, claims | ({"maf_audit.origin": origin} if origin else {}), name=name))

    assert findings(reconcile(log.location, collector.sink)) == {
        "foreign": [f"the span {name!r} has no record in the log: audit.jsonl line 2"]
    }


def test_a_span_is_held_to_the_records_it_carries_after_the_log_has_pruned_them(log, url, copy):
    log.calls(1).close()
    ship(log.location, url)
    maf_audit("prune", "--before", "2999-01-01", "--force", "--log", log.location, "--actor", "ops")
    ship(log.location, url)

    found = reconcile(log.location, copy(b'{"stringValue":"allow"}', b'{"stringValue":"deny"}'))

    assert "has another maf_audit.decision.outcome" in findings(found)["altered"][0]


def test_a_checkpoint_with_another_root_is_altered(log, url, copy):
    ship(log.calls(1).location, url)
    root = log.checkpoint().split("\n")[2].encode()

    (finding,) = findings(reconcile(log.location, copy(root, b"A" * 43 + b"=")))["altered"]

    assert finding.startswith("the checkpoint of size 2 differs")


def test_the_sink_shows_what_a_restored_backup_forgot(tmp_path, collector, url):
    path = tmp_path / "audit.db"
    Log(path).calls(1).close()
    shutil.copy(path, tmp_path / "backup")
    Log(path).calls(1).close()
    ship(path, url)
    shutil.copy(tmp_path / "backup", path)
    with Log(path) as log:
        log.log("note")

    found = findings(reconcile(path, collector.sink))

    assert [finding.split(":")[0] for finding in found["altered"] + found["foreign"]] == [
        "record 2 differs from the log's",
        "record 3 is beyond the end of the log",
        "the log has no checkpoint of size 4",
    ]


@pytest.mark.parametrize(
    ("sql", "kind", "finding"),
    [
        ("UPDATE maf_audit_records SET body = x'ff' WHERE idx = 1", "altered", "record 1 differs"),
        ("DELETE FROM maf_audit_records WHERE idx = 1", "foreign", "record 1 is gone from the log"),
    ],
)
def test_the_sink_shows_a_later_change_to_the_log(log, collector, url, sql, kind, finding):
    ship(log.calls(2).location, url)
    log.edit(sql)

    assert findings(reconcile(log.location, collector.sink))[kind][0].startswith(finding)


def test_a_damaged_record_travels_as_it_is_and_holds_up_no_other(log, collector, url):
    log.calls(2).edit("UPDATE maf_audit_records SET body = x'ff' WHERE idx = 1")
    wrong_id = json.loads(bodies(log.location)[3]) | {"span_id": "abc"}
    log.edit("UPDATE maf_audit_records SET body = ? WHERE idx = 3", json.dumps(wrong_id).encode())

    assert ship(log.location, url).code == 0

    assert findings(reconcile(log.location, collector.sink)) == {}
    assert "record 1 is not a record" in maf_audit("verify", "--log", collector.sink).out


def test_other_logs_and_unknown_spans_are_foreign_unless_the_sink_is_shared(log, collector, url, tmp_path):
    ship(log.calls(1).location, url)
    with Log(tmp_path / "other.db") as other:
        ship(other.calls(1).location, url)
        origin = other.checkpoint().split("\n")[0]
    send(collector, App().batch(1, {"maf_audit.record.0.id": str(uuid.uuid4())}))

    assert findings(reconcile(log.location, collector.sink)) == {
        "foreign": [
            "the span 'allow refund' has no record in the log: audit.jsonl line 3",
            f"3 from another log, {origin}: audit.jsonl line 2",
        ]
    }
    assert reconcile(log.location, collector.sink, "--shared")["ok"]
    assert f"{collector.sink}#{origin}" in maf_audit("verify", "--log", collector.sink).err
    assert maf_audit("verify", "--log", f"{collector.sink}#{origin}").code == 0


@pytest.mark.parametrize("shipped_first", [True, False])
def test_a_pruned_log_with_a_rotated_key_is_whole_in_the_sink(log, collector, url, shipped_first):
    log.calls(2).close()
    if shipped_first:
        ship(log.location, url)
    operator = "--log", log.location, "--actor", "ops"
    assert maf_audit("prune", "--before", "2999-01-01", "--force", *operator).code == 0
    assert maf_audit("key", "rotate", *operator).code == 0
    assert bodies(log.location)[:4] == [None] * 4

    ship(log.location, url)

    assert findings(reconcile(log.location, collector.sink)) == {}
    assert maf_audit("verify", "--log", collector.sink).code == 0


def test_a_bucket_is_a_sink_too(log, s3_env):
    prefix = uuid.uuid4().hex
    sink = f"s3://{s3_env.bucket}/{prefix}"
    with Collector(["collector.yaml", "s3.yaml"], env=s3_env.collector_env(prefix)) as collector:
        assert reconcile(log.calls(2).location, sink)["missing"]["count"] == 5
        ship(log.location, f"http://{collector.http}")

        wait_for(lambda: reconcile(log.location, sink)["ok"], seconds=60)

    assert maf_audit("verify", "--log", sink).code == 0
    (key,) = s3_env.objects(prefix)
    assert reconcile(log.location, f"{sink}/{key}")["ok"]


@pytest.mark.parametrize("claims", [{}, {"maf_audit.decision.outcome": "allow"}])
def test_the_span_of_a_step_that_was_not_recorded_is_foreign_only_if_it_claims_something(
    log, collector, url, claims
):
    ship(log.calls(1).location, url)
    send(collector, App().batch(1, claims, name="unrecorded"))

    assert list(findings(reconcile(log.location, collector.sink))) == ["foreign"] * len(claims)
