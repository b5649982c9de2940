"""Reading a sink's files as people and faults leave them. The files come from a real Collector."""

import gzip
import json
import subprocess
import sys

import pytest

from maf_audit import AuditLog
from maf_audit.evidence.facts import Facts
from maf_audit.evidence.record import encode
from maf_audit.evidence.site import untraced
from maf_audit.export import sink as reading
from maf_audit.log.signing import open_existing
from maf_audit.log.transaction import transaction
from tests.export.logs import findings, reconcile
from tests.support.cli import maf_audit
from tests.support.servers import Collector


@pytest.fixture
def save(tmp_path):
    def save(content, name="audit.jsonl"):
        path = tmp_path / "sink" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    return save


def with_unknown_fields(line):
    """In every object, before and after the known ones."""

    def widen(fields):
        return {"aNew": {"resourceSpans": 1}, **fields, "zNew": [None]}

    return json.dumps(json.loads(line, object_hook=widen)).encode() + b"\n"


def with_nulls(line):
    batch = json.loads(line)
    other = {"scope": None, "spans": [{"attributes": None}, {"attributes": [{"key": "a", "value": None}]}]}
    batch["resourceSpans"] += {"scopeSpans": None}, {"scopeSpans": [other, {"spans": None}]}
    return json.dumps(batch).encode() + b"\n"


WHOLE = {
    "null for what is empty": lambda *lines: b"".join(map(with_nulls, lines)),
    "unknown fields": lambda *lines: b"".join(map(with_unknown_fields, lines)),
    "unknown fields after a mark": lambda a, b, c: b"\xef\xbb\xbf" + with_unknown_fields(a) + b + c,
    "an empty request": lambda a, b, c: a + b"{}\n" + b + c,
    "as written": lambda a, b, c: a + b + c,
    "byte-order mark": lambda a, b, c: b"\xef\xbb\xbf" + a + b + c,
    "joined files with marks": lambda *lines: b"".join(b"\xef\xbb\xbf" + line for line in lines),
    "CRLF": lambda a, b, c: (a + b + c).replace(b"\n", b"\r\n"),
    "blank lines": lambda a, b, c: b"\n" + a + b" \n\n" + b + c + b"\n",
    "no last line end": lambda a, b, c: a + b + c.rstrip(),
    "joined S3 objects": lambda a, b, c: (a + b + c).replace(b"\n", b""),
    "gzip": lambda a, b, c: gzip.compress(a + b + c),
    "UTF-16": lambda *lines: b"".join(lines).decode().encode("utf-16"),
    "joined gzip files": lambda a, b, c: gzip.compress(a) + gzip.compress(b + c),
    "duplicates out of order": lambda a, b, c: c + a + b + a + c,
    "written again by another tool": lambda *lines: "\n".join(
        json.dumps(json.loads(x)) for x in lines
    ).encode(),
}


@pytest.mark.parametrize("variant", WHOLE)
def test_a_whole_sink_gives_the_log_back(sample, save, variant):
    file = save(WHOLE[variant](*sample.lines))

    for sink in (file, file.parent):
        assert maf_audit("export", "--log", sink) == (0, sample.export, "")
    found = reconcile(sample.log, file)
    assert (findings(found), found["unreadable"], found["records"], found["checkpoints"]) == ({}, [], 12, 3)
    assert maf_audit("verify", "--log", file).code == 0


def test_rotated_and_nested_files_are_one_sink(sample, save):
    a, b, c = sample.lines
    save(gzip.compress(a), "2026/01/audit-1.jsonl.gz")
    save(b, "audit-2.jsonl")
    save(b"\0\1", ".DS_Store")

    assert maf_audit("export", "--log", save(c).parent) == (0, sample.export, "")


TORN_AND_SENT_AGAIN = {
    "glued to the next": (lambda a, b, c: a + b[:900] + b + c, "line 2"),
    "on its own line": (lambda a, b, c: a + b[:900] + b"\n" + b + c, "line 2"),
    "first": (lambda a, b, c: a[:900] + a + b + c, "line 1"),
    "last": (lambda a, b, c: a + b + c + c[:900], "line 4"),
    "zeros first": (lambda a, b, c: bytes(4096) + a + b + c, "line 1"),
    "zeros after a power cut": (lambda a, b, c: a + bytes(4096) + b + c, "line 2"),
}


@pytest.mark.parametrize("variant", TORN_AND_SENT_AGAIN)
def test_a_torn_write_that_was_sent_again_costs_nothing_and_is_named(sample, save, variant):
    tear, line = TORN_AND_SENT_AGAIN[variant]
    file = save(tear(*sample.lines))

    found = reconcile(sample.log, file)

    assert (found["ok"], len(found["unreadable"])) == (True, 1)
    assert f"audit.jsonl {line} is torn" in found["unreadable"][0]
    assert maf_audit("export", "--log", file).out == sample.export


def test_a_torn_write_that_was_not_sent_again_is_missing(sample, save):
    a, b, c = sample.lines
    file = save(a + b[:900] + c)

    assert findings(reconcile(sample.log, file)) == {
        "missing": ["records 4 to 7", "the checkpoint of size 8"]
    }
    verdict = maf_audit("verify", "--log", file)
    assert (verdict.code, "line 2 is torn" in verdict.out) == (1, True)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda whole: gzip.compress(whole)[:-400], "gzip data is cut short"),
        (
            lambda whole: json.dumps(json.loads(whole.splitlines()[0]), indent=2).encode(),
            "one batch on each line",
        ),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(sample, save, spoil, cause):
    found = reconcile(sample.log, save(spoil(b"".join(sample.lines))))

    assert not found["ok"]
    assert cause in found["unreadable"][0]


def test_a_line_past_the_limit_is_refused(sample, save, monkeypatch):
    monkeypatch.setattr(reading, "MAX_LINE_BYTES", 1000)

    assert "reaches the limit" in reconcile(sample.log, save(sample.lines[0]))["unreadable"][0]


def test_a_sink_that_is_not_there_is_a_bad_call(sample, tmp_path):
    result = maf_audit("reconcile", tmp_path / "typo", "--log", sample.log)

    assert (result.code, "no folder or file" in result.err) == (2, True)


PEAK = """
import sys
from maf_audit.cli import main
try:
    main()
finally:
    print(*(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line), file=sys.stderr)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_grow_with_the_log(tmp_path):
    def peak_mib(*arguments):
        command = [sys.executable, "-c", PEAK, *map(str, arguments)]
        done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
        return int(done.stderr.split()[-1]) / 1024

    def add():
        with open_existing(path) as store, transaction(store) as txn:
            for record in (untraced("note", Facts(gaps={})) for _ in range(1500)):
                txn.append(record, encode(record, {"text": "x" * 4000}))

    path, peaks = tmp_path / "audit.db", []
    with AuditLog(path, timeout=60) as log, Collector() as collector:
        for batches in (1, 7):  # 6 MiB of records, then 50
            for _ in range(batches):
                add()
            log.checkpoint()
            commands = [
                ("ship", "--log", path, "--endpoint", f"http://{collector.http}"),
                ("reconcile", "--log", path, collector.sink),
                ("export", "--log", collector.sink, "--format", "csv"),
            ]
            peaks.append([peak_mib(*command) for command in commands])

    assert [large - small < 15 for small, large in zip(*peaks, strict=True)] == [True] * 3, peaks
