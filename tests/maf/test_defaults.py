"""Rules, approvers, limits and records see the defaults with which a tool will run."""

import dataclasses
import itertools
import json
import threading
from collections import deque
from collections.abc import Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID, uuid4

import pytest
from agent_framework import Content, FunctionTool, function_middleware, tool
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, RootModel, SecretStr, create_model
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from maf_audit import Decision, Rules, combine
from maf_audit.evidence.walk import LeftToTool
from maf_audit.maf.arguments import ToolParameters
from maf_audit.testing import call
from tests.support.bank import review_all

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.json_schema.PydanticJsonSchemaWarning")

Cents = Annotated[int, AfterValidator(lambda euros: euros * 100)]
UNKNOWN = LeftToTool.TEXT


def denying(condition, more=""):
    return Rules(
        f"default: allow\nrules: [{{id: no, tools: '*', when: '{condition}', decision: deny}}]\n{more}"
    )


def taking(bank, model=None, mode="never_require", **fields):
    """Give `bank` one tool, `take`, whose effect is what it is sent."""
    model = model or create_model("Input", **fields)
    keep = bank.effects.append
    bank.tools[:] = [
        FunctionTool(name="take", func=lambda **got: keep(got), input_model=model, approval_mode=mode)
    ]


def seen(model, **sent):
    """What a policy would see, with a default that is not known as its placeholder."""
    arguments = ToolParameters(FunctionTool(name="t", func=lambda **_: None, input_model=model)).validate(
        sent
    )
    assert arguments.error is None
    plain = lambda value: list(value) if isinstance(value, deque) else repr(value)  # noqa: E731
    return json.loads(json.dumps(arguments.final, default=plain))


class Fee(BaseModel):
    amount: int = 9000


@dataclasses.dataclass
class Parcel:
    fee: Fee
    weight: int = 2


class Typed(TypedDict):
    fee: Fee


class Named(NamedTuple):
    fee: Fee


class Tree(BaseModel):
    amount: SkipJsonSchema[int] = 9000
    branches: list["Tree"] = Field(default_factory=list)


class Card(BaseModel):
    kind: Literal["card"]
    fee: int = 1


class Wire(BaseModel):
    kind: Literal["wire"]
    fee: int = 2


class Checked(BaseModel):
    model_config = ConfigDict(validate_default=True)
    cents: Cents = 5
    tree: Tree = {"amount": "1"}


FEE = {"amount": 9000}


@pytest.mark.parametrize(
    ("kind", "sent", "expected"),
    [
        (Fee, {}, FEE),
        (Fee, {"amount": 1}, {"amount": 1}),
        (Fee | None, {}, FEE),
        (Fee | None, None, None),
        (Fee | list[Fee] | str, [{}], [FEE]),
        (Annotated[Fee, AfterValidator(lambda fee: fee)], {}, FEE),
        (dict[str, list[Fee]], {"a": [{}, {"amount": 1}]}, {"a": [FEE, {"amount": 1}]}),
        (tuple[int, Fee], [1, {}], [1, FEE]),
        (tuple[Fee, ...], [{}, {}], [FEE, FEE]),
        (Sequence[Fee], [{}], [FEE]),
        (deque[Fee], [{}], [FEE]),
        (RootModel[list[Fee]], [{}], [FEE]),
        (Parcel, {"fee": {}}, {"fee": FEE, "weight": 2}),
        (Typed, {"fee": {}}, {"fee": FEE}),
        (Named, [{}], [FEE]),
        (Tree, {"branches": [{}]}, FEE | {"branches": [FEE | {"branches": []}]}),
        (Checked, {}, {"cents": 500, "tree": {"amount": 1, "branches": []}}),
        (Card | Wire, {"kind": "wire"}, {"kind": "wire", "fee": 2}),
        (Annotated[Card | Wire, Field(discriminator="kind")], {"kind": "card"}, {"kind": "card", "fee": 1}),
        (Fee | dict[str, Any], {}, {"amount": UNKNOWN}),
    ],
)
def test_a_models_defaults_are_seen_at_any_depth(kind, sent, expected):
    assert seen(create_model("Input", x=(kind, ...)), x=sent) == {"x": expected}


