"""A policy that changes under a running agent: by `use`, by its file, or after a trial as a shadow."""

import asyncio
import gc
import json
import multiprocessing
import threading
import time
from contextlib import closing
from pathlib import Path

import apsw
import pydantic
import pytest
from agent_framework import tool
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from maf_audit import Decision, PolicyError, Rules, ToolCall, combine
from maf_audit.testing import call
from tests.support.cli import maf_audit

OPEN = "default: allow\n"
SHUT = "default: allow\nrules:\n- id: no-pay\n  tools: pay\n  decision: deny\n"
NEVER = 3600
"""An interval for tests that poll by hand."""


@pytest.fixture
def streamed():
    return False


@pytest.fixture
def file(isolated):
    (path := Path("policy.yaml").absolute()).write_text(OPEN)
    return path


def settle(watched):
    watched.poll()
    watched.poll()


def outcome(policy):
    return policy(ToolCall(tool="pay", arguments={})).outcome


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def points(reader, name):
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return next(metric.data.data_points for metric in scope.metrics if metric.name == name)


async def test_use_takes_effect_within_a_run_and_its_text_precedes_its_first_decision(open_bank):
    reader, finished = InMemoryMetricReader(), []

    def first(_):
        return Decision.allow()

    first.run_finished = finished.append
    bank = open_bank(first, meter_provider=MeterProvider([reader], shutdown_on_exit=False))

    @tool
    async def tighten() -> str:
        bank.governance.use(Rules(SHUT))
        return "done"

    bank.tools.append(tighten)
    await bank.run(call("pay", amount=1), call("tighten"), call("pay", amount=2))
    assert bank.effects == [("pay", 1)]
    assert bank.events("policy.", "tool.denied") == ["policy.loaded", "tool.denied"]
    assert bank.one("policy.loaded")["policy"]["text"] == SHUT
    assert bank.one("tool.denied")["decision"]["policy_version"] == Rules(SHUT).version
    assert "no-pay" in {
        p.attributes.get("maf_audit.decision.rule") for p in points(reader, "maf_audit.decisions")
    }
    assert len(finished) == 1


@pytest.mark.parametrize("bad", [None, "policy.yaml"])
async def test_use_refuses_what_is_no_policy_and_keeps_the_old(open_bank, bad):
    bank = open_bank(Rules(SHUT))
    with pytest.raises(TypeError):
        bank.governance.use(bad)
    await bank.run(call("pay", amount=1))
    assert bank.effects == []


