"""The verifier of one period. The checks are those of `verifier`, and in place of its second:

1. Each hash stands for a complete subtree. With the records, they make the root of each checkpoint that
   does not end inside one.
2. The run that the heading names lacks no record, unless a pruning lists it.
3. The record before the run is dated before the period, and the one after it is dated after. Or the run
   reaches that end of the log.
4. If a given checkpoint cannot be compared, one that can be covers as much of the file's records.
5. It has each halt, policy, request and remembered call that its records name, unless that was pruned.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import cast

from maf_audit.evidence.facts import Passkey
from maf_audit.evidence.record import Record
from maf_audit.export.period_file import Omitted, PeriodFile
from maf_audit.log.scratch import SpillMap
from maf_audit.log.source import Entry
from maf_audit.review.check.references import Reference, name_of, references_of, says_a_text_was_lost
from maf_audit.review.check.verification import Period, Verification, add_control_caveat, gone, records_text
from maf_audit.review.check.verifier import LogVerifier, Reader, Watch
from maf_audit.tlog.note import Checkpoint, Verifier


class PeriodVerifier(LogVerifier):
    source: PeriodFile

    def __init__(
        self,
        source: PeriodFile,
        given: Sequence[Checkpoint],
        key: Verifier | None,
        reader: Reader | None,
        approvers: Collection[Passkey] | None,
    ) -> None:
        super().__init__(source, given, key, self.note, approvers)
        self.next_reader = reader
        self.heading = source.heading
        if self.heading.first:
            self.replay.lack_records_before(self.heading.since)
        self.dates: dict[int, str] = {}
        """Of the run's two neighbours."""
        self.names = SpillMap(bool)
        self.lacking = SpillMap(tuple[int, Reference])
        """By the name that no record has had yet, the first record that refers to it."""
        self.lost_a_text = False
        self.earlier = self.later = self.reach = 0
        self.incomparable: list[tuple[Checkpoint, bool]] = []

    def run(self, watch: Watch, needs_quorum: bool) -> Verification:
        result, heading = super().run(watch, needs_quorum), self.heading
        before, after = self.check_start(), self.check_end()
        reach = max(self.reach, heading.end)
        result.signed, result.witnessed = min(result.signed, reach), min(result.witnessed, reach)
        self.check_given(reach)
        self.check_references()
        bounds = heading.since, heading.until, heading.first, heading.end
        result.period = Period(*bounds, before, after, self.earlier, self.later, reach)
        return result

    def entries(self) -> Iterator[Entry]:
        return cast(Iterator[Entry], self.source.parts())  # only a progress bar comes in between

    def read_records(self, entries: Iterable[Entry | Omitted]) -> None:
        due = deque(self.checkpoints())
        for part in entries:
            self.check_roots(due)
            if isinstance(part, Omitted):
                self.omit(part)
            else:
                self.tree.append(self.check_record(part))
                self.count(part.position)
        self.check_roots(due)
        self.incomparable += due

    def check_roots(self, due: deque[tuple[Checkpoint, bool]]) -> None:
        """1."""
        while due and due[0][0].size <= self.tree.size:
            checkpoint, given = due.popleft()
            if checkpoint.size == self.tree.size:
                self.check_root(checkpoint, given)
            else:
                self.incomparable.append((checkpoint, given))

    def omit(self, part: Omitted) -> None:
        """1 and 2."""
        first, end = part.position, part.position + part.size
        if part.size.bit_count() == 1 and first % part.size == 0 and self.whole:
            self.tree.append_subtree(part.size, part.hash)
        elif self.whole:
            place = f"the hash that stands for {records_text(first, end)} fits no subtree there"
            self.fail("sequence", f"{place}: a line before it was taken out or put in", first)
            self.whole = False
        self.replay.skip()
        first, end = max(first, self.heading.first), min(end, self.heading.end)
        if first < end:
            self.bodiless.extend(first, end)
            self.note(Entry(first, None), None)

    def count(self, index: int) -> None:
        self.result.records += 1
        self.earlier += index < self.heading.first
        self.later += index >= self.heading.end
        self.reach = index + 1

    def note(self, entry: Entry, record: Record | None) -> None:
        if record and entry.position in (self.heading.first - 1, self.heading.end):
            self.dates[entry.position] = record.time
        if record:
            self.note_references(entry.position, record)
        if self.next_reader:
            self.next_reader(entry, record)

    def note_references(self, index: int, record: Record) -> None:
        self.lost_a_text |= says_a_text_was_lost(record)
        name = name_of(record)
        if name:
            self.names.put(name, True)
            self.lacking.pop(name)
        for reference in references_of(record):
            if not (self.names.get(reference.name) or self.lacking.get(reference.name)):
                self.lacking.put(reference.name, (index, reference))

    def check_references(self) -> None:
        """5."""
        pruned_before = max((pruning.before for pruning in self.result.prunings), default=None)
        for index, reference in self.lacking.values():
            is_pruned = pruned_before and reference.may_be_pruned(pruned_before)
            if not (is_pruned or (reference.kind == "policy" and self.lost_a_text)):
                lacks = f"the {reference.kind} {reference.name}, which the file lacks"
                self.fail("period", f"record {index} rests on {lacks}", index)

    def check_start(self) -> str | None:
        """3. Returns the latest date that the record before the run can have."""
        index, since = self.heading.first - 1, self.heading.since
        if index < 0:
            return None
        if since and self.dates.get(index, since) < since:
            return self.dates[index]
        for before, listed in gone(self.result).listed:
            if since and before <= since and index in listed:
                return before
        self.fail(
            "period", f"nothing shows that record {index}, before the run, is older than the period", index
        )
        return None

    def check_end(self) -> str | None:
        """3. Returns the date of the record after the run."""
        index, until = self.heading.end, self.heading.until
        if index < self.heading.first or (self.whole and index > self.tree.size):
            self.fail("period", f"the file ends before record {index - 1}, which its heading names", index)
        elif until and self.dates.get(index, "") >= until:
            return self.dates[index]
        elif index < self.tree.size or self.reach > index:
            message = f"nothing shows that record {index}, after the run, is newer than the period"
            self.fail("period", message, index)
        return None

    def check_given(self, reach: int) -> None:
        """4. What the file brought itself can always be compared, unless the file was changed."""
        if not self.whole or not self.incomparable:
            return
        result = self.result
        checkpoint, _ = self.incomparable[-1]
        is_open_ended = self.heading.end >= self.tree.size
        if not all(given for _, given in self.incomparable):
            self.fail(
                "checkpoint", "the file does not fit its own checkpoints: a line was taken out or put in"
            )
        elif is_open_ended and checkpoint.size > self.tree.size:
            self.fail(
                "checkpoint",
                f"the period goes on to the file's end, after {self.tree.size:,} records, and a checkpoint "
                f"covers {checkpoint.size:,}: it lacks {records_text(self.tree.size, checkpoint.size)}",
                self.tree.size,
            )
        elif result.ok and result.witnessed < min(reach, checkpoint.size):
            self.fail(
                "checkpoint",
                f"the file has no root for the given checkpoint of size {checkpoint.size}. "
                "Ask for one made with `export --checkpoint`",
            )
        elif result.ok:
            count = len(self.incomparable)
            add_control_caveat(
                result, f"Given checkpoints that end among omitted records were not compared: {count:,}."
            )
