"""Amounts, windows and totals, in the log's table and in memory, and what `verify` makes of them."""

import random
from contextlib import closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal, localcontext

import pytest
from msgspec.structs import replace

from maf_audit import PolicyError, Rules, combine
from maf_audit.evidence.share import Share, digits, exact, microseconds, window_start
from maf_audit.evidence.stamps import timestamp
from maf_audit.log.change import CancelAmount, Change, TotalAtMost
from maf_audit.log.journal import Journal
from maf_audit.log.signing import open_existing
from maf_audit.log.totals import StoredTotals, drop_amounts
from maf_audit.policy.judge import Judge
from maf_audit.review.verify import verify_log
from maf_audit.state.limits import Totals, amount_of, window_of
from tests.support.records import Call, changed

NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)
CAP = Share("cap", "key", "60", "100", "1h")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *((5, "5"), (0.1, "0.1"), (-0.0, "0"), ("19.90", "19.9"), (1e22, "1" + "0" * 22)),
        *((Decimal("0e999999999"), "0"), (Decimal("1." + "0" * 10_000), "1"), (10**30 - 1, "9" * 30)),
    ],
)
def test_an_amount_is_exact_whatever_the_threads_precision(value, text):
    with localcontext(prec=2):
        assert digits(exact(value)) == text


@pytest.mark.parametrize(
    ("problem", "values"),
    [
        ("missing", [None]),
        ("no number", [True, [1], "1e3", "1,000", " 5", "\u0665", "nan", "9" * 10**6]),
        ("not finite", [float("nan"), float("inf"), Decimal("sNaN"), Decimal("-Infinity")]),
        ("negative", [-1, "-0.01", Decimal("-1e-999999999")]),
        ("over 30 digits$", [10**30, 1 << 10**7, 1e308, Decimal("1e999999999")]),
        ("after the point", [5e-324, Decimal("1e-999999999"), Decimal("0." + "3" * 10_000)]),
    ],
)
def test_what_is_no_amount(problem, values):
    for value in values:
        with pytest.raises(ValueError, match=problem):
            exact(value)


@pytest.mark.parametrize(
    ("window", "zone", "moment", "start"),
    [
        ("24h", None, "2026-03-02T12:00Z", "2026-03-01T12:00:00.000001Z"),
        ("day", None, "2026-03-02T23:59Z", "2026-03-02T00:00Z"),
        ("day", "Europe/Berlin", "2026-03-29T21:59Z", "2026-03-28T23:00Z"),  # a day of 23 hours
        ("day", "Europe/Berlin", "2026-03-29T22:00Z", "2026-03-29T22:00Z"),
        ("day", "Europe/Berlin", "2026-10-25T22:59Z", "2026-10-24T22:00Z"),  # and one of 25
        ("day", "America/Havana", "2026-03-08T12:00Z", "2026-03-08T05:00Z"),  # it has no midnight
        ("day", "America/Havana", "2026-11-01T05:30Z", "2026-11-01T04:00Z"),  # it has two
        ("month", "Europe/Berlin", "2026-03-31T21:59Z", "2026-02-28T23:00Z"),
        ("month", "Europe/Berlin", "2026-03-31T22:00Z", "2026-03-31T22:00Z"),
    ],
)
def test_where_a_window_starts(window, zone, moment, start):
    found = window_start(replace(CAP, window=window, zone=zone), datetime.fromisoformat(moment))
    assert found == microseconds(datetime.fromisoformat(start))


@pytest.fixture
def journal(any_store):
    with closing(Journal(any_store)) as journal:
        yield journal


def take(share, moment, start_id=""):
    room = Decimal(share.max) - Decimal(share.amount)
    return Change((), [amount_of(share, moment, start_id)], [TotalAtMost(window_of(share, moment), room)])


def fits(journal, minutes, amount, **terms):
    share = replace(CAP, amount=str(amount), **terms)
    return journal.write_blocking(take(share, NOON + timedelta(minutes=minutes)))


@pytest.mark.parametrize(("window", "later"), [("1h", 60), ("day", 12 * 60)])
def test_a_clock_that_steps_back_frees_nothing(journal, window, later):
    tries = [(0, 60), (-2000, 41), (-2000, 40), (later - 1, 1), (later + 1, 100)]
    assert [fits(journal, *each, window=window) for each in tries] == [True, False, True, False, True]


async def test_the_table_and_the_replay_agree_with_a_plain_sum(journal):
    rng, replay, kept, moment = random.Random(0), Totals(), [], NOON
    for number in range(400):
        moment += timedelta(seconds=rng.randrange(1, 300))
        share = replace(CAP, key=rng.choice("ab"), amount=f"{rng.randrange(3000) / 100}")
        added, window = amount_of(share, moment, str(number)), window_of(share, moment)
        total = sum(each.amount for each in kept if each.key == added.key and each.at >= window.since)
        assert replay.total(window) == total
        if number % 20 == 0:  # the changes between these share one commit
            assert await journal.read(lambda store, w=window: StoredTotals(store.database).totals([w])) == [
                total
            ]
        journal.queue(take(share, moment, str(number)))
        if total + added.amount <= 100:
            kept.append(added)
            replay.add(added)
        if rng.random() < 0.2:
            back = kept.pop(rng.randrange(-min(len(kept), 8), 0))
            journal.queue(Change((), [CancelAmount(back.key, back.record_id, back.at)] * 2))
            replay.cancel(back.key, back.record_id)


