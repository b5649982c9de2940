"""The verifier. It needs no secret, reads the log once, and holds only what is still open.

A log passes if:

1. Every part of it can be read.
2. Its indexes run from 0, with none missing or repeated.
3. Each record is of a known format, none older than that of a record before it, and agrees
   with the hash and lookup columns kept beside it.
4. Each checkpoint has the root of the records that it covers, and none covers more than there are.
5. Each key rotation is endorsed by both keys, and the trusted key is one of the chain.
6. Each checkpoint is signed by the key of its time.
7. A record lacks its body only if a `log.pruned` record, endorsed by the key of its time, lists it.
8. The records keep the rules of each kind of state: see `state.kinds`. So every end has its start, every
   approved execution its one grant, and no tool starts under a halt or over a limit.
9. A database's head, tree hashes, index of IDs and tables of state are what its records make them.
10. If witnesses are given, their quorum cosigned a checkpoint: see `witnesses`.
11. Each passkey's signature is its voter's, by the list of approvers if one is given: see `passkeys`.

Starts with no end, restores, and records that no checkpoint covers yet, are reported and are no failure.
"""

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Passkey
from maf_audit.evidence.record import VERSIONS, Lookup, Record, decode, lookup
from maf_audit.log.restores import unrecorded
from maf_audit.log.schema import STORED_LEVEL
from maf_audit.log.scratch import SpillMap
from maf_audit.log.sealed import Unsealed
from maf_audit.log.signing import endorsement_of
from maf_audit.log.source import Entry, Source, StoreSource
from maf_audit.review.check.passkeys import PasskeyChecks
from maf_audit.review.check.store import StoreChecks
from maf_audit.review.check.verification import (
    Finding,
    Pruned,
    Restored,
    Verification,
    add_control_caveat,
    gone,
    records_text,
)
from maf_audit.state.kinds import Replays
from maf_audit.state.limits_replay import LimitsReplay
from maf_audit.state.starts import StartsReplay
from maf_audit.tlog.merkle import Frontier, leaf_hash
from maf_audit.tlog.note import Checkpoint, KeyChain, Verifier
from maf_audit.tlog.ranges import Ranges

Watch = Callable[[Iterator[Entry]], Iterable[Entry]]
Reader = Callable[[Entry, Record | None], None]

_ENDORSED = frozenset({Event.KEY_ROTATED, Event.LOG_PRUNED})
_RESTORED = Event.LOG_RESTORED  # an enum's lookup would show in the rate


