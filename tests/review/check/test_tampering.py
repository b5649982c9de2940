"""What `verify` says of a database that someone has changed."""

import pytest
from msgspec.structs import replace

from maf_audit.evidence.record import Lookup, encode
from maf_audit.tlog.merkle import leaf_hash
from tests.support.cli import maf_audit
from tests.support.logs import Log
from tests.support.records import Call, calls, changed


@pytest.fixture
def auditor(log):
    """The log has 200 records, signed at 100 and 200, and the auditor has the last checkpoint."""
    log.add(calls(50))
    log.add(calls(50))
    return log.pin()


def test_an_untouched_log_verifies_with_no_secret_and_no_caveat(log, auditor):
    log.key_file.unlink()
    result = log.verify(*auditor)
    assert (result.verdict, result.records, result.signed, result.witnessed) == ("verified", 200, 200, 200)
    assert result.findings == result.caveats == result.unfinished == []


def test_it_says_when_the_key_or_the_checkpoint_came_from_beside_the_log(log, auditor):
    assert "key came from beside" in log.run("verify", *auditor[:2]).out
    assert "key came from beside" not in log.run("verify", *auditor[2:]).out
    assert "checkpoints came from beside" in log.run("verify", *auditor[2:]).out
    assert "checkpoints came from beside" not in log.run("verify", *auditor[:2]).out


def test_an_edited_record_is_located(log, auditor):
    body = log.bodies()[71].replace(b'"ran":"yes"', b'"ran":"no"')
    log.sql("UPDATE maf_audit_records SET body = ? WHERE idx = 71", body)
    assert log.verify(*auditor).found == [("record", 71)]


def test_an_edit_with_its_hash_mended_is_placed_within_64_records(log, auditor):
    body = log.bodies()[141].replace(b'"ran":"yes"', b'"ran":"no"')
    log.sql("UPDATE maf_audit_records SET body = ?, hash = ? WHERE idx = 141", body, leaf_hash(body))
    result = log.verify(*auditor)
    assert "the stored tree differs from records 128 to 191" in result.messages
    assert ("checkpoint", 100) in result.found
    assert (result.signed, result.witnessed) == (100, 0)


def test_an_edit_with_the_whole_tree_rebuilt_is_placed_between_checkpoints(log, auditor):
    records = log.records()
    records[141] = changed(records[141], ran="no")
    log.rewrite(records, sign=False)
    result = log.verify()
    assert result.found == [("checkpoint", 100)]
    assert "within records 100 to 199" in result.messages


def test_a_removed_record_is_located(log, auditor):
    log.sql("DELETE FROM maf_audit_records WHERE idx IN (40, 41)")
    result = log.verify(*auditor)
    assert result.found == [("sequence", 40)]
    assert "lacks records 40 to 41" in result.messages


def test_a_removal_passed_off_as_pruning_is_located(log, auditor):
    blank = ", ".join(f"{column} = NULL" for column in ("body", *Lookup._fields))
    log.sql(f"UPDATE maf_audit_records SET {blank} WHERE idx IN (40, 41)")
    assert log.verify(*auditor).found == [("pruning", 40)]


def test_an_inserted_record_is_found(log, auditor):
    records = log.records()
    log.rewrite([*records[:120], Call().record("tool.denied"), *records[120:]], sign=False)
    assert ("checkpoint", 100) in log.verify(*auditor).found


@pytest.mark.parametrize(("index", "found"), [(-1, ("sequence", -1)), (200, ("store", 200))])
def test_a_row_slipped_in_at_either_end_is_found(log, auditor, index, found):
    body = encode(Call().record("tool.denied"))
    log.sql("INSERT INTO maf_audit_records (idx, hash, body) VALUES (?, ?, ?)", index, leaf_hash(body), body)
    assert found in log.verify(*auditor).found


def test_reordered_records_are_located(log, auditor):
    for old, new in ((150, 999), (151, 150), (999, 151)):
        log.sql("UPDATE maf_audit_records SET idx = ? WHERE idx = ?", new, old)
    assert {("meaning", 150), ("store", 128), ("checkpoint", 100)} <= set(log.verify(*auditor).found)


def test_a_cut_tail_shows_only_against_a_checkpoint_kept_elsewhere(log, auditor):
    log.sql("DELETE FROM maf_audit_checkpoints WHERE size > 100")
    log.rewrite(log.records()[:100], sign=False)
    assert log.verify().verdict == "verified"
    result = log.verify(*auditor)
    assert result.found == [("checkpoint", 100)]
    assert "lacks records 100 to 199" in result.messages


def test_an_emptied_log_fails_against_the_checkpoint_or_the_key_alone(log, auditor):
    log.rewrite([])
    assert log.verify(*auditor).found == [("checkpoint", 0)]
    assert log.verify(*auditor[2:]).found == [("key", None)]
    assert log.verify().verdict == "unsigned"


