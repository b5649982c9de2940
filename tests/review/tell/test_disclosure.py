"""Showing that given arguments are those of one call."""

import base64
import hashlib
import json
from datetime import date

import pytest
from msgspec.structs import replace

from maf_audit.evidence.digest import canonical, digest
from maf_audit.log.signing import Keys
from tests.review.tell.test_prove import edited
from tests.support.logs import verified
from tests.support.records import Call, changed, verdict

ASKED, CAPPED = {"order": "Grüße-7", "amount": 500}, {"order": "Grüße-7", "amount": 100}


def identity(log, call, arguments):
    salt = Keys.parse(log.key_file.read_text(), "keys").salt(call.facts.salt_id)
    return digest(salt, canonical("refund", arguments))


def call_with(log, asked, enforced=None, call_id="call_0"):
    call = Call(call_id)
    correlation = replace(
        call.facts.correlation,
        input_identity=identity(log, call, asked),
        enforced_identity=identity(log, call, enforced or asked),
    )
    call.facts = replace(call.facts, correlation=correlation)
    return call


def disclose(log, arguments, call_id="call_0"):
    return log.save(f"{call_id}.json", "prove", call_id, "--arguments", json.dumps(arguments))


def role(log, arguments):
    return verified(disclose(log, arguments)).proof["disclosed"]["role"]


def test_an_outsider_sees_the_arguments_that_ran(log):
    log.add(call_with(log, ASKED).approved())
    auditor, proof = log.pin(), disclose(log, {"amount": 500.0, "order": "Grüße-7"})
    log.key_file.unlink()
    assert verified(proof, *auditor).proof["disclosed"] == {
        "tool": "refund",
        "arguments": ASKED,
        "role": "ran",
    }


def test_the_digest_is_sha_256_of_the_salt_and_the_action(sqlite_log):
    start, _ = sqlite_log.add(call_with(sqlite_log, ASKED).allowed())
    shown = json.loads(disclose(sqlite_log, ASKED).read_bytes())["disclosure"]
    assert shown["action"] == '{"arguments":{"amount":500,"order":"Grüße-7"},"tool":"refund"}'
    by_hand = hashlib.sha256(base64.b64decode(shown["salt"]) + shown["action"].encode()).hexdigest()
    assert start.data.correlation.enforced_identity == f"sha256:{by_hand}"


def test_without_being_asked_a_proof_discloses_nothing(sqlite_log):
    sqlite_log.add(call_with(sqlite_log, ASKED).allowed())
    assert "disclosure" not in json.loads(sqlite_log.run("prove", "call_0").out)


def test_other_arguments_get_no_proof(sqlite_log):
    sqlite_log.add(call_with(sqlite_log, ASKED).allowed())
    output = sqlite_log.run("prove", "call_0", "--arguments", json.dumps(CAPPED))
    assert (output.code, output.out) == (1, "") and "not the arguments of that call" in output.err


def test_after_a_transform_only_the_new_arguments_ran(sqlite_log):
    sqlite_log.add(call_with(sqlite_log, ASKED, CAPPED).allowed())
    assert (role(sqlite_log, ASKED), role(sqlite_log, CAPPED)) == ("proposed", "ran")


def test_arguments_that_changed_after_the_policy_are_the_ones_that_ran(sqlite_log):
    call = call_with(sqlite_log, CAPPED)
    sqlite_log.add([call.start(), changed(call.end(), executed_identity=identity(sqlite_log, call, ASKED))])
    assert (role(sqlite_log, CAPPED), role(sqlite_log, ASKED)) == ("released", "ran")


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        pytest.param(lambda c: [c.record("tool.denied", decision=verdict("deny"))], "proposed", id="denied"),
        pytest.param(lambda c: [c.request(), c.grant()], "proposed", id="granted"),
        pytest.param(lambda c: [c.start()], "released", id="no end"),
        pytest.param(lambda c: [c.start(), changed(c.end(), ran="no")], "released", id="did not run"),
        pytest.param(lambda c: [c.start(), changed(c.end(), ran="unknown")], "released", id="unknown"),
    ],
)
def test_it_never_says_that_arguments_ran_unless_a_record_does(sqlite_log, story, expected):
    sqlite_log.add(story(call_with(sqlite_log, ASKED)))
    assert role(sqlite_log, ASKED) == expected


@pytest.mark.parametrize(
    ("value", "given"),
    [
        (date(2026, 1, 31), {"$type": "date", "value": "2026-01-31"}),
        ({"$type": "date", "value": "2026-01-31"}, {"$type": "date", "value": "2026-01-31"}),
        (2**64, 2**64),
        (float("inf"), float("inf")),
        ("\ud800", "\ud800"),
    ],
    ids=["date", "a mapping that looks like one", "huge integer", "infinity", "lone surrogate"],
)
def test_a_value_that_canonical_json_lacks_can_be_disclosed(sqlite_log, value, given):
    sqlite_log.add(call_with(sqlite_log, {"value": value}).allowed())
    assert role(sqlite_log, {"value": given}) == "ran"


def test_a_disclosure_opens_no_other_call_even_with_the_same_arguments(sqlite_log):
    for call_id in "ab":
        sqlite_log.add(call_with(sqlite_log, ASKED, call_id=call_id).allowed())
    borrowed = json.loads(disclose(sqlite_log, ASKED, "a").read_bytes())["disclosure"]
    proof = edited(disclose(sqlite_log, ASKED, "b"), lambda file: file.update(disclosure=borrowed))
    assert verified(proof).found == [("disclosure", None)]


def test_edited_arguments_fail(sqlite_log):
    sqlite_log.add(call_with(sqlite_log, ASKED).allowed())
    action = canonical("refund", CAPPED).decode()
    proof = edited(disclose(sqlite_log, ASKED), lambda file: file["disclosure"].update(action=action))
    result = verified(proof)
    assert (result.found, result.proof) == ([("disclosure", None)], None)


def test_arguments_come_from_a_file_in_any_unicode_encoding(sqlite_log, tmp_path):
    sqlite_log.add(call_with(sqlite_log, ASKED).allowed())
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "arguments.json").write_text(json.dumps(ASKED, ensure_ascii=False), encoding)
        assert sqlite_log.run("prove", "call_0", "--arguments", "@arguments.json").code == 0


@pytest.mark.parametrize(
    ("given", "cause"), [("{amount: 5}", "not JSON"), ("[5]", "JSON object"), ("@absent", "absent")]
)
def test_arguments_that_cannot_be_read_are_a_bad_call(sqlite_log, given, cause):
    output = sqlite_log.run("prove", "call_0", "--arguments", given)
    assert output.code == 2 and cause in output.err


def test_it_takes_the_secret_keys(sqlite_log):
    sqlite_log.add(call_with(sqlite_log, ASKED).allowed())
    sqlite_log.key_file.unlink()
    output = sqlite_log.run("prove", "call_0", "--arguments", json.dumps(ASKED))
    assert output.code == 2 and "Cannot read the log's keys" in output.err
