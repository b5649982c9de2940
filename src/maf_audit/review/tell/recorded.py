"""A record's recorded and sealed values, in words and as JSON. They quote the log: print them as text."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from maf_audit.evidence.facts import ASKED, DECISION_REASON, FACT, RECORDED, SHADOW_REASON, Facts
from maf_audit.log.sealed import Unsealed
from maf_audit.review.sources import LoggedRecord
from maf_audit.state.approvals.request import SEALED_CHANGE
from maf_audit.state.approvals.sealed import REASON

_REASONS = {
    SEALED_CHANGE: "change",
    REASON: "reason given",
    DECISION_REASON: "policy's reason",
    SHADOW_REASON: "shadow's reason",
}


def values_text(facts: Facts, unsealed: Unsealed | None = None) -> str:
    """Such as `limit = 20 (asked: 500), iban = (sealed)`. With no `unsealed`, sealed values stay so."""
    texts = {
        prefix + name: bytes(text).decode(errors="replace")
        for prefix, clear in ((RECORDED, facts.recorded), (ASKED, facts.asked))
        for name, text in (clear or {}).items()
    }
    for name in facts.sealed or ():
        texts[name] = _sealed_text(name, unsealed)
    texts |= {
        name: f"({gap.reason})" for name, gap in facts.gaps.items() if name.startswith((RECORDED, ASKED))
    }
    parts = []
    for name, text in texts.items():
        if name.startswith(RECORDED):
            argument = name.removeprefix(RECORDED)
            asked = texts.get(ASKED + argument)
            parts.append(f"{argument} = {text}" + (f" (asked: {asked.strip('()')})" if asked else ""))
        elif name.startswith(FACT):
            parts.append(f"{name} = {text}")
    return ", ".join(parts)


def reasons_text(facts: Facts, unsealed: Unsealed | None = None) -> str:
    """The record's sealed reasons: an approver's, or those that a policy's code computed."""
    names = (name for name in _REASONS if name in (facts.sealed or ()))
    return ", ".join(f"{_REASONS[name]}: {_sealed_text(name, unsealed)}" for name in names)


def unsealed_json(steps: Sequence[LoggedRecord], unsealed: Mapping[int, Unsealed]) -> dict[str, Any]:
    """What `--unseal` adds to a call. An erased value is kept apart from one that is null."""
    values = [
        {"index": step.position, "name": name}
        | ({"value": msgspec.Raw(opening.text)} if opening else {"erased": True})
        for step in steps
        for name, opening in unsealed.get(step.position, {}).items()
    ]
    if not unsealed:
        return {}
    return {"unsealed": values}


def _sealed_text(name: str, unsealed: Unsealed | None) -> str:
    if unsealed is None:
        return "(sealed)"
    opening = unsealed.get(name)
    if opening:
        return opening.text.decode()
    return "(erased)"