def test_a_factory_may_read_the_other_fields_or_fail():
    model = create_model(
        "Input", net=(int, ...), gross=(int, Field(default_factory=lambda fields: fields["net"] * 2))
    )
    assert seen(model, net=4) == {"net": 4, "gross": 8}
    once = iter([1])
    assert seen(create_model("Input", x=(int, Field(default_factory=lambda: next(once))))) == {"x": UNKNOWN}


FEE_SCHEMA = {"type": "object", "properties": {"amount": {"type": "integer", "default": 9000}}}


@pytest.mark.parametrize(
    ("schema", "sent", "expected"),
    [
        (FEE_SCHEMA, {"x": {}}, FEE),
        ({"$ref": "#/$defs/a~1b"}, {"x": {}}, FEE),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}], "default": {}}, {}, FEE),
        ({"anyOf": [FEE_SCHEMA, {"type": "null"}]}, {"x": {}}, FEE),
        ({"oneOf": [FEE_SCHEMA, {"type": "object", "required": ["iban"]}]}, {"x": {}}, FEE),
        ({"oneOf": [FEE_SCHEMA, {"type": "object"}]}, {"x": {}}, {"amount": UNKNOWN}),
        ({"items": FEE_SCHEMA}, {"x": [{}]}, [FEE]),
        ({"items": [True, FEE_SCHEMA]}, {"x": [{}, {}, {}]}, [{}, FEE, {}]),
        ({"additionalProperties": FEE_SCHEMA}, {"x": {"a": {}}}, {"a": FEE}),
        ({"$ref": "#", "default": {}}, {}, {}),
        ({"anyOf": [{"$ref": "#/properties/x"}]}, {"x": {}}, {}),
        ({"$ref": "#/nowhere", "properties": 1, "anyOf": 1, "allOf": [None]}, {"x": {}}, {}),
    ],
)
def test_a_schemas_defaults_are_seen_at_any_depth(schema, sent, expected):
    whole = {"type": "object", "properties": {"x": schema}, "$defs": {"a/b": FEE_SCHEMA}}
    assert seen(whole, **sent) == {"x": expected}


async def test_a_rule_and_the_record_see_a_functions_default(open_bank):
    bank = open_bank(
        denying("has(arguments.amount) && arguments.amount > 100", "record: [{tools: pay, clear: amount}]")
    )

    def pay(amount: int = 9000) -> None:
        bank.effects.append(amount)

    bank.tools[:] = [tool(pay)]
    await bank.run(call("pay"), call("pay", amount=5))
    assert bank.effects == [5]
    assert bank.one("tool.denied")["recorded"] == {"amount": 9000}


async def test_a_limit_counts_a_default_under_the_same_key_as_the_value_sent(open_bank):
    limit = "{id: cap, tools: pay, sum: arguments.amount, per: arguments.currency, window: 1d, max: 100}"
    bank = open_bank(Rules(f"default: allow\nlimits: [{limit}]"))

    def pay(amount: Decimal = Decimal(60), currency: str = "EUR") -> None:
        bank.effects.append((amount, currency))

    bank.tools[:] = [tool(pay)]
    await bank.run(call("pay"), call("pay", currency="EUR"), call("pay", currency="USD"))
    assert bank.effects == [(60, "EUR"), (60, "USD")]


@pytest.mark.parametrize("model", [Fee, FEE_SCHEMA])
async def test_the_functions_own_default_is_judged_and_its_other_parameters_are_not(open_bank, model):
    judged = []
    bank = open_bank(lambda asked: judged.append(asked.arguments) or Decision.allow())

    def pay(amount=7, token="hunter2"):
        bank.effects.append({"amount": amount})

    bank.tools[:] = [FunctionTool(name="pay", func=pay, input_model=model)]
    await bank.run(call("pay"))
    assert judged == bank.effects == [{"amount": 7}]


async def test_a_field_in_the_signature_runs_as_the_value_that_was_judged(open_bank):
    judged, counter = [], itertools.count()
    bank = open_bank(lambda asked: judged.append(asked.arguments) or Decision.allow())

    def pay(amount: int = Field(5), key: int = Field(default_factory=lambda: next(counter))) -> None:
        bank.effects.append({"amount": amount, "key": key})

    bank.tools[:] = [tool(pay)]
    await bank.run(call("pay"))
    assert judged == bank.effects
    assert judged[0]["amount"] == 5


