"""Cutting one period out of a log. `check.period` says what the result proves.

The file has one unbroken run of records, and the record at either side of it, whose dates show where the
period ends. Each record brings along those that it takes to check it, as each kind of state says.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import IntEnum

from maf_audit.evidence.events import Event
from maf_audit.evidence.record import Record, decode
from maf_audit.evidence.stamps import nanoseconds
from maf_audit.export.formats import in_sequence
from maf_audit.export.period_file import Heading, Omitted, period_lines
from maf_audit.log.scratch import SpillMap
from maf_audit.log.signing import Contradiction
from maf_audit.log.source import Entry, Source
from maf_audit.review.check.references import Reference, name_of, references_of, says_a_text_was_lost
from maf_audit.review.check.verifier import Watch
from maf_audit.review.listing.call_list import WantedCalls
from maf_audit.state.kinds import Replays
from maf_audit.tlog.merkle import leaf_hash, node_hash
from maf_audit.tlog.note import Checkpoint
from maf_audit.tlog.ranges import Ranges

_CLOCK_SKEW = 3600 * 10**9  # an hour, in nanoseconds
_NEWEST_CHECKPOINTS = 8
_ALWAYS = (Event.KEY_ROTATED, Event.LOG_RESTORED)
"""So that any key of the log verifies the file, and no loss is kept from its reader."""


class Dated(IntEnum):
    """How a record's date lies to the period. "Just" is within what clocks and commits may differ by."""

    LONG_BEFORE = 0
    JUST_BEFORE = 1
    WITHIN = 2
    JUST_AFTER = 3
    LONG_AFTER = 4
    UNKNOWN = 5
    """It was pruned, and may have been of the period."""


def export_period(
    source: Source, since: str | None, until: str | None, given: Sequence[Checkpoint], watch: Watch = iter
) -> Iterator[bytes]:
    """The file's lines. It can be checked against `given`, and against the log's newest checkpoints."""
    dates, prunings = _dates(source, since, until, watch)
    run = run_of(dates)
    with_neighbours = range(max(0, run.start - 1), min(len(dates), run.stop + 1))
    wanted = {*with_neighbours[:1], *with_neighbours[-1:]}
    wanted.update(index for index, dated in enumerate(dates) if dated == Dated.WITHIN and index not in run)
    for index, listed in prunings:
        if any(first < with_neighbours.stop and with_neighbours.start < end for first, end in listed):
            wanted.add(index)
    outside = _with_what_they_need(source, run, wanted, WantedCalls(since=since, until=until), watch)

    own = _own_checkpoints(source, with_neighbours.stop)
    if not any(checkpoint.size <= len(dates) for checkpoint in given) and given:
        raise Contradiction(
            f"The given checkpoints cover more than the {len(dates):,} records of {source.name}."
        )
    key = source.key()
    notes = tuple(map(str, _checkpoints_to_include(own)))
    heading = Heading(
        "maf-audit-period-v1", since, until, run.start, run.stop, str(key) if key else None, notes
    )
    cuts = {checkpoint.size for checkpoint in (*own, *given)}
    return period_lines(heading, _parts(watch(source.entries()), run, outside, cuts))


def run_of(dates: Sequence[int]) -> range:
    """The indexes of the period. A few records with a wrong date do not stretch it over other periods."""
    first = _edge(dates, range(len(dates)), Dated.LONG_BEFORE, Dated.JUST_BEFORE)
    backwards = range(len(dates) - 1, first - 1, -1)
    return range(first, len(dates) - _edge(dates, backwards, Dated.LONG_AFTER, Dated.JUST_AFTER))


def _edge(dates: Sequence[int], indexes: range, far: Dated, near: Dated) -> int:
    """How many of `indexes` lie outside the period: the split that leaves the fewest on the wrong side."""
    score = best = outside = 0
    for count, index in enumerate(indexes, 1):
        if dates[index] == far:
            score += 1
        elif dates[index] not in (near, Dated.UNKNOWN):
            score -= 1
        if score > best:
            best, outside = score, count
    while outside < len(indexes) and dates[indexes[outside]] in (far, near):
        outside += 1
    return outside


def _records(source: Source, watch: Watch) -> Iterator[tuple[int, Record | None]]:
    def refuse(problem: str) -> None:
        raise Contradiction(f"No period can be cut from {source.name}: {problem}. Run `maf-audit verify`.")

    for index, body, _, _ in in_sequence(watch(source.entries()), refuse):
        try:
            yield index, None if body is None else decode(body)
        except (ValueError, RecursionError):
            refuse(f"record {index} is not a record")
    for problem in source.problems:
        refuse(problem)


def _dates(
    source: Source, since: str | None, until: str | None, watch: Watch
) -> tuple[bytearray, list[tuple[int, Ranges]]]:
    """A `Dated` for each record, and each pruning with what it lists."""
    dates, prunings = bytearray(), []
    for index, record in _records(source, watch):
        dates.append(_dated(record.time, since, until) if record else Dated.UNKNOWN)
        terms = record and record.data.pruning
        if not terms:
            continue
        prunings.append((index, Ranges(terms.ranges)))
        if since and terms.before <= since:
            for first, end in terms.ranges:
                dates[first:end] = dates[first:end].replace(
                    bytes([Dated.UNKNOWN]), bytes([Dated.LONG_BEFORE])
                )
    return dates, prunings


