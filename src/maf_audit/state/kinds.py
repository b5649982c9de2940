"""Every kind of state, replayed together. A new kind adds its `Replay` to `KINDS`."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from maf_audit.evidence.events import Event
from maf_audit.evidence.record import Record
from maf_audit.log.sealed import Unsealed
from maf_audit.log.source import StoreSource
from maf_audit.state.approvals.replay import ApprovalsReplay
from maf_audit.state.halts import HaltsReplay
from maf_audit.state.limits_replay import LimitsReplay
from maf_audit.state.memory_replay import MemoryReplay
from maf_audit.state.passkeys import PasskeysReplay
from maf_audit.state.policies import PoliciesReplay
from maf_audit.state.replay import Fail, Replay, Rule, TableMismatch
from maf_audit.state.starts import StartsReplay
from maf_audit.state.tools import ToolsReplay
from maf_audit.tlog.ranges import Ranges

KINDS = (
    ApprovalsReplay,
    StartsReplay,
    HaltsReplay,
    LimitsReplay,
    MemoryReplay,
    PasskeysReplay,
    PoliciesReplay,
    ToolsReplay,
)

R = TypeVar("R", bound=Replay)


class Replays:
    def __init__(self, fail: Fail, *, rebuilds: bool = False, kinds: Sequence[type[Replay]] = KINDS) -> None:
        self._replays: dict[type[Replay], Replay] = {kind: kind(fail, rebuilds=rebuilds) for kind in kinds}
        self._rules: dict[str, list[Rule]] = {Event.LOG_PRUNED: [self._forget]}
        for replay in self._replays.values():
            for event, rule in replay.rules().items():
                self._rules.setdefault(event, []).append(rule)
        self._pruned = False

    def __getitem__(self, kind: type[R]) -> R:
        replay = self._replays[kind]
        assert isinstance(replay, kind)
        return replay

    def read(self, index: int, record: Record) -> None:
        for rule in self._rules.get(record.event, ()):
            rule(index, record)

    def skip(self) -> None:
        for replay in self._replays.values():
            replay.skip()

    def open_indexes(self, at: str) -> Iterator[int]:
        for replay in self._replays.values():
            yield from replay.open_indexes(at)

    def continues(self, record: Record) -> Iterator[int]:
        for replay in self._replays.values():
            yield from replay.continues(record)

    def needs(self, record: Record) -> Iterator[int]:
        for replay in self._replays.values():
            yield from replay.needs(record)

    def caveats(self) -> Iterator[str]:
        for replay in self._replays.values():
            yield from replay.caveats()

    def unseal_with(self, unseal: Callable[[Record], Unsealed]) -> None:
        for replay in self._replays.values():
            replay.unseal = unseal

    def lack_records_before(self, since: str | None) -> None:
        for replay in self._replays.values():
            replay.since = since

    def differences(self, source: StoreSource) -> Iterator[TableMismatch]:
        for replay in self._replays.values():
            yield from replay.differences(source, pruned=self._pruned)

    def _forget(self, index: int, record: Record) -> None:
        self._pruned = True
        listed = Ranges(record.data.pruning.ranges if record.data.pruning else ())
        for replay in self._replays.values():
            replay.forget(listed)
