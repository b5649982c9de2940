"""Logs of a chosen shape, and what the commands say of them."""

import json
from contextlib import closing

import apsw

from maf_audit import AuditLog
from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import FRAMEWORK, Correlation, Facts, Verdict
from maf_audit.evidence.stamps import new_id
from maf_audit.log.change import Change
from maf_audit.log.store import read_store
from maf_audit.telemetry.live import Step, Telemetry
from tests.support.cli import maf_audit

_TELEMETRY = Telemetry(None, None, [])


class Log(AuditLog):
    def __init__(self, location, **options):
        super().__init__(location, **options)
        self.location, self.edited = location, False

    def start(self, call_id="call_1", *, occurrence=True):
        """Write a call's start, and return the function that writes its end."""
        step = Step(_TELEMETRY, new_id())
        correlation = Correlation(FRAMEWORK, "session-1", call_id, new_id() if occurrence else None)
        shared = {"tool": "refund", "correlation": correlation, "gaps": {}}
        shared["decision"] = Verdict("allow", True, False, "policy", "small")
        start = self.write(step.site.record(Event.TOOL_STARTED, Facts(**shared)))
        return lambda: self.write(step.site.end_of(start, Event.TOOL_COMPLETED, ran="yes"))

    def write(self, record):
        self._journal.write_blocking(Change([record]))
        return record

    def calls(self, count):
        for number in range(count):
            self.start(f"call_{number}")()
        self.checkpoint()
        return self

    def edit(self, sql, *parameters):
        """Change the database behind the log's back. It is closed first, as it would sign no more."""
        if not self.edited:
            self.close()
        self.edited = True
        with closing(apsw.Connection(str(self.location))) as connection:
            connection.execute(sql, parameters)


def bodies(location):
    with read_store(location) as store:
        return [body for _, body in store.rows("body")]


def ship(location, url, *options):
    return maf_audit("ship", "--log", location, "--endpoint", url, *options)


def reconcile(location, sink, *options):
    result = maf_audit("reconcile", sink, "--log", location, "--json", *options)
    assert result.code in (0, 1), result.err
    found = json.loads(result.out)
    assert found["ok"] == (result.code == 0)
    return found


def findings(found):
    return {kind: found[kind]["listed"] for kind in ("missing", "altered", "foreign") if found[kind]["count"]}