def _dated(time: str, since: str | None, until: str | None) -> Dated:
    if since and time < since:
        if _are_close(time, since):
            return Dated.JUST_BEFORE
        return Dated.LONG_BEFORE
    if until and time >= until:
        if _are_close(time, until):
            return Dated.JUST_AFTER
        return Dated.LONG_AFTER
    return Dated.WITHIN


def _are_close(time: str, bound: str) -> bool:
    try:
        return abs(nanoseconds(time) - nanoseconds(bound)) <= _CLOCK_SKEW
    except (ValueError, TypeError):
        return False


def _with_what_they_need(
    source: Source, run: range, wanted: set[int], calls: WantedCalls, watch: Watch
) -> set[int]:
    """`wanted`, and each record outside `run` that one of those or of the run brings along."""
    brings = SpillMap(list[int])

    def link(index: int, others: Collection[int]) -> None:
        outside = [other for other in others if other not in run]
        if outside and index in run:
            wanted.update(outside)
        elif outside:
            brings.put(str(index), [*(brings.pop(str(index)) or ()), *outside])

    signs_of_loss: dict[
        str, int
    ] = {}  # one of each event, so that `calls` does not claim more than the log would
    named = _Named()
    replay = Replays(lambda message, index: None)
    for index, record in _records(source, watch):
        if record is None:
            continue
        if record.event in _ALWAYS:
            wanted.add(index)
        if calls.may_be_hidden_by(record) and (index < run.stop or record.event not in signs_of_loss):
            signs_of_loss[record.event] = index
        continued = list(replay.continues(record))
        link(index, [*continued, *replay.needs(record), *named.read(index, record)])
        for earlier in continued:
            link(earlier, [index])
        replay.read(index, record)

    for index, later in named.found_later():
        link(index, [later])
    wanted.update(signs_of_loss.values())
    waiting = list(wanted)
    while waiting:
        found = set(brings.get(str(waiting.pop())) or ()) - wanted
        wanted |= found
        waiting += found
    return wanted


class _Named:
    """Finds what records refer to, or else the record that says why the log lacks it."""

    def __init__(self) -> None:
        self._indexes = SpillMap(int)
        self._unfound = SpillMap(tuple[int, Reference])
        self._widest_pruning: tuple[str, int] | None = None
        self._lost_text: int | None = None

    def read(self, index: int, record: Record) -> Iterator[int]:
        """The earlier records that `record` refers to."""
        name = name_of(record)
        if name:
            self._indexes.put(name, index)
        terms = record.data.pruning
        if terms:
            self._widest_pruning = max(self._widest_pruning or ("", 0), (terms.before, index))
        if says_a_text_was_lost(record):
            self._lost_text = index
        for reference in references_of(record):
            found = self._indexes.get(reference.name)
            if found is None:
                self._unfound.put(f"{index} {reference.name}", (index, reference))
            else:
                yield found

    def found_later(self) -> Iterator[tuple[int, int]]:
        """Once all are read, each other record that refers to something, with the one that it needs."""
        pruning = None
        if self._widest_pruning:
            pruning = self._widest_pruning[1]
        for index, reference in self._unfound.values():
            found = self._indexes.get(reference.name)
            if found is None:
                if reference.kind == "policy":
                    found = self._lost_text
                else:
                    found = pruning
            if found is not None:
                yield index, found


def _own_checkpoints(source: Source, reach: int) -> list[Checkpoint]:
    """Those that an auditor is likely to have: the first to cover `reach` records, and the newest."""
    first: list[Checkpoint] = []
    newest: deque[Checkpoint] = deque(maxlen=_NEWEST_CHECKPOINTS)
    cosigned: deque[Checkpoint] = deque(maxlen=1)
    for checkpoint in source.checkpoints():
        if not first and checkpoint.size >= reach:
            first.append(checkpoint)
        if checkpoint.cosignatures:
            cosigned.append(checkpoint)
        newest.append(checkpoint)
    return sorted({*first, *cosigned, *newest}, key=lambda checkpoint: checkpoint.size)


def _checkpoints_to_include(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """The newest, and the newest that witnesses cosigned."""
    cosigned = [checkpoint for checkpoint in checkpoints if checkpoint.cosignatures]
    return list(dict.fromkeys([*cosigned[-1:], *checkpoints[-1:]]))


def _parts(
    entries: Iterable[Entry], run: range, outside: set[int], cuts: set[int]
) -> Iterator[Entry | Omitted]:
    """No subtree reaches across one of `cuts`, so the root at each of those sizes can be computed."""
    omitted: list[Omitted] = []
    for entry in entries:
        index, body = entry.position, entry.body
        is_shown = body is not None and (index in run or index in outside)
        if is_shown or index in cuts or index in (run.start, run.stop):
            yield from omitted
            omitted = []
        if is_shown:
            yield entry
            continue
        node = Omitted(index, 1, entry.hash or b"" if body is None else leaf_hash(body))
        while omitted and omitted[-1].size == node.size and node.position & node.size:  # it is a right child
            left = omitted.pop()
            node = Omitted(left.position, 2 * left.size, node_hash(left.hash, node.hash))
        omitted.append(node)
    yield from omitted
