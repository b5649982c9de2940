"""The witness file, both types of cosignature, and witnesses that answer as `litewitness` never would."""

import hashlib
import struct
import sys
import threading
from datetime import UTC, datetime

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PrivateKey

from maf_audit import AuditLog
from maf_audit.admin import checkpoints
from maf_audit.review.verify import verify_log
from maf_audit.tlog.note import Checkpoint, b64
from maf_audit.tlog.witnesses import WitnessPolicy
from tests.export.receiver import Answer, Receiver
from tests.support.logs import Log, verified
from tests.support.records import calls

TIME = 1_767_225_600  # 2026-01-01
NOW = int(datetime.now(UTC).timestamp())


class Cosigner:
    """Signs by the words of c2sp.org/tlog-cosignature, whatever it is shown."""

    def __init__(self, name, kind=4):
        self.name, self.kind = name, kind
        self.key = (MLDSA44PrivateKey if kind == 6 else Ed25519PrivateKey).generate()
        public = bytes([kind]) + self.key.public_key().public_bytes_raw()
        self.id = hashlib.sha256(f"{name}\n".encode() + public).digest()[:4]
        self.vkey = f"{name}+{self.id.hex()}+{b64(public)}"

    def line(self, note, time=TIME):
        note, stamp = Checkpoint.parse(note), struct.pack(">Q", time)
        message = f"cosignature/v1\ntime {time}\n{note.text}".encode()
        if self.kind == 6:
            name, origin = (bytes([len(each)]) + each.encode() for each in (self.name, note.origin))
            message = b"subtree/v1\n\0" + name + stamp + origin + bytes(8) + note.size.to_bytes(8) + note.root
        return f"— {self.name} {b64(self.id + stamp + self.key.sign(message))}\n"

    def answer(self, request, time=TIME):
        return Answer(body=self.line(request.decode().partition("\n\n")[2], time).encode())


A, B, C, QUANTUM = Cosigner("a"), Cosigner("b"), Cosigner("c"), Cosigner("q", 6)
THREE = f"witness a {A.vkey}\nwitness b {B.vkey}\nwitness c {C.vkey}\n"


@pytest.fixture
def log(sqlite_log):
    sqlite_log.add(calls(2))
    return sqlite_log


def option(log, text):
    (log.folder / "witnesses.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return "--witnesses", log.folder / "witnesses.txt"


def cosign(log, *signers, time=TIME):
    note = log.run("checkpoint").out
    lines = "".join(signer.line(note, time) for signer in signers)
    log.sql("UPDATE maf_audit_checkpoints SET note = ? WHERE size = ?", note + lines, int(note.split()[1]))


@pytest.mark.parametrize(
    ("groups", "times", "expected"),
    [
        ("quorum a", {"a": 5, "b": 9}, 5),
        ("quorum a", {"b": 9}, None),
        ("group g any a b c\nquorum g", {"a": 5, "c": 7}, 7),
        ("group g 2 a b c\nquorum g", {"a": 5, "b": 9, "c": 7}, 7),
        ("group g all a b c\nquorum g", {"a": 5, "b": 9}, None),
        ("group g any a b\ngroup h all g c\nquorum h", {"a": 5, "b": 9}, None),
        ("group g any a b\ngroup h all g c\nquorum h", {"a": 5, "b": 9, "c": 7}, 7),
    ],
)
def test_a_quorum_holds_as_of_the_oldest_cosignature_that_it_needs(groups, times, expected):
    assert WitnessPolicy.parse(THREE + groups).quorum_time(times) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no `quorum NAME` line"),
        ("quorum a\nquorum b", "line 5: there is a quorum line already"),
        ("quorum g\ngroup g any a", "line 4: g is no witness or group on an earlier line"),
        ("quorum a # ours", "no comment after it"),
        ("group g 0 a b", "from 1 to 2"),
        ("group g 3 a b", "from 1 to 2"),
        ("group g 2 a a", "a is a member twice"),
        ("group g any a\ngroup h any a", "a is a member twice"),
        ("group g any a none", "none cannot be a member"),
        ("group a any b", "the name a is taken"),
        (f"witness none {QUANTUM.vkey}", "the name none is taken"),
        (f"witness d {A.vkey}", "d has the same key as a"),
        (f"witness d x{A.vkey}", "cut or mistyped"),
        (f"witness d {Cosigner('d', 1).vkey}", "has type 1"),
        ("witness d 0123abcd", "NAME+ID+KEY"),
        (f"log {A.vkey}\nlog {A.vkey}", "an earlier log has the same key"),
        ("quorum a\0", "control character"),
        ("#" * 2**20, "over 1 MiB"),
    ],
    ids=lambda value: value[:20].encode("unicode_escape").decode().partition("+")[0],
)
def test_a_wrong_witness_file_is_refused_with_its_cause(log, text, cause):
    output = log.run("verify", *option(log, THREE + text))
    assert output.code == 2 and cause in output.err


