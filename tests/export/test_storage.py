"""`maf-audit ship --to`, and the commands that read what it wrote."""

import base64
import hashlib
import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
from datetime import UTC, datetime

import pytest
import requests

from maf_audit.admin import checkpoints
from maf_audit.export.destinations import Storage
from maf_audit.export.objects import StorageError, open_objects
from maf_audit.log import follow
from tests.export.logs import Log, bodies, findings, reconcile, ship
from tests.export.receiver import Answer
from tests.export.test_follow import following
from tests.export.test_nothing_missing import NO_SAMPLING, settings
from tests.support import billing
from tests.support.cli import maf_audit
from tests.support.servers import wait_for

SCHEMES = {"s3_env": "s3", "azurite_env": "az"}
BUCKETS = [pytest.param(name, marks=pytest.mark.server) for name in SCHEMES]
STORED = Answer(200, b"", (("ETag", '"1"'),))


@pytest.fixture
def place(request, tmp_path):
    if request.param == "folder":
        return str(tmp_path / "Prüfung 1")
    if request.param == "file URL":
        return (tmp_path / "Prüfung 1").as_uri()
    bucket = request.getfixturevalue(request.param).bucket
    return f"{SCHEMES[request.param]}://{bucket}/{os.urandom(4).hex()}/Prüfung 1"


everywhere = pytest.mark.parametrize("place", ["folder", "file URL", *BUCKETS], indirect=True)


def ship_to(log, place, *options):
    return maf_audit("ship", "--log", log.location, "--to", place, *options)


def contents(place):
    objects, found = open_objects(place), {}
    for name in objects.names():
        with objects.open(name) as file:
            found[name] = file.read()
    return found


@everywhere
def test_every_command_reads_what_was_shipped(log, place, tmp_path):
    before = f"{datetime.now(UTC):%Y/%m/%d/%H}"
    assert ship_to(log.calls(2), place).out.startswith("Shipped 4 records")
    assert ship_to(log.calls(1), place).out.startswith("Shipped 2 records")
    assert ship_to(log, place).out.startswith("Shipped 0 records")

    hours = [re.fullmatch(r"(.*)/[0-9a-f-]{36}\.jsonl", name)[1] for name in contents(place)]
    assert [before <= hour <= f"{datetime.now(UTC):%Y/%m/%d/%H}" for hour in hours] == [True, True]
    assert findings(reconcile(log.location, place)) == {}
    assert maf_audit("export", "--log", place).out.encode().splitlines() == bodies(log.location)
    assert "refund" in maf_audit("list", "--log", place).out
    assert "refund" in maf_audit("explain", "call_1", "--log", place).out
    assert maf_audit("export", "--log", f"{place}/{min(contents(place))}").out.count("\n") == 4

    published = f"{place}-checkpoints"
    assert maf_audit("checkpoint", "--log", log.location, "--publish", published).code == 0
    (key := tmp_path / "audit.pub").write_text(maf_audit("key", "--log", log.location).out)
    verdict = maf_audit("verify", "--log", place, "--checkpoint", published, "--key", key, "--json")
    assert json.loads(verdict.out)["verdict"] == "verified"


@everywhere
def test_nothing_is_ever_overwritten(log, place, tmp_path):
    ship_to(log.calls(1), place)
    ((name, content),) = contents(place).items()

    assert ship_to(log, place, "--cursor", tmp_path / "new cursor").code == 0
    with pytest.raises(StorageError):
        open_objects(place).create(name, b"other")

    assert (len(contents(place)), contents(place)[name]) == (2, content)
    assert findings(reconcile(log.location, place)) == {}


def test_a_new_folder_is_its_owners_alone_and_a_lost_object_is_sent_again(log, tmp_path):
    ship_to(log.calls(2), sink := tmp_path / "sink")
    next(sink.rglob("*.jsonl")).unlink()

    assert stat.S_IMODE(sink.stat().st_mode) == 0o700
    assert not reconcile(log.location, sink)["ok"]
    assert reconcile(log.location, sink, "--resend", "--to", sink)["ok"]


