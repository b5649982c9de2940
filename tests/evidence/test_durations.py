from datetime import timedelta

import pytest

from maf_audit import Decision, PolicyError, Rules, ToolCall
from maf_audit.evidence.durations import duration
from maf_audit.evidence.share import length_of

LENGTHS = {"90s": 90, "30m": 1800, "4 h": 14_400, "07d": 604_800, "1w": 604_800}


def expiring(text):
    return Rules(
        f"default: deny\nrules: [{{id: a, tools: pay, decision: require_approval, expires: {text}}}]"
    )


@pytest.mark.parametrize(("text", "seconds"), LENGTHS.items())
def test_a_length_means_the_same_in_terms_and_in_a_window(text, seconds):
    length = timedelta(seconds=seconds)
    assert duration(text) == Decision.require_approval("", expires=text).expires == length
    assert expiring(text)(ToolCall(tool="pay", arguments={})).expires == length
    assert length_of(text) == seconds * 10**6


@pytest.mark.parametrize(
    "text", ["", "1", "w", "1y", "1M", "-1d", "1.5h", "1h30m", "\u0661d", "9" * 10 + "s"]
)
def test_other_text_is_no_length(text):
    assert duration(text) is None


def test_the_longest_that_can_be_written_is_refused_by_its_bound():
    with pytest.raises(PolicyError, match="ten years at most"):
        expiring("999999999w")
    with pytest.raises(ValueError, match="up to ten years"):
        length_of("999999999w")