def test_a_log_rewritten_and_signed_by_the_keys_holder_fails_against_the_checkpoint(log, auditor):
    records = log.records()
    records[7] = changed(records[7], ran="no")
    log.rewrite(records)
    assert log.verify(*auditor[2:]).verdict == "verified"
    assert log.verify(*auditor).found == [("checkpoint", 0)]


def test_a_log_rebuilt_under_another_key_fails_against_the_key(log, auditor, tmp_path):
    forged = Log(tmp_path / "forged.db", tmp_path)
    forged.add(log.records())
    assert "is of the log maf-audit/" in forged.verify(*auditor[2:]).messages


def test_a_rewrite_with_the_checkpoints_removed_is_never_called_verified(log, auditor):
    log.sql("DELETE FROM maf_audit_checkpoints")
    log.rewrite(calls(3), sign=False)
    assert log.run("verify").out.startswith("UNSIGNED")
    assert log.verify(*auditor[2:]).verdict == "failed"


def test_a_restored_backup_that_went_on_is_placed_after_the_last_shared_checkpoint(log, auditor):
    backup = log.backup()
    log.add(calls(5))
    later = log.pin("later")
    log.restore(backup)
    log.add(calls(20))
    assert log.verify(*auditor).verdict == "verified"
    result = log.verify(*auditor, *later[:2])
    assert result.found == [("checkpoint", 200)]
    assert "went on from an older copy" in result.messages


def test_every_lookup_column_is_held_to_its_record(log, auditor):
    for index, column in enumerate(Lookup._fields):
        log.sql(f"UPDATE maf_audit_records SET {column} = 'other' WHERE idx = ?", index)
    assert log.verify(*auditor).messages.split("\n") == [
        f"record {index} disagrees with its lookup column {column}"
        for index, column in enumerate(Lookup._fields)
    ]


def test_a_forged_or_damaged_stored_checkpoint_is_named(log, auditor):
    [(note,)] = log.sql("SELECT note FROM maf_audit_checkpoints WHERE size = 100")
    forged = note[:-20] + ("A" if note[-20] != "A" else "B") + note[-19:]
    log.sql("UPDATE maf_audit_checkpoints SET note = ? WHERE size = 100", forged)
    assert log.verify(*auditor).messages == "the stored checkpoint of size 100 is not signed by the key"
    log.sql("UPDATE maf_audit_checkpoints SET note = 'x' WHERE size = 100")
    assert log.verify(*auditor).messages.endswith("the checkpoint at size 100 is damaged")


def test_an_edited_head_is_found(log, auditor):
    log.sql("UPDATE maf_audit_head SET frontier = ?", bytes(96))
    assert log.verify(*auditor).messages == "the database's head is not that of its records"


def test_starts_with_no_end_and_the_unsigned_tail_are_reported_apart(log, auditor):
    [start] = log.add([Call().start()], sign=False)
    result = log.verify(*auditor)
    assert (result.verdict, result.signed, result.unsigned) == ("verified", 200, 1)
    assert result.unfinished == [{"index": 200, "id": start.id, "event": "tool.started"}]
    text = log.run("verify", *auditor).out
    assert "unsigned    record 200" in text and f"unfinished  record 200 (tool.started {start.id})" in text


def test_a_newer_format_is_not_passed(log):
    log.add([replace(Call().record("tool.denied"), v=2)])
    assert "needs a newer maf-audit" in log.verify().messages


def test_findings_are_counted_past_those_listed(sqlite_log):
    sqlite_log.add(calls(75))
    sqlite_log.sql("UPDATE maf_audit_records SET tool = 'x'")
    result = sqlite_log.verify()
    assert (result.finding_count, len(result.findings)) == (150, 100)
    assert "and 50 more" in sqlite_log.run("verify").out


@pytest.mark.parametrize("value", ["'text'", "7", "x''", "x'ff00'"])
@pytest.mark.parametrize("column", ["body", "hash", "time"])
def test_any_type_of_value_in_an_sqlite_column_is_a_finding(sqlite_log, column, value):
    sqlite_log.add(calls(2))
    sqlite_log.sql(f"UPDATE maf_audit_records SET {column} = {value} WHERE idx = 1")
    assert ("record", 1) in sqlite_log.verify().found


def test_text_from_the_log_cannot_drive_the_terminal(sqlite_log):
    sqlite_log.add([replace(Call().start(), id="\x1b[2J\nVERIFIED")])
    assert "\\x1b[2J\\nVERIFIED" in sqlite_log.run("verify").out


@pytest.mark.parametrize("command", [["verify"], ["key"], ["checkpoint"], ["prove", "call_0"]])
def test_reading_commands_change_and_create_nothing(sqlite_log, tmp_path, command):
    sqlite_log.add(calls(1), sign=False)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert sqlite_log.run(*command).code == 0
    missing = maf_audit(*command, "--log", tmp_path / "typo" / "audit.db")
    assert missing.code == 2 and "There is no audit log" in missing.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
