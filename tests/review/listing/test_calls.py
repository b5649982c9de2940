"""`maf-audit calls`: its rows, its formats, and what it says of completeness."""

import csv
import io
import json
import tracemalloc
from decimal import Decimal

import pytest
from msgspec import Raw
from msgspec.structs import replace

from maf_audit.evidence.facts import Approval, Host
from maf_audit.evidence.identity import Gap
from maf_audit.evidence.record import decode, encode
from maf_audit.evidence.share import Share
from maf_audit.log.source import Entry
from maf_audit.review import joining
from maf_audit.review.listing import call_list
from tests.review.stories import ASK, DENY, History
from tests.support.cli import maf_audit
from tests.support.logs import Log
from tests.support.records import calls as some_calls
from tests.support.records import dated, days_ago


def pay(history, amount, **changes):
    recorded = {"amount": Raw(str(amount).encode())}
    return replace(history.call("pay"), recorded=recorded, host=Host("host", "north", "anna"), **changes)


@pytest.fixture
def history():
    history = History()  # the record with index n is at n minutes past 9
    history.run()
    return history


@pytest.fixture
def written(history, tmp_path):
    def written():
        history.finish()
        log = Log(tmp_path / "audit.db", tmp_path)
        log.add(history.records)
        return log

    return written


@pytest.fixture
def log(history, written):
    request = history.ask(pay(history, "12000.50", decision=ASK))
    history.execute(pay(history, 30))
    history.add("tool.denied", pay(history, 99000, decision=DENY))
    history.execute(history.call("search"))
    history.run()
    history.spend(request, history.answer(request, approver="mia"))
    history.answer(request, "approval.refused", reason="replayed")
    history.execute(pay(history, 15000), end=None)
    history.ask(pay(history, 20000, decision=ASK))
    return written()


def rows(location, *options):
    result = maf_audit("calls", "--log", location, "--format", "jsonl", *options)
    assert result.code == 0, result.err
    return [json.loads(line, parse_float=Decimal) for line in result.out.splitlines()]


def amounts(log, *options):
    return [row["arguments"].get("amount") for row in rows(log.location, *options)]


def statement(log, *options):
    """Each line's label, and the whole text."""
    text = log.run("calls", *options).err
    return [line[:11].strip() for line in text.splitlines() if line[0] != " "], text


def test_a_row_tells_a_call_from_its_request_to_its_end(log, history):
    first, *others = rows(log.location)
    request = history.records[1]
    assert first == {
        "asked": "2026-03-01T09:01:00.000000Z",
        "ran": "2026-03-01T09:10:00.000000Z",
        "session": "s1",
        "user": "anna",
        "tenant": "north",
        "tool": "pay",
        "arguments": {"amount": Decimal("12000.50")},
        "decision": "require_approval",
        "rule": "large",
        "policy_version": None,
        "approvers": ["mia"],
        "outcome": "ran",
        "attempt": 1,
        "occurrence_id": request.data.correlation.occurrence_id,
        "record": request.id,
        "index": 1,
        "agent": None,
        "service": None,
        "before_transform": {},
        "missing": {},
    }
    assert [(row["outcome"], bool(row["ran"])) for row in others] == [
        *(("ran", True), ("denied", False), ("ran", True), ("unknown", False), ("pending", False))
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--tool", "pay", "--ran"], [Decimal("12000.50"), 30, 15000]),
        (["--where", "arguments.amount > 10000", "--ran"], [Decimal("12000.50"), 15000]),
        (["--where", "arguments.amount > 10000", "--undecided"], [None]),
        (["--where", "identity.user == null"], [None]),
        (["--until", "2026-03-01T09:05"], [30, 99000]),  # the first ran later, and is of the next period
        (["--since", "2026-03-01T09:05"], [Decimal("12000.50"), None, 15000, 20000]),
        (["--session", "s2"], []),
    ],
)
def test_filters_combine(log, options, expected):
    assert amounts(log, *options) == expected


def test_each_try_has_a_row_and_a_request_that_was_asked_again_has_one(history, written):
    facts = pay(history, 5)
    history.execute(facts, end="tool.failed")
    history.execute(replace(facts, attempt=2, recorded={"amount": Raw(b"6")}))
    first = history.ask(pay(history, 700, decision=ASK))
    again = history.ask(
        replace(first.data, recorded={"amount": Raw(b"800")}), "asked_again", replaces=first.id
    )
    grant = history.answer(again, approver="mia")
    failure = replace(DENY, source="policy_error")  # it leaves the grant open
    history.add("tool.denied", again.data, decision=failure, approval=Approval(request_record=again.id))
    history.spend(again, grant)
    found = [(row["arguments"]["amount"], row["outcome"], row["attempt"]) for row in rows(written().location)]
    assert found == [(5, "failed", 1), (6, "ran", 2), (800, "ran", 1)]


