import dataclasses
import threading
from collections import UserDict, deque, namedtuple
from types import MappingProxyType

import pytest
from pydantic import BaseModel, ConfigDict, RootModel, Secret

from maf_audit.evidence.copies import detach
from maf_audit.evidence.digest import canonical


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")
    keys: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Slots:
    held: object


@dataclasses.dataclass
class Node:
    links: list


Pair = namedtuple("Pair", "left right")


def test_a_detached_copy_does_not_follow_the_original():
    original = {"to": [{"name": "a"}], "tags": {"x"}, "pair": ([1],), "data": bytearray(b"a")}
    copy = detach(original)
    original["to"][0]["name"] = "b"
    original["tags"].add("y")
    original["pair"][0].append(2)
    original["data"].clear()
    assert copy == {"to": [{"name": "a"}], "tags": {"x"}, "pair": ([1],), "data": b"a"}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda held: deque([held], maxlen=3),
        lambda held: Pair(held, 0),
        lambda held: UserDict(held=held),
        lambda held: Frozen(keys=held),
        lambda held: Frozen(extra=held),
        RootModel[object],
        Secret[object],
        Slots,
    ],
)
def test_whatever_a_digest_looks_into_is_copied_and_keeps_its_type(wrap):
    held = [1, 2]
    original = wrap(held)
    form, copy = canonical("t", original), detach(original)
    held.pop()
    assert canonical("t", original) != form
    assert (type(copy), canonical("t", copy)) == (type(original), form)


def test_a_container_that_cannot_copy_itself_becomes_a_plain_one():
    held = [1]
    copy = detach(MappingProxyType({"held": held}))
    held.pop()
    assert copy == {"held": [1]}


def test_what_is_no_data_is_left_alone():
    lock, rows = threading.Lock(), iter([1])
    assert detach([Node([lock, rows])])[0].links == [lock, rows]
    assert list(rows) == [1]


def test_models_may_name_each_other():
    node = Node([])
    node.links.append(node)
    copy = detach(node)
    assert copy.links[0] is copy is not node