@pytest.mark.parametrize("wrap", [lambda each: each, lambda each: combine(lambda _: Decision.allow(), each)])
async def test_a_watched_file_is_followed_and_a_broken_one_refused_once(open_bank, file, wrap):
    reader, watched = InMemoryMetricReader(), Rules.watch(file, interval=NEVER)
    bank = open_bank(wrap(watched), meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    assert [point.value for point in points(reader, "maf_audit.policy.refusals")] == [0]
    await bank.run(call("pay", amount=1))
    file.write_text(SHUT + "- {id: no-input, stage: input, when: input == 'x', decision: deny}\n")
    settle(watched)
    await bank.run(message="x")
    file.write_text("defualt: allow\n")
    settle(watched)
    settle(watched)
    await bank.run(call("pay", amount=2))
    assert bank.effects == [("pay", 1)]
    assert bank.events("policy.", "run.denied") == [*["policy.loaded"] * 2, "run.denied", "policy.refused"]
    assert f"{file}:1: unknown key 'defualt'" in bank.one("policy.refused")["reason"]
    assert "policy.refused" in [span.name for span in bank.evidence.spans]
    assert [point.value for point in points(reader, "maf_audit.policy.refusals")] == [1]
    told = maf_audit("explain", bank.evidence.records("policy.refused")[0]["id"], "--log", "audit.db").out
    assert "the last good policy stayed in force" in told

    file.write_text(OPEN)
    settle(watched)
    await bank.run(call("pay", amount=3))
    assert bank.effects[1:] == [("pay", 3)]


async def test_a_file_that_was_replaced_by_use_has_no_more_say(open_bank, file):
    watched = Rules.watch(file, interval=NEVER)
    bank = open_bank(watched)
    bank.governance.use(Rules(SHUT))
    for text in ("broken\n", OPEN + "# again\n"):
        file.write_text(text)
        settle(watched)
    await bank.run(call("pay", amount=1))
    assert (bank.effects, bank.events("policy.refused")) == ([], [])


async def test_a_total_outlives_a_reload_and_a_limit_that_clashes_with_another_member_is_refused(
    open_bank, file
):
    limit = "default: allow\nlimits:\n- {{id: {}, tools: pay, window: 1h, max: {}}}\n".format
    file.write_text(limit("mine", 1))
    watched = Rules.watch(file, interval=NEVER)
    bank = open_bank(combine(watched, Rules(limit("theirs", 9))))
    for text in (limit("mine", 2), limit("theirs", 5)):
        await bank.run(call("pay", amount=1))
        file.write_text(text)
        settle(watched)
    await bank.run(call("pay", amount=1))
    assert (len(bank.effects), bank.one("tool.denied")["decision"]["rule"]) == (2, "mine")
    assert "different limits with the id theirs" in bank.one("policy.refused")["reason"]


async def test_use_does_not_wait_for_a_log_that_is_locked(open_bank):
    bank = open_bank(Rules(OPEN))
    with closing(apsw.Connection("audit.db")) as other:
        other.set_busy_timeout(10_000)
        other.execute("BEGIN IMMEDIATE")
        bank.governance.use(Rules(SHUT))
    await bank.run(call("pay", amount=1))
    assert bank.events("policy.", "tool.") == ["policy.loaded", "policy.loaded", "tool.denied"]


def test_no_beginning_of_a_file_is_loaded_if_the_policy_in_force_has_an_end_mark(file):
    file.write_text(SHUT + "...\n")
    watched, new = Rules.watch(file, interval=NEVER), SHUT.replace("no-pay", "never") + "...\n"
    for size in range(len(new) - 1):
        file.write_text(new[:size])
        settle(watched)
        assert watched.refusal and watched.current.text == SHUT + "...\n"
    file.write_text(new)
    settle(watched)
    assert (watched.refusal, watched.current.text) == (None, new)


def test_without_the_mark_a_file_that_still_grows_or_stops_within_a_line_is_not_loaded(file):
    file.write_text(SHUT)
    watched = Rules.watch(file, interval=NEVER)
    for text in (OPEN, OPEN + "# more\n", OPEN.strip(), OPEN.strip()):
        file.write_text(text)
        watched.poll()
        assert outcome(watched) == "deny"
    assert f"{file}:1: the file may be cut short" in watched.refusal
    file.unlink()
    settle(watched)
    assert outcome(watched) == "deny" and "cannot read" in watched.refusal
    with pytest.raises(PolicyError, match="cannot read"):
        Rules.watch(file)


def test_the_symlink_swap_of_kubernetes_is_followed_until_nobody_needs_the_rules(isolated):
    for folder, text in (("..1", OPEN), ("..2", SHUT)):
        Path(folder).mkdir()
        Path(folder, "policy.yaml").write_text(text)
    Path("..data").symlink_to("..1")
    Path("policy.yaml").symlink_to("..data/policy.yaml")
    before = set(threading.enumerate())
    held = [Rules.watch("policy.yaml", interval=0.01)]
    [thread] = set(threading.enumerate()) - before
    Path("..data_tmp").symlink_to("..2")
    Path("..data_tmp").replace("..data")
    wait_until(lambda: outcome(held[0]) == "deny")
    held.clear()
    gc.collect()
    wait_until(lambda: not thread.is_alive())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_goes_on_watching(file):
    watched = Rules.watch(file, interval=0.01)

    def worker():
        file.write_text(SHUT)
        wait_until(lambda: outcome(watched) == "deny")

    child = multiprocessing.get_context("fork").Process(target=worker)
    child.start()
    child.join()
    assert child.exitcode == 0


# A shadow.

NEXT = Rules(
    "default: allow\nrules:\n"
    "- {id: rude, stage: input, when: input == 'rude', decision: deny}\n"
    "- {id: second, tools: pay, when: counters.calls == 1, decision: transform, set: {amount: 0}}\n"
    "- {id: big, tools: pay, when: arguments.amount > 100, decision: deny}\n"
)


async def test_a_shadow_is_recorded_and_its_differences_are_listed_by_rule(open_bank):
    bank = open_bank(Rules(OPEN), shadow=NEXT)
    await bank.run(*(call("pay", amount=amount) for amount in (1, 2, 300, 400)), message="rude")
    assert [amount for _, amount in bank.effects] == [1, 2, 300, 400]
    assert bank.data("tool.started")[2]["shadow"] == {
        "outcome": "deny",
        "enforced": False,
        "transformed": False,
        "source": "policy",
        "rule": "big",
        "reason": "Denied by rule big",
        "policy_version": NEXT.version,
    }
    assert [each["policy"]["text"] for each in bank.data("policy.loaded")] == [OPEN, NEXT.text]
    assert "big" in [span.attributes.get("maf_audit.shadow.rule") for span in bank.evidence.spans]

    listed = maf_audit("policy", "shadow", "--log", "audit.db", "--json").out
    rows = [json.loads(line) for line in listed.splitlines()]
    assert [(row["count"], row["rule"], row["shadow_rule"], row["shadow_decision"]) for row in rows] == [
        (2, "default", "big", "deny"),
        (1, None, "rude", "deny"),
        (1, "default", "second", "transform"),
    ]
    assert maf_audit("policy", "shadow", "--log", "audit.db").out.endswith("differ in 4 of 5 decisions.\n")
    told = maf_audit("explain", rows[0]["latest"], "--log", "audit.db").out
    assert "the shadow policy would have denied it under rule big" in told
    assert maf_audit("policy", "shadow", "--log", "audit.db", "--until", "2020-01-01").code == 1


def meddles(question):
    question.arguments["amount"] = 999
    raise SystemExit


class BreaksLater:
    broken = False

    @property
    def version(self):
        return 1 / 0 if self.broken else "1"

    def __call__(self, _):
        self.broken = True
        return Decision.allow()


async def hangs(_):
    await asyncio.sleep(60)


@pytest.mark.parametrize(
    "shadow", [meddles, hangs, BreaksLater(), lambda _: Decision.transform({"a": object()})]
)
async def test_a_shadow_can_neither_change_a_call_nor_hold_it_up(open_bank, shadow):
    bank = open_bank(Rules(OPEN), shadow=shadow, policy_timeout=60)
    async with asyncio.timeout(10):
        await bank.run(call("pay", amount=1), call("pay", amount=2))
    assert bank.effects == [("pay", 1), ("pay", 2)]
    assert [each["shadow"]["source"] for each in bank.data("tool.started")] == ["policy_error"] * 2


async def test_a_shadow_that_hangs_holds_only_so_many_threads(open_bank, monkeypatch):
    monkeypatch.setattr("maf_audit.gate.shadow._THREADS", threading.Semaphore(1))
    asked, release = [], threading.Event()
    bank = open_bank(lambda _: Decision.allow(), shadow=lambda each: (asked.append(each), release.wait(60)))
    await bank.run(*(call("pay", amount=amount) for amount in range(3)))
    release.set()
    wait_until(lambda: asked)
    assert (len(bank.effects), len(asked)) == (3, 1)


# Several policies, and a tool's validators.


@pytest.mark.parametrize(("written", "paid"), [(4, [400]), (6, [])])
@pytest.mark.parametrize("function", [False, True])
async def test_other_members_judge_what_validators_make_of_a_transform(open_bank, written, paid, function):
    class InCents(pydantic.BaseModel):
        amount: int

        @pydantic.field_validator("amount")
        @classmethod
        def in_cents(cls, amount):
            return amount * 100

    got = []

    @tool(schema=InCents)
    def charge(amount: int) -> str:
        got.append(amount)
        return "charged"

    rule = "default: allow\nrules:\n- {{id: a, tools: charge, {}}}"
    cap = Rules(rule.format("when: arguments.amount > 500, decision: deny"))
    change = Rules(rule.format(f"decision: transform, set: {{amount: {written}}}"))
    bank = open_bank(combine((lambda each: cap(each)) if function else cap, change))
    bank.tools.append(charge)
    await bank.run(call("charge", amount=1))
    assert got == paid