@pytest.mark.parametrize("form", ["export", "sink"])
def test_an_auditor_gets_the_same_list_from_a_copy_and_a_public_key(log, form):
    options = "--tool", "pay", "--where", "arguments.amount > 10000", "--format", "csv", *log.pin()
    ours, theirs = log.run("calls", *options), maf_audit("calls", "--log", log.copy_as(form), *options)
    assert (theirs, len(theirs.out.splitlines())) == (ours, 5)
    assert theirs.err.startswith("COMPLETE    4 calls from 16 records.")
    assert "does not cover what ran outside them" in theirs.err


def test_without_a_key_and_a_checkpoint_from_elsewhere_nothing_is_proven(log):
    assert statement(log)[0] == ["UNPROVEN", "trust", "trust"]


def test_calls_with_no_answer_are_counted_with_their_cause(log):
    labels, text = statement(log, "--where", "arguments.amount > 10000", *log.pin())
    assert labels == ["UNPROVEN", "undecided", "verified"]
    assert "1 of search: arguments.amount is not on record" in text


@pytest.mark.parametrize(("sign", "label"), [(False, "unsigned"), (True, "tail")])
def test_records_past_the_auditors_checkpoint_are_named(log, history, sign, label):
    pinned = log.pin()
    log.add([history.add("tool.denied", pay(history, 1, decision=DENY))], sign)
    labels, text = statement(log, *pinned)
    assert (labels, "record 16: " in text) == (["UNPROVEN", label, "verified"], True)


def test_a_removed_payment_fails_the_list(log):
    pinned = log.pin()
    log.rewrite([record for index, record in enumerate(log.records()) if index not in (2, 3)])
    result = log.run("calls", *pinned)
    assert (result.code, result.err.split()[0], "verified" in result.err) == (1, "FAILED", False)


def test_pruned_ranges_count_unless_they_came_before_the_period(history, written):
    history.execute(pay(history, 1))
    history.run()
    history.execute(pay(history, 2))
    log = written()
    assert log.run("prune", "--before", "2026-03-01T09:04", "--actor", "ops", "--force").code == 0
    labels, text = statement(log, *log.pin())
    assert (labels, "records 0 to 3" in text) == (["UNPROVEN", "pruned", "verified"], True)
    assert statement(log, "--since", "2026-03-01T09:05", *log.pin())[0] == ["COMPLETE", "verified", "note"]


def test_a_record_with_a_wrong_old_date_does_not_date_the_pruned_ones(sqlite_log):
    sqlite_log.add(dated(300, some_calls(2)) + dated(20, some_calls(1)) + dated(20_000, some_calls(1)))
    assert sqlite_log.run("prune", "--before", days_ago(200), "--actor", "ops").code == 0
    labels, text = statement(sqlite_log, "--since", days_ago(330), *sqlite_log.pin())
    assert (labels[:2], "records 0 to 3" in text) == (["UNPROVEN", "pruned"], True)


def test_a_tool_whose_calls_are_all_pruned_is_not_said_to_have_none(sqlite_log):
    sqlite_log.add(dated(300, some_calls(2)))
    assert sqlite_log.run("prune", "--before", days_ago(200), "--actor", "ops").code == 0
    output = sqlite_log.run("calls", "--tool", "refund", *sqlite_log.pin())
    assert (output.code, output.err.split()[0]) == (0, "UNPROVEN")


def test_what_pruning_leaves_open_of_a_limit_neither_spoils_the_list_nor_hides_its_tail(history, written):
    history.execute(pay(history, 1))
    history.run()
    history.execute(pay(history, 2, limits=(Share("cap", "key", "2", "10", "24h"),)))
    log, period = written(), ("--since", "2026-03-01T09:05")
    assert log.run("prune", "--before", "2026-03-01T09:04", "--actor", "ops", "--force").code == 0
    labels, text = statement(log, *period, *(pinned := log.pin()))
    assert (labels, "Limits were added up" in text) == (["COMPLETE", "verified", "note", "note"], True)
    assert log.run("forget", "--user", "anna", "--actor", "ops").code == 0  # signs one more record
    assert statement(log, *period, *pinned)[0][:2] == ["UNPROVEN", "tail"]


@pytest.mark.parametrize(
    ("event", "facts", "label", "harmless_with"),
    [
        ("run.observed", {}, "unseen", ["--until", "2026-03-01T09:01"]),
        ("log.dropped", {"count": 1, "reason": "tool.denied"}, "dropped", ["--since", "2026-03-01T09:02"]),
        ("log.overflowed", {"count": 3}, "refused", ["--ran"]),
    ],
)
def test_calls_that_the_log_admits_it_lacks_leave_the_list_unproven(
    history, written, event, facts, label, harmless_with
):
    history.add(event, **facts)
    log = written()
    assert statement(log, *log.pin())[0] == ["UNPROVEN", label, "verified"]
    assert statement(log, *log.pin(), *harmless_with)[0] == ["COMPLETE", "verified"]


