"""The policy judges, and the approver sees, the very arguments that the function gets."""

import asyncio
import datetime
import enum
import gc
import ipaddress
import itertools
import json
import os
import time
from collections import deque
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from statistics import median
from typing import Annotated
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from agent_framework import Agent, AgentSession, Content, FunctionTool, tool
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, HttpUrl, Json, SecretStr, create_model

from maf_audit import Decision, Rules
from maf_audit.testing import ScriptedClient, call
from tests.support.bank import raw_call, review_all


class Colour(enum.Enum):
    RED = "red"


class Order(BaseModel):
    colour: Colour


@pytest.fixture(params=["always_require", "policy"])
def bank(request, open_bank):
    """A bank in which `bank.take(**fields)` adds a tool that needs an approval."""
    bank = open_bank(review_all if request.param == "policy" else None)

    def take(**fields):
        mode = "always_require" if request.param == "always_require" else "never_require"
        model = create_model("Input", **fields)
        keep = bank.effects.append
        bank.tools[:] = [
            FunctionTool(name="take", func=lambda **got: keep(got), input_model=model, approval_mode=mode)
        ]

    bank.take = take
    return bank


async def approved_and_run(bank, asked):
    """Returns what the approver saw. The session and the request go through storage."""
    request = Content.from_dict(json.loads(json.dumps((await bank.ask(asked)).to_dict())))
    answer = await bank.approve(request)
    for _ in range(2):
        result = await bank.send(answer, session=bank.saved())
        assert result.user_input_requests == []
    return request.function_call.parse_arguments()


TYPES = [
    (Colour, "red", Colour.RED),
    (Path, "/tmp/x", Path("/tmp/x")),
    (HttpUrl, "https://example.com/", HttpUrl("https://example.com/")),
    (SecretStr, "hunter2", SecretStr("hunter2")),
    (ipaddress.IPv4Address, "127.0.0.1", ipaddress.IPv4Address("127.0.0.1")),
    (Decimal, 12.5, Decimal("12.5")),
    (UUID, str(UUID(int=1)), UUID(int=1)),
    (datetime.timedelta, "PT1H", datetime.timedelta(hours=1)),
    (ZoneInfo, "UTC", ZoneInfo("UTC")),
    (Iterable[int], [1, 2], [1, 2]),
    (bytes, "abc", b"abc"),
    (deque[int], [1, 2], deque([1, 2])),
    (set[Colour], ["red"], {Colour.RED}),
    (dict[Colour, Path], {"red": "x"}, {Colour.RED: Path("x")}),
    (list[Order], [{"colour": "red"}] * 300, [{"colour": Colour.RED}] * 300),
]


async def test_an_approval_runs_once_whatever_the_arguments_types(bank):
    sent = {f"a{n}": each[1] for n, each in enumerate(TYPES)}
    bank.take(**{f"a{n}": (each[0], ...) for n, each in enumerate(TYPES)})
    assert await approved_and_run(bank, call("take", **sent)) == sent
    assert bank.effects == [{f"a{n}": each[2] for n, each in enumerate(TYPES)}]
    assert bank.refusals == ["replayed"]


async def test_the_approver_sees_what_a_validator_makes_of_the_arguments(bank):
    bank.take(
        amount=(Annotated[int, AfterValidator(lambda amount: min(amount, 50))], ...), pin=(SecretStr, ...)
    )
    shown = await approved_and_run(bank, call("take", amount=100, pin="1234", dry_run=True))
    assert shown == {"amount": 50, "pin": "1234"}
    assert bank.effects == [{"amount": 50, "pin": SecretStr("1234")}]


async def test_a_validator_that_converts_is_applied_once(bank):
    bank.take(amount=(Annotated[int, AfterValidator(lambda euros: euros * 100)], ...))
    shown = await approved_and_run(bank, call("take", amount=5))
    mafs_own = bank.tools[0].approval_mode == "always_require"  # a worker without us may resume that one
    assert (shown, bank.effects) == ({"amount": 5 if mafs_own else 500}, [{"amount": 500}])