def test_a_backlog_goes_in_few_objects_of_a_bounded_size(log, tmp_path, monkeypatch):
    monkeypatch.setattr(follow, "PAGE", 2)
    for _ in range(20):
        log.log("note", data={"text": "x" * 2**19})

    ship_to(log, sink := tmp_path / "sink")

    assert sorted(len(content) // 2**20 for content in contents(sink).values()) == [2, 4, 4]
    assert findings(reconcile(log.location, sink)) == {}


def test_an_object_is_what_the_collector_stores(collector, tmp_path):
    """A real agent's day has parents, links and errors."""
    log = tmp_path / "audit.db"
    assert billing.run("day", log, **settings(collector), **NO_SAMPLING).returncode == 0
    maf_audit("ship", "--log", log, "--to", tmp_path / "sink")
    (ours,) = contents(tmp_path / "sink").values()
    ship(log, f"http://{collector.http}")
    headers = {"content-type": "application/json"}
    requests.post(f"http://{collector.http}/v1/traces", ours, headers=headers, timeout=10).raise_for_status()

    def comparable(line):
        def plain(fields):
            made_now = {"startTimeUnixNano", "endTimeUnixNano"} if fields.get("name") == "checkpoint" else ()
            return {
                key: value for key, value in fields.items() if value not in ({}, "") and key not in made_now
            }

        return json.loads(line, object_hook=plain)

    from_protobuf, from_ours = map(comparable, (collector.sink / "audit.jsonl").read_bytes().splitlines())
    assert comparable(ours) == from_protobuf == from_ours
    assert b'"links"' in ours and b'"parentSpanId"' in ours


def test_one_name_in_two_places_has_two_cursors(log, tmp_path, monkeypatch):
    log.calls(1)
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)

        assert ship_to(log, "sink").out.startswith("Shipped 2 records")
        assert ship_to(log, tmp_path / folder / "sink").out.startswith("Shipped 0 records")


def test_one_cursor_is_refused_for_a_second_destination(log, receiver, tmp_path):
    cursor = "--cursor", tmp_path / "cursor"
    assert ship_to(log.calls(1), tmp_path / "a", *cursor).code == 0

    for refused in (
        ship_to(log.calls(1), tmp_path / "b", *cursor),
        ship(log.location, receiver.url, *cursor),
    ):
        assert (refused.code, "cursor of another destination" in refused.err) == (2, True)
    assert ship_to(log, tmp_path / "a", *cursor).out.startswith("Shipped 2 records")


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("loss", ["removed", "made anew", "an older copy"])
def test_a_folder_that_lost_what_was_shipped_gets_the_whole_log(log, tmp_path, loss, released):
    sink, cursor = tmp_path / "sink", tmp_path / "cursor"
    ship_to(log.calls(1), sink, "--cursor", cursor)
    if released:
        fields = json.loads(cursor.read_text())
        del fields["destination"], fields["last_object"]
        cursor.write_text(json.dumps(fields))
    if loss == "an older copy":
        shutil.copytree(sink, tmp_path / "copy")
        assert ship_to(log.calls(1), sink, "--cursor", cursor).out.startswith("Shipped 2 records")
    else:
        (tmp_path / "copy").mkdir()
    shutil.rmtree(sink)
    if loss != "removed":
        (tmp_path / "copy").rename(sink)

    again = ship_to(log, sink, "--cursor", cursor)

    assert (again.code, "from its start" in again.err) == (0, True)
    assert again.out.startswith(f"Shipped {len(bodies(log.location))} records")
    assert findings(reconcile(log.location, sink)) == {}
    assert ship_to(log, sink, "--cursor", cursor).out.startswith("Shipped 0 records")


def test_a_folder_that_goes_during_a_delivery_is_filled_by_the_next_pass(log, tmp_path, monkeypatch):
    ship_to(log.calls(1), sink := tmp_path / "sink")
    deliver = Storage.deliver
    with monkeypatch.context() as racing:
        racing.setattr(Storage, "deliver", lambda *given: shutil.rmtree(sink) or deliver(*given))
        ship_to(log.calls(1), sink)

    assert ship_to(log, sink).code == 0
    assert findings(reconcile(log.location, sink)) == {}


def test_an_emptied_bucket_gets_the_whole_log(log, s3_env):
    place = f"s3://{s3_env.bucket}/{(prefix := os.urandom(4).hex())}"
    ship_to(log.calls(1), place)
    s3_env.store(prefix).delete(*contents(place))

    assert ship_to(log.calls(1), place).out.startswith("Shipped 4 records")
    assert findings(reconcile(log.location, place)) == {}


@pytest.mark.parametrize("place", ["folder", *BUCKETS], indirect=True)
def test_a_checkpoint_that_another_published_meanwhile_is_never_replaced(log, place, tmp_path, monkeypatch):
    def publish(log):
        return maf_audit("checkpoint", "--log", log.location, "--publish", place)

    assert publish(log.calls(1)).code == 0
    before = contents(place)
    monkeypatch.setattr(checkpoints, "_newest_published", lambda _: None)  # it looked before that

    with Log(tmp_path / "other.db") as other:
        refused = publish(other.calls(1))

    assert (refused.code, "has another checkpoint of 2 records" in refused.err) == (1, True)
    assert (publish(log).code, contents(place)) == (0, before)


