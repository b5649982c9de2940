"""Our metrics. Labels are built here, apart from span attributes, and from closed sets only."""

import time
from collections.abc import Collection

from opentelemetry import metrics

from maf_audit.evidence.events import TERMINALS, Event
from maf_audit.evidence.record import Record
from maf_audit.evidence.stamps import nanoseconds
from maf_audit.telemetry import SCOPE, warn_of_failure
from maf_audit.telemetry.attributes import ENFORCED, EVENT, OUTCOME, RULE, SOURCE, TOOL_NAME, Attributes

_FAST = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_HUMAN = (1, 5, 15, 30, 60, 300, 900, 1800, 3600, 14_400, 43_200, 86_400)


class Metrics:
    def __init__(self, provider: metrics.MeterProvider | None, rules: Collection[str]) -> None:
        """`rules` are the rule IDs known in advance. A function policy can make up any other."""
        meter = metrics.get_meter(SCOPE, meter_provider=provider)
        self._rules = frozenset(rules)
        self._decisions = meter.create_counter("maf_audit.decisions", "{decision}", "Decisions made")
        self._gaps = meter.create_counter("maf_audit.gaps", "{gap}", "Values missing from the evidence")
        self.policy_refusals = meter.create_counter(
            "maf_audit.policy.refusals", "{refusal}", "Changes to a watched policy file that were refused"
        )
        self.policy_time = meter.create_histogram(
            "maf_audit.policy.duration", "s", "Time in the policy", explicit_bucket_boundaries_advisory=_FAST
        )
        self.write_time = meter.create_histogram(
            "maf_audit.audit.write.duration",
            "s",
            "Time that a run waited for the audit log",
            explicit_bucket_boundaries_advisory=_FAST,
        )
        self._approval_wait = meter.create_histogram(
            "maf_audit.approval.wait",
            "s",
            "Time from a request to its answer",
            explicit_bucket_boundaries_advisory=_HUMAN,
        )

    def add_rules(self, rules: Collection[str]) -> None:
        """Those of a new policy. The old ones stay, for calls that are under way."""
        self._rules = self._rules.union(rules)

    def record_since(self, histogram: metrics.Histogram, began: float) -> None:
        """`began` is from `time.perf_counter`."""
        try:
            histogram.record(time.perf_counter() - began)
        except Exception as error:
            warn_of_failure(error)

    def count(self, first: Record, last: Record, request: Record | None = None) -> None:
        """Count one span, given its first and last record, and the request that it is about."""
        if getattr(self._decisions, "_real_instrument", True) is None:
            return  # OpenTelemetry's stand-in, until the host sets a provider
        for field in last.data.gaps:
            self._gaps.add(1, {"maf_audit.gap": field})
        if last.event == Event.POLICY_REFUSED:
            self.policy_refusals.add(1)
        decision = first.data.decision
        if decision and first.event not in TERMINALS:
            labels = _labels(first) | {OUTCOME: decision.outcome, ENFORCED: decision.enforced}
            if decision.rule in self._rules:
                labels[RULE] = decision.rule
            if decision.source in ("halt", "policy_limit"):
                labels[SOURCE] = decision.source
            self._decisions.add(1, labels)
        if request and last.event in (Event.APPROVAL_GRANTED, Event.APPROVAL_REJECTED):
            waited = (nanoseconds(last.time) - nanoseconds(request.time)) / 1e9
            self._approval_wait.record(max(0, waited), _labels(last))  # two machines' clocks may differ


def _labels(record: Record) -> Attributes:
    if record.data.tool and record.data.registered:
        return {EVENT: record.event, TOOL_NAME: record.data.tool}
    return {EVENT: record.event}
