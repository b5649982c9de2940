"""The names that maf-audit emits, found by running its code. The configs and the manual are held to them."""

import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import inspect
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from maf_audit import AuditLog
from maf_audit.evidence.decision import Counters
from maf_audit.evidence.facts import Approval, Facts, Recalled, Remembered, ResultVerdict
from maf_audit.evidence.record import encode
from maf_audit.evidence.site import untraced
from maf_audit.export.destinations import Endpoint
from maf_audit.export.otlp import read_settings
from maf_audit.export.ship import Shipper, add_gauges
from maf_audit.export.spans import DecodedEntry, checkpoint_span, record_span, request_for
from maf_audit.log.change import Change, PutRow
from maf_audit.log.schema import Table
from maf_audit.state.approvals.request import Request
from maf_audit.telemetry.metrics import Metrics
from maf_audit.tlog.note import Verifier

TEXT = "deny"
"""The value of every text field, and so of every label."""
_ON_SPANS = (Recalled, Remembered, ResultVerdict)


def _filled(kind):
    """A value of this type with nothing left out, so that a new field shows up here by itself."""
    match kind:
        case inspect.StructType() | inspect.NamedTupleType() | inspect.DataclassType():
            return kind.cls(**{field.name: _filled(field.type) for field in kind.fields})
        case inspect.UnionType():
            return _filled(next(part for part in kind.types if not isinstance(part, inspect.NoneType)))
        case inspect.DictType():
            return {TEXT: _filled(kind.value_type)}
        case inspect.LiteralType():
            return TEXT if TEXT in kind.values else kind.values[0]
        case inspect.VarTupleType(item_type=inspect.StructType(cls=item)) if item in _ON_SPANS:
            filled = _filled(kind.item_type)
            return (msgspec.structs.replace(filled, shadow=False) if item is Remembered else filled,)
        case inspect.RawType():
            return msgspec.Raw(msgspec.json.encode(TEXT))
    simple = {inspect.StrType: TEXT, inspect.BoolType: True, inspect.IntType: 1, inspect.VarTupleType: ()}
    return simple[type(kind)]


_RECORD = msgspec.structs.replace(
    untraced("tool.denied", _filled(inspect.type_info(Facts))),
    **dict.fromkeys(["run_id", "session_id", "service", "environment"], TEXT),
)


_HALTED = untraced(
    "tool.denied",
    msgspec.structs.replace(
        _RECORD.data, decision=msgspec.structs.replace(_RECORD.data.decision, source="halt")
    ),
)


_ASKED = untraced("approval.requested", Facts(approval=Approval(TEXT, "policy"), gaps={}))
_WAITING = Request(
    **dict.fromkeys(["key", "id_fingerprint", "binding", "note", "tenant", "policy_version"], TEXT),
    asked=_ASKED,
    counters=Counters(),
)


@contextmanager
def instruments(provider):
    """Gives a function that records once with each of our instruments, and with every label."""
    metrics = Metrics(provider, [TEXT])

    def record():
        metrics.count(_HALTED, _HALTED)
        metrics.count(_ASKED, msgspec.structs.replace(_RECORD, event="approval.granted"), _RECORD)
        metrics.policy_refusals.add(1)
        shipper.events.update(["approval.expired", "log.dropped", "tool.observed"])  # one for each panel
        metrics.policy_time.record(1)
        metrics.write_time.record(1)

    with tempfile.TemporaryDirectory() as folder:
        with AuditLog(path := Path(folder, "audit.db")) as log:
            log._journal.write_blocking(
                Change([_ASKED], [PutRow(Table.APPROVALS, TEXT, "pending", _WAITING.encode())])
            )
        unused = Endpoint(read_settings("traces", "http://127.0.0.1:1"), 0, print)
        shipper = Shipper(path, unused)
        add_gauges(provider, shipper)
        yield record


def _metrics():
    reader = InMemoryMetricReader()
    with instruments(MeterProvider([reader], shutdown_on_exit=False)) as record:
        record()
        (resource,) = reader.get_metrics_data().resource_metrics
    return {metric.name: metric for scope in resource.scope_metrics for metric in scope.metrics}


def _shipped():
    whole, pruned = (
        DecodedEntry(0, encode(_RECORD), bytes(32), _RECORD),
        DecodedEntry(1, None, bytes(32), None),
    )
    spans = [record_span(TEXT, rows) for rows in ([whole, whole], [pruned])]
    return request_for([*spans, checkpoint_span(Verifier(TEXT, bytes(32)), TEXT)]).resource_spans


def numberless(name):
    name = re.sub(rf"^(maf_audit\.(argument|asked)\.){TEXT}$", r"\1NAME", name)
    return re.sub(r"(?<=^maf_audit\.record\.)[0-9]+", "N", name)


METRICS = _metrics()
LABELS = {name: set(metric.data.data_points[0].attributes) for name, metric in METRICS.items()}
RESOURCE_ATTRIBUTES = {pair.key for resource in _shipped() for pair in resource.resource.attributes}
SPAN_ATTRIBUTES = {
    pair.key: pair.value.WhichOneof("value").removesuffix("_value")
    for resource in _shipped()
    for span in resource.scope_spans[0].spans
    for pair in span.attributes
}
"""The type of each."""
