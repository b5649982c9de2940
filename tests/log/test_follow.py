"""A follower hands on each record at least once, and never holds the log while its receiver works."""

import json
from pathlib import Path

import pytest

from maf_audit import MafAuditError
from maf_audit.log import follow
from maf_audit.log.database import StoreError
from maf_audit.log.follow import Follower, keep_up
from tests.support.logs import Log
from tests.support.records import calls


@pytest.fixture
def log(isolated, monkeypatch):
    """With 6 records, in pages of 4."""
    monkeypatch.setattr(follow, "PAGE", 4)
    log = Log(isolated / "audit.db", isolated)
    log.add(calls(3))
    return log


def indexes(follower):
    return [[entry.position for entry in page] for page in follower.pages()]


def test_a_page_that_was_not_finished_comes_again_after_a_restart(log):
    pages = Follower(log.location, Path("place")).pages()
    next(pages)
    next(pages)

    assert indexes(Follower(log.location, Path("place"))) == [[4, 5]]
    assert indexes(Follower(log.location, Path("place"))) == []


def test_a_pass_ends_although_the_log_grows_and_the_next_has_the_rest(log):
    follower, passed = Follower(log.location), []
    for page in follower.pages():
        passed += page
        log.add(calls(1))

    assert (len(passed), indexes(follower)) == (6, [[6, 7, 8, 9]])


def test_the_log_is_let_go_while_a_page_is_worked_on(log):
    pages = Follower(log.location).pages()
    next(pages)
    log.add(calls(1))

    [(busy, _, _)] = log.sql("PRAGMA wal_checkpoint(TRUNCATE)")

    assert busy == 0


def test_a_released_cursor_goes_on_and_from_then_knows_its_destination(log):
    indexes(Follower(log.location, place := Path("place")))
    fields = json.loads(place.read_text())
    released = {name: fields[name] for name in ("origin", "size", "last_hash", "checkpoint", "cosigned")}
    place.write_text(json.dumps(released))
    log.add(calls(1))

    assert indexes(Follower(log.location, place, "one")) == [[6, 7]]
    with pytest.raises(MafAuditError, match="another destination"):
        Follower(log.location, place, "other")


def test_an_outage_is_reported_once_and_a_lasting_failure_ends_the_following():
    away = StoreError("The database is away", transient=True)
    failures, reports = iter([away, away, None, away, StoreError("No such log")]), []

    def catch_up():
        if failure := next(failures):
            raise failure

    with pytest.raises(StoreError, match="No such log"):
        keep_up(catch_up, reports.append, poll_seconds=0)

    assert reports == ["The database is away. Trying again."] * 2
