"""Decisions counted over time, in bars of a round width."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from maf_audit.evidence.record import Verdict
from maf_audit.review.phrases import kind_of
from maf_audit.review.story import Story

KINDS = {
    "allow": "Allowed",
    "transform": "Transformed",
    "require_approval": "Approval required",
    "deny": "Denied",
    "not_enforced": "Not enforced",
}
MAX_BARS = 60
_MIN_BARS = 12
_UNITS = (("second", 1), ("minute", 60), ("hour", 3600), ("day", 86400))
_WIDTHS = [
    *((count, *unit) for unit in _UNITS[:2] for count in (1, 2, 5, 10, 15, 30)),
    *((count, *_UNITS[2]) for count in (1, 2, 3, 6, 12)),
    *((count, *_UNITS[3]) for count in (1, 2, 7, 14, 30, 90, 365, 3650, 73000)),
]


@dataclass(frozen=True)
class Timeline:
    bars: list[tuple[str, Counter[str]]]
    """Each bar's start in UTC, and its count of each of `KINDS`."""
    width: str

    @property
    def totals(self) -> Counter[str]:
        return sum((counts for _, counts in self.bars), Counter())

    @property
    def highest(self) -> int:
        return max(counts.total() for _, counts in self.bars)


def timeline(story: Story) -> Timeline | None:
    """One decision for each call, and one for each run whose input was denied."""
    points = []
    for time, kind in _decisions(story):
        with suppress(ValueError):  # an edited time: the verdict says so
            points.append((int(datetime.fromisoformat(time).timestamp()), kind))
    if not points:
        return None
    first, last = min(points)[0], max(points)[0]
    count, unit, width = next(
        (count, unit, count * seconds)
        for count, unit, seconds in _WIDTHS
        if last // (count * seconds) - first // (count * seconds) < MAX_BARS
    )
    starts = range(first // width, max(last // width + 1, first // width + _MIN_BARS))
    bars = {start: Counter[str]() for start in starts}
    for moment, kind in points:
        bars[moment // width][kind] += 1
    form = {"second": "%Y-%m-%d %H:%M:%S", "day": "%Y-%m-%d"}.get(unit, "%Y-%m-%d %H:%M")
    return Timeline(
        [(datetime.fromtimestamp(start * width, UTC).strftime(form), bars[start]) for start in starts],
        unit if count == 1 else f"{count} {unit}s",
    )


def decision_kind(decision: Verdict, asked: bool = False) -> str:
    """One of `KINDS`. `asked` covers approvals that the tool required, and not the policy."""
    kind = kind_of(decision)
    if not decision.enforced and kind != "allow":
        return "not_enforced"
    return "require_approval" if asked and kind != "deny" else kind


def _decisions(story: Story) -> Iterator[tuple[str, str]]:
    for call in story.calls:
        if call.decision:
            yield call.steps[0].record.time, decision_kind(call.decision, call.asked)
        elif call.asked:  # the tool or the provider asks before the policy has its turn
            yield call.steps[0].record.time, "require_approval"
    for run in story.runs:
        record = run.steps[0].record
        if record.data.decision and record.data.decision.outcome == "deny":
            yield record.time, decision_kind(record.data.decision)
