"""Dropping old bodies, and what must outlive that."""

import random
from datetime import datetime
from itertools import islice

import pytest

from maf_audit import AuditLog
from maf_audit.admin import prune as pruner
from maf_audit.evidence.facts import Facts, PolicyText, Pruning
from maf_audit.evidence.record import Lookup
from maf_audit.evidence.site import untraced
from maf_audit.export.formats import export_line
from maf_audit.log import scratch, signing
from maf_audit.log.source import Entry
from maf_audit.tlog.merkle import leaf_hash
from tests.support.logs import verified
from tests.support.records import Call, calls, changed, dated, days_ago


def prune(log, days=200, *options):
    return log.run("prune", "--before", days_ago(days), "--actor", "ops", *options)


def pruned(log):
    return [index for index, body in enumerate(log.bodies()) if body is None]


def test_a_pruned_log_verifies_against_old_checkpoints_and_takes_appends(log):
    old = log.add(dated(300, calls(40) + Call().approved()))
    log.add(calls(3))
    auditor = log.pin()
    assert prune(log).out.startswith("Pruned 84 of the records before")
    with AuditLog(log.location) as writer:
        writer.log("later")

    assert pruned(log) == list(range(84))
    assert old[0].run_id not in str(log.sql("SELECT * FROM maf_audit_records"))
    for location in (log.location, log.export()):
        result = verified(location, *auditor)
        assert (result.verdict, result.records, result.pruned) == ("verified", 92, 84)
        assert [(each["actor"], each["records"], each["forced"]) for each in result.prunings] == [
            ("ops", 84, False)
        ]
    assert verified(log.save("proof.json", "prove", "call_1")).verdict == "verified"
    assert log.run("prove", old[0].id).code == 1


def test_under_184_days_it_must_be_forced_and_the_log_says_so(log):
    log.add(dated(190, calls(1)) + calls(1))
    output = prune(log, 183.9)
    assert output.code == 2 and "184 days" in output.err and pruned(log) == []
    assert prune(log, 184.1).code == 0 and pruned(log) == [0, 1]
    assert prune(log, -1, "--force").code == 0 and pruned(log) == [0, 1, 2, 3]
    assert [each["forced"] for each in log.verify().prunings] == [False, True]
    assert "(forced)" in log.run("verify").out


def test_a_dry_run_or_nothing_to_drop_changes_nothing(sqlite_log):
    sqlite_log.add(dated(300, calls(2)))
    before = sqlite_log.backup()
    assert prune(sqlite_log, 200, "--dry-run").out.startswith("Would prune 4 ")
    assert prune(sqlite_log, 400).out.startswith("Pruned 0 ")
    assert sqlite_log.backup() == before


@pytest.mark.parametrize("date", ["01/02/2020", "2020-13-01", "last year", ""])
def test_a_date_that_would_need_a_guess_is_refused(sqlite_log, date):
    output = sqlite_log.run("prune", "--before", date, "--actor", "ops")
    assert output.code == 2 and "such as 2026-01-31" in output.err


def test_it_takes_the_secret_keys(sqlite_log):
    sqlite_log.add(dated(300, calls(1)))
    sqlite_log.key_file.unlink()
    assert prune(sqlite_log).code == 2 and pruned(sqlite_log) == []


def test_a_sqlite_log_that_is_pruned_again_and_again_levels_off(sqlite_log):
    pages = []
    for _ in range(5):
        sqlite_log.add(calls(300))
        assert prune(sqlite_log, 0, "--force").out.startswith("Pruned 600 ")
        pages += sqlite_log.sql("PRAGMA page_count")[0]
    assert pages[-1] < 1.5 * pages[0], pages


def test_a_tampered_log_is_not_pruned(log):
    log.add(dated(300, calls(2)))
    log.sql("UPDATE maf_audit_records SET body = ? WHERE idx = 1", log.bodies()[1].replace(b'"yes"', b'"no"'))
    output = prune(log)
    assert output.code == 1 and "record 1 was edited" in output.err and pruned(log) == []


def test_what_is_open_stays_until_it_is_over(log):
    running, waiting, expired = Call(), Call(), Call()
    policy = untraced("policy.loaded", Facts(policy=PolicyText("v1", "default: deny"), gaps={}))
    old = [policy, *running.approved()[:3], waiting.request(), waiting.grant()]
    log.add(dated(300, [*old, expired.request(expires_days_ago=299), *calls(1)]))
    assert "6 stay" in prune(log).out and pruned(log) == [6, 7, 8]

    log.add([running.end(), *waiting.allowed(), expired.record("approval.revoked")])
    assert log.verify().verdict == "verified"
    prune(log, 0, "--force")
    assert [record.event for record in log.records() if record] == ["policy.loaded", *["log.pruned"] * 2]
    assert log.verify().verdict == "verified"


@pytest.mark.parametrize("wrong", range(4))
def test_a_record_dated_in_the_future_stays_with_its_call_and_the_rest_is_pruned(sqlite_log, wrong):
    call = dated(300, Call().approved(expires_days_ago=-4000))
    call[wrong] = dated(-3653, [call[wrong]])[0]
    sqlite_log.add(dated(300, calls(1)) + call + dated(299, calls(2)) + calls(1))
    for count in (6, 0):
        output = prune(sqlite_log).out
        assert output.startswith(f"Pruned {count} ") and f"Record {2 + wrong} is dated" in output
        assert pruned(sqlite_log) == [0, 1, 6, 7, 8, 9]
        result = sqlite_log.verify()
        assert (result.verdict, result.unfinished) == ("verified", [])