def test_a_file_as_people_save_it_reads_the_same(log):
    cosign(log, A)
    text = f"\ufeff# Ours\r\n\r\n \twitness  K\u00a0ö\t{A.vkey} \r\n".encode() + b"# \xfc\r\n"
    result = log.verify(*option(log, text + "quorum K\u00a0ö".encode()))
    assert result.cosigned == {"size": 4, "time": "2026-01-01T00:00:00Z", "witnesses": ["K\u00a0ö"]}


def test_a_name_that_is_not_utf_8_is_spelt_out(log):
    cosign(log, A)
    witnesses = option(log, f"witness jörg {A.vkey}\nquorum jörg".encode("latin-1"))
    assert log.verify(*witnesses).cosigned["witnesses"] == [r"j\xf6rg"]


def test_the_secret_keys_given_by_mistake_are_not_printed(log):
    output = log.run("verify", "--witnesses", log.key_file)
    assert output.code == 2 and "maf-audit-keys" not in output.err


def test_too_few_or_unknown_or_undated_cosignatures_make_no_quorum(log):
    witnesses = option(log, THREE + "group g 2 a b c\nquorum g")
    cosign(log, A, A, Cosigner("b"))
    cosign(log, C, time=0)
    cosign(log, C, time=2**63)
    assert "the best has only a" in log.verify(*witnesses).messages
    cosign(log, B)
    assert verify_log(log.location, witnesses=witnesses[1]).cosigned.witnesses == ["a", "b"]


def test_a_time_in_the_future_does_not_make_a_log_look_freshly_witnessed(log):
    witnesses = option(log, THREE + "group g any a b c\nquorum g")
    cosign(log, B, time=NOW + 2 * 86_400)
    assert log.verify(*witnesses).found == [("witness", None)]
    cosign(log, A)
    result = log.verify(*witnesses)
    assert result.cosigned == {"size": 4, "time": "2026-01-01T00:00:00Z", "witnesses": ["a"]}
    assert "Cosignatures of b were not counted" in "".join(result.caveats)
    cosign(log, C, time=NOW + 14 * 3600)
    assert log.verify(*witnesses).cosigned["witnesses"] == ["a", "c"]


def test_a_cosigned_empty_tree_vouches_for_nothing(sqlite_log):
    sqlite_log.add([])
    cosign(sqlite_log, A)
    sqlite_log.add(calls(1))
    assert sqlite_log.verify(*option(sqlite_log, THREE + "quorum a")).found == [("witness", None)]


def test_quorum_none_claims_no_witness(log):
    result = log.verify(*option(log, "quorum none"))
    assert (result.verdict, result.cosigned) == ("verified", None) and "quorum none" in result.caveats[-1]


def test_the_log_lines_say_which_logs_are_trusted(log, tmp_path):
    cosign(log, A)
    own, other = log.run("key").out, Log(tmp_path / "other.db", tmp_path).run("key").out
    assert log.verify(*option(log, f"log {other}log {own}{THREE}quorum a")).key == own.strip()
    witnesses, pinned = option(log, f"log {other}{THREE}quorum a"), log.pin()
    assert log.verify(*witnesses).found[0] == ("key", None)
    assert log.verify(*witnesses, *pinned).found == [("key", None)]
    assert verified(log.export(), *pinned[:2], *option(log, THREE + "quorum a")).found == [("key", None)]


def test_ml_dsa_cosignatures_are_got_kept_and_checked(log):
    with Receiver() as server:
        server.otherwise = QUANTUM.answer
        witnesses = option(log, f"witness q {QUANTUM.vkey} {server.url}/w/\nquorum q")
        notes = [log.run("checkpoint", *witnesses).out for _ in range(2)]
    assert [(request.path, len(request.body) < 300) for request in server.requests] == [
        ("/w/add-checkpoint", True)
    ] * 2
    assert len(Checkpoint.parse(notes[1]).cosignatures) == 1
    for form in ("database", "sink", "proof"):
        assert verified(log.copy_as(form), *witnesses).cosigned["witnesses"] == ["q"]

    stale = notes[1].splitlines(keepends=True)[-1]
    log.add(calls(1))
    log.sql("UPDATE maf_audit_checkpoints SET note = note || ? WHERE size = 6", stale)
    assert "does not verify" in log.verify(*witnesses).messages


