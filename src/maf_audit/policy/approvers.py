"""Reads a rule's `approvers`, `expires` and `editable`."""

from collections.abc import Mapping
from dataclasses import replace

import yaml

from maf_audit.evidence import terms
from maf_audit.evidence.decision import Decision
from maf_audit.policy.yaml_reader import Document

KEYS = ("approvers", "expires")
RULE_KEYS = (*KEYS, "editable")


def with_terms(decision: Decision, document: Document, keys: Mapping[str, yaml.Node]) -> Decision:
    """`decision` with the terms that are among `keys`."""
    for key in RULE_KEYS:
        if key in keys and decision.outcome != "require_approval":
            document.refuse(keys[key], f"{key} goes only with decision: require_approval")
    node = keys.get("approvers")
    if node is not None:
        if isinstance(node, yaml.SequenceNode) and node.value:
            items = node.value
        else:
            items = [node]
        decision = replace(decision, approvers=terms.joined(*(_read(document, each) for each in items)))
    node = keys.get("expires")
    if node is not None:
        try:
            decision = replace(decision, expires=terms.checked_expiry(document.text(node, "expires")))
        except ValueError as error:
            document.refuse(node, str(error))
    node = keys.get("editable")
    if node is not None:
        if isinstance(node, yaml.SequenceNode):
            items = node.value
        else:
            items = [node]
        names = [document.text(each, "editable") for each in items]
        try:
            decision = replace(decision, editable=terms.checked_editable(names))
        except ValueError as error:
            document.refuse(node, str(error))
    return decision


def _read(document: Document, node: yaml.Node) -> terms.Terms:
    if not (isinstance(node, yaml.MappingNode) and node.value):
        document.refuse(node, "approvers must be a map, such as {role: manager, count: 2}")
    fields: dict[str, object] = {}
    for key, value in document.mapping(node, "approvers", terms.KEYS).items():
        if key == "role" and isinstance(value, yaml.SequenceNode):
            document.refuse(
                value, "role is one name. To need several, write approvers: [{role: a}, {role: b}]"
            )
        text = document.text(value, key)
        if key == "role":
            fields[key] = text
        elif key == "count":
            if text.isdecimal() and len(text) < 10:
                fields[key] = int(text)
            else:
                fields[key] = text
        else:
            fields[key] = {"true": True, "false": False}.get(text.lower(), text)
        try:
            checked = terms.checked_terms(fields)  # after each key, so that the error has that key's line
        except (TypeError, ValueError) as error:
            document.refuse(value, str(error))
    return checked
