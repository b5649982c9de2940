"""However a run ends, its records and spans are closed."""

import asyncio
import gc
import time
from contextlib import suppress

import pytest
from agent_framework import Content, MiddlewareTermination, agent_middleware, function_middleware, tool
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from maf_audit import AuditError, AuditLog, Decision, Governance
from maf_audit.evidence.record import encode
from maf_audit.testing import call
from tests.support.stores import records, write_lock

STREAMED = pytest.mark.parametrize("streamed", [True])


def status(bank):
    assert "run" in [span.name for span in bank.evidence.spans]
    return bank.one("run.finished")["status"]


async def test_when_a_run_returns_its_records_are_durable(open_bank):
    bank = open_bank()
    await bank.run(call("pay", amount=5))
    assert records("audit.db")[-1].event == "run.finished"


async def test_a_tool_finds_its_start_record_in_the_log(open_bank):
    bank = open_bank()
    bank.tools.append(tool(lambda: bank.effects.append(records("audit.db")[-1].event), name="look"))
    await bank.run(call("look"))
    assert bank.effects == ["tool.started"]


async def test_a_model_error_fails_the_run(open_bank):
    bank = open_bank()
    with pytest.raises(ConnectionError):
        await bank.run(call("pay", amount=5), ConnectionError("down"))
    assert records("audit.db")[-1].data.error_type == "ConnectionError"
    assert status(bank) == "failed"


async def test_later_middleware_may_end_the_run(open_bank):
    @agent_middleware
    async def stop(context, call_next):
        await call_next()
        raise MiddlewareTermination

    bank = open_bank()
    await bank.run(call("pay", amount=5), agent=bank.agent(after=[stop]))
    assert (status(bank), bank.events()) == ("completed", ["tool.started", "tool.completed"])


async def begun(bank):
    """A stream that has yielded a call, which has not run yet."""
    bank.model.turns.append([call("pay", amount=5), "more"])
    stream = bank.agent().run("go", stream=True)
    await anext(stream)
    return stream


@STREAMED
async def test_a_closed_stream_records_the_call_that_it_cut_off(open_bank):
    bank = open_bank()
    await (await begun(bank)).close()
    assert (status(bank), bank.one("tool.skipped")["reason"], bank.effects) == (
        "closed",
        "not_dispatched",
        [],
    )


@STREAMED
async def test_an_abandoned_stream_ends_when_it_is_collected(open_bank):
    bank = open_bank()
    await begun(bank)
    for _ in range(3):
        gc.collect()
        await asyncio.sleep(0)
    assert status(bank) == "abandoned"


@STREAMED
def test_a_stream_may_outlive_its_loop(open_bank):
    bank = open_bank()
    asyncio.run(begun(bank))
    gc.collect()
    assert status(bank) == "abandoned"


@STREAMED
async def test_close_ends_a_stream_that_is_still_held_and_it_runs_no_more_tools(open_bank):
    bank = open_bank()
    stream = await begun(bank)
    bank.governance.close()
    assert status(bank) == "abandoned"
    with pytest.raises(AuditError, match="closed"):
        await stream.get_final_response()
    assert bank.effects == []


@STREAMED
async def test_a_request_is_durable_before_the_stream_yields_it(open_bank):
    bank = open_bank()
    bank.model.turns.append(call("wire", amount=5))
    async for update in bank.agent().run("go", stream=True, session=bank.session):
        if update.user_input_requests:
            break
    assert records("audit.db")[-1].event == "approval.requested"


@function_middleware
async def swallow(context, call_next):
    with suppress(Exception):
        await call_next()


@pytest.fixture
def impatient(open_bank):
    """A bank whose log gives up after 0.3 s."""
    bank = open_bank()
    with AuditLog("audit.db", timeout=0.3) as log, Governance(audit=log) as bank.governance:
        yield bank


