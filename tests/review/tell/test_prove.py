"""Proving one call to an outsider."""

import json
import re

import pytest

from maf_audit import AuditLog
from maf_audit.log.sqlite import SQLite
from maf_audit.review.check.proof import MAX_BYTES
from maf_audit.tlog.note import Checkpoint, Signer
from tests.review.check.test_files import SAVED
from tests.support.cli import maf_audit
from tests.support.ids import pace_ids
from tests.support.logs import Log, verified
from tests.support.records import Call, calls, changed, dated, days_ago


@pytest.fixture
def proof(sqlite_log):
    """The proof of an approved call, in records 100 to 103 of 204."""
    sqlite_log.add([*calls(50), *Call("wanted").approved(), *calls(50)])
    return sqlite_log.save("proof.json", "prove", "wanted")


def edited(path, change):
    document = json.loads(path.read_bytes())
    change(document)
    path.write_text(json.dumps(document))
    return path


def proven(path, *options):
    return [int(index) for index in verified(path, *options).proof["records"]]


def test_a_proof_holds_one_call_and_needs_only_the_public_key(log):
    call, sibling = Call("wanted"), Call("sibling", tool="wire")
    sibling.run_id = call.run_id
    mixed = [call.request(), sibling.start(), call.grant(), call.start(), sibling.end(), call.end()]
    others = [record for record in log.add(calls(50) + mixed + calls(50)) if record not in mixed[::2]]
    auditor = log.pin()
    log.key_file.unlink()
    proof = log.save("proof.json", "prove", "wanted")

    result = verified(proof, *auditor)
    assert (result.verdict, result.witnessed, proven(proof)) == ("verified", 4, [100, 102, 103, 105])
    assert "granted by alice@example.com" in maf_audit("verify", "--log", proof).out
    text, bodies = proof.read_text(), log.bodies()
    assert [item["record"].encode() for item in json.loads(text)["records"]] == [
        bodies[index] for index in proven(proof)
    ]
    assert "wire" not in text and len(text) < 8000
    assert [record for record in others if record.id in text] == [mixed[3], mixed[5]]


def test_any_id_of_the_call_gives_the_same_proof(sqlite_log, proof):
    records = sqlite_log.records()[100:104]
    for wanted in (records[0].data.correlation.occurrence_id, *(record.id for record in records)):
        assert sqlite_log.run("prove", wanted).out == proof.read_text()


def test_explain_reads_a_proof(proof):
    assert "alice@example.com" in maf_audit("explain", "wanted", "--log", proof).out


def test_a_reused_call_id_is_never_guessed_at(sqlite_log):
    records = sqlite_log.add(calls(1) + calls(1))
    output = sqlite_log.run("prove", "call_0")
    assert (output.code, output.out) == (2, "") and records[0].id in output.err
    assert proven(sqlite_log.save("proof.json", "prove", records[2].id)) == [2, 3]


@pytest.mark.parametrize(("wanted", "code", "cause"), [("s1", 2, "a session"), ("typo", 1, "No call")])
def test_an_id_of_no_call_is_refused(sqlite_log, proof, wanted, code, cause):
    output = sqlite_log.run("prove", wanted)
    assert (output.code, output.out) == (code, "") and cause in output.err


def test_an_applications_record_is_proven_alone(sqlite_log, proof):
    with AuditLog(sqlite_log.location) as log:
        wanted = log.log("invoice.sent", data={"tool": 7}, session_id="s1")
    assert proven(sqlite_log.save("own.json", "prove", wanted)) == [204]


def test_a_call_that_is_still_running_and_unsigned_is_proven_as_unfinished(sqlite_log):
    sqlite_log.add([Call().start()], sign=False)
    result = verified(sqlite_log.save("proof.json", "prove", "call_0"))
    assert (result.verdict, result.unfinished_count) == ("verified", 1)


def test_a_proof_is_made_against_the_checkpoint_that_the_auditor_has(sqlite_log, proof):
    auditor = sqlite_log.pin()
    sqlite_log.add(Call("later").allowed())
    sqlite_log.run("key", "rotate", "--actor", "ops")
    newer = sqlite_log.save("newer.json", "prove", "wanted")
    assert "prove --checkpoint" in verified(newer, *auditor).messages
    assert verified(sqlite_log.save("p.json", "prove", "wanted", *auditor[:2]), *auditor).witnessed == 4
    output = sqlite_log.run("prove", "later", *auditor[:2])
    assert output.code == 1 and "Give a later one" in output.err


def test_the_keys_holder_cannot_prove_a_rewrite_against_a_kept_checkpoint(sqlite_log, proof):
    auditor, records = sqlite_log.pin(), sqlite_log.records()
    records[103] = changed(records[103], ran="no")
    sqlite_log.rewrite(records)
    assert sqlite_log.run("prove", "wanted", *auditor[:2]).code == 1
    forged = sqlite_log.save("forged.json", "prove", "wanted")
    assert "rewrite by the key's holder" in verified(forged, *auditor[2:]).caveats[-1]
    assert "differs from the given checkpoint" in verified(forged, *auditor).messages