def test_dropping_old_shares_leaves_the_total_of_the_others(journal, any_store):
    assert all(fits(journal, minutes, 40) for minutes in (0, 30, 70))
    with open_existing(any_store) as store:
        drop_amounts(store.database, lambda lasts: microseconds(NOON + timedelta(minutes=20)))
        assert store.database.execute("SELECT count(*) FROM maf_audit_shares") == [(2,)]
    assert [fits(journal, 80, amount) for amount in (21, 20)] == [False, True]


def taking(minutes=0, ran="yes", approved=False, **terms):
    call, shares = Call(), (replace(CAP, **terms),)
    *before, start, end = call.approved() if approved else call.allowed()
    start = replace(changed(start, limits=shares), time=timestamp(NOON + timedelta(minutes=minutes)))
    return [*before, start, changed(end, limits=shares, ran=ran)]


ASKS = {"decision": "require_approval", "over": True}


@pytest.mark.parametrize(
    ("first", "second", "problem"),
    [
        ({}, {}, "takes the limit cap to 120, over its 100"),
        ({}, {"amount": "40"}, None),
        ({}, {"key": "other"}, None),
        ({}, {"minutes": 60}, None),
        ({}, {"minutes": -600}, "over its 100"),
        ({"ran": "no"}, {}, None),
        ({"ran": "unknown"}, {}, "over its 100"),
        ({}, {"enforced": False}, None),
        ({}, {"approved": True, **ASKS}, None),
        ({}, ASKS, "over its 100"),
        ({}, {"approved": True, "over": True}, "over its 100"),
        ({}, {"amount": "-60"}, "cannot be added up"),
        ({}, {"amount": "1e999999999"}, "cannot be added up"),
        ({}, {"window": "day", "zone": "../etc"}, "cannot be added up"),
    ],
)
def test_verify_adds_the_totals_up_again(isolated, first, second, problem):
    with closing(Journal("audit.db")) as journal:
        journal.write_blocking(Change([*taking(**first), *taking(**second)]))
    messages = [finding.message for finding in verify_log("audit.db").findings if finding.check != "store"]
    assert [problem in message for message in messages] == [True] * bool(problem)


LIMIT = "default: allow\nlimits:\n  - id: cap\n    tools: pay\n    window: 24h\n    max: 5\n"


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (LIMIT.replace("    max: 5\n", ""), "3: this limit has no max"),
        (LIMIT.replace("max", "maxx"), "6: unknown key 'maxx'. Did you mean max"),
        (LIMIT.replace("5", "20,000"), "6: max is no number. Write plain digits"),
        (LIMIT.replace("5", "20.000"), "6: max 20.000 would be 20"),
        (LIMIT.replace("5", "-5"), "6: max is negative"),
        (LIMIT.replace("5", "1.5"), "6: max must be a whole number"),
        (LIMIT.replace("24h", "24"), "5: window must be day, month, or a length"),
        (LIMIT.replace("24h", "0s"), "5: window must be"),
        (LIMIT + "    zone: Europe/Berlin", "7: zone goes only with window: day or month"),
        (LIMIT.replace("24h", "day") + "    zone: Berlin", "7: 'Berlin' is no time zone"),
        (LIMIT.replace("24h", "day") + "    zone: Europe", "7: 'Europe' is no time zone"),
        (LIMIT + "    sum: amount", "7: sum: unknown variable 'amount'"),
        (LIMIT + "    sum: -1", "7: sum: the amount is negative"),
        (LIMIT + "    per: [identity.usr]", "7: per: unknown field of identity 'usr'. Did you mean user"),
        (LIMIT + "    decision: allow", "7: unknown decision 'allow'"),
        (LIMIT + "    expires: 4h", "7: expires goes only with decision: require_approval"),
        (LIMIT + LIMIT.partition("limits:\n")[2], "7: an earlier limit has the id cap"),
        (LIMIT + "rules: [{id: cap, tools: pay, decision: allow}]", "3: a rule has the id cap"),
        ("default: allow\nlimits: {id: cap}", "2: limits must be a list"),
    ],
)
def test_a_bad_limit_is_refused_with_its_file_line_and_cause(text, error):
    with pytest.raises(PolicyError, match="^policy.yaml:" + error):
        Rules(text, "policy.yaml")


def test_combined_policies_may_share_a_limit_and_not_just_its_id():
    assert len(Judge(combine(Rules(LIMIT), Rules(LIMIT + "# a copy")), 1).limits) == 1
    with pytest.raises(PolicyError, match="different limits with the id cap"):
        Judge(combine(Rules(LIMIT), Rules(LIMIT.replace("5", "6"))), 1)
