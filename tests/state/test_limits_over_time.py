"""Limits through months of work: windows that grow, wrong clocks, and amounts that are sealed."""

import random
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace

import pytest

from maf_audit import Rules
from maf_audit.evidence import stamps
from maf_audit.evidence.share import Share, microseconds
from maf_audit.log.change import Change, NoteClock, TotalAtMost
from maf_audit.log.journal import Journal
from maf_audit.state.limits import Totals, amount_of, window_of
from maf_audit.testing import call
from tests.support.cli import maf_audit
from tests.support.logs import Log
from tests.support.records import days_ago


@pytest.fixture
def streamed():
    return False


@pytest.fixture
def clock(monkeypatch):
    """Its `days` are added to the dates of new records."""
    clock = SimpleNamespace(days=0)
    noon = datetime.now(UTC).replace(hour=12).timestamp() - time.time()
    shifted = SimpleNamespace(time_ns=lambda: time.time_ns() + int((noon + clock.days * 86400) * 1e9))
    monkeypatch.setattr(stamps, "time", shifted)
    return clock


def limited(terms, more=""):
    return Rules(f"default: allow\nlimits: [{{id: cap, tools: pay, {terms}}}]\n{more}")


async def paid(bank, *amounts):
    """How many of these payments went through."""
    before = len(bank.effects)
    await bank.run([call("pay", amount=amount) for amount in amounts], session=None)
    return len(bank.effects) - before


@pytest.mark.parametrize(("grows", "passes"), [("before pruning", [0, 1]), ("after pruning", [1, 1])])
async def test_pruning_keeps_what_a_policy_counts(open_bank, any_store, isolated, clock, grows, passes):
    monthly, yearly = (
        limited(f"sum: arguments.amount, window: {each}, max: 100") for each in ("month", "365d")
    )
    clock.days = -300
    assert await paid(open_bank(monthly, any_store), 90) == 1
    clock.days, log = 0, Log(any_store, isolated)
    log.ship()
    if grows == "before pruning":
        open_bank(yearly, any_store)
    assert log.run("prune", "--before", days_ago(200), "--actor", "ops").out.startswith("Pruned 4 ")
    bank = open_bank(yearly, any_store)
    assert [await paid(bank, amount) for amount in (11, 10)] == passes
    assert maf_audit("verify", "--log", log.ship()).code == 0


async def test_each_limit_keeps_its_shares_for_its_own_longest_window(open_bank, any_store, isolated, clock):
    yearly = "{id: year, tools: pay, window: 365d, max: 2}"
    open_bank(Rules(f"default: allow\nlimits: [{yearly}]"), any_store)
    daily = "{id: day, tools: pay, window: day, max: 9}"
    bank = open_bank(Rules(f"default: allow\nlimits: [{daily}, {yearly.replace('365d', '7d')}]"), any_store)
    for clock.days in (-400, -300):
        await paid(bank, 1)
    clock.days, log = 0, Log(any_store, isolated)
    await paid(bank, 1)
    records = log.records()
    log.run("prune", "--before", "2999-01-01", "--force", "--actor", "ops")
    starts = [each.id for each in records if each.event == "tool.started"]
    kept = [start for (start,) in log.sql("SELECT start_id FROM maf_audit_shares ORDER BY taken")]
    assert kept == [starts[1], starts[2], starts[2]]


@pytest.mark.parametrize("most", [1, 3])
async def test_a_call_dated_a_year_ahead_counts_for_one_day(open_bank, any_store, clock, most):
    bank = open_bank(limited(f"window: day, max: {most}"), any_store)
    clock.days = 365
    assert await paid(bank, 1) == 1
    each_day = []
    for clock.days in range(4):
        each_day.append(await paid(bank, 1, 1, 1, 1))
    assert each_day == [most - 1, most, most, most]


async def test_a_time_that_was_put_in_the_table_of_lags_is_found(open_bank, isolated, clock):
    bank = open_bank(limited("window: day, max: 3"))
    for clock.days in (365, 0):
        await paid(bank, 1)
    log = Log("audit.db", isolated)
    log.sql("UPDATE maf_audit_lags SET dated = dated - 90000000000")
    assert "the table of lags" in log.verify().messages
    log.sql("UPDATE maf_audit_lags SET dated = dated + 90000000000")


async def test_a_log_verifies_after_a_slow_worker_shared_a_full_key(open_bank, any_store, clock):
    bank, passed = open_bank(limited("window: 24h, max: 2"), any_store), 0
    for turn in range(16):
        clock.days = turn / 5 - 30 * (turn % 2)
        passed += await paid(bank, 1)
    assert 6 <= passed <= 8  # in three days and a bit


def attempts(journal, replay, share, moment):
    """Whether the log lets `share` through, which the totals in memory must agree with."""
    window, added = window_of(share, moment), amount_of(share, moment)
    room, stopped = Decimal(share.max) - 1, NoteClock(share.key, "", microseconds(moment))
    fits = journal.write_blocking(Change((), [added], [TotalAtMost(window, room)], Change((), [stopped])))
    assert replay.total(window) <= room or not fits
    replay.add(added) if fits else replay.note_clock(stopped)
    return fits


