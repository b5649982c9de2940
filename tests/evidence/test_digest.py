import dataclasses
import hashlib
import json
import os
import subprocess
import sys
from collections import deque
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest
import rfc8785
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, RootModel, SecretStr

from maf_audit.evidence.digest import (
    MAX_CHARACTERS,
    MAX_DEPTH,
    MAX_VALUES,
    Undigestible,
    canonical,
    digest,
)
from tests.evidence.strategies import json_values, seeded


def meaning(value):
    """What a JSON value says, in a form that compares exactly."""
    if isinstance(value, dict):
        return "object", frozenset((key, meaning(item)) for key, item in value.items())
    if isinstance(value, list):
        return "array", tuple(map(meaning, value))
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    return type(value).__name__, repr(value)


def read_back(value):
    """The inverse of normalising JSON, written from the format's description."""
    if isinstance(value, list):
        return [read_back(item) for item in value]
    if type(value) is int and abs(value) >= 2**53:
        return float(value)
    if not isinstance(value, dict):
        return value
    if "$type" not in value:
        return {key: read_back(item) for key, item in value.items()}
    return {
        "int": lambda text: int(text, 16),
        "float": float,
        "text": lambda text: bytes.fromhex(text).decode("utf-8", "surrogatepass"),
        "map": lambda pairs: dict(read_back(pairs)),
    }[value["$type"]](value["value"])


def nested(depth, wrap):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


def steps(arguments):
    """The calls that a digest takes: a measure of cost that does not depend on the machine's load."""
    count = 0

    def tick(*_):
        nonlocal count
        count += 1

    sys.setprofile(tick)
    try:
        canonical("t", arguments)
    except Undigestible as refusal:
        return count, refusal.code
    finally:
        sys.setprofile(None)
    return count, None


def test_a_digest_is_sha256_of_the_salt_and_the_rfc_8785_form():
    action = canonical("pay", {"to": "Zoë", "amount": 1e21, "at": [1.50, None]})
    assert action == '{"arguments":{"amount":1e+21,"at":[1.5,null],"to":"Zoë"},"tool":"pay"}'.encode()
    assert digest(b"salt", action) == "sha256:" + hashlib.sha256(b"salt" + action).hexdigest()


@seeded
@given(json_values)
@example({"\U0001f600": 1, "\ufb33": 2, "a": 3, "": 4})  # UTF-16 order is not the order of code points
@example("".join(map(chr, [*range(0x100), 0x2028, 0x2029, 0xFEFF, 0xFFFF])))
@example([-0.0, 1.0, 1e-7, 1e-6, 1e16, 1e21, 5e-324])
def test_the_form_is_what_the_rfc_8785_library_writes(value):
    form = canonical("t", value)
    assert form == rfc8785.dumps(json.loads(form, parse_int=float))


@seeded
@given(json_values)
def test_any_json_can_be_read_back_from_its_form_so_no_two_values_share_one(value):
    assert meaning(read_back(json.loads(canonical("t", value))["arguments"])) == meaning(value)


@seeded
@given(json_values)
def test_arguments_that_imitate_the_form_of_others_do_not_share_it(value):
    imitation = json.loads(canonical("t", value))["arguments"]
    if canonical("t", imitation) == canonical("t", value):
        assert meaning(imitation) == meaning(value)


@seeded
@given(st.dictionaries(st.sampled_from(["a", "b", "$type", "\ud800", 1]), json_values, min_size=2))
def test_the_order_of_keys_does_not_matter(value):
    assert canonical("t", value) == canonical("t", dict(reversed(value.items())))


class Lookup(BaseModel):
    model_config = ConfigDict(extra="allow")
    keys: list[str]


class Accounts(RootModel[list[str]]):
    def __iter__(self):
        return iter(self.root)


class Login(BaseModel):
    password: SecretStr


@dataclasses.dataclass
class Point:
    x: object


