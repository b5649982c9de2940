"""The file of one period: what it holds, what it proves, and what cannot be done to it unseen."""

import itertools
import json
import random

import pytest
from msgspec.structs import replace

from maf_audit.evidence.facts import Facts, PolicyText
from maf_audit.evidence.share import Share
from maf_audit.evidence.site import untraced
from maf_audit.review.period import Dated, run_of
from maf_audit.tlog.merkle import Frontier, leaf_hash, root_of
from maf_audit.tlog.note import b64
from tests.support.cli import maf_audit
from tests.support.logs import Log, verified
from tests.support.records import Call, calls, changed, dated, days_ago, verdict
from tests.support.scenario import write_sample_log


def export(log, since=None, until=None, *options):
    """`since` and `until` are days ago, or times."""
    bounds = [
        word
        for option, time in (("--since", since), ("--until", until))
        if time is not None
        for word in (option, time if isinstance(time, str) else days_ago(time))
    ]
    output = log.run("export", *bounds, "--output", log.folder / "period.jsonl", *options)
    assert output == (0, "", "")
    return log.folder / "period.jsonl"


def ids_in(file):
    return [line["id"] for line in map(json.loads, file.read_text().splitlines()) if "id" in line]


def listed(location, *options):
    output = maf_audit("calls", "--log", location, "--format", "jsonl", *options)
    return output.out, output.err.split()[0]


def three_quarters(log, size=20):
    return [log.add(dated(days, calls(count))) for days, count in ((300, size), (200, 3), (100, size))]


def test_it_has_the_period_and_a_call_at_either_side(log):
    before, period, after = three_quarters(log)
    auditor = log.pin()
    file = export(log, 250, 150)
    assert ids_in(file) == [record.id for record in (*before[-2:], *period, *after[:2])]
    result = verified(file, *auditor)
    assert (result.verdict, result.records, result.caveats, result.unsigned) == ("verified", 10, [], 0)
    assert (result.period["first"], result.period["end"]) == (40, 46)
    said = maf_audit("verify", "--log", file, *auditor).out
    assert "records 40 to 45, with none left out" in said
    assert before[-1].time in said and after[0].time in said


def test_its_size_follows_the_period(isolated):
    sizes = []
    for size in (10, 1000):
        log = Log(isolated / f"{size}.db", isolated)
        three_quarters(log, size)
        sizes.append(export(log, 250, 150).stat().st_size)
    assert sizes[1] < 1.3 * sizes[0]


async def test_wherever_real_work_is_cut_the_file_verifies_and_lists_what_the_log_lists(isolated):
    await write_sample_log(isolated / "audit.db")
    log = Log(isolated / "audit.db", isolated)
    auditor = log.pin()
    times = sorted({record.time for record in log.records()})
    for since, until in zip(times, [*times[2:], None, None], strict=True):
        file = export(log, since, until)
        result = verified(file, *auditor)
        assert (result.verdict, result.unfinished) == ("verified", []), result.messages
        bounds = ["--since", since, *(["--until", until] if until else [])]
        assert listed(file, *auditor) == listed(log.location, *bounds, *auditor)


def test_no_line_can_be_taken_out_and_no_record_of_the_run_hidden_behind_its_hash(sqlite_log):
    three_quarters(sqlite_log, 4)
    auditor = sqlite_log.pin()
    file = export(sqlite_log, 250, 150)
    heading, *lines = file.read_bytes().splitlines()
    for place, line in enumerate(lines):
        hashed = json.dumps({"omitted": 1, "hash": b64(leaf_hash(line))}, separators=(",", ":")).encode()
        is_last_record = b'"v"' in line and b'"v"' not in b"".join(lines[place + 1 :])
        for instead in ([], [hashed]) if b'"v"' in line and not is_last_record else ([],):
            file.write_bytes(b"\n".join([heading, *lines[:place], *instead, *lines[place + 1 :]]))
            assert verified(file, *auditor).verdict == "failed", (place, instead)