@pytest.mark.parametrize("window", ["day", "24h"])
def test_a_key_is_not_blocked_while_a_wrong_date_comes_and_goes(isolated, window):
    share, replay, start = (
        Share("cap", "key", "1", "3", window),
        Totals(),
        datetime(2026, 1, 1, 9, tzinfo=UTC),
    )
    with closing(Journal("audit.db")) as journal:
        assert attempts(journal, replay, share, start + timedelta(days=40))
        each_day = [
            sum(
                attempts(journal, replay, share, start + timedelta(days=day, minutes=day + n))
                for n in range(4)
            )
            for day in range(45)
        ]
    assert each_day[:38] == [2] + [3] * 37 and each_day[42:] == [3] * 3 and max(each_day) == 3


@pytest.mark.parametrize("behind", [timedelta(hours=2), timedelta(days=3), timedelta(days=20_000)])
def test_a_worker_that_stays_behind_frees_nothing(isolated, behind):
    rng, share, replay = random.Random(0), Share("cap", "key", "1", "3", "24h"), Totals()
    moment, passed = datetime(2026, 1, 1, tzinfo=UTC), []
    with closing(Journal("audit.db")) as journal:
        for turn in range(200):
            moment += timedelta(minutes=rng.randrange(30, 200))
            is_slow = turn % 2  # so a right clock has spoken before each of its calls
            if attempts(journal, replay, share, moment - behind * is_slow):
                passed.append(moment)
    shortest = min(fourth - first for first, fourth in zip(passed, passed[3:], strict=False))
    assert len(passed) > 20 and shortest >= timedelta(hours=24) - min(behind, timedelta(minutes=200))


SUM = "sum: arguments.amount, window: 24h, max: 1000000"
SEALING = "record: [{tools: pay, sealed: amount}]"


async def test_a_sealed_amount_is_in_no_record_export_or_span(open_bank, any_store, isolated):
    bank = open_bank(limited(SUM + ", decision: require_approval", SEALING), any_store)
    with bank.governance.scope(user="anna"):
        assert await paid(bank, 765431) == 1
        request = await bank.ask(call("pay", amount=876542))
        await bank.send(await bank.approve(request))
    assert len(bank.effects) == 2
    log = Log(any_store, isolated)
    spans = "".join(span.to_json() for span in bank.evidence.spans)
    shown = log.run("export").out + log.ship().read_text() + log.run("explain", "session-1").out + spans
    assert "765431" not in shown and "876542" not in shown and "a sealed amount of the limit cap" in shown

    def notes(*options):
        result = log.verify(*options)
        assert result.findings == []
        return [caveat for caveat in result.caveats if "limit cap" in caveat]

    assert "--unseal" in notes()[0] and notes("--unseal") == []
    assert log.run("forget", "--user", "anna", "--actor", "ops").code == 0
    assert "erased" in notes("--unseal")[0]
    assert (await bank.run(call("pay", amount=1))).user_input_requests  # the total has not fallen


async def test_forget_drops_a_sealed_amount_once_no_window_counts_it(open_bank, any_store, isolated, clock):
    bank, log = open_bank(limited(SUM + ", per: identity.user", SEALING), any_store), Log(any_store, isolated)
    for clock.days, amount in ((-9, 765431), (-8.5, 1)):
        with bank.governance.scope(user="anna"):
            await paid(bank, amount)

    def left_by_forget(days):
        clock.days = days
        said = log.run("forget", "--user", "anna", "--actor", "ops").out
        assert log.verify("--unseal").findings == []
        return len(log.sql("SELECT * FROM maf_audit_shares")), "Any `forget` after" in said

    assert [left_by_forget(days) for days in (-8.4, -7.9, -7)] == [(2, True), (1, False), (0, False)]
    assert not any(b"765431" in file.read_bytes() for file in isolated.glob("audit.db*"))


async def test_unsealed_amounts_are_held_against_the_table(open_bank, isolated):
    assert await paid(open_bank(limited(SUM, SEALING)), 700000, 700000) == 1
    log = Log("audit.db", isolated)
    log.sql("UPDATE maf_audit_shares SET closing = '5'")
    assert "another share" in log.verify("--unseal").messages
    assert maf_audit("verify", "--unseal", "--log", log.export()).code == 2


@pytest.mark.parametrize(
    ("summed", "sealed", "amount"),
    [
        ("arguments.amount * 2", "amount", "sealed"),
        ("arguments.amount", "other", "7"),
        ("2", "amount", "2"),
        ("arguments.amount", '"*"', "sealed"),
        ("arguments.amount", '"*", clear: amount', "7"),
        ("facts.fee", 'other, facts: "*"', "sealed"),
        ("facts.fee", '"*"', "3"),
    ],
)
async def test_an_amount_is_as_secret_as_what_it_reads(open_bank, summed, sealed, amount):
    bank = open_bank(
        limited(f"sum: {summed}, window: 1h, max: 99", f"record: [{{tools: pay, sealed: {sealed}}}]")
    )
    with bank.governance.scope(facts={"fee": 3}):
        await paid(bank, 7)
    assert bank.one("tool.started")["limits"][0]["amount"] == amount
