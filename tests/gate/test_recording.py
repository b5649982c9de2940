"""The arguments that a policy names, and what a run ran on, through MAF's own loop."""

from collections.abc import Callable
from decimal import Decimal
from pathlib import Path

import pytest
from agent_framework import Agent, AgentSession, Content, chat_middleware, tool
from pydantic import BaseModel, PydanticInvalidForJsonSchema, SecretStr

from maf_audit import Decision, Rules, combine
from maf_audit.evidence.facts import python_values
from maf_audit.log.sealed import subject_digest, unseal
from maf_audit.log.store import read_store
from maf_audit.testing import ScriptedClient, call
from tests.support.bank import halve, review_all
from tests.support.stores import records

IBAN = "DE89370400440532013000"
AMOUNT = Rules("default: allow\nrecord: [{tools: '*', clear: [amount]}]")
SEALED_AMOUNT = Rules("default: allow\nrecord: [{tools: '*', sealed: [amount]}]")
CLAIMS = Rules("""
default: allow
record:
  - {tools: pay_claim, clear: [amount, claim, payee.name, pin, note], sealed: [payee.iban]}
""")


class Payee(BaseModel):
    name: str
    iban: str


@tool
def pay_claim(claim: str, amount: Decimal, payee: Payee, pin: SecretStr, note: str = "") -> str:
    return "paid"


def claim(**changes):
    arguments = {
        "claim": "C-17",
        "amount": "12000.10",
        "payee": {"name": "Zoë", "iban": IBAN},
        "pin": "hunter2",
    }
    return call("pay_claim", **arguments | changes)


def evidence(bank, *prefixes):
    """The event of each record of a call, with its values by the names that sealed ones have."""
    bank.evidence.records()  # waits for the writer
    found, keys = [], bank.governance.audit._journal.keys
    with read_store(bank.evidence.log) as store:
        for record in records(bank.evidence.log):
            facts = record.data
            values = {name: each.value for name, each in unseal(keys, store, record).items()}
            for prefix, clear in (("recorded.", facts.recorded), ("asked.", facts.asked)):
                values |= {prefix + name: value for name, value in python_values(clear).items()}
            values |= {name: f"gap: {gap.reason}" for name, gap in facts.gaps.items()}
            if record.event.startswith(prefixes or ("tool.", "approval.")):
                ours = {k: v for k, v in values.items() if k.startswith(("recorded.", "asked."))}
                found.append((record.event, ours))
    return found


def everything_stored(bank):
    files = b"".join(
        path.read_bytes() for path in Path().glob("audit.db*") if path.suffix in (".db", ".db-wal")
    )
    return files + repr([dict(span.attributes) for span in bank.evidence.spans]).encode()


@pytest.fixture(params=[AMOUNT, SEALED_AMOUNT], ids=["clear", "sealed"])
def amount(request):
    return request.param


@pytest.fixture
def streamed():
    """Recording happens below the place where a stream differs."""
    return False


async def test_a_payment_is_recorded_exactly_with_nothing_sealed_or_secret_in_sight(open_bank):
    bank = open_bank(CLAIMS)
    bank.tools.append(pay_claim)
    await bank.run(claim())
    values = {
        "recorded.amount": Decimal("12000.10"),
        "recorded.claim": "C-17",
        "recorded.payee.name": "Zoë",
        "recorded.payee.iban": IBAN,
        "recorded.pin": "gap: secret",
        "recorded.note": "",
    }
    assert evidence(bank) == [("tool.started", values), ("tool.completed", values)]
    [span] = [span for span in bank.evidence.spans if span.name == "allow pay_claim"]
    assert {name: value for name, value in span.attributes.items() if ".argument." in name} == {
        "maf_audit.argument.amount": 12000.1,
        "maf_audit.argument.claim": "C-17",
        "maf_audit.argument.note": "",
        "maf_audit.argument.payee.name": "Zoë",
    }
    bank.governance.close()
    stored = everything_stored(bank)
    assert b'"amount":12000.10,' in stored and IBAN.encode() not in stored and b"hunter2" not in stored


@pytest.mark.parametrize(
    ("made", "amount", "pin"),
    [
        (claim(amount="a lot"), "gap: invalid", "gap: secret"),
        (claim(pin=["hunter2"]), Decimal("12000.10"), "gap: invalid"),
    ],
)
async def test_a_call_that_fails_validation_still_keeps_its_secret(open_bank, made, amount, pin):
    bank = open_bank(CLAIMS)
    bank.tools.append(pay_claim)
    await bank.run(made)
    _, values = evidence(bank)[-1]
    assert [values[f"recorded.{name}"] for name in ("claim", "amount", "pin")] == ["C-17", amount, pin]


async def test_a_tool_that_the_agent_lacks_has_no_types_to_say_what_is_secret(open_bank):
    bank = open_bank(AMOUNT)
    await bank.run(call("pay_twice", amount=5))
    assert evidence(bank) == [("tool.skipped", {"recorded.amount": "gap: unknown_tool"})]


async def test_a_denied_call_is_recorded_through_combine(open_bank, amount):
    bank = open_bank(combine(lambda _: Decision.deny("No"), amount))
    await bank.run(call("pay", amount=5))
    assert evidence(bank) == [("tool.denied", {"recorded.amount": 5})]


