"""The JSON Schema says of a policy what the loader says, as far as a schema can."""

import copy
import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from maf_audit import PolicyError, Rules
from maf_audit.policy.yaml_reader import Document
from tests.support.cli import maf_audit

TERMS = {
    "approvers": {"role": "manager", "count": 2, "not_requester": True, "passkey": False},
    "expires": "4h",
}
ASKS = {"decision": "require_approval", "reason": "Large", **TERMS}
CAP = {"id": "a", "tools": "pay", "sum": "arguments.amount", "per": ["identity.user"], "max": 99.5}
SAMPLES = [
    {"default": "allow"},
    {"rules": [{"id": "a", "stage": "tool", "tools": ["pay", "get_*"], "when": True, **ASKS}]},
    {"rules": [{"id": "a", "tools": "pay", "decision": "transform", "set": {"limit": 50}}]},
    {"rules": [{"id": "a", "stage": "input", "decision": "deny"}]},
    {
        "limits": [
            {**CAP, "window": "day", "zone": "Europe/Berlin", "decision": "require_approval", "expires": "4h"}
        ]
    },
    {"limits": [{"id": "a", "tools": "pay", "window": "24h", "max": 1}]},
    {"record": [{"tools": "pay", "clear": ["amount"], "sealed": "payee.iban"}]},
    {"rules": [{"id": "a", "stage": "result", "tools": "*", "decision": "transform", "redact": ["[0-9]+"]}]},
    {"remember": [{"id": "a", "stage": "tool", "tools": "pay", "when": True, "values": "result"}]},
    {"remember": [{"id": "a", "stage": "input", "values": "user_message"}]},
    {"record": [{"tools": "pay", "reason": "clear"}]},
    {"record": [{"tools": "*", "sealed": "*", "facts": ["*"]}]},
]
SHAPES = ["", 1, [], {}]
LOOKALIKES = {
    str: ["a, b", "!a", "default", "transform", "require_approval", "input", "2w", "0h"],
    int: [0, 1.5, 21],
    float: [-1],
    bool: [True, False],
    list: ["a"],
    dict: [[{"role": "a"}]],
}
NO_SCHEMA_CAN_TELL = ("when:", "sum:", "per:", "values:", "set.", "is no time zone")
"""The beginnings of the loader's messages on CEL, and its message on the machine's zones."""


@pytest.fixture(scope="module")
def schema():
    return json.loads(maf_audit("policy", "schema").out)


def edits(value):
    """`value` with one part left out, replaced or added."""
    places = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for place in places:
        for new in (*SHAPES, *LOOKALIKES[type(value[place])], *edits(value[place])):
            (changed := copy.copy(value))[place] = new
            yield changed
        del (changed := copy.copy(value))[place]
        yield changed
    if isinstance(value, dict):
        for key, new in {"other": 1, "tools": "pay", "set": {"a": 1}, "zone": "UTC", **TERMS}.items():
            yield value | {key: new}


def test_it_is_a_valid_schema_that_takes_the_example(schema):
    jsonschema.Draft202012Validator.check_schema(schema)
    jsonschema.validate(
        yaml.safe_load((Path(__file__).parents[2] / "examples/policy.yaml").read_text()), schema
    )


def test_it_has_the_keys_and_the_choices_that_the_loader_has(schema, monkeypatch):
    asked = {"mapping": set(), "choice": set()}

    def spy(method):
        real = getattr(Document, method)

        def spying(self, node, what, known=None):
            asked[method].add(frozenset(known or ()))
            return real(self, node, what, known)

        monkeypatch.setattr(Document, method, spying)

    for method in asked:
        spy(method)
    for sample in SAMPLES:
        Rules(json.dumps({"default": "deny", **sample}))

    parts = [schema]
    for part in parts:
        parts += part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    maps = [part for part in parts if isinstance(part, dict)]
    closed = {frozenset(each["properties"]) for each in maps if each.get("additionalProperties") is False}
    assert closed == asked["mapping"] - {frozenset()}
    assert {frozenset(each["enum"]) for each in maps if "enum" in each} == {
        *asked["choice"],
        frozenset({"day", "month"}),
    }


@pytest.mark.parametrize("sample", SAMPLES)
def test_it_agrees_with_the_loader_on_every_small_edit(schema, sample):
    validator, disagreements, verdicts = jsonschema.Draft202012Validator(schema), [], set()
    for edited in edits(sample):
        policy = edited if "default" in sample else {"default": "deny", **edited}
        try:
            loads, why = bool(Rules(json.dumps(policy))), ""
        except PolicyError as error:
            loads, why = False, str(error)
        verdicts.add(loads)
        if validator.is_valid(policy) != loads and not any(each in why for each in NO_SCHEMA_CAN_TELL):
            disagreements.append((policy, why))
    assert (disagreements, verdicts) == ([], {True, False})