class Patch(BaseModel):
    name: str = ""
    active: bool = True
    tags: list[str] = Field(default_factory=list)


def renaming(asked):
    return Decision.transform({**asked.arguments, "row": 2})


SETTING = "default: deny\nrules: [{id: a, tools: take, decision: transform, set: {row: '2'}}]"


@pytest.mark.parametrize(
    "policy", [renaming, Rules(SETTING), combine(renaming, denying("arguments.row > 2"))]
)
async def test_a_transform_does_not_send_the_defaults_that_it_leaves_alone(open_bank, policy):
    bank = open_bank(policy)
    taking(bank, row=(int, ...), patch=(Patch, ...), limit=(int, None), lock=(Any, LeftToTool))
    await bank.run(call("take", row=1, patch={"name": "a"}))
    assert bank.effects == [{"row": 2, "patch": {"name": "a"}}]


@pytest.mark.parametrize("default", [object(), threading.Lock(), iter([1]), [print]], ids=type)
async def test_a_default_with_no_digest_breaks_no_call_and_is_not_absent(open_bank, default):
    def pay(amount: int, client: Any = None) -> None:
        bank.effects.append(client)

    made = tool(pay)
    pay.__defaults__ = (default,)  # pydantic could not copy each of them
    rules = "default: allow\nrecord: [{tools: pay, clear: client}]\nrules:\n"
    rules += "- {id: a, tools: pay, when: 'arguments.amount == 1 && size(arguments) == 2', decision: allow}\n"
    rules += "- {id: b, tools: pay, when: 'has(arguments.client.admin)', decision: deny}"
    bank = open_bank(Rules(rules))
    bank.tools[:] = [made]
    await bank.run(call("pay", amount=1), call("pay", amount=2))
    assert bank.effects == [default]
    assert bank.one("tool.started")["gaps"]["recorded.client"] == {"reason": "unsupported"}
    assert bank.one("tool.denied")["decision"]["source"] == "policy_error"


class Line(BaseModel):
    discount: int | None = None


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("has(arguments.ticket)", False),
        ('"ticket" in arguments', False),
        ('has(arguments.ticket) && arguments.ticket != "T-1"', False),
        ('arguments.?ticket.orValue("") == ""', True),
        ("arguments.lines.exists(line, has(line.discount) && line.discount > 5)", False),
        ("arguments.ticket == null", True),
        ("has(arguments.ticket) && arguments.ticket == null", True),
        ("has(arguments.sent)", True),
    ],
)
async def test_a_default_of_none_is_null_but_passes_no_test_for_being_there(open_bank, condition, holds):
    bank = open_bank(denying(condition))
    taking(bank, lines=(list[Line], ...), ticket=(str | None, None), sent=(str | None, None))
    await bank.run(call("take", lines=[{}], sent=None))
    decision = bank.one("tool.denied" if holds else "tool.started")["decision"]
    assert decision["source"] == "policy"


@pytest.fixture(params=["always_require", "never_require"])
def mode(request):
    """With `never_require`, it is the policy that asks."""
    return request.param


@pytest.fixture
def bank(open_bank, mode):
    return open_bank(review_all if mode == "never_require" else None, inbox=True)


async def approved(bank, asked):
    """What the request and the inbox showed of a call that was then approved, and ran once."""
    request = Content.from_dict(json.loads(json.dumps((await bank.ask(asked)).to_dict())))
    listed = await bank.governance.request(request.id)
    answer = await bank.approve(request)
    for _ in range(2):
        assert (await bank.send(answer, session=bank.saved())).user_input_requests == []
    assert (len(bank.effects), bank.refusals) == (1, ["replayed"])
    identities = [each["correlation"] for each in bank.data("approval.requested", "tool.started")]
    assert identities[0]["enforced_identity"] == identities[1]["enforced_identity"]
    return request.function_call.parse_arguments(), listed.arguments


