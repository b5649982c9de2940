"""A record's recorded and sealed values, in words and as JSON. They quote the log: print them as text."""

import json
from typing import Any

from maf_audit.evidence.record import ASKED, RECORDED, Facts
from maf_audit.evidence.values import double_or_text
from maf_audit.log.sealed import Unsealed


def values_text(facts: Facts, unsealed: Unsealed | None = None) -> str:
    """Such as `limit = 20 (asked: 500), iban = (sealed)`. With no `unsealed`, sealed values stay so."""
    texts = {
        prefix + name: bytes(text).decode(errors="replace")
        for prefix, clear in ((RECORDED, facts.recorded), (ASKED, facts.asked))
        for name, text in (clear or {}).items()
    }
    for name in facts.sealed or ():
        opening = (unsealed or {}).get(name)
        texts[name] = opening.text.decode() if opening else "(sealed)" if unsealed is None else "(erased)"
    texts |= {
        name: f"({gap.reason})" for name, gap in facts.gaps.items() if name.startswith((RECORDED, ASKED))
    }
    parts = []
    for name, text in texts.items():
        if name.startswith(RECORDED):
            argument = name.removeprefix(RECORDED)
            asked = texts.get(ASKED + argument)
            parts.append(f"{argument} = {text}" + (f" (asked: {asked.strip('()')})" if asked else ""))
    return ", ".join(parts)


def unsealed_json(unsealed: Unsealed) -> dict[str, Any]:
    """What `--unseal` adds to a record. An erased value is kept apart from one that is null."""
    if not unsealed:
        return {}
    return {
        "unsealed": {
            name: json.loads(opening.text, parse_float=double_or_text)
            for name, opening in unsealed.items()
            if opening
        },
        "erased": [name for name, opening in unsealed.items() if opening is None],
    }
