"""The new records of a log that match a query, decoded, with what is pruned or damaged reported."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from maf_audit.evidence.words import count_text
from maf_audit.log.database import Location
from maf_audit.log.follow import Follower
from maf_audit.log.source import Query, Report
from maf_audit.review.sources import LoggedRecord, decode_entries
from maf_audit.tlog.merkle import leaf_hash


class Feed:
    def __init__(
        self, location: Location, wanted: Query, cursor_file: Path | None, destination: str, report: Report
    ) -> None:
        """`wanted.since` says only where a new feed begins: "2h ago" must skip nothing after an outage."""
        self.follower = Follower(location, cursor_file, destination)
        self.met_damage = False
        self._wanted = replace(wanted, since=None)
        self._report = report
        if wanted.since and self.follower.cursor.size == 0:
            self.follower.skip_to(wanted.since)

    def pages(self) -> Iterator[list[LoggedRecord]]:
        """What is new. The cursor passes a page once the next one is asked for."""
        for entries in self.follower.pages():
            kept = [entry for entry in entries if entry.body is not None]
            problems: list[str] = []
            steps = list(decode_entries(kept, self._wanted, self.follower.name, problems))
            for problem in problems:
                self.met_damage = True
                self._report(f"{problem}.")
            if len(kept) < len(entries):
                self._report(f"Passed over {count_text(len(entries) - len(kept), 'pruned record')}.")
            if steps:
                yield steps

    def acknowledge(self, step: LoggedRecord) -> None:
        """Move past a record of the current page now, so that a restart does not repeat it."""
        self.follower.move(self.follower.cursor.past(step.position, leaf_hash(step.body)))
