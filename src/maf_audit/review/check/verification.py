"""What a verification found."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from maf_audit.evidence.record import Record
from maf_audit.evidence.values import double_or_text
from maf_audit.tlog.ranges import Ranges

MAX_LISTED = 100

Check = Literal[
    "readable",
    "sequence",
    "record",
    "checkpoint",
    "key",
    "pruning",
    "meaning",
    "store",
    "disclosure",
    "witness",
    "passkey",
    "period",
]

Role = Literal["ran", "released", "proposed"]
"""The tool ran with these arguments; or they were let through to it; or they were only asked for."""


@dataclass(frozen=True)
class Finding:
    check: Check
    message: str
    """A whole sentence but for its capital and full stop. It may quote the log: print it as text."""
    index: int | None = None
    """The first record that it concerns."""


@dataclass(frozen=True)
class Unfinished:
    """A start with no end: still running, or its process died. It is no failure."""

    index: int
    id: str
    event: str


@dataclass(frozen=True)
class Pruned:
    index: int
    time: str
    actor: str | None
    before: str
    forced: bool
    records: int


@dataclass(frozen=True)
class Disclosed:
    tool: str
    arguments: Any
    role: Role


@dataclass(frozen=True)
class Opened:
    """A sealed value that a proof discloses."""

    name: str
    json: str
    indexes: tuple[int, ...]
    """The records that commit to it."""


@dataclass(frozen=True)
class Proven:
    """What a proof that passed shows."""

    origin: str
    size: int
    records: dict[int, Record]
    """By index."""
    disclosed: Disclosed | None
    unsealed: tuple[Opened, ...] = ()


@dataclass(frozen=True)
class Cosigned:
    """The largest checkpoint that a quorum of witnesses cosigned."""

    size: int
    time: str
    """As of this time, by their own clocks, a quorum knew of no longer log."""
    witnesses: list[str]


@dataclass(frozen=True)
class Restored:
    """The log went back in time, and lost what came after. It is no failure of the records that it has."""

    index: int | None
    time: str | None
    """Of the `log.restored` record. None if no worker has started since."""
    seen: int | None
    """How many records a worker saw the log have, if one saw the loss."""


@dataclass
class Gone:
    """The records that lack their bodies. Only their signed prunings say when they were written."""

    indexes: Ranges = field(default_factory=Ranges)
    listed: list[tuple[str, Ranges]] = field(default_factory=list)
    """Each pruning's date, and the indexes that it says are older."""

    def since(self, time: str | None) -> Ranges:
        """Those that may be from `time` or later."""
        older = (each for before, listed in self.listed if time and before <= time for each in listed)
        return Ranges(self.indexes.without(Ranges(older)))


@dataclass(frozen=True)
class Period:
    """What the file of one period holds."""

    since: str | None
    until: str | None
    first: int
    end: int
    """The run from `first` up to `end` is whole."""
    before: str | None
    """The date of the record before the run, or of its pruning's limit. None at the log's start."""
    after: str | None
    """The date of the record after the run. None at the log's end."""
    earlier: int
    later: int
    """How many records the file has from before the run, and from after it."""
    reach: int
    """One past the index of the last record that a checkpoint must cover."""

    def statement(self) -> Iterator[tuple[str, str]]:
        """What a file that passed proves, each part with a label."""
        if self.first < self.end:
            yield "period", f"{self.dates}: {records_text(self.first, self.end)}, with none left out"
        else:
            yield "period", f"{self.dates}: no record"
        trust = "If its clock was right, nothing of the period was written"
        if self.before:
            yield "start", f"record {self.first - 1} is from {self.before} at the latest. {trust} before it"
        else:
            yield "start", "the log's own"
        if self.after:
            yield "end", f"record {self.end} is from {self.after}. {trust} after it"
        else:
            yield (
                "end",
                "the log's own when it was exported. Later records take a later export and checkpoint",
            )
        if self.earlier or self.later:
            yield (
                "outside",
                f"{self.earlier:,} earlier and {self.later:,} later records are there for the checks. Others "
                "would not show, such as an earlier halt that stopped none of its calls, or a use of an "
                "approval outside the period",
            )

    @property
    def dates(self) -> str:
        bounds = (("from", self.since), ("before", self.until))
        return ", ".join(f"{word} {time}" for word, time in bounds if time) or "all times"

    def includes(self, since: str | None, until: str | None) -> bool:
        """Whether the run has every record of this range of time."""
        has_start = self.since is None or self.first == 0 or (since or "") >= self.since
        has_end = self.after is None or self.until is None or (until is not None and until <= self.until)
        return has_start and has_end


