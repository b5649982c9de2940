"""Printing and publishing checkpoints."""

import os

import pytest

from maf_audit.tlog.note import Checkpoint, Verifier
from tests.support.logs import Log
from tests.support.records import calls, changed


@pytest.fixture(params=["folder", "s3"])
def shelf(request, tmp_path):
    if request.param == "folder":
        return tmp_path / "published" / "checkpoints"
    return f"s3://{request.getfixturevalue('s3_env').bucket}/{os.urandom(4).hex()}"


def test_the_checkpoint_covers_records_that_no_writer_has_signed_yet(log):
    log.add(calls(2), sign=False)
    note = Checkpoint.parse(log.run("checkpoint").out)
    assert note.size == 4 and note.signed_by(Verifier.parse(log.run("key").out))


def test_only_a_new_signature_takes_the_secret_keys(sqlite_log):
    sqlite_log.add(calls(1))
    moved = sqlite_log.key_file.rename("elsewhere.key")
    assert sqlite_log.run("checkpoint").code == 0
    sqlite_log.add(calls(1), sign=False)
    output = sqlite_log.run("checkpoint")
    assert output.code == 2 and "Cannot read the log's keys" in output.err
    assert sqlite_log.run("checkpoint", "--key-file", moved).code == 0


def test_a_head_that_contradicts_the_last_checkpoint_is_not_signed(log):
    log.add(calls(2))
    log.rewrite(calls(3), sign=False)
    output = log.run("checkpoint")
    assert (output.code, output.out) == (1, "") and "Refusing to sign" in output.err


def test_published_checkpoints_place_a_rewrite_and_stop_the_next_publication(sqlite_log, shelf):
    for _ in range(3):
        sqlite_log.add(calls(5))
        assert sqlite_log.run("checkpoint", "--publish", shelf).code == 0
    assert sqlite_log.run("checkpoint", "--publish", shelf).code == 0
    assert sqlite_log.verify("--checkpoint", shelf).witnessed == 30

    records = sqlite_log.records()
    records[13] = changed(records[13], ran="no")
    sqlite_log.rewrite(records + calls(1))
    output = sqlite_log.run("checkpoint", "--publish", shelf)
    assert (output.code, output.out) == (1, "") and "Nothing was published" in output.err
    result = sqlite_log.verify("--checkpoint", shelf)
    assert result.found == [("checkpoint", 10)] and "within records 10 to 19" in result.messages


def test_a_replaced_log_cannot_publish_over_the_old_one(sqlite_log, tmp_path):
    sqlite_log.run("checkpoint", "--publish", "shelf")
    output = Log(tmp_path / "other.db", tmp_path).run("checkpoint", "--publish", "shelf")
    assert output.code == 1 and "the log was replaced" in output.err