@pytest.mark.parametrize("others", [[], [swallow]])
async def test_no_tool_runs_without_its_start_record(impatient, others):
    with write_lock("audit.db"), pytest.raises(AuditError, match=r"within 0\.3 s.*No tool ran") as raised:
        await impatient.run([call("pay", amount=5), call("pay", amount=6)], middleware=others)
    assert (impatient.effects, raised.value.tool_ran) == ([], False)
    impatient.governance.audit._journal._timeout = 10
    impatient.governance.close()
    assert [end["reason"] for end in impatient.data("tool.")] == ["audit_failure"] * 2
    assert impatient.one("run.finished")["status"] == "failed"


async def test_an_audit_fault_after_a_tool_says_that_it_ran(impatient):
    lock = write_lock("audit.db")

    @tool
    async def seize() -> None:
        lock.__enter__()

    impatient.tools.append(seize)
    with pytest.raises(AuditError, match="may have run") as raised:
        await impatient.run(call("seize"))
    lock.__exit__(None, None, None)
    impatient.governance.audit._journal._timeout = 10
    assert raised.value.tool_ran


@pytest.mark.parametrize("beside", [[], [call("pay", amount=5)], [call("wire", amount=5)]])
async def test_an_audit_fault_after_a_providers_tool_says_that_it_ran(impatient, beside):
    sent = Content.from_mcp_server_tool_call("mcp_1", "send_mail", server_name="mail", arguments="{}")
    with write_lock("audit.db"), pytest.raises(AuditError, match="may have run") as raised:
        await impatient.run([sent, *beside])
    impatient.governance.audit._journal._timeout = 10
    assert (impatient.effects, raised.value.tool_ran) == ([], True)


@pytest.mark.parametrize(("name", "event"), [("no_such_tool", "tool.skipped"), ("pay", "tool.denied")])
async def test_a_record_that_cannot_be_stored_fails_the_run(open_bank, monkeypatch, name, event):
    def refusing(record):
        if record.event == event:
            raise ValueError("too large")
        return encode(record)

    bank = open_bank(lambda _: Decision.deny("no"))
    monkeypatch.setattr("maf_audit.log.transaction.encode", refusing)
    with pytest.raises(AuditError, match=f"{event} record cannot be stored: too large"):
        await bank.run(call(name, amount=5))


class Spans(SpanProcessor):
    def __init__(self):
        self.open = set()

    def on_start(self, span, parent_context=None):
        self.open.add(span.context.span_id)

    def on_end(self, span):
        self.open.remove(span.context.span_id)


@pytest.mark.parametrize("while_", ["judging a call", "judging the input", "writing"])
async def test_a_cancelled_run_returns_at_once_and_ends_every_span(open_bank, while_):
    class Thinks:
        async def __call__(self, _):
            await asyncio.sleep(9 if while_ == "judging a call" else 0)
            return Decision.allow()

        async def judge_input(self, _):
            await asyncio.sleep(9 if while_ == "judging the input" else 0)
            return Decision.allow()

    bank, provider = open_bank(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(spans := Spans())
    with (
        Governance(Thinks(), "audit.db", tracer_provider=provider) as bank.governance,
        write_lock("audit.db"),
    ):
        began = time.monotonic()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(bank.run(call("pay", amount=5)), 0.2)
        assert (time.monotonic() - began < 3, spans.open) == (True, set())
    skipped = ["tool.skipped"] * (while_ != "judging the input")
    assert bank.events("run.", "tool.") == ["run.started", *skipped, "run.finished"]
    assert (bank.effects, bank.one("run.finished")["status"]) == ([], "cancelled")


async def test_a_sampler_that_drops_our_spans_draws_one_warning(open_bank, caplog):
    bank = open_bank()
    with Governance(None, "audit.db", tracer_provider=TracerProvider(ALWAYS_OFF)) as bank.governance:
        await bank.run(call("pay", amount=5), call("pay", amount=6))
    assert (caplog.text.count("A sampler is dropping"), len(bank.data("tool.completed"))) == (1, 2)