def test_values_that_the_framework_coerces_all_differ():
    noon = datetime(2026, 1, 2, 12, tzinfo=UTC)
    values = [
        *(None, False, 0, "0", "", [], {}, set(), b"", b"0", {1: 0}, {"1": 0}, {1}, [1], {"1"}),
        *(date(2026, 1, 2), "2026-01-02", noon, noon.replace(tzinfo=None), noon.replace(microsecond=1)),
        *(noon.replace(tzinfo=timezone(timedelta(hours=1))), timedelta(1), timedelta(1, 0, 1)),
        *(Decimal("0.1"), Decimal("0.10000000000000000001"), 0.1, "0.1", UUID(int=1), UUID(int=2)),
        *(Path("a"), "a", Point(1), Point(2), {"x": 1}, Point(float("nan")), Point(None)),
        *(Login(password="a"), Login(password="b"), deque([SecretStr("a")]), deque([SecretStr("b")])),
        *(Lookup(keys=["a"]), Lookup(keys=["b"]), Lookup(keys=["a"], extra=1)),
        *(Accounts(["ab"]), Accounts(["ab", "ab"]), Accounts(["abc"])),
    ]
    assert len({canonical("t", value) for value in values}) == len(values)


@seeded
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False) | st.floats(-1e17, 1e17)))
@example([0.0, -0.0, 1e-4, 1e-5, 1e-7, 100.0, 2.0**53, 9999999999999998.0, 1e16, 1e21, -0.1, 5e-324])
def test_floats_are_written_as_the_rfc_8785_library_writes_them(floats):
    assert canonical("t", floats) == rfc8785.dumps({"tool": "t", "arguments": floats})


def test_a_set_has_the_same_form_in_every_process():
    code = "from maf_audit.evidence.digest import *; print(canonical('t', set('abcdefgh')))"
    forms = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(forms) == 1


@pytest.mark.parametrize("value", [object(), Point, print, iter(["the secret"])], ids=type)
def test_a_value_with_no_stable_form_is_refused_unread(value):
    with pytest.raises(Undigestible) as refusal:
        canonical("t", {"the secret": value})
    assert refusal.value.code == "arguments_unsupported"
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"k": x}, lambda x: {"$type": x}])
def test_nesting_is_digested_up_to_the_limit_and_refused_past_it(wrap):
    assert steps(nested(MAX_DEPTH, wrap))[1] is None
    assert steps(nested(MAX_DEPTH + 1, wrap))[1] == "arguments_too_deep"


def test_a_cycle_is_refused():
    cycle = []
    cycle.append(cycle)
    assert steps(cycle)[1] == "arguments_too_deep"


@pytest.mark.parametrize(
    "make",
    [
        lambda: [0] * (MAX_VALUES + 1),
        lambda: dict.fromkeys(range(MAX_VALUES + 1)),
        lambda: "x" * (MAX_CHARACTERS + 1),
        lambda: {"x" * (MAX_CHARACTERS + 1): 0},
        lambda: b"x" * (MAX_CHARACTERS + 1),
        lambda: ["x" * 2**20] * 17,
    ],
)
def test_arguments_past_a_limit_are_refused_without_being_walked(make):
    count, refusal = steps(make())
    assert refusal == "arguments_too_large"
    assert count < 500


def test_a_small_structure_that_expands_enormously_is_refused():
    with pytest.raises(Undigestible, match="over 500,000 values"):
        canonical("t", nested(50, lambda x: [x] * 1000))


def test_text_at_the_limit_is_digested():
    assert len(canonical("t", "x" * MAX_CHARACTERS)) > MAX_CHARACTERS


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [{"id": i, "note": "é\n"} for i in range(10 * n)],
        lambda n: {"$type": 0} | {str(i): i for i in range(10 * n)},
        lambda n: set(range(10 * n)),
        lambda n: nested(n, lambda x: {"$type": x, "k": [1, 2]}),
    ],
)
def test_cost_grows_in_proportion(make):
    (small, _), (large, refusal) = steps(make(9)), steps(make(90))
    assert refusal is None
    assert large < 11 * small
