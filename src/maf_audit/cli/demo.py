"""`maf-audit demo`: a governed agent, offline, with its spans beside its records."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from maf_audit.cli.app import CHECK_FAILED, LogOption, app, fail, painter, plain
from maf_audit.evidence.events import Event
from maf_audit.evidence.record import Record
from maf_audit.review.phrases import record_text, record_tone
from maf_audit.review.tell.recorded import values_text
from maf_audit.review.verify import verify_log

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

_TREE_WIDTH = 36
_WITH_VALUES = (Event.TOOL_STARTED, Event.TOOL_DENIED, Event.APPROVAL_REQUESTED)
_Line = tuple[str, str, list[Record]]
"""A span's line of the tree, the line that goes on below it, and its records."""


@app.command()
def demo(log: LogOption = None) -> None:
    """Run a governed agent on a scripted model, and show its evidence."""
    from maf_audit.demo import export_spans, run  # it loads MAF and the SDK

    spans, records, paid = run(log)
    paint = painter()
    print(paint(f"{'SPANS':<{_TREE_WIDTH}}RECORDS", "bold"))
    for name, stem, own in _tree(spans, records):
        if not own:
            print(paint(name, "dim"))
        for position, record in enumerate(own):
            event = paint(f"{record.event:<19}", record_tone(record))
            values = ""
            if record.event in _WITH_VALUES:
                values = values_text(record.data)
            text = "; ".join(filter(None, (values, record_text(record))))
            print(f"{stem if position else name:<{_TREE_WIDTH}}{event}{plain(text)}".rstrip())

    result = verify_log(log)
    if not result.ok:
        fail("\n".join(finding.message for finding in result.findings), CHECK_FAILED)
    print(f"\nRefunds paid: {' and '.join(map(str, paid))}. A call and an approval were sent twice.")
    print(plain(f"Verified {result.signed} signed records in {result.log}."))
    endpoint = export_spans(spans)
    if endpoint:
        print(plain(endpoint))

    option = ""
    if log is not None:
        option = " --log " + shlex.quote(result.log)
    approved = next(record for record in records if record.event == Event.APPROVAL_GRANTED).data.correlation
    print("\nTry next:")
    for command in (f"explain {approved and approved.call_id}", "list --outcome deny", "verify"):
        print(plain(f"  maf-audit {command}{option}"))
    if not endpoint:
        print("  OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318 maf-audit demo   # with `make stack` up")


def _tree(spans: "Sequence[ReadableSpan]", records: Sequence[Record]) -> Iterator[_Line]:
    """Leaves out MAF's spans for the agent and the model, which would crowd out the decisions."""
    own: defaultdict[int, list[Record]] = defaultdict(list)
    for record in records:
        own[int(record.span_id, 16)].append(record)
    children: defaultdict[int | None, list[ReadableSpan]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start_time or 0):
        if not span.name.startswith("chat"):
            children[span.parent and span.parent.span_id].append(span)

    def below(parent: int | None) -> Iterator["ReadableSpan"]:
        for span in children[parent]:
            yield from below(span.context.span_id) if span.name.startswith("invoke_agent") else [span]

    def walk(span: "ReadableSpan", branch: str, stem: str) -> Iterator[_Line]:
        inner = sorted(below(span.context.span_id), key=lambda span: span.start_time or 0)
        yield branch + span.name, stem + "│" * bool(inner), own[span.context.span_id]
        for child in inner:
            if child is inner[-1]:
                yield from walk(child, stem + "└ ", stem + "  ")
            else:
                yield from walk(child, stem + "├ ", stem + "│ ")

    for root in children[None]:
        yield from walk(root, "", "")
