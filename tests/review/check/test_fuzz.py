"""Damaged files: each is refused with a message, fails, or still says exactly what the clean one said."""

import json
import os
import random

import pytest

from maf_audit import MafAuditError
from maf_audit.review.verify import verify_log
from tests.review.tell.test_disclosure import ASKED, call_with, disclose
from tests.support.records import calls, dated, days_ago

ROUNDS = 20_000 if os.environ.get("SOAK") else 400
PIECES = [
    *(bytes([byte]) for byte in b'\0\n\r\x1b\xff "\\+=-0[]{}:,'),
    *(b"\n\n", b"\\n", b"\\ud800", b"\xed\xa0\x80", b"\xef\xbb\xbf", b"\x1f\x8b", "— ".encode()),
    *(b"null", b"1e999", b"9" * 5000, b"[" * 5000, b'{"pruned":"' + b"A" * 43 + b'="}\n'),
]
VALUES = [None, True, -1, 2**70, 0.5, "", "\ud800", "A" * 44, [], [[]], [[9, 2]], {}, {"a": None}]


def damaged_bytes(rng, data):
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        start, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 1, 1, 1, 4, 45, len(data)])
        piece = rng.choice([b"", rng.randbytes(1), rng.choice(PIECES), data[other : other + 45]])
        data = data[:start] + piece + data[end:]
    return data


def damaged_value(rng, value):
    """Still JSON, so the damage gets past the parser."""
    if isinstance(value, dict | list) and value and rng.random() < 0.95:
        value = value.copy()
        place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[place] = damaged_value(rng, value[place])
        return value
    if isinstance(value, str) and rng.random() < 0.6:
        return damaged_bytes(rng, value.encode()).decode(errors="replace")
    return rng.choice(VALUES)


def damaged_json(rng, data):
    return json.dumps(damaged_value(rng, json.loads(data)), separators=(",", ":")).encode()


def damaged_line(rng, data):
    lines = data.splitlines()
    place = rng.randrange(len(lines))
    lines[place] = damaged_json(rng, lines[place])
    return b"\n".join(lines)


@pytest.fixture
def files(sqlite_log):
    sqlite_log.add(dated(300, calls(1)) + call_with(sqlite_log, ASKED, call_id="wanted").approved())
    assert sqlite_log.run("prune", "--before", days_ago(200), "--actor", "ops").code == 0
    assert sqlite_log.run("key", "rotate", "--actor", "ops").code == 0
    _, checkpoint, _, key = sqlite_log.pin()
    proof = disclose(sqlite_log, ASKED, "wanted")
    return {"checkpoint": checkpoint, "key": key, "export": sqlite_log.export(), "proof": proof}


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((name, damaged_bytes) for name in ("checkpoint", "key", "export", "proof")),
        ("export", damaged_line),
        ("proof", damaged_json),
    ],
)
def test_no_damage_crashes_a_reader_or_changes_what_is_vouched_for(files, name, damage):
    def vouched():
        log = files["proof" if name == "proof" else "export"]
        try:
            result = verify_log(log, checkpoints=str(files["checkpoint"]), key=files["key"])
        except MafAuditError:
            return None
        json.dumps(result.as_json())
        return result if result.ok else None

    rng, data, clean = random.Random(os.environ.get("SEED", "0")), files[name].read_bytes(), vouched()
    assert clean.verdict == "verified"
    caught = 0
    for _ in range(ROUNDS):
        files[name].write_bytes(damage(rng, data))
        if (result := vouched()) is None:
            caught += 1
        elif clean.proof:
            assert result.proof.records == clean.proof.records
            assert result.proof.disclosed in (clean.proof.disclosed, None)
        else:
            assert result == clean
    assert caught > 0.8 * ROUNDS