@pytest.mark.parametrize("days", [(300, 100, 299), (300, 1, 20_000)], ids=["was ahead", "was behind"])
def test_where_either_clock_may_have_been_wrong_pruning_stops_and_names_the_records(sqlite_log, days):
    sqlite_log.add([record for each in days for record in dated(each, calls(1))])
    output = prune(sqlite_log).out
    assert "stopped at record 2" in output and "2 later ones, from record 4" in output
    assert pruned(sqlite_log) == [0, 1]


def test_clocks_that_differ_a_little_are_not_worth_a_word(sqlite_log):
    sqlite_log.add([record for each in (300, 199.999, 200.001) for record in dated(each, calls(1))])
    assert prune(sqlite_log).out.count("\n") == 1


def test_a_second_execution_on_a_pruned_approval_is_still_found(sqlite_log):
    call = Call()
    sqlite_log.add(dated(300, call.approved()))
    prune(sqlite_log)
    sqlite_log.add([call.record("approval.refused", reason="replayed")])
    assert sqlite_log.verify().verdict == "verified"
    sqlite_log.add(call.allowed())
    assert sqlite_log.verify().found == [("meaning", 6)]


def test_the_chain_of_keys_outlives_pruning(sqlite_log):
    sqlite_log.add(calls(1))
    auditor = sqlite_log.pin()
    for _ in range(2):
        sqlite_log.run("key", "rotate", "--actor", "ops")
        sqlite_log.add(calls(1))
        prune(sqlite_log, 0, "--force")
    result = sqlite_log.verify(*auditor)
    assert (result.verdict, result.pruned, len(result["keys"])) == ("verified", 6, 3)


@pytest.mark.parametrize("in_memory", [0, scratch.IN_MEMORY])
@pytest.mark.parametrize("done", range(4))
def test_an_interrupted_pruning_verifies_and_the_next_one_finishes_it(
    sqlite_log, monkeypatch, done, in_memory
):
    monkeypatch.setattr(pruner, "_ROWS_PER_TRANSACTION", 1)
    monkeypatch.setattr(scratch, "IN_MEMORY", in_memory)
    sqlite_log.add(dated(300, Call().approved()))
    with signing.open_existing(sqlite_log.location) as store:
        plan = pruner.plan(store, datetime.fromisoformat(days_ago(200)))
        pruner.record(store, plan, "ops", None)
        list(islice(pruner.drop(store, plan), done))
    result = sqlite_log.verify()
    assert (result.verdict, result.pruned, result.unfinished) == ("verified", done, [])
    assert prune(sqlite_log).out.startswith(f"Pruned {4 - done} ")
    assert pruned(sqlite_log) == [0, 1, 2, 3] and len(sqlite_log.verify().prunings) == 1


def test_a_copy_may_keep_any_of_the_pruned_bodies(sqlite_log):
    """A sink does, if some records reached it only after the pruning."""
    sqlite_log.add(dated(300, Call().approved()))
    bodies = sqlite_log.bodies()
    prune(sqlite_log)
    auditor, export = sqlite_log.pin(), sqlite_log.export()
    pruning = export.read_bytes().splitlines(keepends=True)[4]
    for kept in range(16):
        entries = [
            Entry(n, body if kept >> n & 1 else None, leaf_hash(body)) for n, body in enumerate(bodies)
        ]
        export.write_bytes(b"".join(map(export_line, entries)) + pruning)
        result = verified(export, *auditor)
        assert (result.findings, result.unfinished) == ([], [])


def test_a_pruning_that_the_key_did_not_endorse_is_a_removal(log):
    log.add(dated(300, calls(1)) + calls(1))
    prune(log)
    genuine = log.records()[4]
    wider = changed(genuine, pruning=Pruning(days_ago(200), ((0, 4),), False))
    log.add([wider])  # an honest writer signs over it
    blank = ", ".join(f"{column} = NULL" for column in ("body", *Lookup._fields))
    log.sql(f"UPDATE maf_audit_records SET {blank} WHERE idx < 4")
    assert log.verify().found == [("pruning", 5), ("pruning", 2)]


@pytest.mark.parametrize("seed", range(5))
def test_interleaved_calls_verify_wherever_the_date_cuts_them(sqlite_log, monkeypatch, seed):
    monkeypatch.setattr(pruner, "_RANGES_PER_RECORD", 2)
    chance = random.Random(seed)
    stories = [chance.choice([Call.allowed, Call.approved])(Call()) for _ in range(12)]
    turns = [story for story in stories for _ in story]
    chance.shuffle(turns)
    records = [dated(300 - turn, [story.pop(0)])[0] for turn, story in enumerate(turns)]
    sqlite_log.add(records)
    for days in range(297, 245, -6):
        assert prune(sqlite_log, days).code == 0
        result = sqlite_log.verify()
        assert (result.findings, result.unfinished) == ([], [])
        assert all(records[index].time < days_ago(days) for index in pruned(sqlite_log))
    assert pruned(sqlite_log) == list(range(len(records)))
