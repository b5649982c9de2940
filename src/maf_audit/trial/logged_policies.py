"""The policies whose texts a log has."""

from maf_audit.evidence.errors import PolicyError
from maf_audit.evidence.events import Event
from maf_audit.evidence.record import Record, decode
from maf_audit.log.schema import Table
from maf_audit.log.source import Query, Source, StoreSource
from maf_audit.policy.rules import Rules


class LoggedPolicies:
    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._loaded: dict[str, Rules | None] = {}
        self.forged: list[str] = []
        """The versions that are not the digest of their text."""

    def read(self, record: Record) -> None:
        if record.data.policy:
            self._texts[record.data.policy.version] = record.data.policy.text
            self._loaded.pop(record.data.policy.version, None)

    def fetch(self, source: Source, version: str) -> None:
        """For a reader that does not pass all records."""
        queries = [Query(equal={"event": Event.POLICY_LOADED})]
        if isinstance(source, StoreSource) and source.store.has(Table.POLICIES):
            ids = source.store.bodies(Table.POLICIES, version.split("+")).values()
            queries = [Query(equal={"id": each.decode(errors="replace")}) for each in ids]
        for query in queries:
            for entry in source.find(query):
                self.read(decode(entry.body or b""))

    def members(self, version: str | None) -> list[Rules | None]:
        """Of a decision's policy, which may be a combination. None for one that is no text of the log."""
        return [self._rules(each) for each in (version or "").split("+")]

    def _rules(self, version: str) -> Rules | None:
        if version in self._texts and version not in self._loaded:
            try:
                rules = Rules(self._texts[version], f"the policy {version}")
            except PolicyError:  # an earlier release may have taken what this one refuses
                rules = None
            if rules and rules.version != version:
                self.forged.append(version)
                rules = None
            self._loaded[version] = rules
        return self._loaded.get(version)