class LogVerifier:
    def __init__(
        self,
        source: Source,
        given: Sequence[Checkpoint],
        key: Verifier | None,
        reader: Reader | None,
        approvers: Collection[Passkey] | None,
        unseal: Callable[[Record], Unsealed] | None = None,
    ) -> None:
        self.source = source
        self.reader = reader
        self.given = sorted(given, key=lambda checkpoint: checkpoint.size)
        self.key = key or source.key()
        self.result = Verification(source.name)
        if self.key:
            self.result.key, self.result.key_from = str(self.key), "given" if key else "log"
        self.fail = self.result.fail
        self.tree = Frontier()
        self.whole = True
        """False once a record is missing, after which no root can be computed."""
        self.agreed = {True: 0, False: 0}
        """For given checkpoints and for stored ones, the size up to which all had the right root."""
        self.diverged: set[bool] = set()
        self.chain = KeyChain(self.key)
        self.bodiless = gone(self.result).indexes
        self.prunings: list[tuple[int, Record, Checkpoint | None]] = []
        self.replay = Replays(self.fail_unless_pruned, rebuilds=isinstance(source, StoreSource))
        if unseal:
            self.replay.unseal_with(unseal)
        self.version = VERSIONS[0]
        self.passkeys = PasskeyChecks(self.key.name if self.key else None, approvers, self.result)
        self.deferred = SpillMap(Finding)
        """Findings that stand only if no pruning lists their record."""
        self.store = StoreChecks(source, self.result) if isinstance(source, StoreSource) else None

    def run(self, watch: Watch, needs_quorum: bool) -> Verification:
        self.read_records(watch(self.entries()))
        if self.check_keys():
            self.check_signatures()
        listed = self.check_pruning()
        for finding in self.deferred.values():
            if finding.index is None or finding.index not in listed:
                self.fail(finding.check, finding.message, finding.index)
        if self.store and self.whole:
            self.store.check_head(self.tree, self.chain.keys[-1])
            self.store.check_index()
        if isinstance(self.source, StoreSource) and self.whole:
            for difference in self.replay.differences(self.source):  # 9
                self.fail("store", *difference)
            if self.result.ok and (restore := unrecorded(self.source.store)):
                self.result.restores.append(Restored(None, None, restore.seen))
        for problem in self.source.problems:  # 1
            self.fail("readable", problem)
        for start in self.replay[StartsReplay].open.values():
            self.result.note_unfinished(start.index, start.id, start.event)
        self.report_caveats(needs_quorum)
        self.report_unchecked_limits()
        for caveat in self.replay.caveats():
            add_control_caveat(self.result, caveat)
        self.passkeys.add_caveats()
        return self.result

    def entries(self) -> Iterator[Entry]:
        return self.source.entries()

    def read_records(self, entries: Iterable[Entry]) -> None:
        checkpoints = self.checkpoints()
        due = next(checkpoints, None)
        size = 0
        for entry in entries:
            index = entry[0]
            if index != size and not self.check_sequence(index, size):
                continue
            while due and due[0].size <= index:
                self.check_root(*due)
                due = next(checkpoints, None)
            completed = self.tree.append(self.check_record(entry))
            if self.store and self.whole:
                self.store.ids.read(entry[3])
                if len(completed) >= STORED_LEVEL:
                    self.store.check_subtrees(index, completed)
            size = index + 1
        self.result.records = size
        while due and due[0].size <= size:
            self.check_root(*due)
            due = next(checkpoints, None)
        if due:  # 4
            last = max(due[0].size, max((checkpoint.size for checkpoint, _ in checkpoints), default=0))
            cut = f"the log ends after {size:,} records, and a checkpoint covers {last:,}"
            self.fail(
                "checkpoint", f"{cut}: it lacks {records_text(size, last)}, or as many earlier ones", size
            )

    def checkpoints(self) -> Iterator[tuple[Checkpoint, bool]]:
        """Every checkpoint by size, and whether it was given."""
        stored = ((checkpoint, False) for checkpoint in self.source.checkpoints())
        given = ((checkpoint, True) for checkpoint in self.given)
        return heapq.merge(stored, given, key=lambda pair: pair[0].size)

    def check_sequence(self, index: int, expected: int) -> bool:
        """2. Returns whether the entry has a place in the log."""
        if index < expected:
            self.fail("sequence", f"an extra record was inserted at index {index}", index)
            return False
        self.fail("sequence", f"the log lacks {records_text(expected, index)}", expected)
        self.whole = False
        return True

    def check_record(self, entry: Entry) -> bytes:
        """3. Returns the leaf hash: the stored one if there is one, so that an edit is reported once."""
        index, body, stored, columns = entry
        if body is None:
            self.bodiless.add(index)
            self.replay.skip()
            if self.reader:
                self.reader(entry, None)
            if columns and any(column is not None for column in columns):
                self.fail("record", f"record {index} has lookup columns and no body", index)
            return stored or b""
        leaf = leaf_hash(body)
        if stored is not None and stored != leaf:
            self.fail("record", f"record {index} was edited: it does not have its stored hash", index)
            leaf, columns = stored, None
        try:
            record = decode(body)
        except (ValueError, RecursionError) as error:
            self.fail("record", f"record {index} is not a record: {error}", index)
            return leaf
        if record.v != self.version:
            self.check_version(index, record.v)
        if columns is not None and columns != lookup(record):
            true = lookup(record)
            wrong = ", ".join(
                name for name, a, b in zip(Lookup._fields, columns, true, strict=True) if a != b
            )
            self.fail("record", f"record {index} disagrees with its lookup column {wrong}", index)
        if record.event in _ENDORSED:
            self.read_endorsed(index, record, body)
        elif record.event == _RESTORED:
            self.result.restores.append(Restored(index, record.time, record.data.count))
        self.replay.read(index, record)  # 8
        if self.reader:
            self.reader(entry, record)
        self.passkeys.read(index, record)  # 11
        return leaf

    def check_version(self, index: int, version: int) -> None:
        """3. A record is checked by the rules of its own format, so it must not claim an older one."""
        if version not in VERSIONS:
            self.fail("record", f"record {index} has format {version}, which needs a newer maf-audit", index)
        elif version < self.version:
            self.fail(
                "record", f"record {index} has format {version}, after records of {self.version}", index
            )
        else:
            self.version = version

    def check_root(self, checkpoint: Checkpoint, given: bool) -> None:
        """4. The first disagreement places the change; all later checkpoints only repeat it."""
        if not self.whole or given in self.diverged:
            return
        first = self.agreed[given]
        if checkpoint.root == self.tree.root():
            self.agreed[given] = checkpoint.size
        elif self.key and checkpoint.origin != self.key.name:
            pass  # another log's: check 6 says so
        else:
            self.diverged.add(given)
            place = "the records before it"
            if first < checkpoint.size:
                place = records_text(first, checkpoint.size)
            self.fail(
                "checkpoint",
                f"the log differs from {_describe(checkpoint, given)}, within {place}: records were changed, "
                "or the log went on from an older copy",
                first,
            )

    def read_endorsed(self, index: int, record: Record, body: bytes) -> None:
        note = endorsement_of(record, body)
        if note and (note.size != index or (self.whole and note.root != self.tree.root())):
            note = None
        if record.event == Event.LOG_PRUNED:
            self.prunings.append((index, record, note))  # the key of its time may be learnt only later
        elif not (note and self.follow_rotation(record, note)):  # 5
            self.fail(
                "key", f"record {index} (key.rotated) is no handover that both keys endorsed here", index
            )

    def follow_rotation(self, record: Record, endorsement: Checkpoint) -> bool:
        rotation = record.data.rotation
        if not rotation:
            return False
        try:
            previous, current = Verifier.parse(rotation.previous), Verifier.parse(rotation.current)
        except ValueError:
            return False
        return self.chain.rotate(previous, current, endorsement)

    def check_keys(self) -> bool:
        """5. Returns whether there is a key to check signatures with."""
        if self.key and self.key not in self.chain.keys:
            self.fail("key", f"the key {self.key} is none of those that this log's rotations name")
            return False
        if self.key:
            self.result.keys = [str(key) for key in self.chain.keys]
        else:
            self.result.keys = []
        return self.key is not None

    def check_signatures(self) -> None:
        """6. If the key is wrong for every checkpoint, that is said once."""
        assert self.key
        result, first_bad, bad = self.result, None, 0
        for checkpoint, given in self.checkpoints():
            if not self.chain.vouches(checkpoint):
                first_bad, bad = first_bad or (checkpoint, given), bad + 1
            elif checkpoint.size <= self.agreed[given]:
                result.signed = checkpoint.size
                result.witnessed = checkpoint.size if given else result.witnessed
        if first_bad:
            checkpoint, given = first_bad
            if checkpoint.origin != self.key.name:
                cause = f"is of the log {checkpoint.origin}, and the key is of {self.key.name}"
            elif any(map(checkpoint.signed_by, self.chain.keys)):
                cause = "is signed by a key that was not the log's at that size"
            else:
                cause = "is not signed by the key"
            others = f" ({bad - 1:,} more also fail)" if bad > 1 else ""
            self.fail("key", f"{_describe(checkpoint, given)} {cause}{others}")
        elif result.key_from == "given" and result.ok and not result.signed:
            self.fail(
                "key", "no checkpoint covers any record, so the key vouches for nothing: add --checkpoint"
            )

    def check_pruning(self) -> Ranges:
        """7. Returns the indexes that were listed for pruning."""
        ranges: list[tuple[int, int]] = []
        for index, record, note in self.prunings:
            facts, terms = record.data, record.data.pruning
            if not (terms and note and (not self.key or self.chain.vouches(note))):
                self.fail("pruning", f"record {index} (log.pruned) is not endorsed by the log's key", index)
            elif not all(0 <= first < end <= index for first, end in terms.ranges):
                self.fail(
                    "pruning", f"record {index} (log.pruned) lists records that are not before it", index
                )
            else:
                ranges += terms.ranges
                its = Ranges(terms.ranges)
                pruning = Pruned(index, record.time, facts.actor, terms.before, terms.forced, len(its))
                self.result.prunings.append(pruning)
                gone(self.result).listed.append((terms.before, its))
        listed = Ranges(ranges)
        for first, end in self.bodiless.without(listed):
            self.fail("pruning", f"no pruning accounts for the removal of {records_text(first, end)}", first)
        self.result.pruned = len(self.bodiless)
        return listed

    def fail_unless_pruned(self, message: str, index: int) -> None:
        """8. A sink can keep a body that the log has pruned, and lack the one that it refers to."""
        if not self.bodiless:
            self.fail("meaning", message, index)
        elif not self.deferred.get(str(index)):
            self.deferred.put(str(index), Finding("meaning", message, index))

    def report_unchecked_limits(self) -> None:
        result = self.result
        if self.replay[LimitsReplay].has_limits and result.pruned and result.prunings:
            add_control_caveat(
                result,
                "Limits were added up without the pruned records, so a total could have been exceeded unseen "
                f"in a window that began before {max(each.before for each in result.prunings)}.",
            )

    def report_caveats(self, needs_quorum: bool) -> None:
        caveats = self.result.caveats
        if self.key is None:
            caveats.append("There is no key, so no signature was checked. Give one with --key.")
        elif self.result.key_from == "log":
            caveats.append(
                "The key came from beside the log, where whoever rewrote the log could replace it. "
                "Give your own copy with --key."
            )
        if self.given or needs_quorum:
            return
        if self.result.signed:
            caveats.append(
                "The checkpoints came from beside the log, so a cut tail or a rewrite by the key's holder "
                "would not show. Give one that was kept elsewhere with --checkpoint."
            )
        elif self.result.ok:
            caveats.append(
                "No checkpoint covers the records, so an edit would not show. Give one with --checkpoint."
            )


def _describe(checkpoint: Checkpoint, given: bool) -> str:
    return f"the {'given' if given else 'stored'} checkpoint of size {checkpoint.size}"
