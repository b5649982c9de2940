"""The commands, on the log of a `Bank`."""

import json
from pathlib import Path

from tests.support.cli import maf_audit

ALL = 'record: [{tools: "*", sealed: "*", facts: "*"}]\n'
CLEAR = 'record: [{tools: "*", clear: amount}]\n'


def replay(text=None, *options, log="audit.db", code=0):
    """The JSON of `policy replay`, with `text` as its file."""
    if text is not None:
        Path("new.yaml").write_text(text, encoding="utf-8")
    done = maf_audit("policy", "replay", *["new.yaml"] * (text is not None), "--json", "--log", log, *options)
    assert done.code == code, done
    return json.loads(done.out)


def counts(result):
    return result["calls"], result["changed"], result["undecided"]


def rows(result):
    keys = ("count", "rule", "decision", "new_rule", "new_decision")
    return [tuple(row[key] for key in keys) for row in result["changes"]]


def causes(result):
    return " ".join(row["cause"] for row in result["causes"])
