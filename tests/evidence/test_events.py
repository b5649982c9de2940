"""No part of an event can be forgotten. tests/collector/test_metrics.py asks for its dashboard panel."""

import re
from pathlib import Path
from typing import get_args

import pytest

from maf_audit.evidence.events import OUR_PREFIXES, Event, Exported, Tone
from maf_audit.evidence.facts import Facts

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("event", Event)
def test_each_event_has_a_reserved_name_an_outcome_a_tone_and_words(event):
    assert event.startswith(OUR_PREFIXES)
    assert event.exported in get_args(Exported)
    assert event.tone in get_args(Tone)
    assert isinstance(event.describe(Facts(gaps={})), str)  # an edited record may lack any field


def test_no_two_events_share_a_name():
    assert len(Event.__members__) == len(Event)


def test_the_manual_says_when_each_event_is_written():
    text = "\n\n".join(page.read_text(encoding="utf-8") for page in DOCS.rglob("*.md"))
    table = text.partition("| Event | Written when |")[2].partition("\n\n")[0]
    first_cells = re.findall(r"^\|([^|]+)\|", table, re.MULTILINE)

    assert set(re.findall(r"`([^`]+)`", "".join(first_cells))) == set(Event)
