"""Nothing is counted while there is no meter provider. A host may set one late."""

import subprocess
import sys

# In a process of its own, since the global provider can be set only once.
SCRIPT = """
from opentelemetry.metrics import set_meter_provider
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from maf_audit.evidence.identity import Gap
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.site import untraced
from maf_audit.telemetry.metrics import Metrics

metrics, record = Metrics(None, ()), untraced("app.note", Facts(gaps={"session_id": Gap("absent")}))
metrics.count(record, record)
set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
metrics.count(record, record)
[gaps] = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
print(gaps.name, gaps.data.data_points[0].value)
"""


def test_counting_begins_when_the_host_sets_a_provider():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True) == "maf_audit.gaps 1\n"
