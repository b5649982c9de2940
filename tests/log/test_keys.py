import os
import stat

import pytest

from maf_audit import AuditError, AuditLog
from maf_audit.log.signing import Keys
from tests.support.stores import bodies, verified


def test_keys_are_made_on_first_use_for_their_owner_alone(isolated):
    with AuditLog() as log:
        log.log("app.note")
    folder = isolated / ".maf-audit"
    assert sorted(path.name for path in folder.iterdir()) == ["audit.db", "audit.db-lock", "audit.db.key"]
    assert stat.S_IMODE((folder / "audit.db.key").stat().st_mode) == 0o600
    keys, database = log._journal.keys, (folder / "audit.db").read_bytes()
    for secret in (keys.secret, *keys.seeds, *(part.encode() for part in keys.dumps().split(":")[1:])):
        assert secret.strip() not in database
    assert repr(keys) == "Keys()"


def test_workers_share_keys_through_a_file_or_the_environment(any_store, isolated, monkeypatch):
    AuditLog(any_store, key_file="shared.key").close()
    for name, value in [("KEY_FILE", "shared.key"), ("KEYS", (isolated / "shared.key").read_text())]:
        with monkeypatch.context() as patch:
            patch.setenv(f"MAF_AUDIT_{name}", value)
            with AuditLog(any_store) as log:
                log.log(name)
    assert verified(any_store).signed == 2
    assert [path.name for path in isolated.rglob("*.key")] == ["shared.key"]


@pytest.mark.parametrize("wrong", ["secret", "seed"])
def test_a_worker_with_the_wrong_keys_is_refused_at_start(any_store, monkeypatch, wrong):
    with AuditLog(any_store) as log:
        right = log._journal.keys
    keys = Keys(os.urandom(32), right.seeds) if wrong == "secret" else Keys(right.secret, (os.urandom(32),))
    monkeypatch.setenv("MAF_AUDIT_KEYS", keys.dumps())
    with pytest.raises(AuditError, match="keys in MAF_AUDIT_KEYS are not the current keys"):
        AuditLog(any_store)
    assert bodies(any_store) == []


def test_lost_keys_are_not_made_anew(any_store, isolated):
    AuditLog(any_store).close()
    with pytest.raises(AuditError, match=r"Cannot read the log's keys from .*other\.key"):
        AuditLog(any_store, key_file="other.key")
    assert not (isolated / "other.key").exists()


@pytest.mark.parametrize("saved", ["\ufeff{}\r\n", "\n  {}  \n\n", "{}"])
def test_a_key_file_works_however_an_editor_saved_it(isolated, saved):
    keys = Keys.generate()
    (isolated / "my.key").write_bytes(saved.format(keys.dumps().strip()).encode())
    with AuditLog(key_file="my.key") as log:
        assert log._journal.keys == keys


@pytest.mark.parametrize(
    ("name", "mistake", "message"),
    [
        ("MAF_AUDIT_KEYS", lambda text: text[:-5], "does not hold maf-audit keys"),
        ("MAF_AUDIT_KEYS", lambda text: f'"{text}"', "does not hold maf-audit keys"),
        ("MAF_AUDIT_KEY_FILE", lambda text: text, "Put them in MAF_AUDIT_KEYS"),
    ],
)
def test_misplaced_keys_are_refused_unquoted(isolated, monkeypatch, name, mistake, message):
    text = Keys.generate().dumps().strip()
    monkeypatch.setenv(name, mistake(text))
    with pytest.raises(AuditError, match=message) as refusal:
        AuditLog()
    assert text.split(":")[1] not in str(refusal.value)
    monkeypatch.delenv(name)
    with AuditLog() as log:  # the failed start left nothing in the way
        log.log("app.note")
