"""Up to a stated limit a call runs, at a cost in proportion. Past it, it is refused and recorded."""

import json
import sys
import uuid
from contextlib import suppress

import pytest
from agent_framework import AgentSession, Content

from maf_audit import Decision
from maf_audit.evidence.digest import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.record import MAX_RECORD_BYTES
from maf_audit.evidence.site import untraced
from maf_audit.log.change import Change
from maf_audit.log.journal import MAX_BACKLOG
from tests.faults.ledger import check_promises, orders
from tests.faults.shop import Shop, refused
from tests.support.stores import write_lock

LOG = "audit.db"


def nested(depth):
    return "[" * depth + "0" + "]" * depth


def values(count):
    return json.dumps([0] * count)


def text(length):
    return json.dumps("x" * length)


def rows(count):
    return json.dumps([{"id": number, "price": number / 8, "note": "é\n"} for number in range(count)])


async def charge(shop, details):
    order = uuid.uuid4().hex
    arguments = f'{{"order": "{order}", "details": {details}}}'
    agent = shop.agent(Content.from_function_call("call_1", "charge", arguments=arguments))
    await agent.run("Charge it", session=AgentSession(session_id=order))
    return order


# The arguments' own object is one level, and holds two values and 44 characters beside the details.
@pytest.mark.parametrize(
    ("make", "most", "gap"),
    [
        (nested, MAX_DEPTH - 1, "arguments_too_deep"),
        (text, MAX_CHARACTERS - 44, "arguments_too_large"),
        (values, MAX_VALUES - 2, "arguments_too_large"),
    ],
)
async def test_arguments_run_at_the_limit_and_are_denied_past_it(make, most, gap):
    with Shop(LOG) as shop:
        within, past = await charge(shop, make(most)), await charge(shop, make(most + 1))
    assert orders("charge") == {within: 1}
    [denial] = [record for record in check_promises(LOG) if record.event == "tool.denied"]
    assert (denial.session_id, denial.data.decision.source) == (past, "limit")
    assert denial.data.gaps["input_identity"].reason == gap


@pytest.mark.parametrize("depth", [300, 600, 100_000])
async def test_nesting_that_would_exhaust_the_stack_is_recorded_and_not_run(depth):
    with Shop(LOG) as shop, suppress(RecursionError):  # MAF's own, before any middleware sees the call
        await charge(shop, nested(depth))
    assert not orders("charge")
    _, refusal, end = check_promises(LOG)
    assert (refusal.event, end.data.status) in (("tool.denied", "completed"), ("tool.skipped", "failed"))
    assert refusal.data.tool == "charge"


@pytest.mark.parametrize(("make", "size"), [(nested, 9), (values, 300), (rows, 100)])
async def test_a_run_costs_in_proportion_to_its_arguments(make, size):
    async def steps(details):
        """Function calls, which unlike time do not depend on the machine's load."""
        counted = []
        sys.setprofile(lambda *_: counted.append(None))
        try:
            await charge(shop, details)
        finally:
            sys.setprofile(None)
        return len(counted)

    with Shop(LOG) as shop:
        await charge(shop, "0")
        base, small, large = [await steps(details) for details in ("0", make(size), make(10 * size))]
    assert orders("charge").total() == 4
    assert large - base < 15 * (small - base)


async def test_a_policy_cannot_make_its_denial_too_large_to_record():
    huge = "x" * MAX_RECORD_BYTES
    with Shop(LOG, policy=lambda call: Decision.deny(huge, rule=huge)) as shop:
        await charge(shop, "0")
    [denial] = [record for record in check_promises(LOG) if record.event == "tool.denied"]
    assert {"reason", "rule"} <= set(denial.data.gaps)


async def test_a_full_queue_refuses_runs_at_once_and_records_how_many():
    with Shop(LOG, timeout=60) as shop:
        order = await shop.ask()
        filler = untraced("app.note", Facts(gaps={}))
        with write_lock(LOG):
            shop.audit._journal.queue(Change([filler]))
            for _ in range(MAX_BACKLOG - 1):
                shop.audit._journal.queue(Change())
            runs = shop.sell(), shop.sell(stream=True), shop.resume(order)
            await refused(*runs, match="100,000 records are already waiting")
        shop.audit.checkpoint()
        await shop.resume(order)
    assert (orders("refund"), orders("charge")) == ({order: 1}, {})
    log = check_promises(LOG)
    assert filler in log
    assert [record.data.count for record in log if record.event == "log.overflowed"] == [3]
