"""`maf-audit list`."""

import json

import pytest
from msgspec import Raw
from msgspec.structs import replace
from rich.cells import cell_len

from maf_audit import AuditLog
from tests.review.stories import ALLOW, ASK, DENY, History
from tests.support.cli import maf_audit


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    history = History()  # the record with index n is at n minutes past 9
    history.run()
    history.execute(history.call())
    history.add("tool.denied", history.call("wipe", decision=DENY))
    history.run("s2")
    history.ask(history.call(decision=ASK))
    history.execute(history.call("search", decision=replace(ALLOW, transformed=True)))
    history.execute(history.call("wipe", decision=replace(DENY, enforced=False)))
    return history.write(tmp_path_factory.mktemp("list") / "audit.db")


def indexes(log, *options):
    out = maf_audit("list", "--log", log, "--json", *options).out
    return [json.loads(line)["index"] for line in out.splitlines()]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", range(12)),
        ("--tool refund", [1, 2, 6]),
        ("--session s1", range(5)),
        ("--outcome deny", [3, 9, 10]),
        ("--outcome transform", [7, 8]),
        ("--outcome deny --session s2 --event tool.started", [9]),
        ("--since 2026-03-01T09:03 --until 2026-03-01T09:05Z", [3, 4]),
        ("--since 2026-03-01T10:10+01:00", [10, 11]),
        ("--since 2026-03-01 --until 2026-03-02 --last 2", [10, 11]),
    ],
)
def test_filters_combine(log, options, expected):
    assert indexes(log, *options.split()) == list(expected)


def test_a_time_may_be_so_long_ago_and_a_left_out_session_is_found_by_its_value(tmp_path):
    with AuditLog(tmp_path / "audit.db") as audit:
        audit.log("note", session_id="séance")
    assert indexes(tmp_path / "audit.db", "--since", "5m", "--session", "séance") == [0]
    assert indexes(tmp_path / "audit.db", "--until", "5m") == []


def test_a_denial_that_was_not_enforced_says_so_on_each_of_its_lines(log):
    heading, denied, *observed = maf_audit("list", "--log", log, "--outcome", "deny").out.splitlines()
    assert denied.index("tool.denied") == heading.index("EVENT")
    assert denied.endswith('denied by rule never ("Not here")')
    assert ["not enforced" in line for line in observed] == [True, True]


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("--tool nope", 1, "No record"),
        ("--outcome denied", 2, "--outcome takes"),
        ("--since 01/02/2026", 2, "--since takes"),
        ("--until 99999999999d", 2, "--until takes"),
        ("--since 2026-03-01 --until 2026-03-01", 2, "start of that day"),
    ],
)
def test_no_match_and_bad_filters_are_named(log, options, code, message):
    result = maf_audit("list", "--log", log, *options.split())
    assert (result.code, result.out) == (code, "")
    assert message in result.err


@pytest.mark.parametrize("width", [50, 80, 120, 160])
def test_the_table_fits_the_terminal_and_keeps_each_id_and_every_word(log, monkeypatch, width):
    records = map(json.loads, maf_audit("list", "--log", log, "--json").out.splitlines())
    ids = [record["id"] for record in records]
    monkeypatch.setenv("COLUMNS", str(width))
    out = maf_audit("list", "--log", log).out
    assert max(map(len, out.splitlines())) <= width
    assert [word for word in out.split() if word in ids] == ids
    assert 'denied by rule never ("Not here")' in " ".join(out.split())
    assert ("SESSION" in out) == (width == 160)


def test_wide_characters_count_double(tmp_path, monkeypatch):
    history = History()
    history.run()
    history.add("tool.denied", history.call("支払い", decision=replace(DENY, reason="高額" * 40)))
    monkeypatch.setenv("COLUMNS", "80")
    out = maf_audit("list", "--log", history.write(tmp_path / "audit.db")).out
    assert (max(map(cell_len, out.splitlines())) <= 80, out.count("高")) == (True, 40)


def test_json_keeps_a_numbers_digits_and_is_ascii(tmp_path):
    history = History()
    history.run()
    values = {"amount": Raw(b"12345678901234567.80"), "note": Raw('"\u202e😀"'.encode())}
    start = history.execute(replace(history.call(), recorded=values))
    log = history.write(tmp_path / "audit.db")
    for command in (["list"], ["explain", start.id]):
        out = maf_audit(*command, "--log", log, "--json").out
        assert ("12345678901234567.80" in out, json.dumps("\u202e😀") in out, out.isascii()) == (True,) * 3