SLOWLY = """
from maf_audit.cli import main
from maf_audit.export import destinations
from maf_audit.log import follow
follow.PAGE, destinations.Storage.least_bytes = 1, 0
main()
"""


@pytest.mark.parametrize("place", ["folder", *BUCKETS], indirect=True)
def test_a_kill_in_the_middle_loses_nothing(log, place):
    assert ship_to(log.calls(1), place).code == 0
    command = [sys.executable, "-c", SLOWLY, "ship", "--log", log.calls(200).location, "--to", place]
    with subprocess.Popen(command) as process:
        try:
            wait_for(lambda: len(list(open_objects(place).names())) > 3)
        finally:
            process.kill()

    assert process.returncode == -signal.SIGKILL
    assert list(findings(reconcile(log.location, place))) == ["missing"]
    assert ship_to(log, place).code == 0
    found = reconcile(log.location, place)
    assert (found["ok"], found["unreadable"]) == (True, [])


@pytest.mark.server
@pytest.mark.parametrize(("place", "server"), [(name, name) for name in SCHEMES], indirect=["place"])
def test_following_waits_out_an_outage(log, place, server, request, tmp_path):
    server, errors = request.getfixturevalue(server), tmp_path / "errors"
    assert ship_to(log.calls(1), place).code == 0
    server.stop()
    try:
        assert ship_to(log.calls(2), place, "--retry-for", 0).code == 2
        with following(log.location, tmp_path, "--to", place) as process:
            wait_for(lambda: "Trying again" in errors.read_text())
            server.start()
            wait_for(lambda: len(contents(place)) > 1, seconds=90)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
    finally:
        server.start()

    assert findings(reconcile(log.location, place)) == {}
    assert "Metrics" not in errors.read_text()  # no endpoint was named, so none was tried


@pytest.mark.server
@pytest.mark.parametrize(
    ("server", "secret"), [("s3_env", "AWS_SECRET_ACCESS_KEY"), ("azurite_env", "AZURE_STORAGE_ACCOUNT_KEY")]
)
def test_a_wrong_key_is_not_retried_and_moves_no_cursor(log, server, secret, request, monkeypatch):
    place = f"{SCHEMES[server]}://{request.getfixturevalue(server).bucket}/{os.urandom(4).hex()}"
    with monkeypatch.context() as wrong:
        wrong.setenv(secret, "d3Jvbmc=")
        refused = ship_to(log.calls(1), place)

    assert (refused.code, "403" in refused.err, "Trying again" in refused.err) == (2, True, False)
    assert ship_to(log, place).out.startswith("Shipped 2 records")


def test_a_shared_access_signature_works_and_is_never_shown(log, azurite_env, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", azurite_env.signature())
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")

    assert ship_to(log.calls(1), f"az://audit/{os.urandom(4).hex()}").code == 0
    refused = ship_to(log, "az://no-such-container")
    assert (refused.code, "ContainerNotFound" in refused.err, "sig=" in refused.err) == (2, True, False)


@pytest.fixture
def clouds_at(receiver, monkeypatch):
    """Static credentials for all three clouds, and the recording endpoint as their server."""
    google = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
    settings = {
        **dict.fromkeys(("AWS_ENDPOINT_URL", "AZURE_STORAGE_ENDPOINT", "GOOGLE_BASE_URL"), receiver.url),
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AZURE_STORAGE_ACCOUNT_KEY"), "a2V5"),
        "AWS_EC2_METADATA_DISABLED": "true",
        "SSL_CERT_FILE": requests.certs.where(),  # obstore makes no client without any
        "AZURE_STORAGE_ACCOUNT_NAME": "auditors",
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(
            google | {"disable_oauth": True, "gcs_base_url": receiver.url}
        ),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    receiver.otherwise = lambda body: STORED
    return receiver


def headers_of(request):
    return {name.lower(): value for name, value in request.headers.items()}


@pytest.mark.parametrize(
    ("scheme", "header", "value"),
    [("s3", "if-none-match", "*"), ("az", "if-none-match", "*"), ("gs", "x-goog-if-generation-match", "0")],
)
def test_each_cloud_is_told_not_to_overwrite(log, clouds_at, scheme, header, value, tmp_path):
    assert ship_to(log.calls(1), f"{scheme}://audit/spans").code == 0

    (put,) = clouds_at.requests
    assert (put.path.startswith("/audit/spans"), headers_of(put)[header]) == (True, value)
    (tmp_path / "object").write_bytes(put.body)
    assert findings(reconcile(log.location, tmp_path / "object")) == {}


def test_every_put_to_s3_has_the_checksum_that_object_lock_requires(log, clouds_at):
    ship_to(log.calls(1), "s3://audit/spans")
    open_objects("s3://audit/checkpoints").create("1.checkpoint", b"note", public=True)

    sums = [base64.b64encode(hashlib.sha256(put.body).digest()).decode() for put in clouds_at.requests]
    assert [headers_of(put)["x-amz-checksum-sha256"] for put in clouds_at.requests] == sums
    assert len(sums) == 2


def s3_error(status, code):
    return Answer(status, f"<Error><Code>{code}</Code></Error>".encode(), ())


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (s3_error(301, "PermanentRedirect"), "region"),
        (s3_error(400, "ExpiredToken"), "ExpiredToken"),
        (s3_error(405, "MethodNotAllowed"), "MethodNotAllowed"),
        pytest.param(s3_error(501, "NotImplemented"), "NotImplemented", marks=pytest.mark.slow),
    ],
)
def test_an_answer_that_lasts_ends_the_following_with_its_cause(log, clouds_at, answer, cause):
    clouds_at.otherwise = lambda body: answer

    result = ship_to(log.calls(1), "s3://audit", "--follow")

    assert (result.code, cause in result.err, "Trying again" in result.err) == (2, True, False)


