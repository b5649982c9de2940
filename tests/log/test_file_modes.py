"""What holds evidence or secrets is closed to other users, from the moment that it exists."""

import os
import stat
from pathlib import Path

import pytest

from maf_audit import AuditLog
from maf_audit.log.database import StoreError
from maf_audit.log.store import read_store
from tests.support.cli import maf_audit
from tests.support.logs import Log
from tests.support.records import calls

LOG_FILES = ("audit.db", "audit.db-wal", "audit.db-shm", "audit.db-lock")


@pytest.fixture(autouse=True)
def open_umask(isolated):
    before = os.umask(0)
    yield
    os.umask(before)


@pytest.fixture
def no_mode_is_mended(monkeypatch):
    """So each mode is the one with which its file was made."""
    for name in ("chmod", "fchmod"):
        monkeypatch.setattr(os, name, lambda *_, **__: None)


@pytest.fixture
def old_log(isolated):
    log = Log(isolated / "audit.db", isolated)
    log.add(calls(1))
    Path(log.location).chmod(0o644)
    return log


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def modes(folder):
    return {mode(path) for path in (Path(folder), *Path(folder).rglob("*"))}


def test_a_new_log_its_side_files_and_its_folders_are_closed(no_mode_is_mended):
    with AuditLog("new/logs/audit.db", key_file="secrets/ours/audit.key") as log:
        log.log("app.note")
        log.checkpoint()

        assert [mode(f"new/logs/{name}") for name in LOG_FILES] == [0o600] * 4
        assert modes("new") == modes("secrets") == {0o700, 0o600}


def test_a_log_that_is_made_through_a_link_is_closed():
    Path("link.db").symlink_to("audit.db")

    AuditLog("link.db").close()

    assert mode("audit.db") == 0o600


@pytest.mark.parametrize("is_empty", [False, True])
def test_a_log_and_a_folder_that_exist_keep_their_modes(is_empty):
    Path("shared").mkdir(0o770)
    if not is_empty:
        AuditLog("shared/audit.db").close()
    Path("shared/audit.db").touch()
    Path("shared/audit.db").chmod(0o660)

    with AuditLog("shared/audit.db") as log:
        log.log("app.note")
        log.checkpoint()

        assert [mode(f"shared/{name}") for name in LOG_FILES] == [0o660] * 4
        assert (mode("shared"), mode("shared/audit.db.key")) == (0o770, 0o600)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["backup", "made"], {0o600}),
        (["prove", "call_0", "--output", "made"], {0o600}),
        (["report", "--output", "made/report.html"], {0o700, 0o600}),
        (["list", "--cursor", "made/place"], {0o700, 0o600}),
        (["ship", "--to", "made/sink"], {0o700, 0o600}),
        (["checkpoint", "--publish", "made"], {0o777, 0o666}),  # they are for others to read
    ],
)
def test_what_is_copied_from_an_open_log_is_closed(old_log, no_mode_is_mended, command, expected):
    assert maf_audit(*command, "--log", old_log.location).code == 0

    assert (modes("made"), mode(old_log.location)) == (expected, 0o644)


@pytest.mark.parametrize(("folder", "expected"), [(0o755, 0o600), (0o2750, 0o640), (0o2777, 0o640)])
def test_shipped_files_are_closed_unless_their_folder_is_a_groups(old_log, folder, expected):
    Path("sink").mkdir()
    Path("sink").chmod(folder)

    assert maf_audit("ship", "--to", "sink", "--log", old_log.location).code == 0

    [shipped] = Path("sink").rglob("*.jsonl")
    assert (mode("sink"), mode(shipped)) == (folder, expected)
    assert mode(shipped.parent) & 0o666 == expected


@pytest.mark.parametrize("snapshot", [True, False])
def test_a_reader_who_may_not_write_is_told_if_a_worker_changes_the_file(old_log, monkeypatch, snapshot):
    monkeypatch.setattr(os, "access", lambda *_: False)

    def read_while_a_worker_starts():
        with read_store(old_log.location, snapshot=snapshot) as store:
            assert store.head().tree.size == 2
            old_log.add(calls(200))
            old_log.sql("PRAGMA wal_checkpoint")
            store.head()

    with pytest.raises(StoreError, match="while it was read"):
        read_while_a_worker_starts()
