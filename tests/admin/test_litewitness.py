"""Cosigning, against the real `litewitness`."""

import json
import re
import time
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import pytest

from maf_audit.tlog.note import Checkpoint
from tests.export.logs import reconcile
from tests.support.logs import verified
from tests.support.records import calls, changed
from tests.support.servers import LiteWitness


@pytest.fixture(scope="module")
def servers():
    with ExitStack() as stack:
        yield [stack.enter_context(LiteWitness(name)) for name in ("ada", "bo", "cy")]


@pytest.fixture
def enrol(servers, tmp_path):
    """Tells the witnesses of a log, and returns the option that asks for two of the three."""

    def enrol(log):
        key = log.run("key").out
        for server in servers:
            server.start().add_log(key)
        lines = [f"log {key}", *(server.line for server in servers), "group two 2 ada bo cy", "quorum two"]
        (tmp_path / "witnesses.txt").write_text("\n".join(lines) + "\n")
        return ["--witnesses", tmp_path / "witnesses.txt"]

    return enrol


def test_a_growing_log_is_witnessed_up_to_its_last_cosigned_checkpoint(log, enrol):
    witnesses, began = enrol(log), int(time.time())
    for count, sign in ((0, True), (1, True), (0, True), (31, False), (1, True), (70, False)):
        log.add(calls(count), sign)
        output = log.run("checkpoint", *witnesses)
        assert (output.code, output.err) == (0, "") and len(Checkpoint.parse(output.out).cosignatures) == 3
    log.add(calls(1))

    result = log.verify(*witnesses)
    assert (result.verdict, result.key_from, result.signed, result.witnessed) == ("verified", "given", 208, 0)
    assert (result.cosigned["size"], result.cosigned["witnesses"]) == (206, ["ada", "bo", "cy"])
    assert began <= datetime.fromisoformat(result.cosigned["time"]).timestamp() <= time.time()
    text = log.run("verify", *witnesses).out
    assert f"witnessed   records 0 to 205, as of {result.cosigned['time']}, by ada, bo, cy" in text
    assert "No quorum of witnesses covers records 206 to 207" in text


def test_every_copy_verifies_with_the_witnesses_gone(sqlite_log, enrol, servers):
    log, witnesses = sqlite_log, enrol(sqlite_log)
    log.add(calls(3))
    log.ship()  # the checkpoint is shipped and published before it is cosigned
    log.run("checkpoint", "--publish", "shelf")
    assert log.run("checkpoint", "--publish", "shelf", *witnesses).code == 0
    missing = reconcile(log.location, "sink.jsonl")["missing"]["listed"]
    assert missing == ["the cosignatures of the checkpoint of size 6"]
    log.add(calls(4)[-2:])  # a later checkpoint, which is not cosigned
    for server in servers:
        server.stop()

    for form in ("database", "sink", "proof"):
        assert verified(log.copy_as(form), *witnesses).cosigned["size"] == 6
    assert reconcile(log.location, "sink.jsonl")["ok"]
    shipped = log.ship().read_text()
    assert log.ship().read_text() == shipped

    export = log.export()
    assert verified(export, *witnesses).verdict == "failed"
    assert verified(export, "--checkpoint", "shelf", *witnesses).cosigned["size"] == 6
    assert len(list(Path("shelf").iterdir())) == 2
    assert log.run("report", *witnesses).code == 0
    assert "A quorum of witnesses cosigned the first 6 records" in (log.folder / "report.html").read_text()


def test_a_witness_that_missed_rounds_catches_up_and_a_lost_quorum_is_exit_2(sqlite_log, enrol, servers):
    log, witnesses = sqlite_log, enrol(sqlite_log)
    for stopped, code in ((None, 0), (servers[0], 0), (servers[1], 2)):
        if stopped:
            stopped.stop()
        log.add(calls(2))
        output = log.run("checkpoint", "--publish", "shelf", *witnesses)
        assert output.code == code and ("ada did not cosign" in output.err) == bool(stopped)
    assert "no quorum" in output.err and len(list(Path("shelf").iterdir())) == 3
    assert log.verify(*witnesses).cosigned["size"] == 8

    servers[0].start(), servers[1].start()
    assert log.run("checkpoint", *witnesses).code == 0
    assert log.verify(*witnesses).cosigned["size"] == 12


