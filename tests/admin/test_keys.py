"""Making keys for a fleet, and handing a log to a new one."""

import os
import stat

import pytest

from maf_audit import AuditError, AuditLog
from maf_audit.evidence.facts import Facts, Rotation
from maf_audit.evidence.site import untraced
from maf_audit.log import signing
from maf_audit.log.signing import append_endorsed
from maf_audit.tlog.note import Checkpoint, Signer
from tests.support.cli import maf_audit
from tests.support.logs import verified
from tests.support.records import again, calls


def rotate(log):
    """As a fleet does it, which suits both stores."""
    assert log.run("key", "stage", "next.key").code == 0
    (log.folder / "next.key").replace(log.key_file)
    output = log.run("key", "rotate", "--actor", "ops")
    assert output.code == 0, output.err
    return output.out


def test_new_keys_are_private_never_overwritten_and_start_a_log(tmp_path, monkeypatch):
    assert maf_audit("key", "new", "fleet.key").code == 0
    keys = (tmp_path / "fleet.key").read_text()
    assert stat.S_IMODE((tmp_path / "fleet.key").stat().st_mode) == 0o600
    assert maf_audit("key", "new", "fleet.key").code == 2
    assert (tmp_path / "fleet.key").read_text() == keys
    monkeypatch.setenv("MAF_AUDIT_KEYS", keys)
    AuditLog("a.db").close()
    monkeypatch.delenv("MAF_AUDIT_KEYS")
    AuditLog("a.db", key_file="fleet.key").close()


def test_after_rotations_any_of_the_keys_verifies_every_checkpoint(log):
    pins = []
    for name in "abc":
        log.add(calls(2))
        pins.append(log.pin(name))
        assert rotate(log) == log.run("key").out != pins[-1][3].read_text()
    log.add(calls(2))
    pins.append(log.pin("d"))
    checkpoints = [option for pin in pins for option in pin[:2]]
    for pin in pins:
        for location in (log.location, log.export()):
            result = verified(location, *checkpoints, *pin[2:])
            assert (result.verdict, result.witnessed) == ("verified", 19)
            assert result["keys"] == [each[3].read_text().strip() for each in pins]
    assert [record.data.actor for record in log.records() if record.event == "key.rotated"] == ["ops"] * 3


def test_a_running_writer_follows_a_rotation_of_its_key_file(sqlite_log):
    with AuditLog(sqlite_log.location) as writer:
        writer.log("before")
        assert sqlite_log.run("key", "rotate", "--actor", "ops").code == 0
        writer.log("after")
    assert sqlite_log.verify().signed == 3


def test_a_fleet_rotates_only_to_a_key_that_its_writers_were_given(postgres_url, tmp_path, monkeypatch):
    maf_audit("key", "new", "old.key")
    AuditLog(postgres_url, key_file="old.key").close()
    old = ["--log", postgres_url, "--key-file", "old.key"]
    output = maf_audit("key", "rotate", "--actor", "ops", *old)
    assert output.code == 2 and "key stage" in output.err

    assert maf_audit("key", "stage", "new.key", *old).code == 0
    monkeypatch.setenv("MAF_AUDIT_KEYS", (tmp_path / "new.key").read_text())
    with AuditLog(postgres_url) as writer:
        assert maf_audit("key", "rotate", "--actor", "ops", "--log", postgres_url).code == 0
        writer.log("after")
    assert verified(postgres_url).signed == 2
    with pytest.raises(AuditError, match="not the current keys"):
        AuditLog(postgres_url, key_file="old.key")


def test_an_old_key_cannot_sign_what_came_after_its_handover(sqlite_log):
    with sqlite_log.transaction() as txn:
        old = signing.load_signer(txn.store, None)
    rotate(sqlite_log)
    sqlite_log.add(calls(1), sign=False)
    with sqlite_log.transaction() as txn:
        note = Checkpoint.sign(old.verifier.name, 3, txn.head.tree.root(), [old])
    sqlite_log.sql("INSERT INTO maf_audit_checkpoints VALUES (3, '', ?)", str(note))
    assert "signed by a key that was not the log's at that size" in sqlite_log.verify().messages


@pytest.mark.parametrize("endorsed", [False, True], ids=["unendorsed", "endorsed by the thief"])
def test_a_handover_without_the_old_key_is_a_takeover(log, endorsed):
    log.add(calls(1))
    auditor = log.pin()
    with log.transaction() as txn:
        thief = Signer(txn.head.key.name, os.urandom(32))
        facts = Facts(rotation=Rotation(txn.head.verifier, str(thief.verifier)), gaps={})
        if endorsed:
            append_endorsed(txn, "key.rotated", facts, thief)
        else:
            txn.append(untraced("key.rotated", facts))
    log.add(calls(1))  # an honest writer signs over it
    assert log.verify(*auditor).found == [("key", 2)]


def test_a_handover_cannot_be_replayed(sqlite_log):
    rotate(sqlite_log)
    [handover] = sqlite_log.records()
    sqlite_log.add([handover, again(handover)])
    assert sqlite_log.verify().found == [("key", 1), ("key", 2)]


def test_a_rotation_needs_an_actor_and_the_right_log(sqlite_log, monkeypatch):
    monkeypatch.setenv("MAF_AUDIT_LOG", sqlite_log.location)
    assert maf_audit("key", "rotate").code == 2
    assert maf_audit("key", "rotate", "--actor", " ").code == 2
    assert maf_audit("key", "--log", "other.db", "rotate", "--actor", "ops").code == 2
    assert maf_audit("key", "rotate", "--actor", "ops", "--log", "typo.db").code == 2
    assert sqlite_log.records() == [] and not os.path.lexists("typo.db")


def test_an_export_has_no_key_to_print(sqlite_log):
    sqlite_log.add(calls(1))
    assert maf_audit("key", "--log", sqlite_log.export()).code == 1
