"""Our formats against an independent implementation: Go's `sumdb/note` and `sumdb/tlog`."""

import hashlib
import subprocess
from functools import cache
from pathlib import Path

import pytest

from maf_audit import AuditLog
from maf_audit.log.store import read_store
from maf_audit.tlog.merkle import prove_consistency
from maf_audit.tlog.note import b64
from tests.support import programs
from tests.support.logs import verified
from tests.support.records import Call, calls, dated, days_ago

SOURCE = Path(__file__).with_name("sumdb")


@pytest.fixture(scope="session")
def go():
    def build(folder):
        flags = ["-buildvcs=false", "-o", folder / "sumdb"]
        programs.install(
            programs.go(), "build", *flags, cwd=SOURCE, env={"CGO_ENABLED": "0", "GOWORK": "off"}
        )

    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCE.iterdir()))).hexdigest()
    program = programs.cached(f"sumdb-{digest[:16]}", build) / "sumdb"
    return lambda *arguments: subprocess.run(
        [program, *arguments], capture_output=True, encoding="utf-8", timeout=60
    )


def edit(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def test_go_accepts_our_checkpoints_and_computes_the_same_roots(go, sqlite_log):
    pins = {}
    for size in (0, 1, 2, 3, 63, 64, 65, 128, 201):
        sqlite_log.add([Call().record("tool.denied") for _ in range(size - max(pins, default=0))])
        pins[size] = sqlite_log.pin(size)
    export = sqlite_log.export()
    for size, (_, checkpoint, _, key) in pins.items():
        assert go("log", key, checkpoint, export).stdout == f"{size}\n"

    edit(export, b"refund", b"refunt")
    assert "wrong root" in go("log", key, checkpoint, export).stderr
    edit(checkpoint, b"\n201\n", b"\n200\n")
    assert "invalid signature" in go("log", key, checkpoint, export).stderr


def test_go_follows_a_pruning_and_accepts_a_handover_under_either_key(go, sqlite_log):
    sqlite_log.add(dated(300, calls(5)))
    old = sqlite_log.save("old.pub", "key")
    assert sqlite_log.run("prune", "--before", days_ago(200), "--actor", "Zoe").code == 0
    new = sqlite_log.save("new.pub", "key", "rotate", "--actor", "ops")
    checkpoint, export = sqlite_log.save("checkpoint", "checkpoint"), sqlite_log.export()
    assert export.read_bytes().count(b'{"pruned":') == 10
    assert [go("log", key, checkpoint, export).stdout for key in (old, new)] == ["12\n"] * 2


def test_go_accepts_our_proofs(go, sqlite_log):
    key = sqlite_log.save("key.pub", "key")
    with AuditLog(sqlite_log.location) as log:
        first = log.log("note", data={"text": 'Grüße "\\\n\u2028\U0001f4b6'})
    assert go("proof", key, sqlite_log.save("proof.json", "prove", first)).stdout == "0\n"
    sqlite_log.add(calls(101))
    for number in (0, 31, 63, 64, 95, 100):
        proof = sqlite_log.save("proof.json", "prove", f"call_{number}")
        assert go("proof", key, proof).stdout == f"{2 * number + 1}\n{2 * number + 2}\n"

    edit(proof, b"refund", b"refunt")
    assert "invalid transparency proof" in go("proof", key, proof).stderr


def test_go_accepts_our_consistency_proofs_between_all_sizes(go, sqlite_log, tmp_path):
    sqlite_log.add(calls(70))
    with read_store(sqlite_log.location) as store:
        subtree = cache(store.subtree)
        lines = [
            " ".join([str(old), str(size), *map(b64, prove_consistency(subtree, old, size))])
            for size in range(1, 141)
            for old in range(1, size + 1)
        ]
    export, proofs = sqlite_log.export(), tmp_path / "proofs"
    proofs.write_text("\n".join(lines))
    assert go("tree", export, proofs).stdout == "9870\n"

    edit(export, b"refund", b"refunt")
    assert "invalid transparency proof" in go("tree", export, proofs).stderr


def test_we_accept_a_checkpoint_and_a_key_that_go_made(go, sqlite_log, tmp_path):
    sqlite_log.add(calls(37))
    export = sqlite_log.export()
    key, checkpoint = go("sign", "example.com/log", export).stdout.split("\n", 1)
    (tmp_path / "go.pub").write_text(key)
    (tmp_path / "go.checkpoint").write_text(checkpoint, encoding="utf-8")
    result = verified(export, "--key", "go.pub", "--checkpoint", "go.checkpoint")
    assert (result.verdict, result.witnessed) == ("verified", 74)
