"""Export files, checkpoints and keys, as they are tampered with and as people save them."""

import codecs
import gzip
import os
import subprocess

import pytest

from maf_audit import AuditLog
from tests.support.cli import COMMAND, maf_audit
from tests.support.logs import verified
from tests.support.records import calls

SAVED = {
    "as it is": lambda data: data,
    "byte-order mark": lambda data: codecs.BOM_UTF8 + data,
    "PowerShell's >": lambda data: data.decode().replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda data: codecs.BOM_UTF16_BE + data.decode().encode("utf-16-be"),
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "trailing spaces": lambda data: data.replace(b"\n", b"  \n"),
    "no last line end": bytes.rstrip,
    "blank lines around": lambda data: b"\n" + data + b"\n \n",
}
SAVED_EXPORT = SAVED | {"gzip": gzip.compress, "blank lines": lambda data: data.replace(b"\n", b"\n\n")}


@pytest.fixture
def auditor(sqlite_log):
    sqlite_log.add(calls(10))
    with AuditLog(sqlite_log.location) as log:
        log.log("invoice.sent", data={"tool": 7, "note": "Grüße\n\u2028"})
    return sqlite_log.pin()


@pytest.fixture
def export(sqlite_log, auditor):
    return sqlite_log.export()


def with_lines(path, change):
    path.write_bytes(b"".join(change(path.read_bytes().splitlines(keepends=True))))
    return path


@pytest.mark.parametrize("how", SAVED_EXPORT)
def test_an_export_verifies_however_it_was_saved(export, auditor, how):
    export.write_bytes(SAVED_EXPORT[how](export.read_bytes()))
    result = verified(export, *auditor)
    assert (result.verdict, result.records, result.witnessed) == ("verified", 21, 21)


@pytest.mark.parametrize("how", SAVED)
def test_a_checkpoint_and_a_key_are_read_however_they_were_saved(export, auditor, how):
    for path in auditor[1::2]:
        path.write_bytes(SAVED[how](path.read_bytes()))
    assert verified(export, *auditor).witnessed == 21


def test_a_checkpoint_that_a_consoles_code_page_garbled_is_refused_with_the_fix(export, auditor):
    auditor[1].write_bytes(auditor[1].read_bytes().decode("cp437").encode("utf-16"))
    output = maf_audit("verify", "--log", export, *auditor)
    assert output.code == 2 and "write it with --output" in output.err


def test_utf_16_that_is_cut_within_a_character_is_a_torn_line(export, auditor):
    export.write_bytes(export.read_bytes().decode().encode("utf-16")[:-21])
    assert "line 21 is torn" in verified(export, *auditor).messages


def test_a_proof_and_the_secret_keys_are_known_in_utf_16(sqlite_log, auditor):
    proof, keys = sqlite_log.copy_as("proof"), sqlite_log.key_file.with_name("copy")
    proof.write_bytes(proof.read_bytes().decode().encode("utf-16"))
    keys.write_text(sqlite_log.key_file.read_text(), "utf-16")
    sqlite_log.add(calls(1), sign=False)

    assert verified(proof, *auditor[2:]).verdict == "verified"
    assert sqlite_log.run("checkpoint", "--key-file", keys).code == 0
    assert "holds a log or its keys" in sqlite_log.run("key", "--output", keys).err


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda lines: [lines[0], lines[1].replace(b'"yes"', b'"no"'), *lines[2:]], id="edited"),
        pytest.param(lambda lines: [lines[0], lines[1].replace(b",", b", "), *lines[2:]], id="respaced"),
        pytest.param(lambda lines: lines[:4] + lines[6:], id="removed"),
        pytest.param(lambda lines: lines[:4] + lines[-1:] + lines[4:], id="inserted"),
        pytest.param(lambda lines: lines[2:4] + lines[:2] + lines[4:], id="reordered"),
        pytest.param(lambda lines: lines[:-1], id="cut"),
        pytest.param(lambda lines: [], id="emptied"),
    ],
)
def test_a_changed_export_fails_against_the_checkpoint(export, auditor, change):
    assert [check for check, _ in verified(with_lines(export, change), *auditor).found] == ["checkpoint"]


@pytest.mark.parametrize("number", [2, 21])
def test_a_torn_line_is_named(export, auditor, number):
    with_lines(export, lambda lines: [*lines[: number - 1], lines[number - 1][:50], *lines[number:]])
    assert f"line {number} is torn" in verified(export, *auditor).messages


def test_cut_gzip_data_is_named(export, auditor):
    export.write_bytes(gzip.compress(export.read_bytes())[:-20])
    assert "the gzip data is cut" in verified(export, *auditor).messages


def test_an_export_is_never_called_verified_without_a_key_and_a_checkpoint(export, auditor):
    assert verified(export).verdict == "unsigned"
    assert verified(export, *auditor[:2]).verdict == "unsigned"
    assert "add --checkpoint" in verified(export, *auditor[2:]).messages


def test_the_secret_keys_are_refused_as_a_key_and_not_printed(sqlite_log):
    output = sqlite_log.run("verify", "--key", sqlite_log.key_file)
    assert output.code == 2 and "holds the secret keys" in output.err
    assert sqlite_log.key_file.read_text().split(":")[1] not in output.err


def test_swapped_missing_and_foreign_files_are_bad_calls(sqlite_log, auditor, tmp_path):
    (tmp_path / "empty").mkdir()
    for options, cause in [
        (["--key", auditor[1]], "not an Ed25519 verifier key"),
        (["--checkpoint", auditor[3]], "not a checkpoint"),
        (["--key", "absent"], "absent"),
        (["--checkpoint", "absent"], "absent"),
        (["--checkpoint", "empty"], "holds no .checkpoint files"),
    ]:
        output = sqlite_log.run("verify", *options)
        assert output.code == 2 and cause in output.err
    output = maf_audit("verify", "--log", auditor[1])
    assert output.code == 2 and "is not a maf-audit log" in output.err


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_is_not_taken_for_tampering(export, auditor, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        done = subprocess.run(
            [*COMMAND, "verify", "--log", export, *auditor],
            stdout=closed,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            check=False,
        )
    assert (done.returncode, done.stderr) == (141, b"")