def test_a_request_that_timed_out_is_tried_again(log, clouds_at):
    clouds_at.answers = [s3_error(400, "RequestTimeout")] * 2

    assert ship_to(log.calls(1), "s3://audit").code == 0


def test_an_expired_token_is_replaced_by_a_fresh_one(log, clouds_at, monkeypatch):
    def expire(_):
        monkeypatch.setenv("AWS_SESSION_TOKEN", "fresh")
        clouds_at.answers.append(STORED)
        return s3_error(400, "ExpiredToken")

    monkeypatch.setenv("AWS_SESSION_TOKEN", "old")
    clouds_at.otherwise = expire

    assert ship_to(log.calls(1), "s3://audit").code == 0
    assert [headers_of(put)["x-amz-security-token"] for put in clouds_at.requests] == ["old", "fresh"]


def test_the_right_to_add_objects_is_enough(log, clouds_at):
    """The recording endpoint answers 403 to every read."""
    for _ in range(2):
        result = ship_to(log.calls(1), "s3://audit")
        assert (result.out.startswith("Shipped 2 records"), result.err) == (True, "")


def test_a_name_that_is_taken_is_given_up_for_another(log, clouds_at):
    clouds_at.answers = [Answer(412)]

    assert ship_to(log.calls(1), "s3://audit").code == 0
    assert len({put.path for put in clouds_at.requests}) == 2


def test_a_container_of_one_name_in_two_accounts_has_two_cursors(log, clouds_at, monkeypatch):
    ship_to(log.calls(1), "az://audit")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "others")

    assert ship_to(log, "az://audit").out.startswith("Shipped 2 records")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ftp://user:hunter2@127.0.0.1/x"], "Expected a folder, s3://"),
        ([""], "Expected a folder, s3://"),
        (["s3://key:hunter2@audit"], "AWS_SECRET_ACCESS_KEY"),
        (["az://audit/spans?sig=hunter2"], "AZURE_STORAGE_SAS_TOKEN"),
        (["gs://"], "gs://BUCKET/PREFIX"),
        (["a file"], "Cannot write to the folder a file"),
        (["sink", "--endpoint", "{url}"], "not both"),
    ],
)
def test_a_bad_place_is_named_and_no_secret_is_shown(log, clouds_at, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a file").write_text("kept")

    result = ship_to(log.calls(1), *(each.format(url=clouds_at.url) for each in arguments))

    assert (result.code, cause in result.err, "hunter2" in result.err) == (2, True, False)
    assert ("Trying again" in result.err, clouds_at.requests) == (False, [])
    assert (tmp_path / "a file").read_text() == "kept"


@pytest.mark.parametrize("place", ["folder", *BUCKETS], indirect=True)
def test_publishing_to_a_published_checkpoint_does_not_replace_it(log, place):
    assert maf_audit("checkpoint", "--log", log.calls(1).location, "--publish", place).code == 0
    (name,) = before = contents(place)

    refused = maf_audit("checkpoint", "--log", log.calls(1).location, "--publish", f"{place}/{name}")

    assert (refused.code, refused.out, contents(place)) == (2, "", before)


@pytest.mark.parametrize("url", ["s3:/audit/spans", "S3:audit", "az//audit", "gs:\\\\audit", "file:/sink"])
@pytest.mark.parametrize("command", [("ship", "--to"), ("checkpoint", "--publish")])
def test_a_mistyped_url_is_not_taken_for_a_folder(log, clouds_at, tmp_path, monkeypatch, command, url):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)

    result = maf_audit(*command, url, "--log", log.calls(1).location)

    assert (result.code, "Expected a folder, s3://" in result.err, list(here.iterdir())) == (2, True, [])