async def test_an_approver_sees_a_functions_defaults(bank, mode):
    def pay(to: str, amount: int = 9000, memo: str | None = None) -> None:
        bank.effects.append((to, amount, memo))

    bank.tools[:] = [tool(pay, approval_mode=mode)]
    shown = {"to": "a", "amount": 9000, "memo": None}
    assert await approved(bank, call("pay", to="a")) == (shown, shown)
    assert bank.effects == [("a", 9000, None)]


async def test_an_approver_sees_nested_defaults_and_the_tool_is_still_not_sent_them(bank, mode):
    taking(bank, mode=mode, patch=(Patch, Field(alias="with")))
    shown = {"with": {"name": "a", "active": True, "tags": []}}
    assert await approved(bank, call("take", **{"with": {"name": "a"}})) == (shown, shown)
    assert bank.effects == [{"patch": {"name": "a"}}]


async def test_middleware_that_rewrites_an_approved_call_does_not_have_its_defaults_sent(open_bank):
    @function_middleware
    async def second_row(context, call_next):
        context.arguments["row"] += 0 if context.metadata.get("approval_response") else 1
        context.arguments["ignored"] = True
        await call_next()

    bank = open_bank(review_all)
    taking(bank, row=(int, ...), patch=(Patch, ...))
    agent = bank.agent(after=[second_row])
    request = await bank.ask(call("take", row=1, patch={"name": "a"}), agent=agent)
    await bank.send(await bank.approve(request), agent=agent)
    assert bank.effects == [{"row": 2, "patch": {"name": "a"}}]


async def test_a_default_that_is_a_model_reaches_the_function_as_that_model(bank, mode):
    usual = Fee()

    def pay(fee: Fee = usual) -> None:
        bank.effects.append(fee)

    bank.tools[:] = [tool(pay, approval_mode=mode)]
    assert await approved(bank, call("pay")) == ({"fee": FEE}, {"fee": FEE})
    assert bank.effects[0] is usual


class Keyed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    key: UUID = Field(default_factory=uuid4, alias="Key")
    retries: int = 3


@dataclasses.dataclass
class Stamped:
    key: UUID = dataclasses.field(default_factory=uuid4)


@pytest.mark.parametrize("amount", [int, Cents])
async def test_what_a_factory_made_for_the_approver_is_what_runs(bank, mode, amount):
    taking(bank, mode=mode, amount=(amount, ...), keyed=(list[Keyed], ...), stamped=(Stamped, ...))
    _, listed = await approved(bank, call("take", amount=5, keyed=[{}], stamped={}))
    assert bank.effects == [
        {
            "amount": listed["amount"],
            "keyed": [{"key": UUID(listed["keyed"][0]["Key"])}],
            "stamped": {"key": UUID(listed["stamped"]["key"])},
        }
    ]


async def test_a_default_that_a_request_cannot_hold_is_named_and_the_call_runs(bank, mode):
    unset, sentinel, secret = None, object(), SecretStr("hunter2")

    def pay(amount: int = 9000, limit: int = unset, client: Any = sentinel, pin: SecretStr = secret) -> None:
        bank.effects.append((amount, limit, client, pin))

    bank.tools[:] = [tool(pay, approval_mode=mode)]
    shown, listed = await approved(bank, call("pay"))
    assert shown == {"amount": 9000}
    assert listed == {"amount": 9000, "limit": None, "client": UNKNOWN, "pin": "<a secret>"}
    assert bank.effects == [(9000, None, sentinel, secret)]
    assert "hunter2" not in json.dumps(bank.session.to_dict())


async def test_the_inbox_shows_what_a_validator_makes_of_an_amount(bank, mode):
    taking(bank, mode=mode, amount=(Cents, ...))
    _, listed = await approved(bank, call("take", amount=50))
    assert [listed] == bank.effects == [{"amount": 5000}]


async def test_a_default_that_has_changed_since_the_approval_is_asked_about_again(bank, mode):
    def with_default(default):
        def pay(fee: Fee = default) -> None:
            bank.effects.append(fee)

        bank.tools[:] = [tool(pay, approval_mode=mode)]

    with_default(Fee(amount=1))
    answer = await bank.approve(await bank.ask(call("pay")))
    with_default(Fee(amount=2))
    [again] = (await bank.send(answer)).user_input_requests
    assert (again.function_call.parse_arguments(), bank.effects) == ({"fee": {"amount": 2}}, [])