@pytest.mark.parametrize("shorter", [(150, 100), (250, 199)])
def test_a_shorter_run_cannot_pass_for_the_period(sqlite_log, shorter):
    for days in (300, 200, 140, 50):
        sqlite_log.add(dated(days, calls(3)))
    file = export(sqlite_log, *shorter)
    heading, *lines = file.read_text().splitlines()
    claimed = json.loads(heading) | {"since": days_ago(250), "until": days_ago(100)}
    file.write_text("\n".join([json.dumps(claimed, separators=(",", ":")), *lines]))
    assert [check for check, _ in verified(file, *sqlite_log.pin()).found] == ["period"]


def test_a_period_that_ends_with_the_log_fails_against_a_longer_log(sqlite_log):
    three_quarters(sqlite_log, 2)
    early = sqlite_log.pin("early")
    file = export(sqlite_log, 150)
    assert verified(file, *early).verdict == "verified"
    sqlite_log.add(calls(1))
    assert "lacks records 14 to 15" in verified(file, *early, *sqlite_log.pin()).messages


def test_a_checkpoint_that_ends_among_omitted_records_must_be_named_to_the_export(sqlite_log):
    three_quarters(sqlite_log)
    sqlite_log.add([untraced("note", Facts(gaps={}))], sign=False)
    auditor = sqlite_log.pin()
    sqlite_log.add(calls(9))
    file = export(sqlite_log, 250, 150)
    assert "export --checkpoint" in verified(file, *auditor).messages
    result = verified(file, *auditor, *sqlite_log.pin("newest"))
    assert result.verdict == "verified" and "were not compared: 1" in result.caveats[0]
    assert verified(export(sqlite_log, 250, 150, *auditor[:2]), *auditor).verdict == "verified"


def test_it_brings_what_its_checks_need_and_nothing_else(sqlite_log):
    policies = [untraced("policy.loaded", Facts(policy=PolicyText(v, v), gaps={})) for v in ("old", "new")]
    early, late, other = Call("early"), Call("late"), Call("other")
    asked = dated(300, [early.request(), early.grant()])
    sqlite_log.add(dated(300, [*policies, other.request()]) + asked + dated(300, calls(9)))
    old_key = sqlite_log.save("old.pub", "key")
    assert sqlite_log.run("key", "rotate", "--actor", "ops").code == 0
    edge = sqlite_log.add(dated(299, [untraced("note", Facts(gaps={})) for _ in range(3)]))[-1:]
    decided = replace(verdict("require_approval"), policy_version="new+code")
    start = changed(early.start(), decision=decided)
    period = sqlite_log.add(dated(200, [start, early.end(), late.request(), *calls(1)]))
    edge += sqlite_log.add(dated(100, [untraced("note", Facts(gaps={})) for _ in range(3)]))[:1]
    answered = sqlite_log.add(dated(90, [late.grant(), late.start("require_approval"), late.end()]))

    file = export(sqlite_log, 250, 150)
    [rotation] = [record for record in sqlite_log.records() if record.event == "key.rotated"]
    assert set(ids_in(file)) == {
        each.id for each in (policies[1], *asked, rotation, *edge, *period, *answered)
    }
    assert verified(file, *sqlite_log.pin()[:2], "--key", old_key).verdict == "verified"
    told = maf_audit("explain", "early", "--log", file, *sqlite_log.pin())
    assert told.code == 0 and "approved by alice" in told.out and "with none left out" in told.err


def test_a_start_under_an_earlier_halt_fails_as_it_does_in_the_log(sqlite_log):
    assert sqlite_log.run("halt", "--tool", "refund", "--actor", "ops", "--reason", "why").code == 0
    sqlite_log.add([untraced("note", Facts(gaps={})) for _ in range(5)])
    [start, _] = sqlite_log.add(calls(1))
    assert "while the halt" in verified(export(sqlite_log, start.time), *sqlite_log.pin()).messages


@pytest.mark.parametrize(("window", "began_earlier"), [("365d", True), ("1h", False)])
def test_it_names_the_totals_that_began_earlier(sqlite_log, window, began_earlier):
    for days in (300, 200):
        start, end = Call().allowed()
        sqlite_log.add(dated(days, [changed(start, limits=(Share("cap", "key", "1", "9", window),)), end]))
    result = verified(export(sqlite_log, 250), *sqlite_log.pin())
    assert ["limit cap began before the period" in each for each in result.caveats] == [True] * began_earlier


