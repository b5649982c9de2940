"""Logs and open requests hold digests, so a value keeps the one that the release gave it."""

import dataclasses
import enum
import hashlib
import random
from collections import OrderedDict, deque, namedtuple
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from types import MappingProxyType
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, ConfigDict, RootModel, Secret, SecretBytes, SecretStr

from maf_audit.evidence.digest import canonical


class Colour(enum.Enum):
    RED = "red"
    PAIR = (1, 2.5)
    PRICE = Decimal("1.10")


class Level(enum.IntEnum):
    HIGH = 3


class Text(str):
    pass


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    keys: object
    note: str = "unset"


class Root(RootModel[object]):
    pass


@dataclasses.dataclass
class Point:
    x: object


Pair = namedtuple("Pair", "left right")

SCALARS = [
    *(None, True, False, 0, -7, 2**53 - 1, 2**53, -(2**53), 10**30),
    *(0.0, -0.0, 1.0, 0.1, 1e-7, 1e16, 1e21, float("inf"), float("nan")),
    *("", "a", "Zoë", "\U0001f600", "\ufb33", "\ud800", '"\n\0', "$type"),
]
HASHABLE = [
    *SCALARS,
    *(*Colour, Level.HIGH, Text("a"), b"\xff", Decimal("1.10"), UUID(int=1), Path("/a")),
    *(date(2026, 1, 2), time(9, 30), datetime(2026, 1, 2, tzinfo=UTC), timedelta(hours=1)),
    *(ZoneInfo("UTC"), IPv4Address("127.0.0.1"), SecretStr("a"), SecretBytes(b"a")),
]
KEYS = ["a", "b", "B", "amount", "é", "\U0001f600", "\ufb33", "$type", "\ud800", 1, None, Colour.RED]


def flat(dice):
    return {key: dice.choice(SCALARS) for key in dice.choices(KEYS[:9], [9] * 4 + [1] * 5, k=3)}


def any_value(dice, depth=3):
    def one():
        return any_value(dice, depth - 1)

    def several():
        return [one() for _ in range(dice.randrange(4))]

    def mapping():
        return {dice.choice(KEYS): item for item in several()}

    if depth == 0 or dice.random() < 0.2:
        return dice.choice([*HASHABLE, bytearray(b"a")])
    makers = [
        *(several, lambda: tuple(several()), lambda: deque(several()), lambda: Pair(one(), one())),
        *(mapping, lambda: OrderedDict(mapping()), lambda: MappingProxyType(mapping())),
        *(lambda: set(dice.choices(HASHABLE, k=3)), lambda: frozenset(dice.choices(HASHABLE, k=2))),
        *(lambda: Open(keys=one(), extra=one()), lambda: Root(one()), lambda: Point(one())),
        lambda: Secret[object](one()),
    ]
    return dice.choice(makers)()


@pytest.mark.parametrize(
    ("make", "released"),
    [
        (flat, "2b0d7a0ad821f273b9344b44a2aec7c6ef15b255f423d3b3a1fbf115272f48ca"),
        (
            lambda dice: dice.choices(SCALARS, k=2),
            "fdb83c37144f839b016a9386f5b638550aef9238a232514dea641109e674bcf7",
        ),
        (any_value, "a7dcc9e762f3248d6cef3c4c49f25d00f324cfca3aaaec0b30d8f58d27cb5416"),
    ],
    ids=["flat", "list", "any"],
)
def test_a_thousand_seeded_values_have_the_forms_that_0c9bda8_gave_them(make, released):
    dice = random.Random(18)
    forms = [canonical(dice.choice(["pay", "ü", "\ud800"]), make(dice)) for _ in range(1000)]
    assert hashlib.sha256(b"\n".join(forms)).hexdigest() == released