def test_losing_all_that_we_kept_of_the_witnesses_costs_nothing(sqlite_log, enrol):
    log, witnesses = sqlite_log, enrol(sqlite_log)
    log.add(calls(5))
    log.run("checkpoint", *witnesses)
    log.sql("DELETE FROM maf_audit_checkpoints")
    log.add(calls(2))
    assert log.run("checkpoint", *witnesses).code == 0
    assert log.verify(*witnesses).cosigned["size"] == 14


def test_after_a_rotation_the_witnesses_need_the_new_key(sqlite_log, enrol, servers):
    log, witnesses = sqlite_log, enrol(sqlite_log)
    log.add(calls(2))
    key = log.run("key", "rotate", "--actor", "ops").out
    assert log.run("checkpoint", *witnesses).code == 0  # both keys sign the handover
    log.add(calls(1))
    output = log.run("checkpoint", *witnesses)
    assert output.code == 2 and "does not know the log's current key" in output.err
    for server in servers:
        server.add_key(key)
    assert log.run("checkpoint", *witnesses).code == 0
    assert log.verify(*witnesses).cosigned["size"] == 7  # the file still has the old key


@pytest.mark.parametrize("since", [0, 2, 5], ids=["shorter", "as long", "longer"])
def test_a_restored_log_is_a_fork(sqlite_log, enrol, since):
    log, witnesses = sqlite_log, enrol(sqlite_log)
    log.add(calls(3))
    log.run("checkpoint", *witnesses)
    backup = log.backup()
    log.add(calls(2))
    log.run("checkpoint", *witnesses)
    log.restore(backup)
    log.add(calls(since))
    output = log.run("checkpoint", "--publish", "shelf", *witnesses)
    assert (output.code, output.out, list(Path("shelf").iterdir())) == (
        1,
        "",
        [],
    ) and "ada knows" in output.err
    assert log.verify(*witnesses).cosigned["size"] == 6


def test_a_log_that_the_keys_holder_rewrote_fails(log, enrol):
    witnesses = enrol(log)
    records = log.add(calls(3))
    genuine = Checkpoint.parse(log.run("checkpoint", *witnesses).out)
    records[1] = changed(records[1], ran="no")
    log.rewrite(records)
    assert log.verify().verdict == "verified"

    assert log.run("checkpoint", *witnesses).code == 1
    for form in ("database", "sink", "proof"):
        assert verified(log.copy_as(form), *witnesses).found == [("witness", None)]
    forged = Checkpoint.parse(log.run("checkpoint").out).with_signatures(genuine.cosignatures)
    log.sql("UPDATE maf_audit_checkpoints SET note = ?", str(forged))
    assert "a cosignature of ada that does not verify" in log.verify(*witnesses).messages


def test_the_manuals_commands_print_what_it_shows(sqlite_log, enrol):
    enrol(sqlite_log)
    sqlite_log.add(calls(10))
    page = (Path(__file__).parents[2] / "docs" / "witnesses.md").read_text()
    commands = re.findall(r"^\$ maf-audit (.*?)(?: > .*)?$", page, re.MULTILINE)
    outputs = [sqlite_log.run(*command.split()) for command in commands]
    assert [output.code for output in outputs] == [0, 0]
    shown = re.search(r"^(witnessed .* as of )\S+( .*)$", page, re.MULTILINE)
    assert re.search(rf"{shown[1]}\S+{shown[2]}", outputs[1].out)


def test_a_proof_may_have_an_extra_line(sqlite_log, enrol):
    witnesses = enrol(sqlite_log)
    sqlite_log.add(calls(1))
    sqlite_log.run("checkpoint", *witnesses)
    path = sqlite_log.copy_as("proof")
    proof = json.loads(path.read_text())
    for item in proof["records"]:
        item["proof"] = item["proof"].replace("\nindex", "\nextra aGVsbG8=\nindex")
    path.write_text(json.dumps(proof))
    assert verified(path, *witnesses).cosigned["size"] == 2