def test_a_proof_under_a_key_of_its_own_fails_against_the_logs(sqlite_log, proof):
    document = json.loads(proof.read_bytes())
    real = Checkpoint.parse(sqlite_log.run("checkpoint").out)
    thief = Signer(real.origin, bytes(32))
    for item in document["records"]:
        forged = Checkpoint.sign(real.origin, real.size, real.root, [thief])
        item["proof"] = item["proof"].replace(str(real), str(forged))
    proof.write_text(json.dumps(document | {"key": str(thief.verifier)}))
    assert "anyone could have made both" in " ".join(verified(proof).caveats)
    assert verified(proof, *sqlite_log.pin()).found == [("key", None)]


def in_item(position, field, old, new):
    def change(document):
        document["records"][position][field] = document["records"][position][field].replace(old, new)

    return change


@pytest.mark.parametrize(
    ("change", "found"),
    [
        pytest.param(in_item(1, "record", "alice", "carol"), ("record", 101), id="edited"),
        pytest.param(in_item(1, "proof", "index 101", "index 99"), ("record", 99), id="moved"),
        pytest.param(in_item(1, "proof", "\n204\n", "\n205\n"), ("checkpoint", 101), id="two checkpoints"),
        pytest.param(lambda file: file["records"].pop(1), ("meaning", 102), id="grant left out"),
        pytest.param(lambda file: file["records"].pop(2), ("meaning", 103), id="start left out"),
        pytest.param(lambda file: file["records"].append(file["records"][3]), ("sequence", 103), id="twice"),
    ],
)
def test_a_changed_proof_fails_and_shows_no_record(proof, change, found):
    result = verified(edited(proof, change))
    assert (result.found, result.proof) == ([found], None)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda file: file.update(approved_by="the board"), id="an unverified claim"),
        pytest.param(lambda file: file["records"].clear(), id="no record"),
        pytest.param(lambda file: file.update(format="maf-audit-proof-v2"), id="a newer format"),
    ],
)
def test_what_is_no_proof_is_refused(proof, change):
    output = maf_audit("verify", "--log", edited(proof, change))
    assert output.code == 2 and "not from `maf-audit prove`" in output.err


def test_an_oversized_proof_is_not_read(proof):
    with proof.open("ab") as file:
        file.truncate(MAX_BYTES + 1)
    assert "more than any proof" in maf_audit("verify", "--log", proof).err


def test_a_proof_verifies_however_it_was_saved(proof):
    data = proof.read_bytes()
    for save in [*SAVED.values(), lambda data: json.dumps(json.loads(data), sort_keys=True).encode()]:
        proof.write_bytes(save(data))
        assert proven(proof) == [100, 101, 102, 103]


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE maf_audit_records SET body = CAST(replace(body, 'alice', 'carol') AS BLOB) WHERE idx = 101",
        "UPDATE maf_audit_subtrees SET hash = zeroblob(32)",
        "UPDATE maf_audit_subtrees SET hash = 'text'",
        "DELETE FROM maf_audit_records WHERE idx = 101",
    ],
)
def test_a_tampered_log_yields_no_proof(sqlite_log, proof, statement):
    sqlite_log.sql(statement)
    output = sqlite_log.run("prove", "wanted")
    assert output.code and not output.out and re.search("maf-audit verify|lacks hashes", output.err)


def test_a_proof_outlives_the_pruning_of_its_records_and_their_neighbours(sqlite_log):
    sqlite_log.add(dated(300, calls(3)) + Call("recent").allowed())
    auditor, early = sqlite_log.pin(), sqlite_log.save("early.json", "prove", "call_1")
    assert sqlite_log.run("prune", "--before", days_ago(200), "--actor", "ops").code == 0
    assert proven(early, *auditor) == [2, 3]
    assert proven(sqlite_log.save("late.json", "prove", "recent", *auditor[:2]), *auditor) == [6, 7]
    assert sqlite_log.run("prove", "call_1").code == 1


def test_the_output_replaces_only_a_proof(sqlite_log, proof):
    keys = sqlite_log.key_file.read_bytes()
    assert sqlite_log.run("prove", "wanted", "-o", sqlite_log.key_file).code == 2
    assert sqlite_log.key_file.read_bytes() == keys
    assert sqlite_log.run("prove", sqlite_log.records()[0].id, "-o", proof).code == 0
    assert proven(proof) == [0, 1]


def test_a_proof_is_made_from_a_database(sqlite_log, proof):
    output = maf_audit("prove", "wanted", "--log", sqlite_log.export())
    assert output.code == 2 and "from the log's database" in output.err


def test_25_times_the_records_take_no_more_work_to_prove(tmp_path, monkeypatch):
    """Work is counted in steps of SQLite's machine, so a query that walks the log shows."""
    connect, steps = SQLite._connect, []
    pace_ids(monkeypatch)

    def counting(database):
        connection = connect(database)
        connection.set_progress_handler(lambda: bool(steps.append(1)), 10)
        return connection

    def work(count):
        log = Log(tmp_path / f"{count}.db", tmp_path)
        log.add(Call("wanted").approved() + calls(count))
        steps.clear()
        with monkeypatch.context() as patch:
            patch.setattr(SQLite, "_connect", counting)
            assert log.run("prove", "wanted").code == 0
        return len(steps)

    assert 0 < work(6398) < 1.5 * work(254)  # 25 blocks and one: a lookup reads the whole of a block