@dataclass
class Verification:
    log: str
    records: int = 0
    pruned: int = 0
    signed: int = 0
    """How many records, from the first, a valid checkpoint covers."""
    witnessed: int = 0
    """The same, counting only checkpoints that the caller brought. For witnesses, see `cosigned`."""
    key: str | None = None
    """The verifier key that was trusted."""
    key_from: Literal["given", "log"] | None = None
    keys: list[str] = field(default_factory=list)
    """Every key that the log has had, oldest first, if the trusted key vouches for them."""
    findings: list[Finding] = field(default_factory=list)
    """The first `MAX_LISTED` of `finding_count`."""
    finding_count: int = 0
    unfinished: list[Unfinished] = field(default_factory=list)
    """The first `MAX_LISTED` of `unfinished_count`."""
    unfinished_count: int = 0
    prunings: list[Pruned] = field(default_factory=list)
    proof: Proven | None = None
    caveats: list[str] = field(default_factory=list)
    """Why a pass proves less than it could. Show them wherever the verdict is shown."""
    cosigned: Cosigned | None = None
    """Set if witnesses were given, and their quorum holds."""
    passkey_votes: int = 0
    """How many votes have their approver's valid signature."""
    period: Period | None = None
    """Set for the file of one period. `records` then counts those that the file has."""
    restores: list[Restored] = field(default_factory=list)
    _control_caveats: list[str] = field(default_factory=list, init=False, repr=False)
    _gone: Gone = field(default_factory=Gone, init=False, repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return not self.finding_count

    @property
    def reach(self) -> int:
        """How many records, from the first, a checkpoint must cover to vouch for all that were read."""
        if self.period:
            return self.period.reach
        return self.records

    @property
    def unsigned(self) -> int:
        """The records at the end that no checkpoint covers."""
        return max(0, self.reach - self.signed)

    @property
    def verdict(self) -> Literal["verified", "unsigned", "failed"]:
        """`unsigned` if every check passed, but no signature covers any record."""
        if not self.ok:
            return "failed"
        if self.signed:
            return "verified"
        return "unsigned"

    def fail(self, check: Check, message: str, index: int | None = None) -> None:
        self.finding_count += 1
        if len(self.findings) < MAX_LISTED:
            self.findings.append(Finding(check, message, index))

    def note_unfinished(self, index: int, record_id: str, event: str) -> None:
        self.unfinished_count += 1
        if len(self.unfinished) < MAX_LISTED:
            self.unfinished.append(Unfinished(index, record_id, event))

    def as_json(self) -> dict[str, object]:
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        fields = json.loads(msgspec.json.encode(public), parse_float=double_or_text)
        return {"verdict": self.verdict, **fields, "unsigned": self.unsigned}


def add_control_caveat(result: Verification, caveat: str) -> None:
    """Add a caveat that is about a control, and leaves no doubt that the records are whole."""
    result.caveats.append(caveat)
    result._control_caveats.append(caveat)


def control_caveats(result: Verification) -> list[str]:
    return result._control_caveats


def gone(result: Verification) -> Gone:
    return result._gone


def records_text(first: int, end: int) -> str:
    """The indexes from `first` up to `end`, which is not among them."""
    if end - first == 1:
        return f"record {first}"
    return f"records {first} to {end - 1}"
