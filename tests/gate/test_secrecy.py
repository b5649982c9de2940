"""Payloads reach none of our output, and IDs reach no metric label."""

import asyncio
import logging
from pathlib import Path

import pytest
from agent_framework import AgentSession, tool
from opentelemetry import baggage, context
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from maf_audit import Decision
from maf_audit.testing import call
from tests.support.bank import raw_call

SECRET = "hunter2-4111111111111111"


@pytest.fixture
def reader():
    return InMemoryMetricReader()


@pytest.fixture
def meters(reader):
    return MeterProvider([reader], shutdown_on_exit=False)


def points(reader):
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return {
        (metric.name, frozenset(point.attributes.items())): point
        for metric in scope.metrics
        for point in metric.data.data_points
    }


def leaky_policy(question):
    note = question.arguments["note"]
    if note.startswith("crash"):
        raise ValueError(note)
    return {
        "deny": Decision.deny(f"I don't like {note}"),
        "ask": Decision.require_approval(f"Look at {note}"),
        "change": Decision.transform({"note": f"changed {SECRET}"}),
    }.get(note.split()[0], Decision.allow())


async def test_a_planted_secret_appears_nowhere(open_bank, meters, reader, caplog):
    @tool
    def send(note: str) -> str:
        bank.effects.append(note.split()[0])
        if note.startswith("raise"):
            raise RuntimeError(note)
        return note

    def resolver(_):
        return {"tenant": "acme", SECRET: SECRET}

    caplog.set_level(logging.DEBUG, "maf_audit")
    bank = open_bank(leaky_policy, meter_provider=meters, resolver=resolver)
    bank.tools.append(send)
    turns = [call("send", note=f"{how} {SECRET}") for how in ("echo", "raise", "deny", "crash", "change")]
    turns += [
        call("send", wrong=SECRET),
        call("missing", note=SECRET),
        [SECRET, call("send", note=f"ask {SECRET}")],
    ]
    token = context.attach(baggage.set_baggage("card", SECRET))
    request = await bank.ask(*turns, message=SECRET, function_invocation_kwargs={"card": SECRET})
    bank.model.turns.append(ConnectionError(SECRET))
    with pytest.raises(ConnectionError):
        await bank.send(await bank.approve(request))
    context.detach(token)
    bank.governance.close()
    assert bank.effects == ["echo", "raise", "changed", "ask"]

    output = {path.name: path.read_bytes().decode("latin-1") for path in Path().rglob("*") if path.is_file()}
    output["spans"] = "".join(span.to_json() for span in bank.evidence.spans)
    output["metrics"] = reader.get_metrics_data().to_json()
    output["logging"] = "".join(
        caplog.handler.format(each) for each in caplog.records if each.name == "maf_audit"
    )
    assert all(output[name] for name in ("audit.db", "spans", "metrics", "logging"))
    assert [name for name, text in output.items() if SECRET in text] == []


@pytest.mark.parametrize("streamed", [False])
@pytest.mark.slow
async def test_ten_thousand_ids_and_invented_names_add_no_series(open_bank, meters, reader):
    async def policy(question):
        return Decision.deny("no", rule=f"rule-{question.call_id}")

    bank = open_bank(policy, meter_provider=meters)

    async def run(n):
        session = AgentSession(session_id=f"session-{n}")
        with bank.governance.scope(tenant=f"tenant-{n}"):
            await bank.run([raw_call(f"{n}-{i}") for i in range(50)], session=session)
            await bank.run([raw_call(f"{n}-x{i}", f"invented_{n}_{i}") for i in range(50)], session=session)

    await run(0)
    before = points(reader).keys()
    for n in range(1, 100):
        await run(n)
    after = points(reader)
    assert after.keys() == before
    assert sum(point.value for (name, _), point in after.items() if name == "maf_audit.decisions") == 5000
    assert len({data["correlation"]["call_id"] for data in bank.data("tool.")}) == 10_000
    assert {span.name for span in bank.evidence.spans} == {"run", "deny pay", "tool.skipped"}


async def test_the_metrics_count_what_the_log_says(open_bank, meters, reader):
    async def slow(question):
        await asyncio.sleep(0.02)
        return Decision.allow()

    bank = open_bank(slow, meter_provider=meters)
    await bank.run(raw_call("x" * 300))
    await bank.send(await bank.approve(await bank.ask(call("wire", amount=1))))
    found = {}
    for (name, labels), point in points(reader).items():
        found.setdefault(name.removeprefix("maf_audit."), []).append((dict(labels), point))
    decided = [
        (labels["gen_ai.tool.name"], labels["maf_audit.decision.outcome"], point.value)
        for labels, point in found["decisions"]
    ]
    assert sorted(decided) == sorted((*decision, 1) for decision in bank.evidence.decisions)
    assert [(labels, point.value) for labels, point in found["gaps"]] == [({"maf_audit.gap": "call_id"}, 1)]
    [(_, policy_time)], [(_, waits)], [(_, writes)] = (
        found[name] for name in ("policy.duration", "approval.wait", "audit.write.duration")
    )
    assert (policy_time.count, waits.count) == (2, 1)
    assert policy_time.min >= 0.019 and writes.count >= 2