@pytest.mark.parametrize(
    ("kind", "sent", "runs"),
    [(Json, "[1]", [1]), (Annotated[int, BeforeValidator(lambda text: text.split()[0])], "5 EUR", 5)],
)
async def test_a_validator_that_cannot_take_its_own_output_gets_the_text_again(bank, kind, sent, runs):
    bank.take(value=(kind, ...))
    assert await approved_and_run(bank, call("take", value=sent)) == {"value": sent}
    assert bank.effects == [{"value": runs}]


async def test_a_request_keeps_the_models_own_names_and_form(bank):
    bank.take(source=(str, Field(alias="from")))
    request = await bank.ask(raw_call("c", "take", {"from": "A"}))
    assert request.function_call.arguments == {"from": "A"}
    await bank.send(await bank.approve(request))
    assert bank.effects == [{"source": "A"}]


@pytest.mark.parametrize("nested", [False, True])
async def test_a_validator_that_never_repeats_itself_runs_once_for_the_policy_and_the_tool(open_bank, nested):
    class Ticket(BaseModel):
        number: Annotated[int, AfterValidator(lambda _: next(counter))]

    counter, judged = itertools.count(), []
    bank = open_bank(lambda asked: judged.append(asked.arguments) or Decision.allow())
    draw = FunctionTool(name="draw", func=lambda **got: bank.effects.append(got), input_model=Ticket)

    async def outer() -> None:
        await draw.invoke(number=0)

    bank.tools += [draw, tool(outer)]
    await bank.run(call("outer") if nested else call("draw", number=0))
    assert bank.effects == judged[-1:]


async def test_arguments_that_python_refuses_did_not_run(open_bank):
    bank = open_bank()
    schema = {"type": "object", "properties": {"other": {"type": "integer"}}}
    bank.tools[:] = [
        FunctionTool(name="pay", func=lambda amount: bank.effects.append(amount), input_model=schema)
    ]
    await bank.run(call("pay", other=1))
    assert (bank.one("tool.failed")["ran"], bank.one("tool.failed")["error_type"]) == ("no", "TypeError")


ROWS = 100_000 if os.environ.get("SOAK") else 20_000
PAIRS = 7


class Row(BaseModel):
    name: str
    count: int
    price: float


class RowWithDefaults(Row):
    unit: str = "kg"
    note: str | None = None


async def longest_stall(work):
    """In seconds of this thread's CPU, so that waiting for a core does not count."""
    gc.collect()
    gc.freeze()  # or a full collection would add the time to walk what earlier tests have left
    task, longest = asyncio.ensure_future(work), 0
    while not task.done():
        began = time.thread_time()
        await asyncio.sleep(0.001)
        longest = max(longest, time.thread_time() - began)
    task.result()
    return longest


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False])
@pytest.mark.parametrize(("row", "asks"), [(Row, False), (Row, True), (RowWithDefaults, False)])
async def test_many_rows_stall_the_loop_at_most_three_times_as_long_as_in_maf_alone(open_bank, row, asks):
    def load(rows: list[row]) -> None:
        bank.effects.append(len(rows))

    bank = open_bank(Rules(f"default: {'require_approval' if asks else 'allow'}"))
    bank.tools[:] = [tool(load)]
    asked = call("load", rows=[{"name": f"n{n}", "count": n, "price": n / 4} for n in range(ROWS)])

    async def alone():
        await Agent(ScriptedClient([asked]), tools=bank.tools).run("go", session=AgentSession())

    async def governed():
        bank.session = AgentSession()
        if requests := (await bank.run(asked)).user_input_requests:
            await bank.send(await bank.approve(requests[0]))

    # A shared core's speed can halve from one second to the next, so no single pair decides.
    ratios = [await longest_stall(governed()) / await longest_stall(alone()) for _ in range(PAIRS)]
    assert median(ratios) <= 3, ratios
    assert bank.effects == [ROWS] * 2 * PAIRS
