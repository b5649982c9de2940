"""Where a shadow policy would have decided otherwise than the policy in force."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from maf_audit.evidence.facts import Verdict
from maf_audit.evidence.record import Record
from maf_audit.review.phrases import kind_of

_POLICYS_OWN = ("policy", "no_policy", "policy_error")
_NO_INPUT_RULES = Verdict("allow", True, False, "no_policy")


class ShadowDifference(NamedTuple):
    rule: str | None
    decision: str
    shadow_rule: str | None
    shadow_decision: str
    shadow_version: str | None


class ShadowComparison(NamedTuple):
    compared: int
    overruled: int
    """Decisions in which a limit or another check of ours took the place of the policy's answer."""
    differences: list[tuple[ShadowDifference, int, str]]
    """Each with its count and the ID of its latest record, the most frequent first."""


def compare(records: Iterable[Record]) -> ShadowComparison:
    compared = overruled = 0
    counts: Counter[ShadowDifference] = Counter()
    latest: dict[ShadowDifference, str] = {}
    for record in records:
        decision, shadow = record.data.decision, record.data.shadow
        if shadow is None or record.data.start_id:  # an end repeats its start
            continue
        decision = decision or _NO_INPUT_RULES
        if decision.source not in _POLICYS_OWN:
            overruled += 1
            continue
        compared += 1
        if _effect(decision) != _effect(shadow):
            found = ShadowDifference(
                decision.rule, _effect(decision), shadow.rule, _effect(shadow), shadow.policy_version
            )
            counts[found] += 1
            latest[found] = record.id
    return ShadowComparison(
        compared, overruled, [(each, count, latest[each]) for each, count in counts.most_common()]
    )


def _effect(verdict: Verdict) -> str:
    if verdict.source == "policy_error":
        return "error"
    return kind_of(verdict) + ("+transform" if verdict.transformed and verdict.outcome != "allow" else "")
