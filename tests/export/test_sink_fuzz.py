"""Seeded damage to a real Collector's sink file: no reader crashes on it, and none takes it for the log."""

import gzip
import json
import random

import pytest

from tests.export.logs import reconcile
from tests.faults import SEED, rounds
from tests.support.cli import maf_audit

NUMBERS = [-1, 0, 3, 99, 2**62, 2**63, 10**30]
TEXTS = ["", "\x00", "\x1b[2J", "\ud800", "é", "{}", '{"a":' * 5000, "0001-01-01", "9999-12-31T23:59:59Z"]
ANY_JSON = [None, True, 1.5, [], [None], {}, *NUMBERS, *TEXTS]
ANY_VALUE = [
    *({"intValue": str(number)} for number in NUMBERS),
    *({"stringValue": text} for text in TEXTS),
    *({}, None, {"boolValue": True}, {"bytesValue": "/w=="}, {"doubleValue": 1}, {"arrayValue": {}}),
]


def splice(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        junk = rng.choice([b"", b"7", b"\n", b'"', b"\\", b"\xff", b"\\ud800", b"[" * 5000, rng.randbytes(8)])
        data[at : at + rng.choice([0, 1, 1, 50, 2000])] = junk
    return bytes(data)


def slots(node):
    """Every place in a JSON value, as its container and key."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from slots(node[key])


def replace_one(rng, node):
    container, key = rng.choice(list(slots(node)))
    if rng.random() < 0.2:
        del container[key]
    else:
        container[key] = rng.choice(ANY_JSON)


def attributes(requests):
    return [node for node, key in slots(requests) if key == "key"]


def in_json(change):
    def mutate(rng, lines):
        requests = [json.loads(line) for line in lines]
        change(rng, requests)
        return "\n".join(map(json.dumps, requests)).encode()

    return mutate


def change_an_attribute(rng, requests):
    rng.choice(attributes(requests))["value"] = rng.choice(ANY_VALUE)


def change_a_record(rng, requests):
    value = rng.choice([pair["value"] for pair in attributes(requests) if pair["key"].endswith(".body")])
    record = json.loads(value["stringValue"])
    replace_one(rng, record)
    value["stringValue"] = json.dumps(record)


MUTATIONS = {
    "bytes": lambda rng, lines: splice(rng, b"".join(lines)),
    "gzip": lambda rng, lines: splice(rng, gzip.compress(b"".join(lines), mtime=0)),
    "structure": in_json(replace_one),
    "attribute": in_json(change_an_attribute),
    "record": in_json(change_a_record),
}


@pytest.fixture(scope="module")
def trust(sample, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trust")
    for name in ("checkpoint", "key"):
        (folder / name).write_text(maf_audit(name, "--log", sample.log).out, encoding="utf-8")
    return "--checkpoint", folder / "checkpoint", "--key", folder / "key"


@pytest.mark.parametrize("kind", MUTATIONS)
def test_no_damage_crashes_a_reader_or_passes_for_the_log(sample, trust, tmp_path, kind):
    file, noticed = tmp_path / "audit.jsonl", 0
    file.write_bytes(b"".join(sample.lines))
    assert maf_audit("verify", "--log", file, *trust).code == 0
    views = [("list",), ("explain", "call_1"), *(("export", "--format", f) for f in ("csv", "cloudevents"))]

    for number in range(count := rounds(20, 1000)):
        rng = random.Random(seed := f"{SEED} {kind} {number}")
        file.write_bytes(MUTATIONS[kind](rng, sample.lines))

        exported, verdict = maf_audit("export", "--log", file), maf_audit("verify", "--log", file, *trust)
        view, found = maf_audit(*rng.choice(views), "--log", file), reconcile(sample.log, file)

        if found["ok"] or verdict.code == 0:
            assert exported.out == sample.export, seed
        assert "\x1b" not in verdict.out + verdict.err + exported.err + view.err, seed
        noticed += not found["ok"]
    assert noticed > count / 4