def test_a_call_that_was_only_observed_is_listed_and_never_guessed_at(history, written):
    history.add("tool.observed", history.call("web_search", decision=None), hosted=True)
    log = written()
    assert [(row["outcome"], row["ran"]) for row in rows(log.location, "--ran")] == [("observed", None)]
    assert "not on record" in statement(log, *log.pin())[1].splitlines()[-1]
    assert "undecided" in statement(log, "--where", "!has(arguments.query)")[0]


def test_a_gap_is_named_and_only_an_absent_argument_is_known_to_be_absent(history, written):
    for reason in ("absent", "too_large"):
        history.execute(pay(history, 1, gaps={"recorded.note": Gap(reason)}))
    log, where = written(), ("--where", "!has(arguments.note)")
    assert [row["missing"] for row in rows(log.location, *where)] == [{"note": "absent"}]
    assert [row["missing"] for row in rows(log.location, *where, "--undecided")] == [{"note": "too_large"}]


CELLS = {
    "-12.50": "-12.50",
    "1E+3": "1000",
    "12345678901234567.89": "'12345678901234567.89",
    "true": "true",
    '{"a":1.10}': '{"a":1.10}',
    **{f'"{text}"': text for text in ("C-17", "Zoë, 支払い", "DE89370400440532013000", "May", "A-1", "e1")},
    **{f'"{text}"': f"'{text}" for text in ("=1+1", "-5", "@x", "00123", "1E5", "3/4", "SEPT2", "9:30 pm")},
    **{f'"{text}"': f"'{text}" for text in ("TRUE", "#N/A", "'quoted", "$5", "2026-03-01")},
    '"a;=1"': "a;'=1",
}


def test_in_csv_numbers_stay_numbers_and_text_stays_text(history, written):
    for value in CELLS:
        history.execute(pay(history, value))
    out = written().run("calls", "--format", "csv").out
    assert out.startswith("\ufeffasked,ran,")
    table = list(csv.DictReader(io.StringIO(out[1:], newline="")))
    assert [row["arguments.amount"] for row in table] == list(CELLS.values())
    assert (table[0]["ran"], table[0]["user"]) == ("2026-03-01 09:01:00", "anna")


def test_dotted_names_are_nested_in_json_and_the_asked_value_is_kept(history, written):
    values = {"payee.name": Raw(b'"Bo"'), "amount": Raw(b"20")}
    history.execute(replace(history.call(), recorded=values, asked={"amount": Raw(b"50")}))
    log = written()
    [row] = rows(log.location, "--where", "arguments.payee.name == 'Bo'")
    assert (row["arguments"], row["before_transform"]) == (
        {"payee": {"name": "Bo"}, "amount": 20},
        {"amount": 50},
    )
    assert log.run("calls").out.endswith('payee.name="Bo" amount=20 (asked 50)\n')


def test_the_table_fits_the_terminal_and_loses_no_column(log, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    out = log.run("calls").out
    assert max(map(len, out.splitlines())) <= 80
    assert all(
        text in out for text in ("amount=12000.50", "approvers mia", "user anna", "ran 2026-03-01 09:10")
    )


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--tool", "PAI"], 1, "The log has no call of PAI. The nearest is pay."),
        (["--where", "arguments.amount >"], 2, "--where: not valid CEL"),
        (["--undecided"], 2, "needs --where"),
    ],
)
def test_a_slip_is_named(log, options, code, message):
    result = log.run("calls", *options)
    assert (result.code, result.out, message in result.err, "COMPLETE" in result.err) == (
        code,
        "",
        True,
        False,
    )


def test_memory_does_not_grow_with_the_calls_left_open(history, monkeypatch):
    monkeypatch.setattr(joining, "IN_MEMORY", 20)
    monkeypatch.setattr(call_list, "IN_MEMORY", 20)
    requests = [history.ask(pay(history, amount, decision=ASK)) for amount in range(1000)]
    history.spend(requests[0], history.answer(requests[0], approver="mia"))
    bodies = list(map(encode, history.records))

    found = call_list.CallList(call_list.WantedCalls())
    tracemalloc.start()
    try:
        for at, body in enumerate(bodies):
            found.read(Entry(at, bytes(bytearray(body))), decode(body))  # a copy, as a source would hand out
        found.finish()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < sum(map(len, bodies)) / 4
    listed = [(int(row.arguments.values["amount"]), row.outcome) for row in found.rows()]
    assert listed == [(0, "ran"), *((amount, "pending") for amount in range(1, 1000))]
