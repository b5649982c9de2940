"""The versions of the policy whose text the log has. Each text is kept once."""

from collections.abc import Iterator, Mapping

from maf_audit.evidence.events import Event
from maf_audit.evidence.facts import Facts, PolicyText
from maf_audit.evidence.record import Record
from maf_audit.evidence.site import untraced
from maf_audit.log.change import Change, PutRow, RowIs
from maf_audit.log.schema import Table
from maf_audit.log.source import StoreSource
from maf_audit.log.store import Store
from maf_audit.state.replay import Fail, Replay, Rule, TableMismatch


def loaded(policy: PolicyText) -> Change:
    """It lands only in a log that lacks this version, so it needs no second attempt."""
    record = untraced(Event.POLICY_LOADED, Facts(policy=policy, gaps={}))
    row = PutRow(Table.POLICIES, policy.version, "loaded", record.id.encode())
    return Change([record], [row], [RowIs(Table.POLICIES, policy.version, None)])


def loaded_after(store: Store, record: Record) -> set[str]:
    """The versions that the log first had after `record`. A record's ID starts with its time."""
    rows = store.state_rows(Table.POLICIES)
    return {version for version, _, record_id in rows if record_id > record.id.encode()}


class PoliciesReplay(Replay):
    def __init__(self, fail: Fail, *, rebuilds: bool) -> None:
        super().__init__(fail, rebuilds=rebuilds)
        self._rows: dict[str, bytes] = {}
        self._indexes: dict[str, int] = {}

    def rules(self) -> Mapping[str, Rule]:
        return {Event.POLICY_LOADED: self._load}

    def needs(self, record: Record) -> Iterator[int]:
        for verdict in filter(None, (record.data.decision, record.data.shadow)):
            for version in (verdict.policy_version or "").split("+"):  # see `combine`
                if version in self._indexes:
                    yield self._indexes[version]

    def differences(self, source: StoreSource, *, pruned: bool) -> Iterator[TableMismatch]:
        """A row with no record would keep a worker from recording the text."""
        if not source.store.has(Table.POLICIES):
            return
        stored = {version: body for version, _, body in source.store.state_rows(Table.POLICIES)}
        if stored != self._rows:
            yield TableMismatch("the table of policies differs from the texts that the log has")

    def _load(self, index: int, record: Record) -> None:
        if record.data.policy:
            self._rows[record.data.policy.version] = record.id.encode()
            self._indexes[record.data.policy.version] = index
