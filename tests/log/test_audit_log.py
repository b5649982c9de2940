"""An application's own records."""

import enum
import json
import math
from datetime import date
from decimal import Decimal
from functools import reduce

import msgspec
import pytest

from maf_audit import AuditError, AuditLog
from maf_audit.evidence.identity import fingerprint
from maf_audit.log.store import read_store
from tests.support.stores import bodies, verified

Event = enum.Enum("Event", {"SHIPPED": "order.shipped"}, type=str)


def nested(depth):
    return reduce(lambda inner, _: {"k": inner}, range(depth), 0)


def test_a_record_is_durable_when_log_returns(any_store):
    data = {"order": 7, "note": "a\nb\x00é", "tool": 3, "on": date(2026, 1, 2), "sum": Decimal("1.10")}
    with AuditLog(any_store) as log:
        record_id = log.log(Event.SHIPPED, data=data, session_id="s-1", trace_id="ab" * 16)
        [stored] = map(json.loads, bodies(any_store))
    assert [stored[field] for field in ("id", "event", "session_id")] == [record_id, "order.shipped", "s-1"]
    assert stored["trace_id"] == "ab" * 16
    assert stored["data"] == data | {"on": "2026-01-02", "sum": "1.10"}
    assert verified(any_store).signed == 1


def test_an_invalid_session_id_is_a_gap_that_can_be_looked_up(any_store):
    with AuditLog(any_store) as log:
        log.log("order.shipped", data={"tool": 3}, session_id="séance")
    [stored] = map(json.loads, bodies(any_store))
    assert stored["session_id"] is None
    assert stored["data"]["gaps"]["session_id"]["reason"] == "not_printable_ascii"
    with read_store(any_store) as store:
        assert list(store.rows("session_id")) == [(0, "sha256:" + fingerprint("séance"))]
    verified(any_store)


def test_data_at_the_limits_is_stored_and_verifies(any_store):
    with AuditLog(any_store) as log:
        log.log("deep", data=nested(100))
        log.log("large", data={"text": "x" * 1_040_000})
    assert verified(any_store).signed == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"event": "tool.started"}, "not starting with"),
        ({"event": "approval.granted"}, "not starting with"),
        ({"event": ""}, "1 to 256"),
        ({"event": "a\nb"}, "1 to 256"),
        ({"event": None}, "1 to 256"),
        ({"trace_id": "0" * 32}, "trace_id"),
        ({"trace_id": "AB" * 16}, "trace_id"),
        ({"data": {"gaps": 1}}, "gaps"),
        ({"data": {"x": [(math.nan,)]}}, "NaN"),
        ({"data": {"x": object()}}, "unsupported"),
        ({"data": {"x": msgspec.Raw(b'1},"event":"tool.started","data":{"x":1')}}, "unsupported"),
        ({"data": {"x": "\ud800"}}, "surrogates"),
        ({"data": nested(101)}, "over 100 levels"),
        ({"data": nested(100_000)}, "over 100 levels"),
        ({"data": {"x": "x" * 2**20}}, "the limit is 1,048,576"),
    ],
)
def test_a_bad_call_is_refused_and_the_log_goes_on(isolated, arguments, message):
    with AuditLog() as log:
        with pytest.raises((ValueError, TypeError), match=message):
            log.log(**{"event": "order.shipped"} | arguments)
        log.log("next")
    assert verified(None).records == 1


@pytest.mark.parametrize("setting", ["timeout", "checkpoint_interval"])
@pytest.mark.parametrize("seconds", [0, -1, math.nan, math.inf])
def test_a_wait_must_be_bounded(isolated, setting, seconds):
    with pytest.raises(ValueError, match="above zero"):
        AuditLog(**{setting: seconds})


def test_a_closed_log_says_so(isolated):
    log = AuditLog()
    log.close(), log.close()
    with pytest.raises(AuditError, match="is closed"):
        log.log("late")