async def test_a_transform_records_what_ran_and_what_was_asked_at_each_step_of_its_approval(
    open_bank, amount
):
    bank = open_bank(combine(amount, halve, review_all))
    await bank.send(await bank.approve(await bank.ask(call("pay", amount=80))))
    assert bank.effects == [("pay", 40)]
    steps = ("approval.requested", "approval.granted", "tool.started", "tool.completed")
    assert evidence(bank) == [(step, {"recorded.amount": 40, "asked.amount": 80}) for step in steps]


async def test_a_transform_that_is_only_observed_changes_no_recorded_value(open_bank):
    bank = open_bank(combine(AMOUNT, halve), mode="observe")
    await bank.run(call("pay", amount=80))
    assert evidence(bank)[0] == ("tool.started", {"recorded.amount": 80})


async def test_mafs_own_request_and_the_call_that_it_holds_back_are_recorded_as_validated(open_bank, amount):
    bank = open_bank(amount)
    await bank.ask([call("wire", amount="900"), call("pay", amount=5)])
    assert evidence(bank) == [
        ("approval.requested", {"recorded.amount": 900}),
        ("tool.held", {"recorded.amount": 5}),
    ]


async def test_a_hosted_call_is_recorded_as_the_provider_reports_it(open_bank):
    bank = open_bank(AMOUNT)
    await bank.run(Content.from_mcp_server_tool_call("m1", "charge", arguments='{"amount": 7}'))
    assert evidence(bank) == [("tool.observed", {"recorded.amount": 7})]


@pytest.mark.parametrize("governed", [True, False])
async def test_a_sub_agents_value_is_recorded_and_belongs_to_the_outer_session(open_bank, governed):
    bank = open_bank(SEALED_AMOUNT, inherit=False)
    model, middleware = ScriptedClient([call("pay", amount=3)]), [bank.governance] * governed
    clerk = Agent(client=model, name="clerk", tools=bank.tools[:1], middleware=middleware)

    @tool
    async def delegate() -> str:
        return (await clerk.run("go", session=AgentSession(session_id="inner"))).text

    bank.tools.append(delegate)
    await bank.run(call("delegate"))
    assert ("tool.started" if governed else "tool.observed", {"recorded.amount": 3}) in evidence(bank)
    with read_store(bank.evidence.log) as store:
        [(sessions,)] = store.database.execute("SELECT session_digest FROM maf_audit_sealed")
    assert subject_digest(bank.governance.audit._journal.keys, "session", "session-1") in sessions.split()


async def test_a_run_that_maf_fails_for_a_tool_with_no_schema_is_on_record(open_bank):
    class Job(BaseModel):
        work: Callable[[], None]

    @chat_middleware
    async def send_schemas(context, call_next):  # as a real client does. MAF 1.23 fails no sooner
        for each in context.options["tools"]:
            each.to_json_schema_spec()
        await call_next()

    bank = open_bank()
    bank.tools.append(tool(lambda work: None, name="run_job", schema=Job))
    with pytest.raises(PydanticInvalidForJsonSchema):
        await bank.run(middleware=[send_schemas])
    assert bank.one("run.finished")["status"] == "failed"


async def test_entries_that_add_up_to_too_many_names_leave_gaps(open_bank):
    many = Rules(
        f"default: allow\nrecord: [{{tools: pay, clear: [{', '.join(f'a{n}' for n in range(32))}]}}]"
    )
    bank = open_bank(combine(many, AMOUNT))
    await bank.run(call("pay", amount=5))
    assert evidence(bank)[0][1]["recorded.amount"] == "gap: too_many"


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_run_records_what_it_ran_on_and_each_change_shows_alone(open_bank):
    bank = open_bank()
    bank.model.model = "model-1"

    async def setup(instructions="Be careful with money", **options):
        await bank.run(agent=bank.agent(instructions=instructions), **options)
        start, end = bank.data("run.")[-2:]
        assert start["setup"] == end["setup"]
        return end["setup"]

    def changed(now):
        return [name for name in first if now[name] != first[name]]

    first = await setup()
    assert (list(first), first["model"]) == (["model", "instructions", "tools"], "model-1")
    bank.tools.reverse()
    assert changed(await setup()) == []
    assert changed(await setup("Be generous")) == ["instructions"]
    assert changed(await setup(options={"instructions": "Today is a holiday"})) == ["instructions"]
    assert changed(await setup(options={"model": "model-2"})) == ["model"]
    assert changed(await setup(tools=[pay_claim])) == ["tools"]
    assert changed(await setup(tools=[{"type": "web_search"}])) == ["tools"]
    bank.tools[0].description = "Now with no limit"
    assert changed(await setup()) == ["tools"]
    assert bank.evidence.spans[0].attributes["maf_audit.run.tools"] == first["tools"]

    other_log = open_bank(audit="other.db")
    await other_log.run(agent=other_log.agent(instructions="Be careful with money"))
    assert other_log.one("run.finished")["setup"]["instructions"] != first["instructions"]


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_end_of_a_run_says_what_middleware_gave_the_model_instead(open_bank):
    @chat_middleware
    async def reroute(context, call_next):
        context.options = {**context.options, "model": "cheaper"}
        await call_next()

    bank = open_bank()
    await bank.run(agent=bank.agent(after=[reroute], default_options={"model": "model-1"}))
    assert [data["setup"]["model"] for data in bank.data("run.")] == ["model-1", "cheaper"]