@pytest.mark.parametrize(("since", "complete"), [(250, "COMPLETE"), (350, "UNPROVEN")])
def test_pruned_records_count_by_their_signed_date(sqlite_log, since, complete):
    three_quarters(sqlite_log)
    assert sqlite_log.run("prune", "--before", days_ago(260), "--actor", "ops").code == 0
    auditor = sqlite_log.pin()
    file = export(sqlite_log, since, 150)
    assert verified(file, *auditor).verdict == "verified"
    assert listed(file, *auditor)[1] == complete


def test_a_wrong_date_brings_its_own_call_and_does_not_stretch_the_run(sqlite_log):
    stray = sqlite_log.add(dated(400, calls(2)) + dated(200, calls(1)) + dated(400, calls(2)))[4:6]
    three_quarters(sqlite_log)
    file = export(sqlite_log, 250, 150)
    assert len(ids_in(file)) == 12 and ids_in(file)[:2] == [record.id for record in stray]
    assert verified(file, *sqlite_log.pin()).verdict == "verified"


def test_calls_and_the_report_say_when_they_reach_beyond_it(sqlite_log):
    three_quarters(sqlite_log)
    options = ["--log", export(sqlite_log, 250, 150), *sqlite_log.pin()]
    assert maf_audit("calls", *options).err.startswith("COMPLETE    3 calls")
    assert "\nbeyond" in maf_audit("calls", *options, "--since", days_ago(400)).err
    assert "Calls: 3. Verification: verified" in maf_audit("report", *options).out
    page = (sqlite_log.folder / "report.html").read_text()
    assert "One period of the log" in page and "records 40 to 45" in page and "beyond" not in page
    assert maf_audit("report", *options, "--until", days_ago(1)).code == 0
    assert "beyond the period" in (sqlite_log.folder / "report.html").read_text()


def test_explain_refuses_a_period_that_lacks_a_record(sqlite_log):
    period = three_quarters(sqlite_log)[1]
    file = export(sqlite_log, 250, 150)
    file.write_text("".join(line for line in file.read_text().splitlines(True) if period[-1].id not in line))
    output = maf_audit("explain", period[0].id, "--log", file)
    assert (output.code, output.out, output.err.split()[0]) == (1, "", "FAILED")


@pytest.mark.parametrize(("since", "until"), [(500, 400), (260, 250), (50, None), (None, 500)])
def test_a_period_in_which_nothing_happened_is_proven_empty(sqlite_log, since, until):
    three_quarters(sqlite_log, 2)
    assert listed(export(sqlite_log, since, until), *sqlite_log.pin()) == ("", "COMPLETE")


@pytest.mark.parametrize("command", [["export"], ["calls"], ["key"], ["checkpoint"]])
def test_output_is_what_would_be_printed_and_never_replaces_the_log_or_its_keys(sqlite_log, command):
    sqlite_log.add(calls(1))
    assert sqlite_log.run(*command, "--output", "file").out == ""
    assert (sqlite_log.folder / "file").read_text("utf-8") == sqlite_log.run(*command).out
    for precious in (sqlite_log.location, sqlite_log.key_file):
        assert sqlite_log.run(*command, "--output", precious).code == 2
    assert sqlite_log.verify().verdict == "verified"


def test_the_run_always_has_neighbours_that_verify_accepts():
    for dates in itertools.product(Dated, repeat=4):
        run = run_of(dates)
        assert run.start <= run.stop
        assert run.start == 0 or dates[run.start - 1] in (Dated.LONG_BEFORE, Dated.JUST_BEFORE)
        assert run.stop == len(dates) or dates[run.stop] in (Dated.LONG_AFTER, Dated.JUST_AFTER)


def test_a_subtree_is_appended_as_its_leaves_would_be():
    rng, tree, leaves = random.Random(1), Frontier(), []
    for _ in range(60):
        size = rng.choice([size for size in (1, 2, 4, 8) if len(leaves) % size == 0])
        added = [rng.randbytes(32) for _ in range(size)]
        tree.append_subtree(size, root_of(added))
        leaves += added
        assert tree.root() == root_of(leaves)
