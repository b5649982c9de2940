"""The report: one HTML page for an auditor. It holds no script and fetches nothing."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import resources
from typing import TYPE_CHECKING

from maf_audit.evidence.errors import needs_extra
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Verdict
from maf_audit.evidence.stamps import now
from maf_audit.evidence.words import clock, plain, restore_text
from maf_audit.log.source import Query, Source
from maf_audit.review import phrases
from maf_audit.review.calls import OUTCOMES, LoggedCall
from maf_audit.review.check.verification import Verification
from maf_audit.review.listing.call_rows import RecordedArguments
from maf_audit.review.phrases import kind_of
from maf_audit.review.sources import find_records
from maf_audit.review.tell import remarks
from maf_audit.review.tell.story import LoggedRun, Story

if TYPE_CHECKING:
    import jinja2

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


def load_template() -> "jinja2.Template":
    with needs_extra("report"):
        import jinja2
        from markupsafe import Markup

    def breakable(text: str) -> Markup:
        """A long email address may break at its punctuation, and so need not in mid-word."""
        return Markup("<wbr>").join(re.split(r"(?<=@)|(?=\.\w)", plain(text)))

    files = resources.files("maf_audit.review.tell") / "page"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (files / name).read_text(encoding="utf-8")),
        autoescape=True,
        # Escaping stops markup. This spells out what could hide or reorder text, such as U+202E.
        finalize=lambda value: value if hasattr(value, "__html__") else plain(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"clock": clock, "number": "{:,}".format, "breakable": breakable}
    environment.globals |= {
        "phrases": phrases,
        "restore_text": restore_text,
        "remarks": remarks,
        "RecordedArguments": RecordedArguments,
        "KINDS": KINDS,
        "decision_kind": decision_kind,
        "OUTCOMES": OUTCOMES,
    }
    return environment.get_template("report.html")


def render(
    template: "jinja2.Template", source: Source, wanted: Query, story: Story, verification: Verification
) -> str:
    return template.render(
        story=story,
        verification=verification,
        wanted=wanted,
        policies=_policies(source, story),
        chart=_timeline(story),
        outcomes=Counter(call.outcome for call in story.calls),
        made=now(),
    )


def _policies(source: Source, story: Story) -> dict[str, str]:
    """The text of each version of the rules that decided something here."""
    parts: list[LoggedCall | LoggedRun] = [*story.calls, *story.runs]
    steps = (step for part in parts for step in part.steps)
    versions = (step.record.data.decision.policy_version for step in steps if step.record.data.decision)
    used = {member for version in versions if version for member in version.split("+")}  # see `combine`
    loaded = (
        step.record.data.policy for step in find_records(source, Query(equal={"event": Event.POLICY_LOADED}))
    )
    return {policy.version: policy.text for policy in loaded if policy and policy.version in used}


@dataclass(frozen=True)
class Timeline:
    """Decisions counted over time, in bars of a round width."""

    bars: list[tuple[str, Counter[str]]]
    """Each bar's start in UTC, and its count of each of `KINDS`."""
    width: str

    @property
    def totals(self) -> Counter[str]:
        return sum((counts for _, counts in self.bars), Counter())

    @property
    def highest(self) -> int:
        return max(counts.total() for _, counts in self.bars)


def _timeline(story: Story) -> Timeline | None:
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
    if asked and kind != "deny":
        return "require_approval"
    return kind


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