def test_a_cryptography_without_ml_dsa_says_so_and_still_checks_ed25519(log, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.asymmetric.mldsa", None)
    cosign(log, A)
    assert log.verify(*option(log, THREE + "quorum a")).verdict == "verified"
    output = log.run("verify", *option(log, f"{THREE}witness q {QUANTUM.vkey}\nquorum a"))
    assert output.code == 2 and "cryptography>=49" in output.err


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda _: Answer(body=b"<html>\xff"), "no signature"),
        (lambda _: Answer(body=b"x" * 2**17), "over 64 KiB"),
        (lambda _: Answer(409, b"many"), "HTTP 409"),
        (lambda _: Answer(409, b"2\n"), "Try again"),
        (lambda _: Answer(422, b'{"detail": "field required"}'), "it answered HTTP 422"),
        (lambda _: Answer(404), "does not know this log"),
        (lambda _: Answer(307, headers=(("Location", "/elsewhere"),)), "HTTP 307"),
        (Cosigner("a").answer, "did not sign with the key"),
        (lambda request: A.answer(request, 0), "it gave no time"),
        (lambda request: A.answer(request, NOW + 2 * 86_400), "over a day ahead"),
        (lambda request: A.answer(request.replace(b"\n4\n", b"\n5\n")), "does not verify"),
    ],
)
def test_nothing_is_kept_of_a_wrong_answer(log, answer, cause):
    before = log.backup()
    with Receiver() as server:
        server.otherwise = answer
        output = log.run("checkpoint", *option(log, f"witness a {A.vkey} {server.url}\nquorum a"))
    assert output.code == 2 and cause in output.err and log.backup() == before


def test_a_witness_with_no_url_is_named(log):
    output = log.run("checkpoint", *option(log, THREE + "quorum a"))
    assert output.code == 2 and "a did not cosign: the witness file gives no http" in output.err


def test_writers_go_on_while_a_witness_thinks(log):
    def write_then_answer(request):
        with AuditLog(log.location, timeout=1) as writer:
            writer.log("meanwhile")
        return A.answer(request)

    with Receiver() as server:
        server.otherwise = write_then_answer
        witnesses = option(log, f"witness a {A.vkey} {server.url}\nquorum a")
        assert log.run("checkpoint", *witnesses).code == 0
    result = log.verify(*witnesses)
    assert (result.records, result.cosigned["size"]) == (5, 4)


def test_a_silent_witness_does_not_keep_the_others_from_a_quorum(log, monkeypatch):
    monkeypatch.setattr(checkpoints, "WITNESS_SECONDS", 2)
    over = threading.Event()
    with Receiver() as silent, Receiver() as server:
        silent.otherwise, server.otherwise = lambda _: over.wait(30) and Answer(500), B.answer
        text = f"witness a {A.vkey} {silent.url}\nwitness b {B.vkey} {server.url}\nquorum b"
        output = log.run("checkpoint", *option(log, text))
        over.set()
    assert output.code == 0 and "a did not cosign" in output.err


@pytest.mark.parametrize("place", ["a file/shelf", "ftp://127.0.0.1/shelf", "published.checkpoint"])
def test_witnesses_are_asked_although_publishing_fails(log, place):
    (log.folder / "a file").touch()
    (log.folder / "published.checkpoint").write_text(log.run("checkpoint").out)
    with Receiver() as server:
        server.otherwise = A.answer
        witnesses = option(log, f"witness a {A.vkey} {server.url}\nquorum a")
        output = log.run("checkpoint", "--publish", place, *witnesses)

    assert (output.code, "make a quorum" in output.err, "It was not published: " in output.err) == (
        2,
        True,
        True,
    )
    assert len(Checkpoint.parse(output.out).cosignatures) == 1
    assert log.verify(*witnesses).cosigned["size"] == 4


def test_it_is_published_although_the_log_cannot_keep_the_cosignatures(log):
    for change in ("INSERT", "UPDATE"):
        log.sql(
            f"CREATE TRIGGER no_{change} BEFORE {change} ON maf_audit_checkpoints"
            " BEGIN SELECT raise(ABORT, 'no'); END"
        )
    with Receiver() as server:
        server.otherwise = A.answer
        witnesses = option(log, f"witness a {A.vkey} {server.url}\nquorum a")
        output = log.run("checkpoint", "--publish", "shelf", *witnesses)

    assert (output.code, "did not keep" in output.err, "It was published." in output.err) == (2, True, True)
    assert log.verify("--checkpoint", "shelf", *witnesses).cosigned["size"] == 4
